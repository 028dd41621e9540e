"""Sorting. It is always stable, 0 equals -0, and NaN counts as the greatest value."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._base.dtypes import FLOAT64, INT64
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, Shape, with_entry
from inloco._graph import build, nodes
from inloco._graph.sequences import Ranking, Sort
from inloco._operators.definition import operator
from inloco._operators.validation import as_flag
from inloco._operators.views import axis_or_flat
from inloco._tracing.counts import fitted, require_at_most
from inloco._tracing.number import as_size, size_number
from inloco._tracing.operands import as_tensor, one_axis
from inloco._tracing.tensor import Tensor


def _has_short_rows(x: Tensor, axis: int) -> bool:
    """Whether a position is no wider than a key."""
    return x.dtype.itemsize == 8 or guards.is_at_most(x.sizes[axis], 2**31)


def ranking(x: Tensor, axis: int, count: Integer, descending: bool = False) -> Tensor:
    """The positions of the first `count` elements in sorted order."""
    shape = build.settle(with_entry(x.sizes, axis, count))
    if build.is_empty(shape) or x.sizes[axis] == 1:
        return Tensor(build.full(shape, 0, INT64))
    if not _has_short_rows(x, axis):
        x = as_tensor(x, FLOAT64)
    return Tensor(Ranking(INT64, shape, (x.node,), axis, descending))


def _at(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    index: list[Integer | nodes.Node] = list(nodes.axes(x.ndim))
    index[axis] = positions.node
    return Tensor(build.gather(x.node, index, positions.sizes))


@operator
def argsort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that would sort `x`, as int64. Equal elements keep their order; NaN is the greatest."""
    x, axis = axis_or_flat(x, axis)
    return ranking(x, axis, x.sizes[axis], as_flag("descending", descending))


@operator
def sort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in that order."""
    return sorted_within(*axis_or_flat(x, axis), (), as_flag("descending", descending))


def sorted_within(x: Tensor, axis: int, needed: Shape, descending: bool = False) -> Tensor:
    """`sort`, but if a span of ranks is given, the others may hold anything."""
    if build.is_empty(x.sizes) or x.sizes[axis] == 1 or not _has_short_rows(x, axis):
        return _at(x, argsort(x, axis, descending=descending), axis)
    return Tensor(Sort(x.dtype, x.sizes, (x.node,), axis, descending, needed))


@operator
def top_k(x: Tensor, k: Any, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements, the most extreme first, and their positions."""
    axis, count = one_axis(axis, x.ndim), as_size(k)
    if guards.has_counts(x.sizes[axis] - count) and not guards.is_always_at_most(count, x.sizes[axis]):
        require_at_most(count, x.sizes[axis], f"k does not fit axis {axis}")
        found = top_k(x, size_number(guards.least(count, x.sizes[axis])), axis, largest)
        return Tensor(fitted(found[0].node, axis, count)), Tensor(fitted(found[1].node, axis, count))
    if guards.is_less(count, 0) or guards.is_less(x.sizes[axis], count):
        raise ShapeError(
            f"k is {guards.example(count)}, which does not fit axis {axis} of shape {guards.spell(x.sizes)}"
        )
    positions = ranking(x, axis, count, as_flag("largest", largest))
    return _at(x, positions, axis), positions
