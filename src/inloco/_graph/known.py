"""Small integer tensors as expressions of the sizes, so that shape arithmetic needs no kernel."""

import operator
from collections.abc import Callable
from dataclasses import fields
from functools import cache

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.symbolic import Expression, Integer, Symbol
from inloco._graph import nodes
from inloco._graph.elements import COMPARISONS
from inloco._graph.nodes import Node

# Real shape arithmetic is a few dozen nodes deep; this keeps well inside Python's own limit.
_DEPTH_LIMIT = 150
_FOLLOWED = (
    frozenset(
        ("copy", "cast", "floor", "ceil", "trunc", "rint", "where", "and", "or", "xor", "maximum", "minimum")
    )
    | {"add", "subtract", "multiply", "negative", "divide", "truncating_divide", "fmod"}
    | set(COMPARISONS)
)


# Gives an element of an input, or None. The flag says that it would go into a reduction or pick a
# position, where each new value could bring new guards.
Reader = Callable[[nodes.Input, tuple[int, ...], bool], Integer | None]


class _Unknown(Exception):
    pass


def known_values(node: Node, reader: Reader | None = None) -> list[Integer] | None:
    """The elements of a node of fixed shape, flat; None unless they are whole numbers that sizes decide."""
    shape = [guards.resolve(size) for size in node.shape]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        return None

    @cache
    def element(node: Node, index: tuple[int, ...], depth: int, is_data: bool) -> Integer:
        if depth > _DEPTH_LIMIT:
            raise _Unknown
        if isinstance(node, nodes.Input):
            value = None if reader is None else reader(node, index, is_data)
            if value is None:
                raise _Unknown
            return value

        def read(operand: Node, position: tuple[int, ...]) -> Integer:
            picks = isinstance(node, nodes.Gather) and operand in node.operands[1:]
            return element(operand, position, depth + 1, is_data or picks or isinstance(node, nodes.Reduce))

        return _element(node, index, read)

    try:
        return [guards.resolve(element(node, index, 0, False)) for index in np.ndindex(*sizes)]
    except _Unknown:
        return None


def _element(node: Node, index: tuple[int, ...], read: Callable[[Node, tuple[int, ...]], Integer]) -> Integer:
    match node:
        case nodes.Constant() if not dtypes.is_float(node.dtype) or float(node.values[index]).is_integer():
            return int(node.values[index])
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
                value, size = guards.specialise(read(operand, index)), guards.specialise(source.shape[axis])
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
            if len(counts) < len(sizes) or np.prod(counts) > 64:
                raise _Unknown
            first, *others = (
                read(node.operands[0], tuple(map(operator.add, index, each))) for each in np.ndindex(*counts)
            )
            for other in others:
                first = _combine(node.operation, [first, other])
            return _fitted(first, node)
        case nodes.Map(operation="not") if node.dtype == dtypes.BOOL:
            return 1 - read(node.operands[0], index)
        case nodes.Map() if node.operation in _FOLLOWED:
            return _fitted(
                _combine(node.operation, [read(operand, index) for operand in node.operands]), node
            )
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
        case "truncating_divide" | "fmod" if guards.is_at_most(0, first) and guards.is_less(0, last):
            return first % last if operation == "fmod" else first // last
        case "divide" if isinstance(last, int) and last and first % abs(last) == 0:
            return first // abs(last) * (1 if last > 0 else -1)
        case "maximum":
            return last if guards.is_at_most(first, last) else first
        case "minimum":
            return first if guards.is_at_most(first, last) else last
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


def size_symbols(node: Node) -> frozenset[Symbol]:
    """The sizes that a node's shape and formulas depend on."""
    found: set[Symbol] = set()
    pending = [getattr(node, each.name) for each in fields(node) if each.name != "operands"]
    while pending:
        value = pending.pop()
        if isinstance(value, Expression):
            found |= value.symbols
        elif isinstance(value, tuple):
            pending += value
        elif isinstance(value, nodes.Graph):
            found.update(*map(size_symbols, value.nodes))
    return frozenset(found & guards.examples().keys())
