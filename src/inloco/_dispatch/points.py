"""Combinations of sizes within ranges, and the regions that guards cut out of them.

Up to a limit every combination is a point. Beyond it the points are a sample, rich in the ends of the ranges.
A sample would miss where two sizes are equal, or one has a special value, so a guard that rules out an
equality adds points that meet it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.guards import Guards
from inloco._base.symbolic import Expression, Integer, Quotient, Step, Symbol, evaluate, slope

# For up to four dimensions. More have fewer points, and as many sizes in all.
_POINT_LIMIT = 1 << 17
_LEAST_POINTS = 1 << 12
# That of an open size in the call that is traced, as at `load`.
_USUAL_SIZE = 96
_WORD_LIMIT = 1 << 62
# A guard on a greater number is one on a way to say "to the end".
_OPEN_LIMIT = 1 << 24


class Dimension(NamedTuple):
    label: str
    values: range
    # Whether the values only stand for any.
    is_open: bool
    # Whether a guard may lead to a greater one.
    is_unbounded: bool = False

    def sample(self, random: np.random.Generator, size: int) -> Array:
        """A third each from everywhere, from near the ends, and from near 0."""
        values, count = self.values, len(self.values)
        zero = min(max(-values.start // values.step, 0), count - 1)
        near = (count ** random.random(size) ** 2).astype(np.int64) - 1
        near *= random.choice([-1, 1], size)
        kinds = [random.integers(0, count, size), near % count, (zero + near).clip(0, count - 1)]
        return np.asarray(values.start + values.step * np.choose(random.integers(0, 3, size), kinds))

    def holds(self, numbers: Array) -> Array:
        index, rest = np.divmod(numbers - self.values.start, self.values.step)
        count = _OPEN_LIMIT if self.is_unbounded else len(self.values)
        return np.asarray((rest == 0) & (index >= 0) & (index < count))


class Region(NamedTuple):
    """The points that one variant serves."""

    # Each symbol's dimension, and the sign of its values there.
    symbols: dict[Symbol, tuple[int, int]]
    constants: dict[Symbol, int]
    # Values that dimensions must have, and must not.
    equal: dict[int, int]
    unequal: set[tuple[int, int]]
    guards: Sequence[Guards]

    def bindings(self, point: Sequence[int]) -> dict[Symbol, int]:
        return self.constants | {each: point[at] * sign for each, (at, sign) in self.symbols.items()}

    def holds(self, points: Array) -> Array:
        """`points` has a row for each dimension."""
        inside = np.ones(points.shape[1], bool)
        for dimension, value in self.equal.items():
            inside &= points[dimension] == value
        for dimension, value in self.unequal:
            inside &= points[dimension] != value
        for symbol, (dimension, sign) in self.symbols.items():
            inside &= points[dimension] * sign >= (symbol.low or 0)
        for each in self.guards:
            for answers, test in ((each.zeros, np.equal), (each.signs, np.greater_equal)):
                for tested, answer in reversed(answers.items()):
                    if inside.any():
                        inside &= test(self.values(tested, points), 0) == answer
        return inside

    def values(self, value: Expression, points: Array) -> Any:
        """At each point, clipped to fit a word. A divisor is 0 only where some guard fails."""
        rows = {each: points[at] * sign for each, (at, sign) in self.symbols.items() if each in value.symbols}
        most = max([*map(abs, self.constants.values()), *(abs(row).max(initial=1) for row in rows.values())])
        if _bound(value, max(int(most), 1)) < _WORD_LIMIT:
            with np.errstate(divide="ignore"):
                return evaluate(value, self.constants | rows)
        table = np.reshape(list(rows.values()), (len(rows), points.shape[1]))
        _, firsts, places = np.unique(table, axis=1, return_index=True, return_inverse=True)
        exact = np.zeros(len(firsts), np.int64)
        for number, point in enumerate(points[:, firsts].T.tolist()):
            with suppress(ZeroDivisionError):
                exact[number] = max(-_WORD_LIMIT, min(evaluate(value, self.bindings(point)), _WORD_LIMIT))
        return exact[places.ravel()]


def _bound(value: Integer, most: int) -> int:
    """On the magnitude of each number on the way to the value, if no symbol's is above `most`."""
    if isinstance(value, int | Symbol):
        return abs(value) if isinstance(value, int) else most
    if isinstance(value, Quotient | Step):
        return max(_bound(each, most) for each in value.parts)
    terms = value.terms.items()
    return sum(abs(factor) * math.prod(_bound(each, most) for each in atoms) for atoms, factor in terms)


class Points:
    """Those that lie in no region yet."""

    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self._dimensions, self._regions = list(dimensions), list[Region]()
        counts = [len(each.values) for each in dimensions]
        self._limit = max(4 * _POINT_LIMIT // max(len(counts), 4), _LEAST_POINTS)
        self._is_complete = math.prod(counts) <= self._limit and not any(each.is_open for each in dimensions)
        if math.prod(counts) > self._limit:
            random = np.random.default_rng(0)
            rows = [each.sample(random, self._limit) for each in dimensions]
        else:
            rest, rows = np.arange(math.prod(counts)), []
            for each, count in zip(dimensions, counts, strict=True):
                rest, index = np.divmod(rest, count)
                rows.append(each.values.start + each.values.step * index)
        self._left = np.array(rows, np.int64) if rows else np.empty((0, 1), np.int64)

    def typical(self) -> list[int] | None:
        """The one nearest to the middle, since a plan lays out its memory for its first call."""
        if not self._left.shape[1]:
            return None
        middle = [
            _USUAL_SIZE if each.is_open else (each.values[0] + each.values[-1]) / 2
            for each in self._dimensions
        ]
        distances = abs(np.arcsinh(self._left.T) - np.arcsinh(middle)).sum(1)
        point: list[int] = self._left[:, distances.argmin()].tolist()
        return point

    def count_values(self, dimension: int) -> int:
        return len(np.unique(self._left[dimension]))

    def remove(self, region: Region, point: Sequence[int]) -> Array:
        """Takes out those of the region that was made for `point`, and gives them."""
        inside = region.holds(self._left) | np.equal(self._left.T, point).all(1)
        removed, self._left = self._left[:, inside], self._left[:, ~inside]
        self._regions.append(region)
        unmet = [value for each in region.guards for value, is_met in each.zeros.items() if not is_met]
        if unmet and not self._is_complete:
            some = removed[:, : self._limit // len(unmet)]
            roots = np.concatenate([self._roots(value, region, some) for value in unmet], axis=1)
            is_new = ~np.any([each.holds(roots) for each in self._regions], axis=0)
            self._left = np.concatenate([self._left, roots[:, is_new]], axis=1)
        return removed

    def _roots(self, value: Expression, region: Region, points: Array) -> Array:
        """The points, moved along one dimension to where `value` is 0."""
        dimensions = {region.symbols[each][0] for each in value.symbols if each in region.symbols}
        for dimension in sorted(dimensions, key=lambda each: (not self._dimensions[each].is_open, each)):
            signs = {each: sign for each, (at, sign) in region.symbols.items() if at == dimension}
            rate = sum(
                sign * rate if isinstance(rate := slope(value, each), int) else math.nan
                for each, sign in signs.items()
            )
            if isinstance(rate, int) and 0 < abs(rate) < _WORD_LIMIT:
                moved = points.copy()
                moved[dimension] -= region.values(value, points) // rate
                return moved[:, self._dimensions[dimension].holds(moved[dimension])]
        return points[:, :0]
