"""Sorting elements into bins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._base.symbolic import Integer, step
from inloco._graph import build
from inloco._operators.arithmetic import floor
from inloco._operators.formulas import formula, iota
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate
from inloco._operators.logic import isfinite, isnan, where
from inloco._operators.numerics import reported_whole
from inloco._operators.numpy_function import numpy_function
from inloco._operators.reductions import reduce
from inloco._operators.scattering import scatter
from inloco._operators.searching import searchsorted
from inloco._operators.types import bitcast
from inloco._operators.validation import check_rank, check_shape, require
from inloco._operators.views import broadcast_to, ravel
from inloco._tracing.number import as_position
from inloco._tracing.operands import Operand, apply, as_operand, as_sequence, as_tensor, inexact_type, type_of
from inloco._tracing.tensor import Tensor

# Up to so many bins, a quotient in float32 is less than one bin off.
_FLOAT32_BINS = 1 << 20
# An edge and a quotient together take fewer roundings than twice this, each of half an epsilon of the range.
_ROUNDINGS = 8


def _range_of(x: Tensor) -> list[Operand]:
    """Of a vector. That of no elements is 0 to 1."""
    if build.is_empty(x.sizes):
        return [0, 1]
    has_any = formula(step(x.sizes[0] - 1), dtype=BOOL)
    ends = (reduce(each, x, 0, keepdims=False) for each in ("minimum", "maximum"))
    return [where(has_any, end, default) for default, end in enumerate(ends)]


def _slots(count: Integer) -> Integer:
    """For the bins, and the elements outside them. Within a power of 2, a masked index needs no test."""
    return 1 << count.bit_length() if isinstance(count, int) else count + 1


@dataclass(frozen=True)
class _EvenBins:
    """`count` bins from `low` to `high`, in whose type the edges are computed and then rounded to `dtype`."""

    low: Tensor
    high: Tensor
    width: Tensor
    count: Integer
    dtype: DType
    # The range in its own type.
    ends: list[Operand]

    @staticmethod
    def of(x: Tensor, count: Integer, given: Any) -> _EvenBins:
        if guards.is_less(count, 1):
            raise ArgumentError(f"there must be at least one bin, not {guards.example(count)}")
        bounds = None if given is None else list(map(as_operand, as_sequence(given)))
        if bounds is not None and (len(bounds) != 2 or any(getattr(each, "ndim", 0) for each in bounds)):
            raise ArgumentError("range must be two numbers")
        ends: list[Operand] = bounds or _range_of(x)
        low, high = (as_tensor(each, inexact_type(type_of(ends))) for each in ends)
        require(isfinite(low) & isfinite(high) & (low <= high), "the range must be finite, and cannot fall")
        low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
        width = (high - low) / formula(count, (), low.dtype)
        return _EvenBins(low, high, width, count, inexact_type(type_of([x, *ends])), ends)

    def _edge(self, number: Tensor) -> Tensor:
        """With the roundings of `linspace`."""
        return as_tensor(as_tensor(number, self.low.dtype) * self.width + self.low, self.dtype)

    def edges(self) -> Tensor:
        edges: Tensor = concatenate([self._edge(iota([self.count])), as_tensor(self.high, self.dtype)[None]])
        require(edges[:-1] < edges[1:], "there are too many bins for the range, so that some have no width")
        return edges

    def numbers(self, x: Tensor) -> Tensor:
        """The bin of each element. A quotient tells it, unless an edge is too near."""
        is_coarse = self.dtype.itemsize < 8 and guards.is_at_most(self.count, _FLOAT32_BINS)
        real = FLOAT32 if is_coarse else FLOAT64
        value, low, high, width = (
            as_tensor(each, real) for each in (as_tensor(x, self.dtype), self.low, self.high, self.width)
        )
        origin, beyond, scale = low - width / 2, high + width / 2, 1 / width
        value = where(value > origin, value, origin)
        value = where(value < beyond, value, beyond)
        # This is whole in the middle of a bin, and 1 in that of the first.
        place = (value - origin) * scale
        nearest, number = _rounded(place)
        facts = [dtypes.float_facts(each) for each in (self.dtype, self.low.dtype)]
        eps, tiny = (max(float(getattr(each, name)) for each in facts) for name in ("eps", "tiny"))
        error = (_ROUNDINGS * eps * (abs(origin) + abs(high)) + tiny) * scale
        is_clear = abs(place - nearest) < 0.5 - error
        number = apply("seldom", ~is_clear, self._numbers_by_edges(x, (value - low) / width), number)
        if isinstance(self.count, int):
            return as_tensor((number - 1) & (_slots(self.count) - 1), INT64)
        return as_tensor((number & ((1 << dtypes.float_facts(real).nmant) - 1)) - 1, INT64)

    def _numbers_by_edges(self, x: Tensor, quotient: Tensor) -> Tensor:
        """From 1 on. The quotient may be one off. The last edge is not asked: it belongs to the last bin."""
        value, limit = as_tensor(x, self.dtype), formula(self.count - 2, (), quotient.dtype)
        guess = floor(where(quotient < limit, quotient, limit))
        following, number = _rounded(guess + 1)
        number = number - (value < self._edge(guess)) + (value >= self._edge(following))
        # Integers are compared as such, since they may have more digits than an edge.
        is_exact = not dtypes.is_float(type_of([x, *self.ends]))
        low, high = self.ends if is_exact else (as_tensor(each, self.dtype) for each in (self.low, self.high))
        return where((x >= low) & (x <= high), number, 0)


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest whole numbers to small positive floats: as floats, and in the low bits of integers."""
    # In the sum, the last bit counts 1. This takes fewer instructions than a cast, which saturates.
    offset = 2.0 ** dtypes.float_facts(x.dtype).nmant
    return (total := x + offset) - offset, bitcast(total, dtypes.signed_like(x.dtype))


def _binned(a: Tensor, bins: Any, given: Any) -> tuple[Tensor, Tensor]:
    """The edges; and the bin of each element. Those outside are at -1, or past the last."""
    x = ravel(as_tensor(a, UINT8) if a.dtype == BOOL else a)
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r} chooses by the elements; give a number of bins, or edges")
    if not isinstance(bins, list | tuple | range) and not getattr(bins, "ndim", 0):
        even = _EvenBins.of(x, as_position(bins), given)
        return even.edges(), even.numbers(x)
    edges = as_tensor(list(bins) if isinstance(bins, range) else bins)
    check_rank("bins", edges, 1, 1)
    require(edges[:-1] <= edges[1:], "the edges of the bins cannot fall, or be NaN")
    if edges.sizes == (0,):
        return edges, broadcast_to(as_tensor(-1), x.shape)
    return edges, where(x <= edges[-1], searchsorted(edges[:-1], x, "right") - 1, -1)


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
    count = edges.sizes[0] - 1 if edges.sizes != (0,) else 0
    if weights is None:
        terms = broadcast_to(as_tensor(1), numbers.shape)
    else:
        # A checked run would object if those outside the bins overflowed.
        is_inside = (numbers >= 0) & (numbers < formula(count))
        terms = where(is_inside, ravel(weights), as_tensor(0, weights.dtype))
    wide = FLOAT64 if dtypes.is_float(terms.dtype) else INT64
    zeros = Tensor(build.full([_slots(count)], 0, wide))
    sums = scatter(zeros, [numbers.node], as_tensor(terms, wide), "add", in_order=False)
    totals = reported_whole(as_tensor(range_along(sums, 0, 0, count), terms.dtype))
    if density:
        totals = totals / as_tensor(edges[1:] - edges[:-1], FLOAT64) / totals.sum()
    return totals, edges


@numpy_function(order="C")
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    check_rank("bins", bins, 1, 1)
    earlier, later = bins[:-1], bins[1:]

    def first(flags: Tensor) -> Tensor:
        return reduce("minimum", where(flags, iota(flags.sizes), formula(bins.sizes[0])), 0, keepdims=False)

    # As in NumPy, the first change decides, and a NaN makes it a fall.
    falls = first(earlier != later) < first(earlier < later)
    rising = where(falls, bins[::-1], bins)
    require((rising[:-1] <= rising[1:]) | isnan(rising[1:]), "bins must either rise or fall throughout")
    found = searchsorted(rising, x, "left" if right else "right")
    return where(falls, formula(bins.sizes[0]) - found, found)
