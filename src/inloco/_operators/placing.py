"""What several model formats do with tensors of positions."""

from __future__ import annotations

from inloco._base.symbolic import Integer, Shape, packed_strides
from inloco._graph import build
from inloco._operators.arithmetic import truncate_divide
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import as_positions, take_along_axis
from inloco._operators.logic import where
from inloco._operators.scattering import scatter
from inloco._tracing.tensor import Tensor


def one_hot(indices: Tensor, depth: Integer, axis: int, counts_from_end: bool) -> Tensor:
    """Along `axis`, where `indices` has size 1: `depth` flags, of which the one at the index is true."""
    given, shape = as_positions(indices), list(indices.sizes)
    shape[axis] = depth
    return (where(given < 0, given + formula(depth), given) if counts_from_end else given) == iota(
        shape, axis
    )


def reverse_prefixes(x: Tensor, lengths: Tensor, axis: int) -> Tensor:
    """Along `axis`, the first `lengths` elements reversed. The run fails on a length beyond the axis."""
    time = iota(x.sizes, axis)
    return take_along_axis(x, where(time < lengths, lengths - 1 - time, time), axis)


def placed(values: Tensor, places: Tensor, size: Integer, reduction: str = "none") -> Tensor:
    """A vector of zeros, but for `values` at their `places`."""
    return scatter(Tensor(build.full([size], 0, values.dtype)), [places.node], values, reduction)


def unravel(flat: Tensor, shape: Shape) -> list[Tensor]:
    """The coordinates of row-major positions in `shape`."""
    coordinates = []
    for stride in map(formula, packed_strides(shape)[:-1]):
        coordinates.append(truncate_divide(flat, stride))
        flat = flat - coordinates[-1] * stride
    return [*coordinates, flat]
