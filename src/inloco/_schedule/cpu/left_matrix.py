"""How a product reads its left matrix: where it lies, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from inloco._base.symbolic import (
    Integer,
    extent_of,
    slope,
    substitute,
)
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term, typical
from inloco._schedule.windows import Loops

# Gives one row's element, or pair of them, at a step of the present run.
Reader = Callable[[Value], Value]


@dataclass(frozen=True)
class Rows:
    """The `count` rows of one tile from `first` on, `skipped` rows into their block."""

    first: Value
    count: Value
    skipped: Value

    def line(self, number: int) -> Value:
        """A tile that is too high computes its last row twice."""
        return self.count.builder.lesser(self.count - 1, number)


class Left:
    """The left matrix. Its depth is `runs` runs of `length` evenly spaced elements; here, just one."""

    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, tile: Tile) -> None:
        self.emitter, self.term, self.loops, self.tile = emitter, opaque.operands[0], loops, tile
        self.runs: int = 1
        self.may_be_one_row = True
        self.length: Integer = extent_of(loops.depth)
        # The bytes that a row adds to what its block reads.
        self.row_bytes = typical(self.length) * self.term.dtype.itemsize

    def begin_block(self, scope: Scope, first_row: Value, last_row: Value, most_rows: int) -> None:
        pass

    def readers(self, scope: Scope, rows: Rows, height: int, run: Value) -> list[Reader]:
        emitter, loops, offset = self.emitter, self.loops, self.term.integers[0]
        lines = [scope.having(loops.row, rows.first + rows.line(number)) for number in range(height)]
        rate = slope(offset, loops.depth)
        if rate is None:
            return [
                partial(lambda at, step: emitter.value(self.term, at.having(loops.depth, step)), each)
                for each in lines
            ]
        start, buffer = substitute(offset, {loops.depth: 0}), emitter.buffer(self.term.detail)
        return [
            self.reader(
                emitter.builder.moved(buffer, emitter.integer(start, each)), emitter.integer(rate, each)
            )
            for each in lines
        ]

    def reader(self, line: Buffer, stride: Value) -> Reader:
        builder, dtype, steps = self.emitter.builder, self.term.dtype, self.tile.steps
        return lambda step: builder.load(line, step * stride * steps, dtype, steps)
