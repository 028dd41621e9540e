"""Combinations of sizes within ranges, and the regions that guards cut out of them.

Up to a limit every combination is a point. Beyond it the points are a sample, rich in the ends of the ranges.
A sample would miss where two sizes are equal, or one has a special value, so a guard that rules out an
equality adds points that meet it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.guards import Guards
from inloco._base.symbolic import Expression, Symbol, evaluate, slope

# For up to four dimensions. More have fewer points, and as many sizes in all.
_POINT_LIMIT = 1 << 17
_LEAST_POINTS = 1 << 12
# That of an open size in the call that is traced, as at `load`.
_USUAL_SIZE = 96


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
        return np.asarray((rest == 0) & (index >= 0) & (self.is_unbounded | (index < len(self.values))))


class Region(NamedTuple):
    """The points that one variant serves."""

    # Each symbol's dimension, and the sign of its values there.
    symbols: dict[Symbol, tuple[int, int]]
    constants: dict[Symbol, int]
    # Values that dimensions must have, and must not.
    equal: dict[int, int]
    unequal: set[tuple[int, int]]
    guards: Sequence[Guards]

    def bindings(self, points: Any) -> dict[Symbol, Any]:
        return self.constants | {each: points[at] * sign for each, (at, sign) in self.symbols.items()}

    def holds(self, points: Array) -> Array:
        """`points` has a row for each dimension."""
        bindings, inside = self.bindings(points), np.ones(points.shape[1], bool)
        for dimension, value in self.equal.items():
            inside &= points[dimension] == value
        for dimension, value in self.unequal:
            inside &= points[dimension] != value
        for symbol in self.symbols:
            inside &= bindings[symbol] >= (symbol.low or 0)
        # A divisor is 0 only where some guard fails.
        with np.errstate(divide="ignore"):
            for each in self.guards:
                for tested, answer in each.zeros.items():
                    inside &= (evaluate(tested, bindings) == 0) == answer
                for tested, answer in each.signs.items():
                    inside &= (evaluate(tested, bindings) >= 0) == answer
        return inside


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
        if not self._is_complete:
            unmet = [value for each in region.guards for value, is_met in each.zeros.items() if not is_met]
            some = removed[:, : self._limit // max(len(unmet), 1)]
            for value in unmet:
                self._add_roots(value, region, some)
        return removed

    def _add_roots(self, value: Expression, region: Region, points: Array) -> None:
        """Moves the points along one dimension to where `value` is 0."""
        dimensions = {region.symbols[each][0] for each in value.symbols if each in region.symbols}
        for dimension in sorted(dimensions, key=lambda each: (not self._dimensions[each].is_open, each)):
            signs = {each: sign for each, (at, sign) in region.symbols.items() if at == dimension}
            rate = sum(
                sign * rate if isinstance(rate := slope(value, each), int) else math.nan
                for each, sign in signs.items()
            )
            if isinstance(rate, int) and rate:
                moved = points.copy()
                moved[dimension] -= evaluate(value, region.bindings(points)) // rate
                moved = moved[:, self._dimensions[dimension].holds(moved[dimension])]
                for each in self._regions:
                    moved = moved[:, ~each.holds(moved)]
                self._left = np.concatenate([self._left, moved], axis=1)
                return
