"""Pooling regions of interest into bins. The terms have the shape (regions, channels, *bins, *samples)."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build, nodes
from inloco._operators.arithmetic import add, ceil, clip, floor, maximum, round_away
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import from_start
from inloco._operators.logic import where
from inloco._operators.reductions import reduce
from inloco._operators.sampling import Tap, index_of, interpolate
from inloco._operators.validation import has_shape
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

_SAMPLE_AXES = (4, 5)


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
    return iota((count, *[1] * (5 - axis)), 0, like.dtype)


def image_indices(indices: Tensor) -> Tensor:
    return by_region(from_start(as_tensor(indices, INT64)))


def greatest_count(counts: Tensor, limit: Integer) -> Integer:
    """The greatest count, from 1 to `limit`: a size that depends on data."""
    greatest = reduce("maximum", index_of(counts - 1, limit), None, keepdims=False) + 1
    return current_trace().integers(greatest.node)[0]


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
    source = as_tensor(x, dtypes.widened(x.dtype))
    corners = as_tensor(rois, source.dtype) * spatial_scale - 0.5 * is_half_pixel
    taps, samples, counts, masks = [], [], [], []
    for axis, size in enumerate(x.sizes[2:]):
        start, end = by_region(corners[:, 1 - axis]), by_region(corners[:, 3 - axis])
        pitch = (end - start if is_half_pixel else maximum(end - start, 1)) / bins[axis]
        start = start + counting(2 + axis, bins[axis], start) * pitch
        count = as_tensor(sampling_ratio, start.dtype) if sampling_ratio else maximum(ceil(pitch), 0)
        # Adaptive samples lie over half a pixel apart, so however large a bin, few of them meet the image.
        limit = 2 * size + 8
        samples.append(sampling_ratio or greatest_count(count, limit))
        sample, spread = counting(4 + axis, samples[-1], start), maximum(count, 1)
        if not sampling_ratio:
            skipped = floor((-1 - start) * spread / maximum(pitch, 1)) - 2
            sample = sample + clip(skipped, 0, maximum(count - formula(limit, (), start.dtype), 0))
            masks.append(sample < count)
        place, last = start + (sample + 0.5) * pitch / spread, formula(size - 1, (), start.dtype)
        is_inside, place = (place >= -1) & (place <= last + 1), clip(place, 0, last)
        part = place - floor(place)
        taps.append(
            [
                Tap(index_of(floor(place) + step, size), weight, is_inside)
                for step, weight in enumerate((1 - part, part))
            ]
        )
        counts.append(spread)
    leading = image_indices(batch_indices), nodes.axis(1)
    terms = interpolate(
        source, leading, taps, build.settle((*shape, *samples)), maximum if takes_maximum else add
    )
    if takes_maximum:
        return as_tensor(_greatest(terms, masks), x.dtype)
    sums = reduce("add", where(masks[0] & masks[1], terms, 0) if masks else terms, _SAMPLE_AXES)
    return as_tensor(Tensor(build.reshape((sums / (counts[0] * counts[1])).node, shape)), x.dtype)


def _greatest(terms: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """The maximum of the samples that the masks keep, which are the first along each axis; 0 of none."""
    if masks:
        is_empty = ~(masks[0][..., :1, :1] & masks[1][..., :1, :1])
        filler = where(is_empty, 0, terms[..., :1, :1])
        terms = where(masks[0] & masks[1], terms, filler)
    return reduce("maximum", terms, _SAMPLE_AXES, keepdims=False)


def max_roi_pool(x: Tensor, rois: Tensor, bins: Sequence[int], spatial_scale: float) -> Tensor:
    """The greatest pixel of each bin, and 0 for one that holds none. A region starts with its batch index."""
    shape = _result_shape(x, rois, 5, bins)
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, x.dtype))
    corners = round_away(as_tensor(rois, dtypes.widened(rois.dtype)) * spatial_scale)
    taps, samples, masks = [], [], []
    for axis, size in enumerate(x.sizes[2:]):
        start, end = by_region(corners[:, 2 - axis]), by_region(corners[:, 4 - axis])
        pitch, place = maximum(end - start + 1, 1) / bins[axis], counting(2 + axis, bins[axis], start)
        first, stop = (
            clip(start + bound, 0, formula(size, (), start.dtype))
            for bound in (floor(place * pitch), ceil((place + 1) * pitch))
        )
        samples.append(greatest_count(stop - first, size))
        pixel = first + counting(4 + axis, samples[-1], start)
        taps.append([Tap(index_of(pixel, size), None)])
        masks.append(pixel < stop)
    terms = interpolate(x, (image_indices(rois[:, 0]), nodes.axis(1)), taps, build.settle((*shape, *samples)))
    return _greatest(terms, masks)
