"""How a matmul reads its left matrix: where it lies, a few rows at a time."""

from __future__ import annotations

from typing import Literal

from inloco._base.forks import cached_property
from inloco._base.symbolic import Integer, extent_of, loop_variable, slope, substitute, variables_of
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.cpu.microkernel import LONGEST_PIECE, ROW_BYTES, RUN_BYTES, Entries
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term, typical
from inloco._schedule.windows import Block, Loops

# The most rows in a block.
MOST_ROWS = 144
# Of a matrix that is copied.
COPIED_ROWS = 24


class Left:
    """The left matrix. Its depth is `runs` runs of `length` evenly spaced elements; here, just one."""

    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, tile: Tile) -> None:
        self.emitter, self.builder, self.term = emitter, emitter.builder, opaque.operands[0]
        self.loops, self.tile = loops, tile
        self.runs, self.length = 1, extent_of(loops.depth)
        # The bytes that a row adds to what its block reads.
        self.row_bytes = typical(self.length) * self.term.dtype.itemsize
        self.filler, self.is_padded = 0, False
        # An element lies at the sum of its row's offset, its run's, and a stride for each step of the run.
        self.row_offset = substitute(self.term.integers[0], {loops.depth: 0})
        self.tap = loop_variable("tap", 1)
        self.tap_offset: Integer = 0
        rate = slope(self.term.integers[0], loops.depth)
        # Where no stride does that, each piece of a block is first copied onto the stack.
        self.is_copied = rate is None or loops.row in variables_of([rate])
        self.stride = self.term.dtype.itemsize if rate is None or self.is_copied else rate
        self.may_be_one_row = True
        # If given, the runs are the taps of one block after another.
        self.block: Block | None = None

    @property
    def rows(self) -> Literal["even", "listed", "padded"]:
        if self.is_padded:
            return "padded"
        return "even" if self.is_copied or slope(self.row_offset, self.loops.row) is not None else "listed"

    @cached_property
    def _copy(self) -> Buffer:
        return self.builder.scratch(COPIED_ROWS * LONGEST_PIECE * self.term.dtype.itemsize)

    def inside(self, row: Scope) -> Value:
        """A bit for each of a padded row's runs that lies inside the input."""
        raise NotImplementedError

    def list_rows(self, scope: Scope, first_row: Value, last_row: Value) -> None:
        if self.rows == "even":
            return
        builder = self.builder
        self._rows = builder.moved(builder.scratch(ROW_BYTES * MOST_ROWS), -first_row * ROW_BYTES)
        with builder.loop(first_row, last_row) as row:
            inner, place = scope.having(self.loops.row, row), row * ROW_BYTES
            builder.store(self._rows, place, self.emitter.integer(self.row_offset, inner))
            if self.is_padded:
                builder.store(self._rows, place + 8, self.inside(inner))

    def list_runs(self, scope: Scope, start: Value, stop: Value) -> Entries:
        """Those that hold the steps from `start` to `stop`."""
        emitter, builder = self.emitter, self.builder
        if self.runs == 1:
            return Entries(emitter.buffer(self.term.detail), builder.constant(0))
        entries = builder.scratch(RUN_BYTES * min(self.runs, LONGEST_PIECE + 1))
        length = emitter.argument(self.length // self.tile.steps)
        first, last = start / length, (stop + length - 1) / length
        with builder.loop(first, last) as run:
            entry, passed = builder.moved(entries, (run - first) * RUN_BYTES), run * length
            skipped = builder.greater(start - passed, 0)
            offset = emitter.integer(self.tap_offset, scope.having(self.tap, run))
            builder.store(entry, 0, offset + skipped * emitter.integer(self.stride * self.tile.steps, scope))
            builder.store(entry, 8, builder.lesser(stop - passed, length) - skipped)
            builder.store(entry, 16, builder.constant(1) << ((run - first if self.block else run) & 63))
        return Entries(entries, (last - first) * RUN_BYTES)

    def place(
        self, scope: Scope, first_row: Value, last_row: Value, start: Value, stop: Value
    ) -> tuple[Buffer, Value | Buffer]:
        """The matrix for one piece of some rows of a block, and their distance or else their entries."""
        emitter, builder, loops = self.emitter, self.builder, self.loops
        if self.is_copied:
            copy, size = self._copy, self.term.dtype.itemsize
            with builder.loop(first_row, last_row) as row, builder.loop(start, stop) as step:
                value = emitter.value(self.term, scope.having_all([loops.row, loops.depth], [row, step]))
                builder.store(copy, ((row - first_row) * LONGEST_PIECE + step - start) * size, value)
            return copy, builder.constant(LONGEST_PIECE * size)
        source, rate = emitter.buffer(self.term.detail), slope(self.row_offset, loops.row)
        if self.runs == 1:
            source = builder.moved(source, start * emitter.integer(self.stride * self.tile.steps, scope))
        if rate is None or self.is_padded:
            return source, builder.moved(self._rows, first_row * ROW_BYTES)
        distance = emitter.argument(rate, scope)
        corner = emitter.argument(substitute(self.row_offset, {loops.row: 0}), scope)
        return builder.moved(source, corner + first_row * distance), distance
