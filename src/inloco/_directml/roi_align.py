"""Regions that may be empty or mirrored, resampled into bins; and the gradients of that.

Unlike ONNX's RoiAlign, a maximum is one of interpolated samples. The terms have the shape
(regions, channels, *bins, *samples), and a region is (left, top, right, bottom).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64
from inloco._graph import build, nodes
from inloco._operators.arithmetic import absolute, ceil, clip, floor, maximum
from inloco._operators.formulas import flat_positions
from inloco._operators.joining import stack
from inloco._operators.logic import isnan, where
from inloco._operators.reductions import reduce
from inloco._operators.regions import (
    SAMPLE_AXES,
    Grid,
    Line,
    by_region,
    counting,
    greatest_count,
    linear_taps,
    sample_limit,
)
from inloco._operators.resizing import index_of, weighted
from inloco._operators.sampling import Tap
from inloco._operators.scattering import scatter
from inloco._tracing.operands import as_tensor, stretch
from inloco._tracing.tensor import Tensor

# Up to so many samples, masking the spare ones is cheaper than asking the data how many are needed.
_FEW_SAMPLES = 2


@dataclass(frozen=True)
class Sampling:
    """A bin takes a sample for each pixel that it spans along an axis, but from `fewest` to `most`."""

    takes_maximum: bool
    is_linear: bool
    # Of the height, then of the width.
    scales: tuple[float, float]
    input_offset: float
    output_offset: float
    fewest: int
    most: int
    aligns_corners: bool
    outside: float = 0.0


@dataclass(frozen=True)
class _Line(Line):
    """Samples outside the image are not kept."""

    # How far each lies from the region's start to its end.
    fraction: Tensor
    # The taps of the derivative with respect to the position.
    slopes: list[Tap]


def _line(rois: Tensor, axis: int, size: int, bins: int, sampling: Sampling) -> _Line:
    start, end = (by_region(rois[:, column - axis]) * sampling.scales[axis] for column in (1, 3))
    extent, origin = end - start, start - sampling.input_offset
    wanted = ceil(absolute(extent) / bins)
    count = where(isnan(wanted), sampling.fewest, clip(wanted, sampling.fewest, sampling.most))
    first = counting(2 + axis, bins, start) * count - sampling.output_offset
    intervals = count * bins
    if sampling.aligns_corners:
        # A lone sample is at the centre.
        first, intervals = where(intervals == 1, 0.5, first), maximum(intervals - 1, 1)
    limit = min(sampling.most, max(sampling.fewest, guards.specialise(sample_limit(size))))
    length = limit if limit <= max(sampling.fewest, _FEW_SAMPLES) else greatest_count(count, limit)
    sample = counting(4 + axis, length, start)
    if limit < sampling.most:
        entry = floor((where(extent < 0, size, -1) - origin) * intervals / extent - first) - 2
        sample = sample + where(count > limit, clip(entry, 0, count - limit), 0)
    place = origin + (first + sample) * extent / intervals
    # As in ONNX, a sample within one pixel of the image reads its edge.
    is_inside = (sample < count) & (place >= -1) & (place <= size)
    clipped = where(is_inside, clip(place, 0, size - 1), 0)
    taps, slopes = [Tap(index_of(ceil(clipped - 0.5), size), None)], []
    if sampling.is_linear:
        taps, moves = linear_taps(clipped, size), as_tensor(place >= 0, place.dtype)
        slopes = [Tap(taps[0].position, -moves), Tap(taps[1].position, moves)]
    return _Line(count, length, taps, is_inside, (first + sample) / intervals, slopes)


class _Grid(Grid):
    rows: _Line
    columns: _Line

    def __init__(
        self, space: Sequence[int], rois: Tensor, images: Tensor, result: Sequence[int], sampling: Sampling
    ) -> None:
        super().__init__(
            images, result, *(_line(rois, at, space[at], result[2 + at], sampling) for at in (0, 1))
        )

    def missing(self) -> Tensor:
        """How many of each bin's samples lie outside the image."""
        rows, columns = (
            reduce("add", as_tensor(line.is_kept, self.count.dtype), SAMPLE_AXES)
            for line in (self.rows, self.columns)
        )
        return self.count - rows * columns

    def peaks(self, x: Tensor, outside: float) -> tuple[Tensor, Tensor]:
        """The samples, and the greatest of each bin."""
        values = self.kept(self.terms(x), -math.inf)
        greatest = reduce("maximum", values, SAMPLE_AXES)
        return values, where(self.missing() > 0, maximum(greatest, outside), greatest)


def sample_regions(
    x: Tensor, rois: Tensor, images: Tensor, result: Sequence[int], sampling: Sampling
) -> Tensor:
    """`x` has fixed sizes, and `result` is the shape (regions, channels, *bins)."""
    grid = _Grid(x.shape[2:], rois, images, result, sampling)
    if sampling.takes_maximum:
        _, pooled = grid.peaks(x, sampling.outside)
    else:
        pooled = grid.averages(x)
        if sampling.outside != 0:
            missing = grid.missing()
            pooled = pooled + where(missing > 0, missing / grid.count * sampling.outside, 0)
    return Tensor(build.reshape(pooled.node, result))


class RegionGradients:
    """The gradients of `sample_regions`. Only a maximum, or the regions' gradient, needs `x`."""

    def __init__(
        self,
        x: Tensor | None,
        shape: Sequence[int],
        incoming: Tensor,
        rois: Tensor,
        images: Tensor,
        sampling: Sampling,
    ) -> None:
        self._shape, self._scales = shape, sampling.scales
        self._grid = grid = _Grid(shape[2:], rois, images, incoming.shape, sampling)
        incoming = Tensor(build.reshape(incoming.node, (*incoming.sizes, 1, 1)))
        if sampling.takes_maximum:
            assert x is not None
            values, peaks = grid.peaks(x, sampling.outside)
            order, nowhere = flat_positions(values.sizes, SAMPLE_AXES), dtypes.integer_range(INT64)[1]
            winners = where(grid.is_kept & ((values == peaks) | isnan(values)), order, nowhere)
            self._shares = where(order == reduce("minimum", winners, SAMPLE_AXES), incoming, 0)
        else:
            self._shares = grid.kept(incoming / grid.count, 0)

    def of_image(self) -> Tensor:
        grid = self._grid
        sums = Tensor(build.full(self._shape, 0, self._shares.dtype))
        for row, column in itertools.product(grid.rows.taps, grid.columns.taps):
            terms = self._shares
            if row.weight is not None and column.weight is not None:
                terms = terms * row.weight * column.weight
            image, *pixel = (
                stretch(each, grid.shape) for each in (grid.images, row.position, column.position)
            )
            sums = scatter(sums, [image, nodes.axis(1), *pixel], Tensor(stretch(terms, grid.shape)), "add")
        return sums

    def of_regions(self, x: Tensor) -> Tensor:
        grid, rows, columns = self._grid, self._grid.rows, self._grid.columns
        if not rows.slopes:
            return Tensor(build.full((grid.shape[0], 4), 0, x.dtype))
        pulls = [
            (
                reduce("add", weighted(grid.kept(grid.terms(x, taps), 0), self._shares), 1) * scale,
                line.fraction,
            )
            for taps, line, scale in (
                ((rows.taps, columns.slopes), columns, self._scales[1]),
                ((rows.slopes, columns.taps), rows, self._scales[0]),
            )
        ]
        sides = [pull * (1 - part) for pull, part in pulls] + [pull * part for pull, part in pulls]
        result: Tensor = stack([reduce("add", each, range(1, 6), keepdims=False) for each in sides], 1)
        return result
