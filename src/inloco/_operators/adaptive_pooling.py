"""Pooling to a given size. Window `i` of `n` covers all that overlaps the `i`th of `n` equal parts."""

from __future__ import annotations

from inloco._base import guards
from inloco._base.symbolic import Integer, Shape, ceiling_divide, clamp, step
from inloco._graph import build, nodes
from inloco._operators.formulas import formula
from inloco._operators.pooling import first_maximum, plane_positions
from inloco._operators.reductions import reduce
from inloco._operators.windows import space_of
from inloco._tracing.tensor import Tensor


def _bounds(window: Integer, size: Integer, count: Integer) -> tuple[Integer, Integer]:
    return window * size // count, ceiling_divide((window + 1) * size, count)


def _windows(x: Tensor, counts: Shape) -> tuple[Tensor, Integer]:
    """(batch, channels, *windows, *taps), and whether a tap is real. A short window repeats its first."""
    index, lengths, rank = list(nodes.axes(2)), [], len(counts)
    is_real: Integer = 1
    for number, (size, count) in enumerate(zip(space_of(x), counts, strict=True)):
        window, tap = nodes.axis(2 + number), nodes.axis(2 + rank + number)
        if guards.resolve(size % count) == 0:
            lengths.append(size // count)
            index.append(window * lengths[-1] + tap)
        else:
            start, stop = _bounds(window, size, count)
            is_inside = step(stop - 1 - start - tap)
            lengths.append((size + 2 * count - 2) // count)
            index.append(clamp(start + tap * is_inside, size))
            is_real = is_real * is_inside
    return Tensor(build.view(x.node, (*x.sizes[:2], *counts, *lengths), index)), is_real


def _sums(x: Tensor, counts: Shape) -> Tensor:
    if build.is_empty((*x.sizes, *counts)):
        return Tensor(build.full((*x.sizes[:2], *counts), 0, x.dtype))
    seen, is_real = _windows(x, counts)
    terms = build.choose(is_real, seen.node, build.full(seen.sizes, 0, x.dtype))
    return reduce("add", Tensor(terms), range(x.ndim, seen.ndim), keepdims=False)


def _divided(sums: Tensor, space: Shape) -> Tensor:
    """By the size of each window."""
    if build.is_empty(sums.sizes):
        return sums
    area: Integer = 1
    for window, size, count in zip(nodes.axes(len(space)), space, space_of(sums), strict=True):
        start, stop = _bounds(window, size, count)
        area = area * (stop - start)
    return sums / formula(area, space_of(sums), sums.dtype)


def adaptive_averages(x: Tensor, counts: Shape) -> Tensor:
    return _divided(_sums(x, counts), space_of(x))


def adaptive_averages_gradient(incoming: Tensor, space: Shape) -> Tensor:
    """Overlap is mutual, so the windows that cover a position are its own window among them."""
    return _sums(_divided(incoming, space), space)


def adaptive_maxima(x: Tensor, counts: Shape) -> tuple[Tensor, Tensor]:
    """With their flat positions in the space: that of the first maximum, or of the last NaN."""
    if build.is_empty((*x.sizes, *counts)):
        return _sums(x, counts), _sums(x, counts)
    (seen, _), (positions, _) = (_windows(each, counts) for each in (x, plane_positions(x)))
    peaks = reduce("maximum", seen, range(x.ndim, seen.ndim), keepdims=False)
    return peaks, first_maximum(seen, peaks, positions, takes_last_nan=True)
