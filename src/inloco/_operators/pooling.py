"""Pooling: a reduction over a view of the windows, which are never stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError
from inloco._base.symbolic import Integer, ceiling_divide, dot, is_nonnegative, packed_strides, product, step
from inloco._graph import build, nodes
from inloco._graph.elements import identity_of
from inloco._operators.arithmetic import absolute, maximum, minimum, power, sqrt
from inloco._operators.definition import float_operator, operator
from inloco._operators.formulas import formula
from inloco._operators.logic import isnan, where
from inloco._operators.reductions import reduce
from inloco._operators.validation import as_flag
from inloco._operators.windows import WindowAxis, space_of, window_axes, window_positions, windows
from inloco._tracing.operands import as_tensor, widened
from inloco._tracing.tensor import Tensor


def _over_taps(operation: str, seen: Tensor, keepdims: bool = False) -> Tensor:
    return reduce(operation, seen, list(range(seen.ndim // 2 + 1, seen.ndim)), keepdims)


def _ends_by_its_pad(slide: WindowAxis) -> bool:
    """For a symbolic size only the pad can be bounded, and no window starts beyond it."""
    return slide.dilation == 1 and not isinstance(slide.overhang, int)


def _windows_for_maximum(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    if x.dtype == dtypes.BOOL:
        raise DTypeError("it takes numbers, not bool")
    # A window without gaps that leaves the input holds its edge, so repeating that changes no maximum.
    # It spares a selection, and a constant Inf, which would make checks downstream dearer.
    holds_edge = not build.is_empty(x.sizes) and all(
        is_nonnegative(each.length - 1 - pad) if each.dilation == 1 else is_nonnegative(-pad)
        for each in geometry
        for pad in (each.before, each.after if _ends_by_its_pad(each) else each.overhang)
    )
    return windows(x, geometry, None if holds_edge else identity_of("maximum", x.dtype))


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
    return _over_taps("maximum", _windows_for_maximum(x, geometry))


def positions_of_maxima(
    x: Tensor, peaks: Tensor, geometry: Sequence[WindowAxis], is_column_major: bool
) -> Tensor:
    """Where in the flattened `x` the first maximum of each window lies; -1 for one that is all padding."""
    seen, space = _windows_for_maximum(x, geometry), space_of(x)
    if build.is_empty(x.sizes):
        return Tensor(build.full(peaks.sizes, -1, dtypes.INT64))
    positions = window_positions(geometry)
    inside = product(step(at) * step(size - 1 - at) for at, size in zip(positions, space, strict=True))
    nowhere = dtypes.integer_range(dtypes.INT64)[1]
    flat = build.formula(seen.sizes, dot(positions, packed_strides(space)))
    candidates = Tensor(build.choose(inside, flat, build.full(seen.sizes, nowhere, dtypes.INT64)))
    spread = Tensor(build.view(peaks.node, seen.sizes, nodes.axes(x.ndim)))
    first = _over_taps("minimum", where((seen == spread) | isnan(seen), candidates, nowhere))
    found = first
    if is_column_major:
        found = as_tensor(0)
        for number, (size, stride) in enumerate(zip(space, packed_strides(space), strict=True)):
            along = first // formula(stride) % formula(size)
            found = found + along * formula(product(space[:number]))
    plane = build.formula(peaks.sizes, dot(nodes.axes(2), packed_strides(x.sizes)[:2]))
    return where(first == nowhere, -1, found + Tensor(plane))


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
    return _over_taps("add", windows(x, geometry, 0)) / window_sizes(geometry, counts_pads, x.dtype)


def p_norm(x: Tensor, p: int, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    if not 1 <= p <= 1 << 16:
        raise ArgumentError(f"p must be from 1 to {1 << 16}, not {p}")
    total = reduce("add", power(absolute(widened(x)), p), axes, keepdims)
    return total if p == 1 else sqrt(total) if p == 2 else power(total, 1 / p)


def lp_pool(x: Tensor, geometry: Sequence[WindowAxis], p: int) -> Tensor:
    seen = windows(x, geometry, 0)
    return as_tensor(p_norm(seen, p, range(x.ndim, seen.ndim), keepdims=False), x.dtype)
