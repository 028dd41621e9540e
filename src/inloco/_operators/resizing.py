"""Resizing, one axis at a time. Scales are ratios of integers, so sizes stay symbolic and ties are exact."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce as fold
from typing import Any, NamedTuple

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, INT64, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._base.symbolic import Integer, ceiling_divide, clamp, is_below, loop_variable, step
from inloco._graph import build, nodes, reals
from inloco._operators.arithmetic import absolute, add, ceil, clip, floor, maximum, rint
from inloco._operators.definition import operator
from inloco._operators.formulas import formula
from inloco._operators.indexing import gather_along
from inloco._operators.logic import where
from inloco._operators.reductions import reduce
from inloco._operators.validation import as_flag, check_choice
from inloco._tracing.number import as_size
from inloco._tracing.operands import Operand, as_sequence, as_tensor, some_axes
from inloco._tracing.tensor import Tensor

_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    _CROP,
)
# How each rounds: whether upward, and after adding how many halves.
_ROUNDINGS = {
    "round_prefer_floor": (True, -1),
    "round_prefer_ceil": (False, 1),
    "floor": (False, 0),
    "ceil": (True, 0),
}
# How far each filter reaches on either side.
_SUPPORTS = {"linear": 1, "cubic": 2}
_SCALE_LIMIT = 1 << 24


class _Axis(NamedTuple):
    """An axis that goes from size `old` to `new`, at the scale `up / down`."""

    number: int
    old: Integer
    new: Integer
    up: Integer
    down: Integer

    def source(self, position: Integer, transformation: str) -> tuple[Integer, Integer]:
        """Where a position of the result lies in the input, as a numerator and a divisor."""
        if transformation in ("align_corners", "pytorch_half_pixel") and guards.is_equal(self.new, 1):
            return 0, 1
        if transformation == "align_corners":
            return position * (self.old - 1), self.new - 1
        if transformation == "asymmetric":
            return position * self.down, self.up
        doubled = (2 * position + 1) * self.down
        if transformation == "half_pixel_symmetric":
            doubled = doubled + self.old * self.up - self.new * self.down
        return doubled - self.up * (transformation != "tf_half_pixel_for_nn"), 2 * self.up

    def nearest(self, position: Integer, transformation: str, rounding: str) -> Integer:
        (numerator, divisor), (is_upward, halves) = (
            self.source(position, transformation),
            _ROUNDINGS[rounding],
        )
        numerator, divisor = 2 * numerator + halves * divisor, 2 * divisor
        return ceiling_divide(numerator, divisor) if is_upward else numerator // divisor


def simplest_ratio(scale: float) -> Fraction:
    """Of those that round to the same float32, so that a third has exact ties."""
    simpler = (Fraction(scale).limit_denominator(1 << bits) for bits in range(0, 64, 2))
    return next(each for each in simpler if np.float32(each) == np.float32(scale))


def _axis_by_scale(number: int, old: Integer, value: Any) -> _Axis:
    if not isinstance(value, numbers.Real) or not 1 / _SCALE_LIMIT <= float(value) <= _SCALE_LIMIT:
        raise ArgumentError(f"a scale must be a number from 2**-24 to 2**24, not {value!r}")
    scale = float(np.float32(float(value)))
    ratio = simplest_ratio(scale)
    up, down = ratio.numerator, ratio.denominator
    # ONNX takes the floor of a float32 product, which may fall short of the ratio's.
    new = old * up // down if ratio == scale else reals.scaled(old, scale, FLOAT32)
    return _Axis(number, old, new, up, down)


def _axis_by_size(number: int, old: Integer, new: Integer) -> _Axis:
    if guards.is_less(new, 0) or (old == 0 and guards.is_less(0, new)):
        raise ShapeError(f"axis {number} cannot go from size {guards.example(old)} to {guards.example(new)}")
    ratio = Fraction(guards.example(new), guards.example(old)) if old != 0 else Fraction(1)
    if guards.resolve(new * ratio.denominator - old * ratio.numerator) == 0:
        return _Axis(number, old, new, ratio.numerator, ratio.denominator)
    return _Axis(number, old, new, new, old)


def _at_one_scale(axes: Sequence[_Axis], policy: str) -> list[_Axis]:
    best = axes[0]
    for each in axes[1:]:
        if guards.is_less(each.up * best.down, best.up * each.down) == (policy == "not_larger"):
            best = each
    return [
        each
        if each is best
        else _Axis(
            each.number, each.old, (2 * each.old * best.up + best.down) // (2 * best.down), best.up, best.down
        )
        for each in axes
    ]


def _resized_axes(x: Tensor, scales: Any, sizes: Any, axes: Any, policy: str = "stretch") -> list[_Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if (scales is None) == (sizes is None):
        raise ArgumentError("it needs either scales or sizes, and not both")
    name, given = ("sizes", sizes) if scales is None else ("scales", scales)
    chosen, entries = some_axes(axes, x.ndim), as_sequence(given)
    if len(entries) != len(chosen):
        raise ArgumentError(f"{name} must have {len(chosen)} entries, one for each axis, not {len(entries)}")
    pairs = zip(chosen, entries, strict=True)
    if scales is not None:
        return [_axis_by_scale(number, x.sizes[number], entry) for number, entry in pairs]
    found = [_axis_by_size(number, x.sizes[number], as_size(entry)) for number, entry in pairs]
    return found if policy == "stretch" or not found else _at_one_scale(found, policy)


def _coordinates(axis: _Axis, transformation: str, dtype: DType) -> tuple[Tensor, Tensor]:
    """Their whole parts and their fractions. Apart, they stay precise along any axis without float64."""
    numerator, divisor = axis.source(nodes.axis(0), transformation)
    fractions = formula(numerator % divisor, [axis.new], dtype) / formula(divisor, (), dtype)
    return formula(numerator // divisor, [axis.new]), fractions


def _cropped(axis: _Axis, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates in a region, and whether each lies outside the input."""
    position, steps = (1, 2) if guards.is_equal(axis.new, 1) else (nodes.axis(0), axis.new - 1)
    after, before = (formula(each, [axis.new], start.dtype) for each in (position, steps - position))
    last, divisor = formula(axis.old - 1, (), start.dtype), formula(steps, (), start.dtype)
    numerators = (start * before + end * after) * last
    # Compared before the division, an end of exactly 1 cannot be rounded past the edge.
    return numerators / divisor, (numerators < 0) | (numerators > divisor * last)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """`values`, shaped to broadcast from the axis on."""
    return Tensor(build.reshape(values.node, (*values.sizes, *[1] * (x.ndim - axis - 1))))


def index_of(place: Tensor, size: Integer) -> Tensor:
    """The nearest valid index, also for a NaN."""
    return clip(as_tensor(place, INT64), 0, formula(size - 1))


def _picked(x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    return gather_along(x, {axis.number: index_of(places, axis.old)}, axis.number)


def _repeated(x: Tensor, axis: _Axis, transformation: str, rounding: str) -> Tensor:
    """The nearest elements as a view, which fuses into its readers."""
    shape, index = list(x.sizes), list(nodes.axes(x.ndim))
    place = axis.nearest(index[axis.number], transformation, rounding)
    is_inside = is_below(
        axis.nearest(loop_variable("position", axis.new), transformation, rounding), axis.old
    )
    shape[axis.number], index[axis.number] = axis.new, place if is_inside else clamp(place, axis.old)
    return Tensor(build.view(x.node, shape, index))


def weighted(values: Tensor, weights: Tensor) -> Tensor:
    """A neighbour of no weight adds nothing, even if it is Inf or NaN."""
    return where(weights == 0, 0, values) * weights


def blend(x: Tensor, axis: int, places: Tensor, weights: Tensor, is_wide: bool) -> Tensor:
    """A sum over neighbours, whose places and weights are small tables of shape (taps, positions)."""
    return _blended(gather_along(x, {axis: places}, axis), axis, _along(weights, x, axis), is_wide)


def _blended(neighbours: Tensor, axis: int, weights: Tensor, is_wide: bool) -> Tensor:
    terms = weighted(neighbours, weights)
    if is_wide:
        return reduce("add", terms, axis, keepdims=False)
    # A few terms written out fuse with what follows, as a reduction would not.
    return fold(add, (terms[(*[slice(None)] * axis, tap)] for tap in range(terms.shape[axis])))


def _neighbours(x: Tensor, axis: _Axis, first: Integer, taps: Integer) -> Tensor:
    """A view with (taps, positions) in place of the axis. `first` is a formula of the position."""
    shape, index = list(x.sizes), list(nodes.axes(x.ndim + 1))
    tap, position = index[axis.number : axis.number + 2]
    shape[axis.number : axis.number + 1] = taps, axis.new
    index[axis.number : axis.number + 2] = [clamp(nodes.at([first], (position,))[0] + tap, axis.old)]
    return Tensor(build.view(x.node, shape, index))


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance >= 2, 0, far))


class _Filter(NamedTuple):
    mode: str
    cubic_coefficient: float
    excludes_outside: bool
    antialiases: bool

    def skips_unforeseeably(self, axis: _Axis) -> bool:
        """Whether only the call tells if it reads each row many times, or most rows not at all."""
        is_plain = self.mode in _SUPPORTS and not (self.antialiases or self.excludes_outside)
        return is_plain and isinstance(axis.new, int) and not isinstance(axis.old, int)

    def needed_rows(self, x: Tensor, axis: _Axis, transformation: str) -> tuple[Tensor, Tensor]:
        """All rows, or one for each tap if those are fewer; and the whole parts of coordinates among them."""
        at, reach = nodes.axis(0), _SUPPORTS[self.mode]
        taps, surplus = 2 * reach, axis.old - 2 * reach * axis.new
        is_sparse = step(surplus - 1)

        def whole(position: Integer) -> Integer:
            numerator, divisor = axis.source(position, transformation)
            return numerator // divisor

        rows = at + is_sparse * (whole(at // taps) + at % taps + 1 - reach - at)
        wholes = whole(at) + is_sparse * (taps * at + reach - 1 - whole(at))
        return _picked(x, axis, formula(rows, [axis.old - is_sparse * surplus])), formula(wholes, [axis.new])

    def apply(self, x: Tensor, axis: _Axis, wholes: Tensor, fractions: Tensor) -> Tensor:
        # Against aliasing, the filter widens to cover all that shrinks into one element.
        is_wide = self.antialiases and guards.is_less(axis.up, axis.down)
        up, down = (axis.up, axis.down) if is_wide else (1, 1)
        reach = ceiling_divide(_SUPPORTS[self.mode] * down, up)
        taps, dtype = formula(nodes.axis(0) + 1 - reach, (2 * reach, 1)), fractions.dtype
        places, distance = (
            wholes + as_tensor(taps, wholes.dtype),
            absolute(as_tensor(taps, dtype) - fractions),
        )
        distance = distance * formula(up, (), dtype) / formula(down, (), dtype) if is_wide else distance
        weights = (
            maximum(1 - distance, 0)
            if self.mode == "linear"
            else cubic_weight(distance, self.cubic_coefficient)
        )
        if self.excludes_outside:
            weights = where((places >= 0) & (places < formula(axis.old, (), places.dtype)), weights, 0)
        if self.excludes_outside or is_wide:
            total = reduce("add", weights, 0)
            weights = weights / where(total == 0, 1, total)
        weights = as_tensor(weights, x.dtype)
        if (
            not (isinstance(wholes.node, nodes.Formula) and axis.up == 1 and isinstance(axis.down, int))
            or is_wide
        ):
            return blend(x, axis.number, index_of(places, axis.old), weights, is_wide)
        # Shrinking by a whole factor takes even steps, which load more quickly than places from a table.
        seen = _neighbours(x, axis, wholes.node.value + 1 - reach, 2 * reach)
        return _blended(seen, axis.number, _along(weights, x, axis.number), is_wide)


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not abs(float(value)) < math.inf:
        raise ArgumentError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def interpolated_type(dtype: DType) -> DType:
    if dtype == dtypes.BOOL:
        raise DTypeError('bool cannot be interpolated; use the mode "nearest"')
    return dtypes.promote(dtype, dtypes.FLOAT32)


def rounded_to(values: Tensor, dtype: DType) -> Tensor:
    is_rounded = dtypes.is_float(values.dtype) and not dtypes.is_float(dtype)
    return as_tensor(rint(values) if is_rounded else values, dtype)


def _regions(roi: Tensor | None, count: int, dtype: DType) -> list[tuple[Tensor, Tensor]]:
    if roi is None or roi.ndim != 1 or not guards.must_equal(roi.sizes[0], 2 * count):
        raise ShapeError(f"{_CROP} needs a roi of {2 * count} values: a start for each axis, then the ends")
    bounds = as_tensor(roi, dtypes.promote(roi.dtype, dtype if dtypes.is_float(dtype) else FLOAT32))
    return [(bounds[number], bounds[count + number]) for number in range(count)]


def _is_whole(region: tuple[Tensor, Tensor] | None, roi: Tensor | None, number: int) -> bool:
    if region is None or roi is None:
        return True
    if not isinstance(roi.node, nodes.Constant):
        return False
    start, end = roi.node.values.reshape(2, -1)[:, number]
    return bool(start == 0 and end == 1)


@operator
def resize(
    x: Tensor,
    scales: Any = None,
    sizes: Any = None,
    axes: Any = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    keep_aspect_ratio_policy: str = "stretch",
    roi: Tensor | None = None,
    extrapolation_value: Operand = 0.0,
) -> Tensor:
    """`x` resampled by `scales` or to `sizes` along `axes`, in mode "nearest", "linear" or "cubic".

    The options are those of ONNX's Resize. Integers are rounded to the nearest, and saturate.
    """
    transformation, dtype = coordinate_transformation_mode, x.dtype
    check_choice("mode", mode, ("nearest", *_SUPPORTS))
    check_choice("coordinate_transformation_mode", transformation, _TRANSFORMATIONS)
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    smoothing = _Filter(
        mode,
        _finite("cubic_coeff_a", cubic_coeff_a),
        as_flag("exclude_outside", exclude_outside),
        as_flag("antialias", antialias),
    )
    changes = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    regions = (
        _regions(roi, len(changes), dtypes.widened(dtype))
        if transformation == _CROP
        else [None] * len(changes)
    )
    new = {each.number: each.new for each in changes}
    shape = build.settle([new.get(number, size) for number, size in enumerate(x.sizes)])
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, dtype))
    steps = [
        (axis, region)
        for number, (axis, region) in enumerate(zip(changes, regions, strict=True))
        if axis.up != axis.down or not _is_whole(region, roi, number)
    ]
    if mode != "nearest" and steps:
        x = as_tensor(x, interpolated_type(dtype))
    outside, compact = [], {}
    # The last axis goes first: only there can a gather not load whole vectors, and enlarging adds rows.
    steps.sort(key=lambda each: -each[0].number)
    for axis, region in steps[1:]:
        if region is None and smoothing.skips_unforeseeably(axis):
            x, compact[axis] = smoothing.needed_rows(x, axis, transformation)
    for axis, region in steps:
        if region is not None:
            coordinates, is_outside = _cropped(axis, *region)
            outside.append(_along(is_outside, x, axis.number))
            if mode == "nearest":
                is_upward, halves = _ROUNDINGS[nearest_mode]
                x = _picked(x, axis, (ceil if is_upward else floor)(coordinates + halves / 2))
            else:
                x = smoothing.apply(x, axis, wholes := floor(coordinates), coordinates - wholes)
        elif mode != "nearest":
            wholes, fractions = _coordinates(axis, transformation, x.dtype)
            x = smoothing.apply(
                x, axis._replace(old=x.sizes[axis.number]), compact.get(axis, wholes), fractions
            )
        elif 1 in (axis.up, axis.down) and isinstance(axis.up, int) and transformation != "align_corners":
            x = _repeated(x, axis, transformation, nearest_mode)
        else:
            places = axis.nearest(nodes.axis(0), transformation, nearest_mode)
            x = _picked(x, axis, formula(places, [axis.new]))
    x = rounded_to(x, dtype)
    for mask in outside:
        x = where(mask, rounded_to(as_tensor(extrapolation_value), dtype), x)
    return Tensor(x.node)
