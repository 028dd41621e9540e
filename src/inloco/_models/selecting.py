"""Operators whose results have a size that depends on data.

Where that size cannot be a count, asking for it cuts the model, and the converter then runs a second time
with its value as a symbol. Costly work that is needed on both sides is marked by `_once`.
"""

from __future__ import annotations

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, product, step
from inloco._graph import build, nodes
from inloco._graph.sequences import Suppression
from inloco._models.arguments import checked_axis, chosen, integers, scalar
from inloco._models.counts import counted
from inloco._operators import reductions
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import range_along, take
from inloco._operators.joining import concatenate, stack
from inloco._operators.logic import isnan, where
from inloco._operators.placing import placed, unravel
from inloco._operators.scan_loop import repeat
from inloco._operators.scans import cumsum
from inloco._operators.sorting import argsort
from inloco._operators.validation import has_shape
from inloco._operators.views import moveaxis, ravel
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace


def _once(x: Tensor) -> Tensor:
    return Tensor(current_trace().carried(x.node))


def _unless_none(count: Integer, x: Tensor) -> Tensor:
    """With an empty last axis if the count is 0, so that no work is done on it then."""
    return range_along(x, x.ndim - 1, 0, x.sizes[-1] * step(count - 1))


def _selected(x: Tensor) -> Tensor:
    """The flat positions of what is not zero. All that one mask selects gets the same count."""
    trace = current_trace()
    if x.node in trace.selections:
        return Tensor(trace.selections[x.node])
    positions = _true_positions(_once(ravel(as_tensor(x, BOOL))))
    if guards.has_counts(positions.sizes[0]):
        trace.selections[x.node] = positions.node
    return positions


def _true_positions(mask: Tensor, low: int = 0) -> Tensor:
    """Those of a mask with one axis, in order. There are at least `low`."""
    count = 0 if build.is_empty(mask.sizes) else counted(reductions.sum(mask), mask.sizes[0], low)
    if count == 0:
        return iota([0])
    mask = _unless_none(count, mask)
    # All the other positions go to one place past the end.
    places = where(mask, cumsum(mask) - 1, formula(count))
    return range_along(placed(iota([mask.sizes[0]]), places, count + 1), 0, 0, count)


def non_zero(x: Tensor) -> Tensor:
    flat = _selected(x)
    if not x.ndim:
        return Tensor(nodes.Blank(INT64, (0, *flat.sizes), ()))
    result: Tensor = stack(unravel(flat, x.sizes))
    return result


def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ModelError(f"its condition must have one axis, not {condition.ndim}")
    x, axis = (ravel(x), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    if guards.is_less(x.sizes[axis], condition.sizes[0]):
        condition = range_along(condition, 0, 0, x.sizes[axis])
    return take(x, _selected(condition), axis)


def _row_order(rows: Tensor) -> Tensor:
    """Sorts by each column in turn, from the last. Sorting is stable, so the first decides in the end."""
    count, columns = rows.sizes
    if columns == 1:
        return argsort(rows[:, 0])

    def by_column(order: Tensor, column: Tensor) -> list[Tensor]:
        return [take(order, argsort(take(column, order)))]

    return repeat(columns, by_column, [iota([count])], [(rows.T, -1)])[0]


def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    x, axis = (ravel(x), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    size, width = x.sizes[axis], product(x.sizes[:axis] + x.sizes[axis + 1 :])
    if size == 0:
        return [x, *[iota([0])] * 3]
    rows = Tensor(build.reshape(moveaxis(x, axis, 0).node, (size, width)))
    order = _once(_row_order(rows))
    here, before = (take(rows, take(order, maximum(iota([size]) - back, 0)), 0) for back in (0, 1))
    differs = here != before
    if dtypes.is_float(x.dtype):
        differs = differs & ~(isnan(here) & isnan(before))
    is_new = _once(reductions.any(differs, 1) | (iota([size]) == 0))
    starts = _true_positions(is_new, low=1)
    (count,) = starts.sizes
    ends = concatenate([range_along(starts, 0, 1, count), formula(size)[None]])
    firsts, counts, groups = take(order, starts), ends - starts, cumsum(is_new) - 1
    if not sorted:
        by_appearance = argsort(firsts)
        firsts, counts = take(firsts, by_appearance), take(counts, by_appearance)
        groups = take(placed(iota([count]), by_appearance, count), groups)
    return [take(x, firsts, axis), firsts, placed(groups, order, size), counts]


def _extents(boxes: Tensor, is_centred: bool) -> list[tuple[Tensor, Tensor]]:
    """The low and the high edge along each of the two axes."""
    pairs = [(boxes[..., axis], boxes[..., axis + 2]) for axis in (0, 1)]
    if is_centred:
        return [(centre - size / 2, centre + size / 2) for centre, size in pairs]
    return [(minimum(one, other), maximum(one, other)) for one, other in pairs]


def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int,
    is_inclusive: bool = False,
) -> Tensor:
    """With `is_inclusive`, an overlap that equals the threshold suppresses a box too."""
    is_centred = chosen("center_point_box", center_point_box, {0: False, 1: True})
    if scores.ndim != 3 or not has_shape(boxes, (*scores.sizes[::2], 4)):
        raise ShapeError(
            f"boxes {guards.spell(boxes.sizes)} do not fit scores of shape {guards.spell(scores.sizes)}"
        )
    most, overlap, least = (
        None if each is None or build.is_empty(each.sizes) else scalar(each, name)
        for each, name in (
            (most, "the number of boxes"),
            (overlap, "iou_threshold"),
            (least, "score_threshold"),
        )
    )
    nothing = Tensor(nodes.Blank(INT64, (0, 3), ()))
    if most is None or build.is_empty(scores.sizes):
        return nothing
    (steps,) = integers(most)
    if guards.is_at_most(steps, 0):
        return nothing
    is_candidate = ~isnan(scores) if least is None else scores > least
    # No class keeps more boxes than the most candidates that one has, which are usually few.
    count = counted(reductions.max(reductions.sum(is_candidate, -1)), scores.sizes[2])
    if (steps := guards.least(steps, count)) == 0:
        return nothing
    boxes, scores = (each if each.dtype == FLOAT64 else as_tensor(each, FLOAT32) for each in (boxes, scores))
    edges = [edge for pair in _extents(boxes, is_centred) for edge in pair]
    threshold = as_tensor(0 if overlap is None else overlap, boxes.dtype)
    operands = (scores, is_candidate, *edges, threshold)
    shape = build.settle((*scores.sizes[:2], steps))
    taken = _once(Tensor(Suppression(INT64, shape, tuple(each.node for each in operands), is_inclusive)))
    found = _true_positions(ravel(taken >= 0))
    result: Tensor = stack([*unravel(found, taken.sizes)[:2], take(taken, found)], 1)
    return result
