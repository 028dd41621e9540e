"""Making nodes. Callers have checked types and shapes; here empty and needless nodes are removed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inloco._artifact.checks import EMPTY_AXIS
from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT64, Array, DType
from inloco._base.errors import BoundsError, ShapeError
from inloco._base.symbolic import (
    Integer,
    Shape,
    Symbol,
    clamp,
    dot,
    lies_inside,
    packed_strides,
    product,
    step,
    substitute,
)
from inloco._graph import nodes
from inloco._graph.elements import COMPARISONS, identity_of
from inloco._graph.nodes import Index, Node, axis
from inloco._graph.weight import Weight

RANK_LIMIT = 32
# Leaves room for byte offsets in 64 bits.
_ELEMENT_LIMIT = 1 << 56


def shape_of(node: Node) -> Shape:
    return tuple(map(guards.resolve, node.shape))


def is_empty(shape: Shape) -> bool:
    return 0 in shape


def settle(shape: Sequence[Integer]) -> Shape:
    """A new shape in which every size is the int 0, positive under a guard, or left to data."""
    return within_limits(tuple(map(_settled, shape)))


def _settled(size: Integer) -> Integer:
    if guards.has_counts(size) and not guards.is_always_at_most(size, 0) and guards.is_at_most(0, size):
        return guards.resolve(size)
    return guards.resolve(size) if guards.is_less(0, size) else 0


def within_limits(shape: Shape) -> Shape:
    if len(shape) > RANK_LIMIT:
        raise ShapeError(f"rank {len(shape)} is above the limit of {RANK_LIMIT}")
    examples = tuple(map(guards.example, shape))
    if math.prod(size or 1 for size in examples) > _ELEMENT_LIMIT:
        raise ShapeError(f"shape {examples} has more than 2**56 elements")
    return shape


def may_be_zero(size: Integer) -> bool:
    """Whether it is the length of a past, or a size that data can bring down to 0."""
    if guards.has_counts(size):
        return guards.is_always_at_most(0, size) and not guards.is_always_at_most(1, size)
    return isinstance(size, Symbol) and size.low == 0


def is_filled(size: Integer, shape: Shape) -> bool:
    """Whether data cannot make `size` 0 without making `shape` empty."""
    counted = list(filter(guards.has_counts, shape))
    size = substitute(size, {step(each - 1): 1 for each in counted})
    if not guards.has_counts(size) or guards.is_always_at_most(1, size):
        return True
    return product(shape) % size == 0 or any(guards.is_always_at_most(each, size) for each in counted)


def readable(source: Node, shape: Shape) -> Node:
    """`source`, for a node of `shape` that reads it at index 0 along any axis that is empty."""
    if all(is_filled(size, shape) for size in shape_of(source)):
        return source
    return nodes.Reserved(source.dtype, shape_of(source), (source,), "copy", len(source.shape) - 1)


def constant(values: Array | Weight) -> Node:
    return nodes.Constant(values.dtype, values.shape, (), values)


def full(shape: Sequence[Integer], value: Any, dtype: DType) -> Node:
    return view(constant(np.array(value, dtype)), shape, ())


def formula(shape: Sequence[Integer], value: Integer) -> Node:
    shape = settle(shape)
    return nodes.Blank(INT64, shape, ()) if is_empty(shape) else nodes.Formula(INT64, shape, (), value)


def apply(operation: str, *operands: Node, dtype: DType | None = None) -> Node:
    if dtype is None:
        dtype = BOOL if operation in COMPARISONS else operands[-1].dtype
    shape = shape_of(operands[0])
    return nodes.Blank(dtype, shape, ()) if is_empty(shape) else nodes.Map(dtype, shape, operands, operation)


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else apply("cast", node, dtype=dtype)


def view(
    source: Node, shape: Sequence[Integer], index: Sequence[Integer], inverse: Index | None = None
) -> Node:
    shape = settle(shape)
    if is_empty(shape):
        return nodes.Blank(source.dtype, shape, ())
    if shape == shape_of(source) and all(
        size == 1 or position == axis(number)
        for number, (size, position) in enumerate(zip(shape, index, strict=True))
    ):
        return source
    return nodes.View(source.dtype, shape, (source,), tuple(index), inverse)


def broadcast(source: Node, shape: Shape) -> Node:
    """Each size of `source` is that of `shape`, or the int 1."""
    return view(source, shape, nodes.broadcast_index(shape_of(source), nodes.axes(len(shape))))


def transpose(source: Node, order: Sequence[int]) -> Node:
    index = [axis(order.index(number)) for number in range(len(order))]
    return view(source, [source.shape[number] for number in order], index, tuple(map(axis, order)))


def reshape_index(old: Shape, new: Shape) -> Index:
    """Where each position of `new` lies in `old`, in row-major order."""
    index: list[Integer] = [0] * len(old)
    old_axes = [number for number, size in enumerate(old) if size != 1]
    new_axes = [number for number, size in enumerate(new) if size != 1]
    while old_axes and new_axes:
        # The shortest runs of axes with equal products keep the formulas small.
        runs = (
            (old_count, new_count)
            for old_count in range(1, len(old_axes) + 1)
            for new_count in range(1, len(new_axes) + 1)
            if product(old[number] for number in old_axes[:old_count])
            == product(new[number] for number in new_axes[:new_count])
        )
        old_count, new_count = next(runs, (len(old_axes), len(new_axes)))
        old_run, old_axes = old_axes[:old_count], old_axes[old_count:]
        new_run, new_axes = new_axes[:new_count], new_axes[new_count:]
        flat = dot(map(axis, new_run), packed_strides(tuple(new[number] for number in new_run)))
        outer: Integer = 0
        for number, stride in zip(
            old_run, packed_strides(tuple(old[number] for number in old_run)), strict=True
        ):
            index[number] = flat // stride - outer * old[number]
            outer = flat // stride
    return tuple(index)


def reshape(source: Node, shape: Sequence[Integer]) -> Node:
    old, new = shape_of(source), settle(shape)
    if is_empty(new):
        return nodes.Blank(source.dtype, new, ())
    return view(source, new, reshape_index(old, new), reshape_index(new, old))


def choose(condition: Integer, if_true: Node, if_false: Node) -> Node:
    if isinstance(condition, int) or is_empty(if_true.shape):
        return if_false if condition == 0 else if_true
    return nodes.Choose(if_true.dtype, shape_of(if_true), (if_true, if_false), condition)


def embed(inner: Node, starts: Sequence[Integer], outer: Node) -> Node:
    """`outer`, but for the block at `starts`, which shows `inner`."""
    if is_empty(inner.shape):
        return outer
    index = []
    inside: Integer = 1
    for number, (start, size, whole) in enumerate(zip(starts, shape_of(inner), shape_of(outer), strict=True)):
        position = axis(number) - start
        is_whole = size == whole and start == 0
        is_inside = 1 if is_whole else lies_inside(position, size)
        index.append(position * is_inside if is_whole or may_be_zero(size) else clamp(position, size))
        inside = inside * is_inside
    return choose(inside, view(readable(inner, shape_of(outer)), shape_of(outer), index), outer)


def resized(source: Node, shape: Shape) -> Node:
    """For sizes that only a run can compare. Past the end of an axis it shows the first element."""
    index = [
        position if guards.is_always_at_most(new, old) else position * step(old - 1 - position)
        for position, new, old in zip(nodes.axes(len(shape)), shape, shape_of(source), strict=True)
    ]
    return view(readable(source, shape), shape, index)


def gather(source: Node, index: Sequence[Integer | Node], shape: Shape) -> Node:
    """`index` has, for each axis of `source`, a formula or an int64 node of `shape`."""
    if is_empty(shape):
        return nodes.Blank(source.dtype, shape, ())
    if is_empty(source.shape):
        raise BoundsError(EMPTY_AXIS)
    looked_up = {number: entry for number, entry in enumerate(index) if isinstance(entry, Node)}
    formulas = tuple(0 if isinstance(entry, Node) else entry for entry in index)
    operands = (readable(source, shape), *looked_up.values())
    return nodes.Gather(source.dtype, shape, operands, formulas, tuple(looked_up))


def update(
    base: Node, value: Node, index: Sequence[Integer], positions: Sequence[Node] = (), limits: Shape = ()
) -> Node:
    if is_empty(value.shape):
        return base
    if is_empty(limits):
        raise BoundsError(EMPTY_AXIS)
    # Should what is read overlap what is written, the compiler needs a node of its own to set aside.
    read = [apply("copy", each) if each is base else each for each in (value, *positions)]
    return nodes.Update(base.dtype, shape_of(base), (base, *read), tuple(index), limits)


def reduce(operation: str, source: Node, reduced: Sequence[int]) -> Node:
    assert not dtypes.is_half(source.dtype), "accumulate in float32"
    shape = shape_of(source)
    result = tuple(1 if number in reduced else size for number, size in enumerate(shape))
    if is_empty(shape):
        return full(result, identity_of(operation, source.dtype), source.dtype)
    reduced = sorted(number for number in reduced if shape[number] != 1)
    if not reduced:
        return apply("copy", source)
    return nodes.Reduce(source.dtype, result, (source,), operation, tuple(reduced))


def matmul(left: Node, right: Node, shape: Shape, widens: bool = False) -> Node:
    """The sums have the type of `left`, or int32 if that is int16 and `widens`. `right` may be narrower."""
    assert not dtypes.is_half(left.dtype), "accumulate in float32"
    dtype = dtypes.INT32 if widens else left.dtype
    if is_empty(shape) or is_empty(left.shape):
        return full(shape, 0, dtype)
    if 1 in (shape_of(left)[-1], shape[-1]):
        left, right = cast(left, dtype), cast(right, dtype)
    if shape_of(left)[-1] == 1:
        return apply("multiply", broadcast(left, shape), broadcast(right, shape))
    if shape[-1] == 1:
        # One column gives a register tile nothing to spread over, while a reduction can use the depth.
        terms = (*shape[:-1], shape_of(left)[-1])
        order = list(range(len(right.shape)))
        row = transpose(right, [*order[:-2], order[-1], order[-2]])
        return reduce(
            "add", apply("multiply", broadcast(left, terms), broadcast(row, terms)), [len(shape) - 1]
        )
    return nodes.Matmul(dtype, shape, (left, right))
