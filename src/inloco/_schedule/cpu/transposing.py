"""The CPU schedule for a map that reads along one axis and writes along another.

Values are computed in the order of the reads, a square at a time, and turned in registers.
"""

from __future__ import annotations

from inloco._base.dtypes import DType
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Step, Symbol, atoms, ceiling_divide, extent_of, product, slope
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, integers_in, plain, typical, walk

# A unit of work has this many squares on a side, so that both orders find whole pages.
_SQUARES = 4


def _side(dtype: DType) -> int:
    """A line, but no more rows than there are registers."""
    return min(LINE_BYTES // dtype.itemsize, 16)


def _transposed(lines: list[Value]) -> list[Value]:
    builder, lanes = lines[0].builder, len(lines)
    if lines[0].dtype.itemsize >= 4:
        return builder.transposed(lines)
    # Narrow elements have no quick shuffle but the one that interleaves two vectors.
    picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(lines[: lanes // 2], lines[lanes // 2 :], strict=True)
        lines = [builder.shuffle(pair, half) for pair in pairs for half in (picks[:lanes], picks[lanes:])]
    return lines


def transposed_axes(stage: Stage, machine: Machine) -> tuple[Symbol, Symbol] | None:
    """The variables along which the stage reads and writes, if turning squares suits it."""
    store, *others = plain(stage.stores)
    if others or store.kind != "store" or store.bound:
        return None
    if any(each.kind in (*cost.SWEEPS, "lookup") for each in walk([store])):
        return None
    # The edges of a pad are better cut away, by the plain schedule.
    if any(isinstance(atom, Step) for each in integers_in([store]) for atom in atoms(each, nested=True)):
        return None
    long = [each for each in stage.variables if typical(extent_of(each)) >= _side(store.dtype)]
    written = next((each for each in long if cost.spacing(store, each) == 1), None)
    if written is None or not cost.transposes(store.operands, written):
        return None
    read = cost.best_variable(store.operands, long, machine)
    is_even = slope(store.integers[0], read) is not None
    return (
        (read, written) if read != written and is_even and not cost.transposes(store.operands, read) else None
    )


def schedule_transposing(stage: Stage, read: Symbol, written: Symbol, machine: Machine) -> Schedule:
    emitter, (store,) = Emitter(machine), stage.stores
    builder, dtype, size = emitter.builder, conversion.memory_type(store.dtype), store.dtype.itemsize
    # Wider vectors interleave only within each 16 bytes.
    side, lanes = _side(dtype), (machine.vector_bytes if size >= 4 else 16) // size
    square = builder.scratch(side * LINE_BYTES)
    outer = [each for each in stage.variables if each not in (read, written)]
    extents = [
        *map(extent_of, outer),
        *(ceiling_divide(extent_of(each), side * _SQUARES) for each in (read, written)),
    ]

    def compute(scope: Scope, along: Lanes, first: Value, count: Value) -> None:
        spread = scope.spreading(along)
        emitter.hoist(store.operands, spread)
        with builder.loop(0, count) as line:
            value = emitter.value(store.operands[0], spread.having(written, first + line))
            builder.store(square, line * LINE_BYTES, builder.coerce(conversion.to_memory(value), dtype, side))

    def target(scope: Scope, row: Value, column: Value) -> Buffer:
        offset = emitter.integer(store.integers[0], scope.having_all([read, written], [row, column]))
        return builder.moved(emitter.buffer(store.detail), offset)

    def turn(scope: Scope, row: Value, column: Value, rows: Value, columns: Value) -> None:
        is_whole = rows.equals(side) & columns.equals(side)
        with (
            builder.when(is_whole),
            builder.loop(0, side, lanes) as down,
            builder.loop(0, side, lanes) as across,
        ):
            corner = builder.moved(square, across * LINE_BYTES + down * size)
            lines = [builder.load(corner, number * LINE_BYTES, dtype, lanes) for number in range(lanes)]
            for number, line in enumerate(_transposed(lines)):
                builder.store(target(scope, row + down + number, column + across), 0, line)
        with builder.otherwise(), builder.loop(0, rows) as down, builder.loop(0, columns) as across:
            value = builder.load(square, across * LINE_BYTES + down * size, dtype)
            builder.store(target(scope, row + down, column), across * size, value)

    with emitter.work_units(extents) as ((*position, band), start, stop):
        scope = Scope().having_all(outer, position)
        height, width = (emitter.parameter(extent_of(each)) for each in (read, written))
        top, reach = band * (side * _SQUARES), side * _SQUARES
        with (
            builder.loop(start * reach, builder.lesser(stop * reach, width), side) as column,
            builder.loop(top, builder.lesser(top + reach, height), side) as row,
        ):
            rows, columns = builder.lesser(height - row, side), builder.lesser(width - column, side)
            with builder.when(rows.equals(side)):
                compute(scope, Lanes(read, row, side), column, columns)
            if extent_of(read) % side != 0:
                with builder.otherwise():
                    compute(scope, Lanes(read, row, side, rows), column, columns)
            turn(scope, row, column, rows, columns)
    return emitter.finish(product(extents), cost.work(stage.stores))
