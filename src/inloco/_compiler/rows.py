"""A stage seen as rows: which rows of its results it writes, and which of another stage's it reads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from inloco._base import guards
from inloco._base.forks import cached_property
from inloco._base.symbolic import (
    Integer,
    Quotient,
    Symbol,
    atoms,
    evaluate,
    extent_of,
    loop_variable,
    slope,
    substitute,
    symbols_of,
    variables_of,
)
from inloco._schedule.normalise import normalise
from inloco._schedule.stage import Stage, Storage, Term, rewrite, term, typical, walk
from inloco._schedule.support import has_support
from inloco._schedule.winograd import Winograd

# The rows that a load reads in one period are found by trying all its positions, up to so many.
_MOST_POINTS = 1 << 16
# What a stage that is restricted to some rows is passed.
IMAGE, FIRST_ROW, ROW_COUNT = Symbol("image", 0), Symbol("first row", 0), Symbol("row count")


class Strides(NamedTuple):
    """In bytes."""

    image: Integer
    row: Integer


class Reach(NamedTuple):
    """The `period` rows from `k * period` on read only rows `k * step + low` to `k * step + high`."""

    period: int
    step: int
    low: int
    high: int

    def rows_read(self, start: int, stop: int) -> range:
        """By the rows from `start` up to `stop`."""
        first, last = start // self.period, (stop - 1) // self.period
        return range(first * self.step + self.low, last * self.step + self.high + 1)


@dataclass(frozen=True, eq=False)
class Rows:
    """A stage whose bits do not depend on how it is cut along `row`, and along `image` outside that."""

    stage: Stage
    # A variable, or 0 if there is one image.
    image: Integer
    row: Symbol

    @property
    def images(self) -> Integer:
        return extent_of(self.image) if isinstance(self.image, Symbol) else 1

    @property
    def inner(self) -> tuple[Symbol, ...]:
        return self.stage.variables[self.stage.variables.index(self.row) + 1 :]

    @cached_property
    def opaque(self) -> Term | None:
        return self.stage.opaque()

    @property
    def suits_schedule(self) -> bool:
        """A matmul needs all its columns. A convolution is cut along the first axis of its images."""
        if self.opaque is None:
            return True
        column, *others = self.opaque.integers
        if self.opaque.detail.name == "matmul":
            return column not in (self.image, self.row)
        batch, *positions = others[1 - len(self.opaque.bound) :]
        return (self.image, self.row) in ((batch, each) for each in positions[:-1][:1])

    @property
    def alignment(self) -> int:
        """Cuts must lie at multiples of this, since a tile of Winograd's is rounded as one."""
        settings = self.opaque and self.opaque.detail.settings
        return settings.side if isinstance(settings, Winograd) else 1

    @cached_property
    def loads(self) -> list[Term]:
        return [each for each in walk(self.stage.stores) if each.kind == "load"]

    @cached_property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys([*(each.detail for each in self.loads), *self.stage.storages("store")]))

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
            found[storage] = Strides(row * extent_of(self.row), row)
            if row == 0 or variables_of([row]) or self._row_of(offset, found[storage]) != self.row:
                return None
        return found or None

    def _size(self, row_bytes: Integer) -> Integer:
        return self.images * extent_of(self.row) * row_bytes

    def _row_of(self, offset: Integer, strides: Strides) -> Integer:
        return (offset - strides.image * self.image) // strides.row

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
        extents = {self.row: period, **{each: typical(extent_of(each)) for each in others}}
        if not isinstance(step, int) or step <= 0 or math.prod(extents.values()) > _MOST_POINTS:
            return None
        rows = evaluate(row, dict(zip(extents, np.ix_(*map(range, extents.values())), strict=True)))
        return Reach(period, step, int(np.min(rows)), int(np.max(rows)))

    @cached_property
    def _windows(self) -> dict[Symbol, Integer]:
        """Where a convolution's positions are along the rows. Its schedule reads none outside the input."""
        if self.opaque is None or self.opaque.detail.name == "matmul":
            return {}
        positions, window = self.opaque.bound[2:], self.opaque.detail.settings
        axes = zip(positions, self.opaque.integers[1:], window.lengths, window.dilations, strict=False)
        return {
            position: corner + loop_variable("tap", length) * gap
            for position, corner, length, gap in axes
            if self.row in symbols_of(corner)
        }

    def restricted(self) -> Stage:
        """The stage for `ROW_COUNT` rows from `FIRST_ROW` on, of one `IMAGE`."""
        row = loop_variable(self.row.name, ROW_COUNT)

        def rule(old: Term, operands: list[Term]) -> Term:
            # A convolution's last integers only name its loops.
            names = len(old.integers) - (len(old.bound) - 1 if old.kind == "opaque" else 0)
            integers = [
                *(
                    substitute(each, {self.row: FIRST_ROW + row, self.image: IMAGE})
                    for each in old.integers[:names]
                ),
                *(substitute(each, {self.row: row, self.image: 0}) for each in old.integers[names:]),
            ]
            return term(old.kind, old.dtype, operands, old.detail, integers, old.bound)

        variables = (row, *self.inner)
        return replace(self.stage, variables=variables, stores=tuple(rewrite(self.stage.stores, rule)))


def ways_to_cut(stage: Stage) -> list[Rows]:
    """Along its outermost variable, and along the next.

    The schedule of a stage that has any must read no row beyond those that its loads name, need no
    workspace, and give an element the same bits whichever rows share its launch.
    """
    terms, opaque = walk(stage.stores), stage.opaque()
    sizes = [*map(extent_of, stage.variables), *(integer for each in terms for integer in each.integers)]
    # The order of a reduction may follow from the number of rows, and that of a scatter matters.
    if any(each.bound and each.kind not in ("opaque", "lookup") for each in terms):
        return []
    # Bands are laid out by the prologue, which knows no count.
    if any(map(guards.has_counts, sizes)):
        return []
    name = None if opaque is None else opaque.detail.name
    if opaque is not None and name == "matmul" and opaque.detail.settings.is_packed:
        stage = normalise(stage)
    elif name not in (None, "convolution", "depthwise", "winograd") or (opaque and has_support(opaque)):
        return []
    outer = stage.variables[:-1][:2]
    ways = [Rows(stage, outer[0] if depth else 0, row) for depth, row in enumerate(outer)]
    return [each for each in ways if each.suits_schedule]
