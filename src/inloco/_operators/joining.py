"""Putting tensors together, and taking them apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from inloco._base import guards
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import Integer, clamp, product, step, total, with_entry
from inloco._graph import build, nodes
from inloco._graph.nodes import Node
from inloco._operators.definition import operator
from inloco._operators.indexing import range_along, sliced
from inloco._operators.views import expand_dims, ravel
from inloco._tracing.counts import fitted, may_equal
from inloco._tracing.number import as_int
from inloco._tracing.operands import Operand, as_tensor, one_axis, type_of
from inloco._tracing.tensor import Tensor

# Up to this many pieces fuse into their reader. More are each written by a launch of their own, and
# like pieces then share one kernel.
_FUSED_PIECES = 4
# But lists of sizes always fuse, so that their values stay known.
_SHAPE_ELEMENTS = 64


@operator
def concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """The arrays end to end along an axis."""
    if not arrays:
        raise ArgumentError("it needs at least one array")
    dtype = type_of(arrays)
    tensors = [as_tensor(each, dtype) for each in arrays]
    if axis is None:
        tensors, axis = [ravel(each) for each in tensors], 0
    first = tensors[0]
    axis = one_axis(axis, first.ndim)
    others = [number for number in range(first.ndim) if number != axis]
    for other in tensors[1:]:
        if other.ndim != first.ndim or not all(
            may_equal(first.sizes[number], other.sizes[number]) for number in others
        ):
            raise ShapeError(
                f"shapes {guards.spell(first.sizes)} and {guards.spell(other.sizes)} differ off axis {axis}"
            )
    for number in others:
        tensors = [Tensor(fitted(each.node, number, first.sizes[number])) for each in tensors]
    shape = build.settle(with_entry(first.sizes, axis, total(each.sizes[axis] for each in tensors)))
    pieces = [each.node for each in tensors if not build.is_empty((*each.sizes, *shape))]
    starts = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))
    position = nodes.axes(len(shape))

    def along(entry: Integer) -> nodes.Index:
        return with_entry(position, axis, entry)

    def chosen(low: int, high: int) -> Node:
        if high - low == 1:
            return build.view(
                pieces[low], shape, along(clamp(position[axis] - starts[low], pieces[low].shape[axis]))
            )
        middle = (low + high) // 2
        return build.choose(step(position[axis] - starts[middle]), chosen(middle, high), chosen(low, middle))

    elements = product(shape)
    is_small = len(pieces) <= _FUSED_PIECES or (isinstance(elements, int) and elements <= _SHAPE_ELEMENTS)
    # A fused piece is read at the nearest index, which an empty one lacks.
    if pieces and is_small and not any(build.may_be_zero(piece.shape[axis]) for piece in pieces):
        return Tensor(chosen(0, len(pieces)))
    result: Node = nodes.Blank(dtype, shape, ())
    for piece, start in zip(pieces, starts, strict=False):
        result = build.update(result, piece, along(position[axis] + start))
    return Tensor(result)


@operator
def stack(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    """Arrays of one shape, side by side along a new axis."""
    dtype = type_of(arrays)
    tensors, axis = [as_tensor(each, dtype) for each in arrays], as_int(axis)
    for first, other in pairwise(tensors):
        if first.ndim != other.ndim or not all(map(may_equal, first.sizes, other.sizes)):
            raise ShapeError(f"shapes {guards.spell(first.sizes)} and {guards.spell(other.sizes)} differ")
    result: Tensor = concatenate([expand_dims(each, axis) for each in tensors], axis)
    return result


@operator
def split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> tuple[Tensor, ...]:
    """`x` cut along an axis into that many equal parts, or before each of the given positions."""
    axis = one_axis(axis, x.ndim)
    if isinstance(indices_or_sections, list | tuple | range) or getattr(indices_or_sections, "ndim", False):
        return tuple(sliced(x, axis, *ends) for ends in pairwise([None, *indices_or_sections, None]))
    count, size = as_int(indices_or_sections), x.sizes[axis]
    if count < 1 or not guards.is_equal(size % count, 0):
        raise ShapeError(
            f"axis {axis} of shape {guards.spell(x.sizes)} does not divide into {count} equal parts"
        )
    part = size // count
    return tuple(range_along(x, axis, part * number, part * (number + 1)) for number in range(count))


def split_into(x: Tensor, axis: int, lengths: Sequence[Integer]) -> list[Tensor]:
    """Views of the given lengths, which must fill the axis."""
    if any(guards.is_less(each, 0) for each in lengths) or not guards.must_equal(
        total(lengths), x.sizes[axis]
    ):
        raise ShapeError(
            f"axis {axis} of shape {guards.spell(x.sizes)} does not split into {guards.spell(lengths)}"
        )
    return [range_along(x, axis, start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]
