"""A deep matmul with a small result, such as the Gram matrix of tall data, has too few blocks for threads.

So a first pass sums chunks of the depth into the workspace, and the last pass adds them in order. A chunk's
operands also stay in the cache while its panels take their turns. Only the sizes decide on the chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from inloco._base.symbolic import (
    Integer,
    ceiling_divide,
    dot,
    extent_of,
    is_counted,
    packed_strides,
    product,
    step,
)
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.addresses import PASS, WORKSPACE
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term, substituted
from inloco._schedule.windows import Loops

_LEAST_DEPTH = 4096
# A chunk is a multiple of this, which is whole pieces on every target.
_CHUNK_STEPS = 384
# These bound the workspace.
_LONGEST_SIDE, _MOST_CHUNKS = 256, 128

# Where it starts and stops.
_Range = tuple[Value, Value]


def suits_split_depth(loops: Loops) -> Integer:
    """1 for the sizes at which it does, else 0."""
    # A batch counts as more rows, so that the bits do not depend on whether it was joined to them.
    sides = product(map(extent_of, (*loops.batch, loops.row))), extent_of(loops.column)
    return product(step(_LONGEST_SIDE - each) for each in sides) * step(extent_of(loops.depth) - _LEAST_DEPTH)


class SplitDepth:
    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, tile: Tile) -> None:
        self.emitter, self.builder, self.loops, self.tile = emitter, emitter.builder, loops, tile
        self.dtype, self.is_split = opaque.dtype, suits_split_depth(loops)
        self._length = ceiling_divide(extent_of(loops.depth), _MOST_CHUNKS * _CHUNK_STEPS) * _CHUNK_STEPS
        self.chunks = ceiling_divide(extent_of(loops.depth), self._length)
        # The sums of one chunk, with rows of whole vectors.
        width = ceiling_divide(extent_of(loops.column), tile.lanes) * tile.lanes
        shape = (*map(extent_of, (*loops.batch, loops.row)), width)
        self._offset = dot(
            (*loops.batch, loops.row, loops.column), packed_strides(shape, self.dtype.itemsize)
        )
        self._chunk_bytes = product(shape) * self.dtype.itemsize
        # Memory is laid out for the most that a count can be, which may be far more than is ever split.
        sides = (_LONGEST_SIDE if is_counted(each) else each for each in (product(shape[:-1]), width))
        chunks = _MOST_CHUNKS if is_counted(self.chunks) else self.chunks
        self.workspace = self.is_split * chunks * product(sides) * self.dtype.itemsize
        left, right = opaque.operands
        is_square = extent_of(loops.row) == extent_of(loops.column)
        self._is_symmetric = is_square and substituted([left], {loops.row: loops.column}) == [right]
        self.is_saving = emitter.parameter(PASS) > 0
        self.is_adding = ~self.is_saving & (emitter.parameter(self.is_split) > 0)

    def steps(self, chunk: Value) -> _Range:
        """Where a unit's part of the depth starts and stops. In the last pass the chunk is 0."""
        length, depth = map(self.emitter.parameter, (self._length, extent_of(self.loops.depth)))
        start = chunk * length
        return start, self.builder.select(self.is_saving, self.builder.lesser(start + length, depth), depth)

    def last_row(self, last_row: Value, last_column: Value) -> Value:
        """Of a symmetric result, the first pass leaves out what lies below each panel's diagonal square."""
        if not self._is_symmetric:
            return last_row
        return self.builder.select(self.is_saving, self.builder.lesser(last_row, last_column), last_row)

    def save(self, scope: Scope, sums: Buffer, rows: _Range, columns: _Range, chunk: Value) -> None:
        builder = self.builder
        saved = builder.moved(
            self.emitter.buffer(WORKSPACE), chunk * self.emitter.parameter(self._chunk_bytes)
        )
        with self._vectors(rows, columns) as (row, column, place):
            vector = builder.load(sums, place, self.dtype, self.tile.lanes)
            builder.store(saved, self._place(scope, row, column), vector)

    def add(self, scope: Scope, sums: Buffer, rows: _Range, columns: _Range) -> None:
        emitter, builder, dtype, lanes = self.emitter, self.builder, self.dtype, self.tile.lanes

        def add_up(read: Callable[[Buffer], Value], place: Value) -> None:
            total = builder.variable(builder.constant(0, dtype, lanes))
            spacing = emitter.parameter(self._chunk_bytes)
            with builder.loop(0, emitter.parameter(self.chunks)) as chunk:
                total.set(total.get() + read(builder.moved(emitter.buffer(WORKSPACE), chunk * spacing)))
            builder.store(sums, place, total.get())

        with self._vectors(rows, columns) as (row, column, place):
            if self._is_symmetric:
                with builder.when(row >= columns[1]):
                    across = builder.lesser(column + builder.sequence(range(lanes)), columns[1] - 1)
                    mirrored = self._place(scope, across, row)
                    add_up(lambda saved: builder.gather(saved, mirrored, dtype), place)
            with builder.otherwise() if self._is_symmetric else nullcontext():
                offset = self._place(scope, row, column)
                add_up(lambda saved: builder.load(saved, offset, dtype, lanes), place)

    def _place(self, scope: Scope, row: Value, column: Value) -> Value:
        return self.emitter.integer(
            self._offset, scope.having_all([self.loops.row, self.loops.column], [row, column])
        )

    @contextmanager
    def _vectors(self, rows: _Range, columns: _Range) -> Iterator[tuple[Value, Value, Value]]:
        """The row and first column of each, and its place among a block's sums."""
        with self.builder.loop(*rows) as row, self.builder.loop(*columns, self.tile.lanes) as column:
            element = (row - rows[0]) * self.tile.columns + column - columns[0]
            yield row, column, element * self.dtype.itemsize
