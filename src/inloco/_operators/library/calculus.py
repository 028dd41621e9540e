"""Differences, integrals and interpolation of sampled functions, and two functions to sample."""

from __future__ import annotations

import math
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._base.symbolic import step
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.formulas import formula
from inloco._operators.functions import sin
from inloco._operators.indexing import sliced, take
from inloco._operators.joining import concatenate
from inloco._operators.logic import isnan, where
from inloco._operators.numerics import reported_whole
from inloco._operators.numpy_function import numpy_function
from inloco._operators.searching import searchsorted
from inloco._operators.sorting import argsort
from inloco._operators.types import zeros_like
from inloco._operators.validation import as_count, check_not_empty, check_rank, check_shape, require
from inloco._operators.views import expand_dims
from inloco._tracing.operands import Operand, as_inexact, as_tensor, one_axis, some_axes, type_of
from inloco._tracing.tensor import Tensor


def _steps(coordinates: Tensor, axis: int, rank: int) -> Tensor:
    """The differences of a vector, along one of `rank` axes."""
    return expand_dims(coordinates[1:] - coordinates[:-1], [each for each in range(rank) if each != axis])


def _end_slope(f: list[Tensor], steps: list[Any]) -> Tensor:
    """At the first of two or three samples, which lie `steps` apart."""
    if len(f) == 2:
        return (f[1] - f[0]) / steps[0]  # type: ignore[no-any-return]
    near, far = steps
    both = near + far
    return (  # type: ignore[no-any-return]
        -(near + both) / (near * both) * f[0] + both / (near * far) * f[1] - near / (far * both) * f[2]
    )


def _slopes(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    if guards.is_at_most(f.sizes[axis], edge_order):
        raise ShapeError(f"axis {axis} of shape {guards.spell(f.sizes)} needs {edge_order + 1} elements")
    before, middle, after = (sliced(f, axis, *ends) for ends in ((0, -2), (1, -1), (2, None)))

    def from_ends(x: Tensor, count: int) -> list[list[Tensor]]:
        first = [sliced(x, axis, each, each + 1) for each in range(count)]
        return [first, [sliced(x, axis, -each - 1, -each or None) for each in range(count)]]

    if getattr(spacing, "ndim", 0):
        check_shape("the coordinates", spacing, [f.sizes[axis]])
        steps = _steps(as_inexact(spacing), axis, f.ndim)
        (head, tail), left, right = (
            from_ends(steps, edge_order),
            *(sliced(steps, axis, *ends) for ends in ((0, -1), (1, None))),
        )
        uneven = (
            -right / (left * (left + right)) * before
            + (right - left) / (left * right) * middle
            + left / (right * (left + right)) * after
        )
        # With even steps a sample has no part in its own slope, even if it is NaN.
        inside = where((steps == head[0]).all(), (after - before) / (2.0 * head[0]), uneven)
    else:
        inside, head, tail = (after - before) / (2.0 * spacing), [spacing] * 2, [spacing] * 2
    first, last = from_ends(f, edge_order + 1)
    pieces = _end_slope(first, head), inside, _end_slope(last, [-1.0 * each for each in tail])
    return reported_whole(concatenate([as_tensor(each, f.dtype) for each in pieces], axis))


@numpy_function(order="K")
def gradient(f: Tensor, *varargs: Operand, axis: Any = None, edge_order: int = 1) -> Any:
    axes, edge_order = some_axes(axis, f.ndim), as_count("edge_order", edge_order, 1, 2)
    spacings = list(varargs or [1.0])
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise ArgumentError(f"it takes one spacing for all axes or one for each, not {len(spacings)}")
    slopes = [_slopes(as_inexact(f), *each, edge_order) for each in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@numpy_function()
def trapezoid(y: Tensor, x: Tensor | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    along = one_axis(axis, y.ndim)
    if x is not None and x.ndim == 1:
        dx = _steps(x, along, y.ndim)
    elif x is not None:
        dx = sliced(x, one_axis(axis, x.ndim), 1, None) - sliced(x, one_axis(axis, x.ndim), 0, -1)
    return ((sliced(y, along, 1, None) + sliced(y, along, 0, -1)) * dx / 2.0).sum(axis)


@numpy_function(order="K")
def unwrap(
    p: Tensor, discont: Operand | None = None, axis: int = -1, *, period: Operand = math.tau
) -> Tensor:
    axis = one_axis(axis, p.ndim)
    later = sliced(p, axis, 1, None)
    steps = later - sliced(p, axis, 0, -1)
    if not dtypes.is_float(dtype := type_of([steps, period])):
        raise DTypeError(f"it takes real floats, or integers with a float for the period, not {dtype}")
    half = period / 2
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return reported_whole(
        concatenate([as_tensor(sliced(p, axis, 0, 1), dtype), later + jumps.cumsum(axis)], axis)
    )


def _periodic(xp: Tensor, fp: Tensor, period: Tensor) -> tuple[Tensor, Tensor]:
    """The samples within one period, in order, and one more on each side."""
    order = argsort(xp := xp % period)
    xp, fp = take(xp, order), take(fp, order)
    return concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])


@numpy_function(order="C")
def interp(
    x: Tensor,
    xp: Tensor,
    fp: Tensor,
    left: Operand | None = None,
    right: Operand | None = None,
    period: Operand | None = None,
) -> Tensor:
    check_rank("xp", xp, 1, 1)
    check_shape("fp", fp, xp.sizes)
    check_not_empty(xp.sizes[0], "it needs at least one sample")
    x, xp, fp = (as_tensor(each, FLOAT64) for each in (x, xp, fp))
    if period is not None:
        span = abs(as_tensor(period, FLOAT64))
        require(span != 0, "the period cannot be 0")
        x, (xp, fp), left, right = x % span, _periodic(xp, fp, span), None, None
    inside = where(formula(step(1 - xp.sizes[0]), dtype=BOOL), fp[0], _between_samples(x, xp, fp))
    left, right = (
        as_tensor(fp[end] if given is None else given, FLOAT64) for end, given in ((0, left), (-1, right))
    )
    return where(x < xp[0], left, where(x > xp[-1], right, inside))


def _between_samples(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    place = searchsorted(xp, x, "right")
    ends = maximum(place - 1, 0), minimum(place, formula(xp.sizes[0] - 1))
    x0, x1, f0, f1 = (take(each, end) for each in (xp, fp) for end in ends)
    slope = (f1 - f0) / (x1 - x0)
    # Beside an infinite sample, the line from one end is NaN where that from the other is not.
    forward, backward = slope * (x - x0) + f0, slope * (x - x1) + f1
    line = where(isnan(forward), where(isnan(backward) & (f0 == f1) & ~isnan(x), f0, backward), forward)
    return where(x == x0, f0, line)


@numpy_function(order="ufunc")
def polyval(p: Tensor, x: Tensor) -> Tensor:
    result = zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@numpy_function(order="ufunc")
def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    angle = where(angle == 0, float(dtypes.float_facts(angle.dtype).eps), angle)
    return sin(angle) / angle
