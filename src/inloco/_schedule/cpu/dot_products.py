"""A skinny matmul whose matrices are both contiguous along the depth, as in `vector @ weights.T`.

Turning the right matrix into panels would cost more than multiplying by it. So lanes run along the depth.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from inloco._base.dtypes import DType
from inloco._base.symbolic import Integer, extent_of, slope, step
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value
from inloco._schedule import cost
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term
from inloco._schedule.windows import Loops

# With more rows, the panels pay. With less depth, adding up the lanes takes too long.
_MOST_ROWS, _LEAST_DEPTH = 24, 128
# The vectors that are summed apart.
_PIECE_VECTORS = 128
_TILE_COLUMNS = 4


def suits_dot_products(opaque: Term, loops: Loops, tile: Tile) -> Integer:
    """1 for the sizes at which it does, else 0."""
    is_contiguous = all(
        side.kind == "load"
        and cost.spacing(side, loops.depth) == 1
        and slope(side.integers[0], line) is not None
        for side, line in zip(opaque.operands, (loops.row, loops.column), strict=True)
    )
    if opaque.dtype.kind != "f" or not is_contiguous or tile.columns % _TILE_COLUMNS:
        return 0
    return step(_MOST_ROWS - extent_of(loops.row)) * step(extent_of(loops.depth) - _LEAST_DEPTH)


def sum_dot_products(
    emitter: Emitter,
    opaque: Term,
    loops: Loops,
    tile: Tile,
    scope: Scope,
    sums: Buffer,
    ranges: Sequence[tuple[Value, Value]],
) -> None:
    """Fills a block's sums. `ranges` are where its rows, its columns and its steps start and stop."""
    builder = emitter.builder
    corner = scope.having_all([loops.row, loops.column, loops.depth], [start for start, _ in ranges])
    arguments: list[Buffer | Value] = [sums, *(stop - start for start, stop in ranges)]
    for side, line in zip(opaque.operands, (loops.row, loops.column), strict=True):
        first = builder.moved(emitter.buffer(side.detail), emitter.integer(side.integers[0], corner))
        rate = slope(side.integers[0], line)
        assert rate is not None
        arguments += first, emitter.integer(rate, corner)
    builder.call(_routine(emitter.machine, opaque.dtype, opaque.operands[1].dtype, tile.columns), arguments)


@lru_cache(maxsize=16)
def _routine(machine: Machine, dtype: DType, right_type: DType, line_columns: int) -> Kernel:
    builder, size = Builder(machine, is_routine=True), dtype.itemsize
    sums, rows, columns, steps = builder.buffer_parameter(), *(builder.integer_parameter() for _ in range(3))
    (left, down), (right, across) = (
        (builder.buffer_parameter(), builder.integer_parameter()) for _ in range(2)
    )
    lanes, height = max(machine.vector_bytes // size, _TILE_COLUMNS), 4 if machine.registers > 16 else 3
    middle, piece = rows - rows % height, _PIECE_VECTORS * lanes
    with builder.loop(0, steps, piece) as start, builder.loop(0, columns, _TILE_COLUMNS) as first:
        stop = builder.lesser(start + piece, steps)
        numbers = (builder.lesser(first + each, columns - 1) for each in range(_TILE_COLUMNS))
        rights = [builder.moved(right, each * across) for each in numbers]
        for low, high, count in ((builder.constant(0), middle, height), (middle, rows, 1)):
            with builder.loop(low, high, count) as top:
                lefts = [builder.moved(left, (top + each) * down) for each in range(count)]
                corner = builder.moved(sums, (top * line_columns + first) * size)
                for number, total in enumerate(_tile(lefts, rights, start, stop, dtype, right_type, lanes)):
                    earlier = builder.load(corner, number * line_columns * size, dtype, _TILE_COLUMNS)
                    builder.store(
                        corner, number * line_columns * size, builder.select(start > 0, earlier, 0) + total
                    )
    builder.kernel.needs_few_passes = True
    return builder.kernel


def _tile(
    lefts: list[Buffer],
    rights: list[Buffer],
    start: Value,
    stop: Value,
    dtype: DType,
    right_type: DType,
    lanes: int,
) -> list[Value]:
    """For each row, a vector of its products with the columns."""
    builder = start.builder
    totals = [[builder.variable(builder.constant(0, dtype, lanes)) for _ in rights] for _ in lefts]

    def advance(first: Value, active: Value | None) -> None:
        vectors = [builder.load(each, first * dtype.itemsize, dtype, lanes, active) for each in lefts]
        for number, line in enumerate(rights):
            stored = builder.load(
                line, first * right_type.itemsize, conversion.memory_type(right_type), lanes, active
            )
            right = conversion.cast(conversion.from_memory(stored, right_type), right_type, dtype)
            for left, row in zip(vectors, totals, strict=True):
                row[number].set(builder.fma(left, right, row[number].get()))

    middle = start + ((stop - start) & -lanes)
    with builder.loop(start, middle, lanes) as first:
        advance(first, None)
    with builder.when(middle < stop):
        advance(middle, stop - middle)
    return [
        builder.lane_sums([builder.fold(each.get(), Value.__add__, _TILE_COLUMNS) for each in row])
        for row in totals
    ]
