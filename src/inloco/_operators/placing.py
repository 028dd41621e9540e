"""Selections and placements by indices in tensors, none of which can be out of range."""

from __future__ import annotations

from inloco._base.dtypes import BOOL, INT64
from inloco._base.symbolic import Integer, Shape, packed_strides, product
from inloco._graph import build
from inloco._operators.arithmetic import clip, minimum, truncate_divide
from inloco._operators.indexing import as_positions, range_along, take_along_axis
from inloco._operators.joining import stack
from inloco._operators.logic import where
from inloco._operators.patterns import counting, filled, positions_along
from inloco._operators.scans import scan
from inloco._operators.scattering import scatter
from inloco._operators.views import ravel
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _number(value: Integer) -> Tensor:
    return Tensor(build.formula((), value))


def clamp_indices(indices: Tensor, size: Tensor | int) -> Tensor:
    """The nearest indices that are in range. Negative ones still count from the end."""
    return clip(as_positions(indices), -size, size - 1)


def mark_indices(indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """True where the position along `axis` is the index. Negative ones count from the end."""
    given = as_positions(indices)
    return where(given < 0, given + _number(shape[axis]), given) == positions_along(shape, axis)


def reverse_prefixes(x: Tensor, lengths: Tensor, axis: int) -> Tensor:
    """Along `axis`, the first `lengths` elements reversed. Too great a length stands for all."""
    lengths, time = minimum(as_positions(lengths), _number(x.sizes[axis])), positions_along(x.sizes, axis)
    return take_along_axis(x, where(time < lengths, lengths - 1 - time, time), axis)


def place(values: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """Zeros of `shape`, but for `values` at their flat `indices`. Those out of range are dropped."""
    size, given = product(shape), as_positions(indices)
    # What is dropped goes to one place past the end.
    places = where((given >= 0) & (given < _number(size)), given, _number(size))
    placed = scatter(filled((size + 1,), 0, values.dtype), [places.node], values)
    return Tensor(build.reshape(range_along(placed, 0, 0, size).node, shape))


def nonzero_coordinates(x: Tensor) -> tuple[Tensor, Tensor]:
    """How many elements are not 0, and a row for each element: first their coordinates, then zeros."""
    mask = ravel(as_tensor(x, BOOL))
    totals = scan("add", as_tensor(mask, INT64), 0)
    flat, coordinates = place(counting(mask.sizes), where(mask, totals - 1, -1), mask.sizes), []
    for stride in map(_number, packed_strides(x.sizes)):
        coordinates.append(truncate_divide(flat, stride))
        flat = flat - coordinates[-1] * stride
    return totals[-1], stack(coordinates, 1)
