"""Pooling regions of interest into bins. The terms have the shape (regions, channels, *bins, *samples)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base import guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build, nodes
from inloco._operators.arithmetic import add, ceil, clip, floor, maximum, round_away
from inloco._operators.definition import Operator
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import from_start
from inloco._operators.logic import where
from inloco._operators.reductions import reduce
from inloco._operators.resizing import index_of
from inloco._operators.sampling import Tap, interpolate
from inloco._operators.validation import has_shape
from inloco._tracing.operands import Operand, as_tensor, widened
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

SAMPLE_AXES = (4, 5)


@dataclass(frozen=True)
class Line:
    """The samples of each bin along one axis."""

    # How many each bin has, and how many terms there are for them.
    count: Tensor
    length: Integer
    taps: list[Tap]
    # Which of the terms take part; True for all.
    is_kept: Tensor | bool


class Grid:
    """The samples of each bin, for a `result` of shape (regions, channels, *bins)."""

    def __init__(self, images: Tensor, result: Sequence[Integer], rows: Line, columns: Line) -> None:
        self.rows, self.columns = rows, columns
        self.shape = build.settle((*result, rows.length, columns.length))
        self.images = by_region(from_start(as_tensor(images, INT64)))
        self.is_kept = rows.is_kept & columns.is_kept
        self.count = rows.count * columns.count

    def terms(self, x: Tensor, taps: Sequence[Sequence[Tap]] = (), combine: Operator = add) -> Tensor:
        taps = taps or (self.rows.taps, self.columns.taps)
        return interpolate(x, (self.images, nodes.axis(1)), taps, self.shape, combine)

    def kept(self, terms: Tensor, filler: Operand) -> Tensor:
        return terms if self.is_kept is True else where(self.is_kept, terms, filler)

    def averages(self, x: Tensor) -> Tensor:
        return reduce("add", self.kept(self.terms(x), 0), SAMPLE_AXES) / self.count

    def greatest_neighbours(self, x: Tensor) -> Tensor:
        """The kept terms must be the first along each axis. A bin that has none gives 0."""
        terms = self.terms(x, combine=maximum)
        if isinstance(self.is_kept, Tensor):
            terms = self.kept(terms, where(~self.is_kept[..., :1, :1], 0, terms[..., :1, :1]))
        return reduce("maximum", terms, SAMPLE_AXES)


def _result_shape(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> Shape:
    if x.ndim != 4 or rois.ndim != 2 or not guards.must_equal(rois.sizes[1], columns):
        raise ShapeError(
            f"it takes shapes (batch, channels, height, width) and (regions, {columns}), "
            f"not {guards.spell(x.sizes)} and {guards.spell(rois.sizes)}"
        )
    return build.settle((rois.sizes[0], x.sizes[1], *bins))


def by_region(values: Tensor) -> Tensor:
    return Tensor(build.reshape(values.node, (values.sizes[0], 1, 1, 1, 1, 1)))


def counting(axis: int, count: Integer, like: Tensor) -> Tensor:
    """The positions along one axis of the terms, in the type of `like`."""
    return iota((count, *[1] * (5 - axis)), 0, like.dtype)


def greatest_count(counts: Tensor, limit: Integer) -> Integer:
    """The greatest count, from 1 to `limit`: a size that depends on data."""
    greatest = reduce("maximum", index_of(counts - 1, limit), None, keepdims=False) + 1
    return current_trace().integers(greatest.node)[0]


def sample_limit(size: Integer) -> Integer:
    """Adaptive samples lie over half a pixel apart, so however large a bin, few of them meet the image."""
    return 2 * size + 8


def linear_taps(place: Tensor, size: Integer, is_inside: Tensor | None = None) -> list[Tap]:
    part = place - floor(place)
    return [
        Tap(index_of(floor(place) + step, size), weight, is_inside)
        for step, weight in enumerate((1 - part, part))
    ]


def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    bins: Sequence[int],
    sampling_ratio: int,
    spatial_scale: float,
    takes_maximum: bool,
    is_half_pixel: bool,
) -> Tensor:
    """The average, or the greatest weighted neighbour, of a grid of bilinear samples in each bin."""
    shape = _result_shape(x, rois, 4, bins)
    if not has_shape(batch_indices, shape[:1]):
        raise ShapeError(
            f"it needs a batch index for each region, not shape {guards.spell(batch_indices.sizes)}"
        )
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, x.dtype))
    source = widened(x)
    corners = as_tensor(rois, source.dtype) * spatial_scale - 0.5 * is_half_pixel
    lines = []
    for axis, size in enumerate(x.sizes[2:]):
        start, end = by_region(corners[:, 1 - axis]), by_region(corners[:, 3 - axis])
        pitch = (end - start if is_half_pixel else maximum(end - start, 1)) / bins[axis]
        start = start + counting(2 + axis, bins[axis], start) * pitch
        count = as_tensor(sampling_ratio, start.dtype) if sampling_ratio else maximum(ceil(pitch), 0)
        limit = sample_limit(size)
        length = sampling_ratio or greatest_count(count, limit)
        sample, spread = counting(4 + axis, length, start), maximum(count, 1)
        if not sampling_ratio:
            skipped = floor((-1 - start) * spread / maximum(pitch, 1)) - 2
            sample = sample + clip(skipped, 0, maximum(count - formula(limit, (), start.dtype), 0))
        place, last = start + (sample + 0.5) * pitch / spread, formula(size - 1, (), start.dtype)
        taps = linear_taps(clip(place, 0, last), size, (place >= -1) & (place <= last + 1))
        lines.append(Line(spread, length, taps, True if sampling_ratio else sample < count))
    grid = Grid(batch_indices, shape, *lines)
    pooled = grid.greatest_neighbours(source) if takes_maximum else grid.averages(source)
    return as_tensor(Tensor(build.reshape(pooled.node, shape)), x.dtype)


def max_roi_pool(x: Tensor, rois: Tensor, bins: Sequence[int], spatial_scale: float) -> Tensor:
    """The greatest pixel of each bin, and 0 for one that holds none. A region starts with its batch index."""
    shape = _result_shape(x, rois, 5, bins)
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, x.dtype))
    corners = round_away(widened(rois) * spatial_scale)
    lines = []
    for axis, size in enumerate(x.sizes[2:]):
        start, end = by_region(corners[:, 2 - axis]), by_region(corners[:, 4 - axis])
        pitch, place = maximum(end - start + 1, 1) / bins[axis], counting(2 + axis, bins[axis], start)
        first, stop = (
            clip(start + bound, 0, formula(size, (), start.dtype))
            for bound in (floor(place * pitch), ceil((place + 1) * pitch))
        )
        length = greatest_count(count := stop - first, size)
        pixel = first + counting(4 + axis, length, start)
        lines.append(Line(count, length, [Tap(index_of(pixel, size), None)], pixel < stop))
    return Tensor(build.reshape(Grid(rois[:, 0], shape, *lines).greatest_neighbours(x).node, shape))
