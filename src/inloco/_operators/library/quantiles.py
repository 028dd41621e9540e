"""Medians and quantiles, which are read from sorted rows. A NaN sorts last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import INT64, Array
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Integer, Shape, product
from inloco._graph import build
from inloco._operators.arithmetic import ceil, clip, floor, maximum, rint
from inloco._operators.formulas import formula
from inloco._operators.indexing import take_along_axis
from inloco._operators.joining import concatenate
from inloco._operators.logic import isnan, where
from inloco._operators.numerics import reported_whole
from inloco._operators.numpy_function import numpy_function
from inloco._operators.reductions import reduce
from inloco._operators.sorting import sorted_within
from inloco._operators.types import zeros_like
from inloco._operators.validation import check_choice, check_rank, fixed_values, require
from inloco._operators.views import moveaxis, ravel
from inloco._tracing.operands import (
    Operand,
    as_inexact,
    as_tensor,
    inexact_type,
    is_number,
    some_axes,
    widened,
)
from inloco._tracing.tensor import Tensor

# The rank of the quantile `q` among `n` elements.
Rank = Callable[[Tensor, Tensor], Tensor]


def _plotting_position(alpha: float, beta: float) -> Rank:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _averaged_at_jumps(n: Tensor, q: Tensor) -> Tensor:
    rank = n * q - 1
    return where(rank == floor(rank), rank + 0.5, ceil(rank))


# Hyndman and Fan's methods, with NumPy's roundings. These give whole ranks,
_PICKING: dict[str, Rank] = {
    "inverted_cdf": lambda n, q: ceil(n * q - 1),
    "closest_observation": lambda n, q: rint(n * q) - 1,
    "lower": lambda n, q: floor((n - 1) * q),
    "higher": lambda n, q: ceil((n - 1) * q),
    "nearest": lambda n, q: rint((n - 1) * q),
}
# and these interpolate between two elements.
_INTERPOLATING: dict[str, Rank] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (floor((n - 1) * q) + ceil((n - 1) * q)),
    "averaged_inverted_cdf": _averaged_at_jumps,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


# The span of ranks that is sorted is rounded outward to such fractions of a row.
_FRACTIONS = 1024


def _span(length: Integer, shares: Array | None, skips_nan: bool) -> Shape:
    """Ranks between which lie these quantiles, whatever the method and however it rounds."""
    if shares is None or shares.itemsize < 4 or not shares.size or not ((shares >= 0) & (shares <= 1)).all():
        return ()
    low, high = int(shares.min() * _FRACTIONS) - 1, int(shares.max() * _FRACTIONS) + 2
    return 0 if skips_nan else length * low // _FRACTIONS - 2, length * high // _FRACTIONS + 3


class _Rows(NamedTuple):
    """Rows along the last axis, sorted as far as is needed. The first `length` elements take part."""

    ordered: Tensor
    length: Tensor
    # The greatest of each row, where a NaN would spoil its result.
    greatest: Tensor | None

    @staticmethod
    def of(a: Tensor, axes: list[int], keepdims: bool, shares: Array | None, skips_nan: bool) -> _Rows:
        kept = [
            1 if axis in axes else a.sizes[axis] for axis in range(a.ndim) if keepdims or axis not in axes
        ]
        length, may_be_nan = product(a.sizes[axis] for axis in axes), dtypes.is_float(a.dtype)
        rows = moveaxis(a, sorted(axes), range(-len(axes), 0)).reshaped([*kept, length])
        ordered = sorted_within(rows, len(kept), _span(length, shares, skips_nan and may_be_nan))
        if skips_nan and may_be_nan:
            return _Rows(ordered, (~isnan(rows)).sum(-1, keepdims=True), None)
        return _Rows(
            ordered, formula(length, [1] * rows.ndim), reduce("maximum", rows, -1) if may_be_nan else None
        )

    def with_stand_in(self) -> _Rows:
        """Where data leaves no element, the mean of none stands in, which is NaN."""
        if not build.may_be_zero(self.ordered.sizes[-1]):
            return self
        nothing = zeros_like(self.ordered).mean(-1, keepdims=True)
        return self._replace(ordered=concatenate([self.ordered, nothing], -1))

    def at(self, ranks: Tensor) -> Tensor:
        """The elements at the nearest ranks that exist."""
        return take_along_axis(self.ordered, maximum(clip(as_tensor(ranks, INT64), None, self.length - 1), 0))

    def spoilt(self, result: Tensor) -> Tensor:
        return result if self.greatest is None else where(isnan(self.greatest), self.greatest, result)


def _median(a: Tensor, axis: Any, keepdims: bool, skips_nan: bool) -> Tensor:
    if build.is_empty(a.sizes):
        return a.mean(axis, keepdims=keepdims)
    rows = _Rows.of(a, some_axes(axis, a.ndim), keepdims, np.array(0.5), skips_nan).with_stand_in()
    low, high = (as_inexact(rows.at(rank >> 1)) for rank in (rows.length - 1, rows.length))
    is_odd = rows.length & 1
    # An element that is the median by itself is added to 0, lest the sum overflow.
    middle = (widened(low) + where(is_odd, 0, high)) / as_tensor(2 - is_odd, dtypes.widened(low.dtype))
    return rows.spoilt(as_tensor(middle, low.dtype))[..., 0]


def _interpolated(rows: _Rows, ranks: Tensor, is_weak: bool) -> Tensor:
    """It starts from the nearer element, and so is exact at both. Weak fractions take the elements' type."""
    below = floor(ranks)
    low, high, fraction = rows.at(below), rows.at(below + 1), ranks - below
    dtype = inexact_type(low.dtype) if is_weak else fraction.dtype
    from_low, from_high = ((high - low) * as_tensor(each, dtype) for each in (fraction, 1 - fraction))
    return where(fraction >= 0.5, high - from_high, low + from_low)


def _quantile(
    a: Tensor, q: Operand, axis: Any, method: str, keepdims: bool, skips_nan: bool, whole: int
) -> Tensor:
    """`q` runs from 0 to `whole`."""
    check_choice("method", method, [*_INTERPOLATING, *_PICKING])
    given = as_tensor(q) if whole == 1 else as_tensor(q) / whole
    check_rank("q", given, 0, 2)
    require((given >= 0) & (given <= 1), f"q must lie between 0 and {whole}")
    axes = some_axes(axis, a.ndim)
    if skips_nan and build.is_empty(a.sizes):
        return a.mean(axis, keepdims=keepdims)
    if 0 in (a.sizes[each] for each in axes):
        raise BoundsError(f"it has no value over an empty axis, and the shape is {guards.spell(a.sizes)}")
    shares = as_inexact(ravel(given))
    rows = _Rows.of(a, axes, keepdims, fixed_values(shares), skips_nan)
    if skips_nan and dtypes.is_float(a.dtype):
        rows = rows.with_stand_in()
    ranks = (_PICKING | _INTERPOLATING)[method](as_tensor(rows.length, shares.dtype), shares)
    picks = method in _PICKING or (method == "linear" and not dtypes.is_float(given.dtype))
    result = rows.spoilt(rows.at(ranks) if picks else _interpolated(rows, ranks, is_number(q)))
    return reported_whole(moveaxis(result, -1, 0).reshaped([*given.sizes, *result.sizes[:-1]]))


def _register(prefix: str, skips_nan: bool) -> None:
    """`overwrite_input` only allows that, and we never do."""

    @numpy_function(f"{prefix}median")
    def median(
        a: Tensor, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Tensor:
        return _median(a, axis, keepdims, skips_nan)

    def register_quantile(name: str, whole: int) -> None:
        @numpy_function(prefix + name, order="unknown")
        def quantile(
            a: Tensor,
            q: Operand,
            axis: Any = None,
            out: Any = None,
            overwrite_input: bool = False,
            method: str = "linear",
            keepdims: bool = False,
            *,
            weights: Literal[None] = None,
        ) -> Tensor:
            return _quantile(a, q, axis, method, keepdims, skips_nan, whole)

    register_quantile("quantile", 1)
    register_quantile("percentile", 100)


_register("", skips_nan=False)
_register("nan", skips_nan=True)
