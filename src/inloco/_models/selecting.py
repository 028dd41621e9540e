"""A model's operators whose results have a size that depends on data.

Where that size cannot be a count, asking for it cuts the model, and the converter then runs a second time
with its value as a symbol. Costly work that is needed on both sides is marked by `_once`.
"""

from __future__ import annotations

from inloco._base import guards
from inloco._base.dtypes import FLOAT32, FLOAT64, INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._graph import build, nodes
from inloco._graph.sequences import Suppression
from inloco._models.arguments import checked_axis, chosen, integers, scalar
from inloco._models.counts import counted
from inloco._operators import reductions
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.formulas import iota
from inloco._operators.indexing import range_along, take
from inloco._operators.joining import stack
from inloco._operators.logic import isnan
from inloco._operators.placing import placed, unravel
from inloco._operators.selecting import Runs, compressed, coordinates
from inloco._operators.sorting import argsort
from inloco._operators.validation import has_shape
from inloco._operators.views import ravel
from inloco._tracing.operands import as_tensor
from inloco._tracing.selections import select
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace


def _once(x: Tensor) -> Tensor:
    return Tensor(current_trace().carried(x.node))


def non_zero(x: Tensor) -> Tensor:
    found = coordinates(x, counted)
    result: Tensor = stack(found) if x.ndim else Tensor(nodes.Blank(INT64, (0, *found[0].sizes), ()))
    return result


def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ModelError(f"its condition must have one axis, not {condition.ndim}")
    x, axis = (ravel(x), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    if guards.is_less(x.sizes[axis], condition.sizes[0]):
        condition = range_along(condition, 0, 0, x.sizes[axis])
    return compressed(x, condition, axis, counted)


def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    x, axis = (ravel(x), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    runs = Runs(x, axis, True, counted)
    firsts, numbers, lengths = runs.firsts(), runs.numbers(), runs.lengths()
    if not sorted:
        by_appearance, (count,) = argsort(firsts), firsts.sizes
        firsts, lengths = take(firsts, by_appearance), take(lengths, by_appearance)
        numbers = take(placed(iota([count]), by_appearance, count), numbers)
    return [take(x, firsts, axis), firsts, numbers, lengths]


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
    count = counted(reductions.max(reductions.sum(is_candidate, -1)).node, scores.sizes[2])
    if (steps := guards.least(steps, count)) == 0:
        return nothing
    boxes, scores = (each if each.dtype == FLOAT64 else as_tensor(each, FLOAT32) for each in (boxes, scores))
    edges = [edge for pair in _extents(boxes, is_centred) for edge in pair]
    threshold = as_tensor(0 if overlap is None else overlap, boxes.dtype)
    operands = (scores, is_candidate, *edges, threshold)
    shape = build.settle((*scores.sizes[:2], steps))
    taken = _once(Tensor(Suppression(INT64, shape, tuple(each.node for each in operands), is_inclusive)))
    found = Tensor(select((taken >= 0).node, counted).positions)
    result: Tensor = stack([*unravel(found, taken.sizes)[:2], take(taken, found)], 1)
    return result
