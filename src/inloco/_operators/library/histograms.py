"""Sorting elements into bins."""

from __future__ import annotations

from typing import Any, NamedTuple

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._base.symbolic import Integer
from inloco._graph import build
from inloco._operators.arithmetic import floor
from inloco._operators.formulas import formula, iota
from inloco._operators.joining import concatenate
from inloco._operators.logic import isfinite, where
from inloco._operators.numpy_function import numpy_function
from inloco._operators.scattering import scatter
from inloco._operators.searching import searchsorted
from inloco._operators.validation import check_rank, check_shape, require
from inloco._operators.views import broadcast_to, ravel
from inloco._tracing.number import as_position
from inloco._tracing.operands import Operand, as_operand, as_sequence, as_tensor, type_of
from inloco._tracing.tensor import Tensor

# Up to here float32 holds every whole number.
_EXACT_IN_FLOAT32 = 1 << 24


def _inexact_type(operands: list[Operand]) -> DType:
    dtype = type_of(operands)
    return dtype if dtypes.is_float(dtype) else FLOAT64


class _EvenBins(NamedTuple):
    """`count` bins from `low` to `high`, in whose type the edges are computed and then rounded to `dtype`."""

    low: Tensor
    high: Tensor
    count: Integer
    dtype: DType
    # The range as it was given, unless it comes from the elements.
    bounds: list[Operand] | None

    @staticmethod
    def of(x: Tensor, count: Integer, given: Any) -> _EvenBins:
        if guards.is_less(count, 1):
            raise ArgumentError(f"there must be at least one bin, not {guards.example(count)}")
        bounds = None if given is None else list(map(as_operand, as_sequence(given)))
        if bounds is not None and (len(bounds) != 2 or any(getattr(each, "ndim", 0) for each in bounds)):
            raise ArgumentError("range must be two numbers")
        ends: list[Operand] = bounds or ([0, 1] if build.is_empty(x.sizes) else [x.min(), x.max()])
        low, high = (as_tensor(each, _inexact_type(ends)) for each in ends)
        require(isfinite(low) & isfinite(high) & (low <= high), "the range must be finite, and cannot fall")
        low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
        return _EvenBins(low, high, count, _inexact_type([x, *ends]), bounds)

    def _edge(self, number: Tensor) -> Tensor:
        """With the roundings of `linspace`."""
        width = (self.high - self.low) / formula(self.count, (), self.low.dtype)
        return as_tensor(as_tensor(number, self.low.dtype) * width + self.low, self.dtype)

    def edges(self) -> Tensor:
        edges: Tensor = concatenate([self._edge(iota([self.count])), as_tensor(self.high, self.dtype)[None]])
        require(edges[:-1] < edges[1:], "there are too many bins for the range, so that some have no width")
        return edges

    def numbers(self, x: Tensor) -> Tensor:
        """The bin of each element, or `count` for none. The edges decide, where a quotient may be one off."""
        is_few = guards.is_at_most(self.count, _EXACT_IN_FLOAT32)
        count = formula(self.count, (), FLOAT32 if is_few and self.low.dtype.itemsize < 8 else FLOAT64)
        value, low, high = (as_tensor(each, self.dtype) for each in (x, self.low, self.high))
        share = (value - low) / (self.high - self.low)
        guess = as_tensor(floor(share * formula(self.count, (), share.dtype)), count.dtype)
        guess = where(guess < count, guess, count - 1)
        is_above = (value >= self._edge(guess + 1)) & (guess + 1 < count)
        number = where(value < self._edge(guess), guess - 1, where(is_above, guess + 1, guess))
        if self.bounds is not None:
            # Integers may have more digits than an edge.
            compared, first, last = (
                (value, low, high) if dtypes.is_float(type_of([x, *self.bounds])) else (x, *self.bounds)
            )
            number = where((compared >= first) & (compared <= last), number, count)
        return as_tensor(as_tensor(number, INT32 if is_few else INT64), INT64)


def _binned(a: Tensor, bins: Any, given: Any) -> tuple[Tensor, Tensor]:
    """The edges; and the bin of each element, which is one past the last for those outside."""
    x = ravel(as_tensor(a, UINT8) if a.dtype == BOOL else a)
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r} chooses by the elements; give a number of bins, or edges")
    if not isinstance(bins, list | tuple | range) and not getattr(bins, "ndim", 0):
        even = _EvenBins.of(x, as_position(bins), given)
        return even.edges(), even.numbers(x)
    edges = as_tensor(list(bins) if isinstance(bins, range) else bins)
    check_rank("bins", edges, 1, 1)
    require(~(edges[:-1] > edges[1:]), "the edges of the bins cannot fall")
    if edges.sizes == (0,):
        return edges, broadcast_to(as_tensor(0), x.shape)
    inside = searchsorted(edges[1:-1], x, "right")
    return edges, where((x >= edges[0]) & (x <= edges[-1]), inside, formula(edges.sizes[0] - 1))


@numpy_function()
def histogram_bin_edges(
    a: Tensor, bins: Any = 10, range: Any = None, weights: Tensor | None = None
) -> Tensor:
    check_shape("weights", weights, a.sizes)
    return _binned(a, bins, range)[0]


@numpy_function()
def histogram(
    a: Tensor, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    check_shape("weights", weights, a.sizes)
    edges, numbers = _binned(a, bins, range)
    terms = broadcast_to(as_tensor(1), numbers.shape) if weights is None else ravel(weights)
    wide = FLOAT64 if dtypes.is_float(terms.dtype) else INT64
    zeros = Tensor(build.full([1] if edges.sizes == (0,) else edges.sizes, 0, wide))
    sums = scatter(zeros, [numbers.node], as_tensor(terms, wide), "add", in_order=False)
    totals = as_tensor(sums[:-1], terms.dtype)
    if density:
        totals = totals / as_tensor(edges[1:] - edges[:-1], FLOAT64) / totals.sum()
    return totals, edges


@numpy_function(order="C")
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    check_rank("bins", bins, 1, 1)
    earlier, later = bins[:-1], bins[1:]
    rises = (earlier < later).any()
    require(~(rises & (earlier > later).any()), "bins must either rise or fall throughout")
    falls = ~rises & (earlier != later).any()
    found = searchsorted(where(falls, bins[::-1], bins), x, "left" if right else "right")
    return where(falls, formula(bins.sizes[0]) - found, found)
