"""A stage seen as rows: which rows of its results it writes, and which of another stage's it reads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from inloco._base import guards
from inloco._base.forks import cached_property
from inloco._base.intervals import interval
from inloco._base.symbolic import (
    Integer,
    Quotient,
    Symbol,
    atoms,
    extent_of,
    loop_variable,
    slope,
    substitute,
    symbols_of,
    variables_of,
)
from inloco._schedule.normalise import normalise
from inloco._schedule.stage import Stage, Storage, Term, substituted, walk

# What a stage that is restricted to some rows is passed.
IMAGE, FIRST_ROW, ROW_COUNT = Symbol("image", 0), Symbol("first row", 0), Symbol("row count")


class Strides(NamedTuple):
    """In bytes. The first is 0 if the stage has no variable for images."""

    image: Integer
    row: Integer


class Reach(NamedTuple):
    """The `period` rows from `k * period` on read only rows `k * step + low` to `k * step + high`."""

    period: int
    step: int
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Rows:
    """A stage whose bits do not depend on how it is cut along `row`, and along `image` outside that."""

    stage: Stage
    image: Symbol | None
    row: Symbol

    @property
    def images(self) -> Integer:
        return 1 if self.image is None else extent_of(self.image)

    @cached_property
    def loads(self) -> list[Term]:
        return [each for each in walk(self.stage.stores) if each.kind == "load"]

    @cached_property
    def strides(self) -> dict[Storage, Strides] | None:
        """Those of all that it stores, if that is scratch memory which it fills row after row."""
        found = {}
        for store in self.stage.stores:
            if store.kind != "store":
                continue
            storage, offset = store.detail, store.integers[0]
            row = slope(offset, self.row)
            if row is None or storage in found or guards.resolve(storage.size - self._size(row)) != 0:
                return None
            found[storage] = Strides(0 if self.image is None else row * extent_of(self.row), row)
            if row == 0 or variables_of([row]) or self._row_of(offset, found[storage]) != self.row:
                return None
        return found or None

    def _size(self, row_bytes: Integer) -> Integer:
        return self.images * extent_of(self.row) * row_bytes

    def _row_of(self, offset: Integer, strides: Strides) -> Integer:
        return (offset - strides.image * (0 if self.image is None else self.image)) // strides.row

    def reach(self, load: Term, strides: Strides) -> Reach | None:
        """None unless the rows that the load reads move on evenly with the stage's own."""
        row = substitute(self._row_of(load.integers[0], strides), self._windows)
        others = symbols_of(row) - {self.row}
        if self.image in others or not all(isinstance(each.extent, int) for each in others):
            return None
        quotients = {each for each in atoms(row, nested=True) if isinstance(each, Quotient)}
        divisors = [each.parts[1] for each in quotients if self.row in each.symbols]
        period = math.prod(each for each in divisors if isinstance(each, int))
        step = substitute(row, {self.row: self.row + period}) - row
        first = substitute(row, {self.row: loop_variable("phase", period)})
        ends = {each: extent_of(each) - 1 for each in symbols_of(first)}
        low, high = (substitute(each, ends) for each in interval(first, ends))
        if isinstance(step, int) and step > 0 and isinstance(low, int) and isinstance(high, int):
            return Reach(period, step, low, high)
        return None

    @cached_property
    def _windows(self) -> dict[Symbol, Integer]:
        """Where a convolution's positions are along the rows. Its schedule reads none outside the input."""
        opaque = self.stage.opaque()
        if opaque is None or opaque.detail.name == "matmul":
            return {}
        window = opaque.detail.settings
        axes = zip(opaque.bound[2:], opaque.integers[1:], window.lengths, window.dilations, strict=False)
        return {
            position: corner + loop_variable("tap", length) * gap
            for position, corner, length, gap in axes
            if self.row in symbols_of(corner)
        }

    def restricted(self) -> Stage:
        """The stage for `ROW_COUNT` rows from `FIRST_ROW` on, of one `IMAGE`."""
        row = loop_variable(self.row.name, ROW_COUNT)
        replacements = {self.row: FIRST_ROW + row, **({} if self.image is None else {self.image: IMAGE})}
        inner = self.stage.variables[self.stage.variables.index(self.row) + 1 :]
        stores = tuple(substituted(self.stage.stores, replacements))
        return replace(self.stage, variables=(row, *inner), stores=stores)


def ways_to_cut(stage: Stage) -> list[Rows]:
    """Along its outermost variable, and along the next."""
    terms, opaque = walk(stage.stores), stage.opaque()
    # The order of a reduction may follow from the number of rows.
    if stage.ordered_variables() or any(
        each.bound and each.kind not in ("opaque", "lookup") for each in terms
    ):
        return []
    if any(guards.has_counts(integer) for each in terms for integer in each.integers):
        return []
    whole: frozenset[Symbol] = frozenset()
    batch = None
    if opaque is not None:
        name, settings = opaque.detail.name, opaque.detail.settings
        if name == "matmul" and settings.is_packed:
            stage = normalise(stage)
            opaque = stage.opaque() or opaque
        elif name not in ("convolution", "depthwise") or settings.has_support:
            return []
        # Their schedules run along the channels or columns, and along the last axis of an image.
        whole = variables_of([opaque.integers[0], opaque.integers[-1]])
        batch = None if name == "matmul" else opaque.integers[1 + len(settings.lengths)]
    outer = stage.variables[:-1][:2]
    if any(guards.has_counts(extent_of(each)) for each in stage.variables):
        return []
    return [
        Rows(stage, outer[0] if depth else None, row)
        for depth, row in enumerate(outer)
        if whole.isdisjoint(outer[: depth + 1]) and row != batch
    ]
