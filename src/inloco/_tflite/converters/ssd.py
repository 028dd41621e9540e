"""The custom operator that SSD detectors end in: it decodes boxes, and keeps the best that do not overlap.

Its results have a fixed length and no size depends on data, so a model is not cut at it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from inloco._base import guards
from inloco._base.dtypes import FLOAT32, INT64
from inloco._base.errors import ModelError, ShapeError
from inloco._graph import build
from inloco._operators import reductions
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.formulas import iota
from inloco._operators.functions import exp
from inloco._operators.indexing import take, take_along_axis
from inloco._operators.joining import stack
from inloco._operators.logic import where
from inloco._operators.padding import pad
from inloco._operators.scan_loop import repeat
from inloco._operators.sorting import top_k
from inloco._operators.views import broadcast_to, reshape
from inloco._tflite.converters.layers import check_rank, check_real
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

# The rank of a box that is out of the running, and the lowest of any other. Both are finite for checked runs.
_OUT = float(np.finfo(FLOAT32).min)
_LOWEST = float(np.nextafter(np.float32(_OUT), np.float32(0)))


@dataclass(frozen=True)
class _Options:
    """The defaults are LiteRT's, and give each field its type."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    num_classes: int = 0
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


def _read_options(data: bytes) -> _Options:
    given: dict[str, Any] = {}
    try:
        table = flexbuffers.GetRoot(data).AsMap
        for field in fields(_Options):
            with suppress(KeyError):
                if not (entry := table[field.name]).IsNull:
                    given[field.name] = type(field.default)(entry.AsFloat)  # type: ignore[misc]
    except (struct.error, AssertionError, IndexError, KeyError, OverflowError, TypeError, ValueError):
        raise ModelError("its options are damaged") from None
    options = _Options(**given)
    counts = ["max_detections", "max_classes_per_detection", "num_classes"]
    for name in counts + ["detections_per_class"] * options.use_regular_nms:
        if not 1 <= getattr(options, name) < 1 << 31:
            raise ModelError(f"its option {name} must be a count of 1 or more, not {getattr(options, name)}")
    for name in ("y_scale", "x_scale", "h_scale", "w_scale"):
        if not 0 < abs(getattr(options, name)) < math.inf:
            raise ModelError(f"its option {name} cannot be {getattr(options, name)}")
    if not 0 < options.nms_iou_threshold <= 1:
        raise ModelError(f"its nms_iou_threshold must be above 0 and at most 1: {options.nms_iou_threshold}")
    return options


def _decoded(encodings: Tensor, anchors: Tensor, options: _Options) -> list[Tensor]:
    """Top, bottom, left and right, from centres and sizes that are relative to the anchors'."""
    edges = []
    for axis, scales in enumerate([(options.y_scale, options.h_scale), (options.x_scale, options.w_scale)]):
        size = anchors[:, axis + 2]
        centre = encodings[:, axis] / scales[0] * size + anchors[:, axis]
        half = 0.5 * exp(encodings[:, axis + 2] / scales[1]) * size
        edges += [centre - half, centre + half]
    return edges


def _intersection_over_union(one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
    """Of boxes that are given by a low, a high, a low and a high edge. It is 0 if they do not meet."""
    own_area, other_area = ((box[1] - box[0]) * (box[3] - box[2]) for box in (one, other))
    height, width = (minimum(one[at + 1], other[at + 1]) - maximum(one[at], other[at]) for at in (0, 2))
    shared = height * width
    union = own_area + other_area - shared
    meets = (height > 0) & (width > 0) & (own_area > 0) & (other_area > 0) & (union > 0)
    return where(meets, shared, 0) / where(meets, union, 1)


def _select(
    edges: list[Tensor], scores: Tensor, steps: int, per_class: int, options: _Options
) -> list[Tensor]:
    """For each step: the class and the box that it takes, and whether any was left.

    `scores` has a row for each class. A box suppresses others only within its class, so a step reads one row.
    Of equal scores, the first class wins, and then the first box.
    """
    classes, places = (iota([size]) for size in scores.sizes)

    def ranks(alive: Tensor, scores: Tensor) -> Tensor:
        return where(alive, maximum(scores, _LOWEST), _OUT)

    def step(alive: Tensor, best: Tensor, room: Tensor) -> list[Tensor]:
        label = reductions.argmax(best)
        row, own = take(alive, label, 0), take(scores, label, 0)
        place = reductions.argmax(ranks(row, own))
        overlap = _intersection_over_union([take(each, place) for each in edges], edges)
        row = row & (places != place) & ~(overlap > options.nms_iou_threshold) & (take(room, label) > 1)
        is_taken = classes == label
        return [
            where(is_taken[:, None], row, alive),
            where(is_taken, reductions.max(ranks(row, own)), best),
            where(is_taken, room - 1, room),
            label,
            place,
            reductions.max(best) > _OUT,
        ]

    alive = scores >= options.nms_score_threshold
    states = [
        alive,
        reductions.max(ranks(alive, scores), 1),
        Tensor(build.full(classes.sizes, per_class, INT64)),
    ]
    return repeat(steps, step, states, (), [1, 1, 1])[3:]


def post_process(
    encodings: Tensor, scores: Tensor, anchors: Tensor, *, custom_options: bytes
) -> list[Tensor]:
    """Boxes, classes and scores, the best first and followed by zeros, and how many boxes were found."""
    options = _read_options(custom_options)
    check_rank(3, encodings=encodings, scores=scores)
    check_rank(2, anchors=anchors)
    check_real(encodings, scores, anchors)
    count, columns = guards.specialise(anchors.sizes[0]), guards.specialise(scores.sizes[2])
    if (
        not count
        or not all(map(guards.must_equal, (*encodings.sizes[:2], *scores.sizes[:2]), (1, count) * 2))
        or not guards.must_equal(anchors.sizes[1], 4)
        or guards.is_less(encodings.sizes[2], 4)
    ):
        raise ShapeError(
            f"boxes {guards.spell(encodings.sizes)} and scores {guards.spell(scores.sizes)} "
            f"are not those of one image for anchors {guards.spell(anchors.sizes)}"
        )
    # The first column may be the background's.
    if columns - options.num_classes not in (0, 1):
        raise ShapeError(f"{columns} scores for each box do not fit {options.num_classes} classes")
    edges, scores = _decoded(encodings[0], anchors, options), scores[0, :, -options.num_classes :]
    most, width = options.max_detections, options.max_classes_per_detection
    if options.use_regular_nms:
        steps = min(most, count * options.num_classes)
        labels, places, is_found = _select(edges, scores.T, steps, options.detections_per_class, options)
        labels, slots = labels[:, None], 1
        values = take_along_axis(take(scores, places, 0), labels)
    else:
        steps = min(most, count)
        _, places, is_found = _select(edges, reductions.max(scores, 1)[None], steps, most, options)
        (values, labels), slots = top_k(take(scores, places, 0), min(width, options.num_classes)), width

    def listed(x: Tensor) -> Tensor:
        """From (steps, classes of a box, *rest) to (1, most * width, *rest)."""
        x = where(reshape(is_found, (steps, *[1] * (x.ndim - 1))), as_tensor(x, FLOAT32), 0)
        x = reshape(pad(x, {1: (0, slots - x.shape[1])}), (1, steps * slots, *x.shape[2:]))
        return pad(x, {1: (0, most * width - steps * slots)})

    corners = stack([take(edges[at], places) for at in (0, 2, 1, 3)], 1)
    boxes = broadcast_to(corners[:, None], (*labels.shape, 4))
    return [*map(listed, (boxes, labels, values)), as_tensor(reductions.sum(is_found), FLOAT32)[None]]
