"""Operators that read or write at positions which are data."""

from __future__ import annotations

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, Shape, product
from inloco._graph import build
from inloco._models import selecting
from inloco._models.arguments import Converter, checked_axis, scalar, size_numbers
from inloco._operators import reductions
from inloco._operators.arithmetic import clip
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import from_start, take, take_along_axis
from inloco._operators.logic import where
from inloco._operators.placing import reverse_prefixes
from inloco._operators.scattering import gather_nd, scatter_nd
from inloco._operators.views import broadcast_to, expand_dims, moveaxis, ravel
from inloco._tflite.converters.elementwise import check_one_type
from inloco._tflite.converters.layers import check_rank
from inloco._tflite.converters.making import sizes_in
from inloco._tflite.converters.settings import one_size
from inloco._tracing.operands import as_sizes, as_tensor
from inloco._tracing.tensor import Tensor


def _integers(indices: Tensor) -> Tensor:
    if not dtypes.is_integer(indices.dtype):
        raise ModelError(f"its indices must be integers, not {indices.dtype}")
    return indices


def _positions(indices: Tensor) -> Tensor:
    return from_start(_integers(indices))


def _shaped(x: Tensor, *shape: Integer) -> Tensor:
    return Tensor(build.reshape(x.node, shape))


def _check_leading(x: Tensor, sizes: Shape) -> None:
    if x.ndim < len(sizes) or not all(map(guards.must_equal, x.sizes, sizes)):
        raise ShapeError(f"shape {guards.spell(x.sizes)} does not start with {guards.spell(sizes)}")


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis, shared = checked_axis(axis, x.ndim), batch_dims + indices.ndim * (batch_dims < 0)
    if not 0 <= shared <= min(axis, indices.ndim):
        raise ModelError(f"batch_dims is {batch_dims}, for axis {axis} and indices of rank {indices.ndim}")
    if not shared:
        return take(x, _positions(indices), axis)
    _check_leading(x, indices.sizes[:shared])
    before, own, after = x.sizes[:axis], indices.sizes[shared:], x.sizes[axis + 1 :]
    spread = _shaped(
        indices, *indices.sizes[:shared], *[1] * (axis - shared), product(own), *[1] * len(after)
    )
    return _shaped(take_along_axis(x, _positions(spread), axis), *before, *own, *after)


def _scatter(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return scatter_nd(
        Tensor(build.full(sizes_in(shape), 0, updates.dtype)), _positions(indices), updates, "add"
    )


def _sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    check_one_type(values, default)
    places = _positions(indices if indices.ndim == 2 else ravel(indices)[:, None])
    ground = broadcast_to(scalar(default, "the default value"), size_numbers(sizes_in(shape)))
    return scatter_nd(ground, places, broadcast_to(values, places.shape[:1]))


def _by_segments(reduction: str) -> Converter:
    def convert(x: Tensor, segments: Tensor, count: Tensor | None = None) -> Tensor:
        _check_leading(x, _integers(segments).sizes)
        size = one_size(reductions.max(segments) + 1 if count is None else count)
        limits = np.finfo(np.float32) if dtypes.is_float(x.dtype) else np.iinfo(np.int32)
        if x.dtype != limits.dtype:
            raise ModelError(f"its input cannot be {x.dtype}")
        first = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
        (size,) = as_sizes(size_numbers([size]))
        # The unsorted operators drop the elements of a negative segment: they go to a row before the first.
        spare = int(count is not None)
        ground = Tensor(build.full((size + spare, *x.sizes[segments.ndim :]), first, x.dtype))
        places = clip(as_tensor(segments, INT64) + 1, 0) if spare else _positions(segments)
        result: Tensor = scatter_nd(ground, places[..., None], x, reduction)[spare:]
        return result

    return convert


def _update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start that would take the update past an edge is moved back."""
    check_one_type(x, update)
    check_rank(x.ndim, update=update)
    check_rank(1, starts=_integers(starts))
    _check_leading(starts, (x.ndim,))
    if any(map(guards.is_less, x.sizes, update.sizes)):
        raise ShapeError(f"an update of {guards.spell(update.sizes)} exceeds {guards.spell(x.sizes)}")
    if build.is_empty(update.sizes):
        return x
    is_inside = as_tensor(True)
    for axis, (size, length) in enumerate(zip(x.sizes, update.sizes, strict=True)):
        if not guards.is_equal(size, length):
            places = iota([size]) - clip(as_tensor(starts[axis], INT64), 0, formula(size - length))
            nearest = clip(places, 0, formula(length - 1))
            update = take(update, nearest, axis)
            is_inside = is_inside & (places == nearest)[(..., *[None] * (x.ndim - 1 - axis))]
    return where(is_inside, update, x)


def _reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    axes = [checked_axis(each, x.ndim) for each in (batch_dim, seq_dim)]
    x = moveaxis(x, axes, (0, 1))
    check_rank(1, lengths=_integers(lengths))
    _check_leading(x, lengths.sizes)
    ends = expand_dims(lengths, list(range(1, x.ndim)))
    return moveaxis(reverse_prefixes(x, ends, 1), (0, 1), axes)


def _unique(x: Tensor) -> list[Tensor]:
    check_rank(1, input=x)
    return selecting.unique(x, sorted=False)[::2]


CONVERTERS: dict[str, Converter] = {
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": lambda indices, table: take(table, _positions(indices), 0),
    "GATHER": _gather,
    "GATHER_ND": lambda x, indices: gather_nd(x, _positions(indices)),
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SCATTER_ND": _scatter,
    "SEGMENT_SUM": _by_segments("add"),
    "SPARSE_TO_DENSE": _sparse_to_dense,
    "UNIQUE": _unique,
    "UNSORTED_SEGMENT_MAX": _by_segments("max"),
    "UNSORTED_SEGMENT_MIN": _by_segments("min"),
    "UNSORTED_SEGMENT_PROD": _by_segments("mul"),
    "UNSORTED_SEGMENT_SUM": _by_segments("add"),
    "WHERE": lambda x: selecting.non_zero(x).T,
}
MOVING = frozenset({"DYNAMIC_UPDATE_SLICE", "GATHER", "GATHER_ND", "REVERSE_SEQUENCE", "SPARSE_TO_DENSE"})
