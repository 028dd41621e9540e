"""Pooling: a reduction over a view of the windows, which are never stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError, DTypeError
from inloco._base.symbolic import Integer, ceiling_divide, dot, is_nonnegative, packed_strides, product
from inloco._graph import build, nodes
from inloco._graph.elements import identity_of
from inloco._operators.arithmetic import absolute, maximum, minimum, power, sqrt
from inloco._operators.definition import float_operator, operator
from inloco._operators.formulas import formula
from inloco._operators.logic import isnan, where
from inloco._operators.reductions import reduce
from inloco._operators.validation import as_flag
from inloco._operators.windows import WindowAxis, space_of, window_axes, windows
from inloco._tracing.operands import as_tensor, widened
from inloco._tracing.tensor import Tensor

# A window with more taps is taken one axis at a time, as no tile could hold it with its neighbours.
_WHOLE_WINDOW = 2048
# The search for a maximum's position shares no work between windows, so it gains by that much sooner.
_WHOLE_SEARCH = 16


def _separated(geometry: Sequence[WindowAxis], most_taps: int) -> list[Sequence[WindowAxis]]:
    """Windows that together make up the given ones, along the last axis first."""
    lengths = [each.length for each in geometry]
    if math.prod(lengths) <= max(most_taps, *lengths):
        return [geometry]

    def unchanged(size: Integer) -> WindowAxis:
        return WindowAxis(size, size, 1, 1, 1, 0, 0)

    return [
        [
            *(unchanged(each.size) for each in geometry[:number]),
            geometry[number],
            *(unchanged(each.count) for each in geometry[number + 1 :]),
        ]
        for number in reversed(range(len(geometry)))
    ]


def _over_taps(operation: str, seen: Tensor, keepdims: bool = False) -> Tensor:
    return reduce(operation, seen, list(range(seen.ndim // 2 + 1, seen.ndim)), keepdims)


def _ends_by_its_pad(slide: WindowAxis) -> bool:
    """For a symbolic size only the pad can be bounded, and no window starts beyond it."""
    return slide.dilation == 1 and not isinstance(slide.overhang, int)


def _windows_for_maximum(x: Tensor, geometry: Sequence[WindowAxis], operation: str = "maximum") -> Tensor:
    if x.dtype == dtypes.BOOL:
        raise DTypeError("it takes numbers, not bool")
    # A window without gaps that leaves the input holds its edge, so repeating that changes no maximum.
    # It spares a selection, and a constant Inf, which would make checks downstream dearer.
    holds_edge = not build.is_empty(x.sizes) and all(
        is_nonnegative(each.length - 1 - pad) if each.dilation == 1 else is_nonnegative(-pad)
        for each in geometry
        for pad in (each.before, each.after if _ends_by_its_pad(each) else each.overhang)
    )
    return windows(x, geometry, None if holds_edge else identity_of(operation, x.dtype))


@operator
def max_pool(
    x: Tensor,
    kernel_shape: Any,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    ceil_mode: bool = False,
    auto_pad: str = "NOTSET",
) -> Tensor:
    """The greatest element of each window of (batch, channels, *space). Strides are 1 unless given."""
    geometry = window_axes(space_of(x), kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return maxima(x, geometry)


def maxima(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    for part in _separated(geometry, _WHOLE_WINDOW):
        x = _over_taps("maximum", _windows_for_maximum(x, part))
    return x


def window_sums(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    for part in _separated(geometry, _WHOLE_WINDOW):
        x = _over_taps("add", windows(x, part, 0))
    return x


def places_of_maxima(
    x: Tensor, peaks: Tensor, geometry: Sequence[WindowAxis], takes_last_nan: bool = False
) -> Tensor:
    """Where in its flattened plane the first maximum of each window lies, in the type of `plane_positions`.

    A window that is all padding gives the greatest integer.
    """
    first, parts = plane_positions(x), _separated(geometry, _WHOLE_SEARCH)
    for part in parts:
        seen, x = _windows_for_maximum(x, part), peaks if part is parts[-1] else maxima(x, part)
        first = first_maximum(seen, x, _windows_for_maximum(first, part, "minimum"), takes_last_nan)
    return first


def plane_positions(x: Tensor) -> Tensor:
    """Each element's flat position in the space, as int32 if that holds them."""
    space = space_of(x)
    dtype = dtypes.INT32 if guards.is_less(product(space), (1 << 31) - 1) else dtypes.INT64
    return formula(dot(nodes.axes(x.ndim)[2:], packed_strides(space)), x.sizes, dtype)


def first_maximum(seen: Tensor, peaks: Tensor, positions: Tensor, takes_last_nan: bool) -> Tensor:
    """For each window of `seen`, the least of the `positions` that hold its peak. A NaN counts as one."""
    spread = Tensor(build.view(peaks.node, seen.sizes, nodes.axes(peaks.ndim)))
    others = where(seen == spread, positions, dtypes.integer_range(positions.dtype)[1])
    # Inverted, the last position is the least.
    first = _over_taps("minimum", where(isnan(seen), ~positions if takes_last_nan else positions, others))
    return maximum(first, ~first) if takes_last_nan else first


def positions_of_maxima(
    x: Tensor, peaks: Tensor, geometry: Sequence[WindowAxis], is_column_major: bool
) -> Tensor:
    """Where in the flattened `x` the first maximum of each window lies; -1 for one that is all padding."""
    if build.is_empty(x.sizes) or build.is_empty(peaks.sizes):
        return Tensor(build.full(peaks.sizes, -1, dtypes.INT64))
    space, places = space_of(x), places_of_maxima(x, peaks, geometry)
    found = first = as_tensor(places, dtypes.INT64)
    if is_column_major:
        found = as_tensor(0)
        for number, (size, stride) in enumerate(zip(space, packed_strides(space), strict=True)):
            along = first // formula(stride) % formula(size)
            found = found + along * formula(product(space[:number]))
    plane = build.formula(peaks.sizes, dot(nodes.axes(2), packed_strides(x.sizes)[:2]))
    return where(places == dtypes.integer_range(places.dtype)[1], -1, found + Tensor(plane))


def _taps_within(slide: WindowAxis, low: Integer, high: Integer, trailing: int) -> Tensor | int:
    """How many taps of each window lie from `low` up to `high`, with `trailing` axes of size 1 added."""
    if is_nonnegative(-slide.before - low) and is_nonnegative(high - slide.size - slide.overhang):
        return slide.length
    start, shape = slide.position(nodes.axis(0), 0), (slide.count, *[1] * trailing)
    first, stop = (formula(ceiling_divide(bound - start, slide.dilation), shape) for bound in (low, high))
    # A window that is all padding has the average 0.
    return maximum(minimum(stop, slide.length) - maximum(first, 0), 1)


def window_sizes(geometry: Sequence[WindowAxis], counts_pads: bool, dtype: dtypes.DType) -> Tensor:
    """The divisor of each window's average."""
    counts = [
        _taps_within(each, -each.before * counts_pads, each.size + each.after * counts_pads, trailing)
        for trailing, each in enumerate(reversed(geometry))
    ]
    return math.prod((as_tensor(each, dtype) for each in counts[1:]), start=as_tensor(counts[0], dtype))


@float_operator
def average_pool(
    x: Tensor,
    kernel_shape: Any,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    ceil_mode: bool = False,
    auto_pad: str = "NOTSET",
    count_include_pad: bool = False,
) -> Tensor:
    """The average of each window of (batch, channels, *space). Strides are 1 unless given."""
    geometry = window_axes(space_of(x), kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return averages(x, geometry, as_flag("count_include_pad", count_include_pad))


def averages(x: Tensor, geometry: Sequence[WindowAxis], counts_pads: bool) -> Tensor:
    return window_sums(x, geometry) / window_sizes(geometry, counts_pads, x.dtype)


def p_norm(x: Tensor, p: int, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    return _norm(x, p, lambda powers: reduce("add", powers, axes, keepdims))


def _norm(x: Tensor, p: int, summed: Callable[[Tensor], Tensor]) -> Tensor:
    if not 1 <= p <= 1 << 16:
        raise ArgumentError(f"p must be from 1 to {1 << 16}, not {p}")
    total = summed(power(absolute(widened(x)), p))
    return total if p == 1 else sqrt(total) if p == 2 else power(total, 1 / p)


def lp_pool(x: Tensor, geometry: Sequence[WindowAxis], p: int) -> Tensor:
    return as_tensor(_norm(x, p, lambda powers: window_sums(powers, geometry)), x.dtype)
