"""Small integer tensors as expressions of the sizes, so that shape arithmetic needs no kernel."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Integer
from inloco._graph import nodes, reals
from inloco._graph.counts import size_symbols
from inloco._graph.elements import COMPARISONS
from inloco._graph.interpreter import interpret
from inloco._graph.nodes import Node
from inloco._graph.reals import Real
from inloco._graph.scan_loop import Placeholder

# Real shape arithmetic is a few dozen nodes deep; this keeps well inside Python's own limit.
_DEPTH_LIMIT = 150
_SMALL_ELEMENTS = 64
_INTERPRETED_ELEMENTS = 1 << 16
_CONSTANT_NODES = 64
_FOLLOWED = (
    frozenset(
        ("copy", "cast", "floor", "ceil", "trunc", "rint", "where", "and", "or", "xor", "maximum", "minimum")
    )
    | {"add", "subtract", "multiply", "negative", "absolute", "divide", "truncating_divide", "fmod"}
    | set(COMPARISONS)
)


# Gives an element of an input, or None. The flag says that it would go into a reduction or pick a
# position, where each new value could bring new guards.
Reader = Callable[[nodes.Input, tuple[int, ...], bool], Integer | None]
# An element: a whole number, or on the way to one a fractional constant or a float made of a size.
_Value = Integer | float | Real
_Read = Callable[[Node, tuple[int, ...]], _Value]


class _Unknown(Exception):
    pass


def known_values(node: Node, reader: Reader | None = None) -> list[Integer] | None:
    """The elements of a node of fixed shape, flat; None unless they are whole numbers that sizes decide."""
    shape = [guards.resolve(size) for size in node.shape]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        return None

    @cache
    def element(node: Node, index: tuple[int, ...], depth: int, is_data: bool) -> _Value:
        if depth > _DEPTH_LIMIT:
            raise _Unknown
        if isinstance(node, nodes.Input):
            value = None if reader is None else reader(node, index, is_data)
            if value is None:
                raise _Unknown
            return value

        def read(operand: Node, position: tuple[int, ...]) -> _Value:
            picks = isinstance(node, nodes.Gather) and operand in node.operands[1:]
            return element(operand, position, depth + 1, is_data or picks or isinstance(node, nodes.Reduce))

        try:
            return _element(node, index, read)
        except _Unknown:
            if not (isinstance(node, nodes.Map) and is_foldable(node, briefly=True)):
                raise
        # Arithmetic that we do not follow, such as a root, may still give a fixed whole number.
        try:
            folded = interpret([node], (), {})[0]
        except BoundsError:
            raise _Unknown from None
        return _element(nodes.Constant(node.dtype, node.shape, (), folded), index, read)

    try:
        return [guards.resolve(_whole(element(node, index, 0, False))) for index in np.ndindex(*sizes)]
    except _Unknown:
        return None


def _whole(value: _Value) -> Integer:
    if isinstance(value, float | Real):
        raise _Unknown
    return value


def _element(node: Node, index: tuple[int, ...], read: _Read) -> _Value:
    match node:
        case nodes.Constant():
            is_whole = not dtypes.is_float(node.dtype) or float(node.values[index]).is_integer()
            return int(node.values[index]) if is_whole else float(node.values[index])
        case nodes.Formula():
            return nodes.at([node.value], index)[0]
        case nodes.View():
            return read(node.operands[0], tuple(map(guards.specialise, nodes.at(node.index, index))))
        case nodes.Choose():
            return read(node.operands[1 - guards.specialise(nodes.at([node.condition], index)[0])], index)
        case nodes.Gather():
            source = node.operands[0]
            position = list(map(guards.specialise, nodes.at(node.index, index)))
            for axis, operand in zip(node.looked_up, node.operands[1:], strict=True):
                value, size = (
                    guards.specialise(_whole(read(operand, index))),
                    guards.specialise(source.shape[axis]),
                )
                if not -size <= value < size:
                    raise _Unknown
                position[axis] = value % size
            return read(source, tuple(position))
        case nodes.Reduce(operation="add" | "multiply" | "maximum" | "minimum") if not dtypes.is_float(
            node.dtype
        ):
            shape = node.operands[0].shape
            sizes = [guards.resolve(shape[axis]) if axis in node.axes else 1 for axis in range(len(shape))]
            counts = [size for size in sizes if isinstance(size, int)]
            if len(counts) < len(sizes) or np.prod(counts) > _SMALL_ELEMENTS:
                raise _Unknown
            first, *others = (
                _whole(read(node.operands[0], tuple(map(operator.add, index, each))))
                for each in np.ndindex(*counts)
            )
            for other in others:
                first = _combine(node.operation, [first, other])
            return _fitted(first, node)
        case nodes.Map(operation="not") if node.dtype == dtypes.BOOL:
            return 1 - _whole(read(node.operands[0], index))
        # Flooring division asks whether the remainder is 0 only if the signs differ. That would be a guard.
        case nodes.Map(operation="and") if read(node.operands[1], index) == 0:
            return 0
        case nodes.Map() if node.operation in _FOLLOWED and not dtypes.is_narrow(node.dtype):
            return _mapped(node, [read(operand, index) for operand in node.operands])
    raise _Unknown


def _mapped(node: nodes.Map, values: list[_Value]) -> _Value:
    operation, first = node.operation, values[0]
    with suppress(_Unknown):
        return _fitted(_combine(operation, list(map(_whole, values))), node)
    truncates = operation == "cast" and dtypes.is_integer(node.dtype)
    if isinstance(first, Real) and (truncates or operation in reals.ROUNDINGS):
        if (whole := reals.rounded(first, "trunc" if truncates else operation)) is not None:
            return _fitted(whole, node)
    elif (real := reals.combined(operation, node.dtype, values)) and not is_foldable(node, briefly=True):
        return real
    raise _Unknown


def _fitted(value: Integer, node: Node) -> Integer:
    if node.dtype == dtypes.BOOL:
        return int(not guards.is_equal(value, 0))
    if dtypes.is_float(node.dtype):
        # Up to here a float holds every whole number, so nothing has been rounded.
        high = 256 if dtypes.is_bfloat16(node.dtype) else 2 << np.finfo(node.dtype).nmant
        low = -high
    else:
        low, high = dtypes.integer_range(node.dtype)
    if not (guards.is_at_most(low, value) and guards.is_at_most(value, high)):
        raise _Unknown
    return value


def _combine(operation: str, values: list[Integer]) -> Integer:
    first, last = values[0], values[-1]
    match operation:
        case "copy" | "cast" | "floor" | "ceil" | "trunc" | "rint":
            return first
        case "add":
            return first + last
        case "subtract":
            return first - last
        case "multiply":
            return first * last
        case "negative":
            return -first
        case "absolute":
            return first if guards.is_at_most(0, first) else -first
        case "truncating_divide" | "fmod" if guards.is_less(0, last):
            quotient = first // last if guards.is_at_most(0, first) else -(-first // last)
            return first - quotient * last if operation == "fmod" else quotient
        case "divide" if isinstance(last, int) and last and first % abs(last) == 0:
            return first // abs(last) * (1 if last > 0 else -1)
        case "maximum":
            return first + last - guards.least(first, last)
        case "minimum":
            return guards.least(first, last)
        case "equal" | "not_equal":
            return int(guards.is_equal(first, last) == (operation == "equal"))
        case "less":
            return int(guards.is_less(first, last))
        case "less_equal":
            return int(guards.is_at_most(first, last))
        case "and" | "or" | "xor" if isinstance(first, int) and isinstance(last, int):
            return {"and": first & last, "or": first | last, "xor": first ^ last}[operation]
        case "where":
            return last if first == 0 else values[1]
    raise _Unknown


def is_brief(node: Node) -> bool:
    """Whether the interpreter may compute it while tracing. A tiny model can ask for endless work."""
    is_small = math.prod(map(guards.example, node.shape)) <= _INTERPRETED_ELEMENTS
    return isinstance(node, nodes.Constant) or (is_small and not isinstance(node, nodes.Loop))


def is_foldable(node: Node, briefly: bool = False) -> bool:
    """Whether a few nodes make this one from constants alone."""
    pending, budget = [node], _CONSTANT_NODES
    while pending:
        each, budget = pending.pop(), budget - 1
        if isinstance(each, nodes.Input | Placeholder | nodes.Loop) or not budget or size_symbols(each):
            return False
        if briefly and not is_brief(each):
            return False
        pending += each.operands
    return True
