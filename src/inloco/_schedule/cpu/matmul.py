"""The CPU schedule for a matrix product and its epilogue. A convolution is one with another kind of `Left`.

A unit of work is one panel of columns for one block of rows. The left matrix is read where it lies.
The right one comes as panels: packed ahead if it is constant, else piece by piece onto the stack, while the
microkernel fetches what is packed later.
Each piece of the depth is summed apart, which keeps the error of a long sum low. The pieces are added in
order, so no result depends on the tiling or the threads. `dot_products` and `split_depth` take over at some
sizes, when the right matrix is not constant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from inloco._base import symbolic
from inloco._base.dtypes import BOOL, INT64, DType
from inloco._base.symbolic import ceiling_divide, extent_of, loop_variable, product, slope, substitute
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import Pass, Schedule
from inloco._schedule.cpu import microkernel
from inloco._schedule.cpu.dot_products import suits_dot_products, sum_dot_products
from inloco._schedule.cpu.epilogue import Epilogue
from inloco._schedule.cpu.left_matrix import COPIED_ROWS, MOST_ROWS, Left
from inloco._schedule.cpu.microkernel import (
    BUSY_SUMS,
    LONGEST_PIECE,
    SHORT_RUN,
    Entries,
    Microkernel,
    Operands,
)
from inloco._schedule.cpu.packing import Packer, Piece
from inloco._schedule.cpu.split_depth import SplitDepth, suits_split_depth
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile, usual_piece
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted, typical, variable_or_unit
from inloco._schedule.windows import Loops, unravelled

# A block of the left matrix is reused by every panel, so it should stay in a small L2 cache.
_LEFT_BLOCK_BYTES = 256 << 10
_LEAST_ROWS = 48
# The last piece and the epilogue take turns on slabs of rows, whose sums and results so stay in L1.
_SLAB_BYTES = 6 << 10
# To fetch the weights from beyond L1 takes as long as this many rows take to multiply them.
_FETCHING_ROWS = 4


@dataclass(frozen=True)
class _Unit:
    """A unit of work, or a slab of one. Each pair is where a range starts and stops."""

    scope: Scope
    panel: Value
    chunk: Value
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    steps: tuple[Value, Value]

    @property
    def width(self) -> Value:
        return self.columns[1] - self.columns[0]


class Product:
    def __init__(self, stores: Sequence[Term], opaque: Term, loops: Loops, tile: Tile, left: Left) -> None:
        self.emitter, self.builder = left.emitter, left.emitter.builder
        self.stores, self.opaque, self.loops, self.tile, self.left = stores, opaque, loops, tile, left
        self.right, self.dtype = opaque.operands[1], opaque.dtype
        self.panel_type: DType = self.right.dtype if tile.is_packed else self.dtype
        self.step_bytes = tile.columns * tile.steps * self.panel_type.itemsize
        self.row_bytes = tile.columns * self.dtype.itemsize
        self.epilogue = Epilogue(self.emitter, stores, opaque, loops, tile)
        self.run = left.length // tile.steps
        self.piece_steps = usual_piece(self.builder.machine)
        self.longest_piece = self.piece_steps * 4 // 3 if left.runs > 1 else self.piece_steps
        if left.block:
            self.piece_steps = self.longest_piece = left.block.steps
        elif left.runs > 1 and typical(self.run) <= self.longest_piece:
            self.piece_steps = max(self.piece_steps // typical(self.run), 1) * typical(self.run)
        assert self.longest_piece <= LONGEST_PIECE
        self.packer = Packer(self.emitter, opaque, loops, tile, left.block)
        self.fetches = self.packer.fetches if self.emitter.shares_sizes and not tile.is_packed else None
        if self.fetches == "lines" and left.runs > 1:
            self.fetches = None
        self.slab_tiles = max(_SLAB_BYTES // (tile.rows * self.row_bytes), 1)
        # One row has too few sums in a panel to keep the units busy, so it takes several panels at once.
        self.wide = max(BUSY_SUMS // tile.vectors, 1)
        self.is_vector = symbolic.step(1 - extent_of(loops.row)) if self._may_be_vector() else 0
        is_plain = opaque.detail.name == "matmul" and not tile.is_packed
        self.has_dots = suits_dot_products(opaque, loops, tile) if is_plain else 0
        may_split = is_plain and suits_split_depth(loops) != 0
        self.split = SplitDepth(self.emitter, opaque, loops, tile) if may_split else None
        self.has_strips = not isinstance(extent_of(loops.column), int) and tile.vectors > 1
        self.run_microkernel = microkernel.call if self.emitter.shares_sizes else microkernel.inline
        # The block's sums wait here between pieces, and for the epilogue.
        self.sums = self.builder.scratch(MOST_ROWS * self.row_bytes)

    def schedule(self) -> Schedule:
        emitter, builder, tile, loops, split = self.emitter, self.builder, self.tile, self.loops, self.split
        rows, wide, is_vector = extent_of(loops.row), self.wide, self.is_vector
        blocks = ceiling_divide(rows, self._block_rows() // tile.rows * tile.rows)
        panels = ceiling_divide(extent_of(loops.column), tile.columns)
        units = panels + is_vector * (ceiling_divide(panels, wide) - panels)
        extents, chunks = [*map(extent_of, loops.batch), blocks, units], [split.chunks] if split else []
        row_count, columns = emitter.argument(rows), emitter.argument(extent_of(loops.column))
        tiles, block_count = emitter.argument(ceiling_divide(rows, tile.rows)), emitter.argument(blocks)
        span = emitter.argument(1 + is_vector * (wide - 1))
        with emitter.work_units([*chunks, *extents]) as ((*position, block), start, stop):
            chunk = position.pop(0) if split else builder.constant(0)
            steps = split.steps(chunk) if split else (chunk, emitter.argument(self.run * self.left.runs))
            scope = Scope().having_all(loops.batch, position)
            # Blocks differ by one tile at most.
            first_row = block * tiles / block_count * tile.rows
            last_row = builder.lesser((block + 1) * tiles / block_count * tile.rows, row_count)
            self.left.list_rows(scope, first_row, last_row)
            with builder.loop(start * span, builder.lesser(stop * span, emitter.argument(panels))) as panel:
                across = panel * tile.columns, builder.lesser((panel + 1) * tile.columns, columns)
                down = first_row, split.last_row(last_row, across[1]) if split else last_row
                self._unit(_Unit(scope.nested(), panel, chunk, down, across, steps))
        elements, count = product(map(extent_of, (*loops.batch, loops.row, loops.column))), product(extents)
        weights = product(map(extent_of, (loops.column, loops.depth))) if tile.is_packed else 0
        summing = elements * extent_of(loops.depth) + _FETCHING_ROWS * weights
        work = summing + elements * sum(each.cost for each in cost.varying(self.stores, loops.column))
        if split is None:
            return emitter.finish(count, work)
        first = Pass(split.is_split * split.chunks * count, split.is_split * summing)
        return replace(emitter.finish(count, work - first.work, first), workspace=split.workspace)

    def _block_rows(self) -> int:
        if self.left.is_copied:
            return COPIED_ROWS
        # A block also repays the reading of each panel, and a wide panel needs more rows for that.
        least = max(3 * self.tile.columns, _LEAST_ROWS)
        return min(max(_LEFT_BLOCK_BYTES // self.left.row_bytes, least), MOST_ROWS)

    def _unit(self, unit: _Unit) -> None:
        emitter, builder, tile, left = self.emitter, self.builder, self.tile, self.left
        scope, (first_row, last_row), (first_step, last_step) = unit.scope, unit.rows, unit.steps
        steps = emitter.argument(self.piece_steps)
        is_summed, first_line = self._sum_at_once(unit)
        tiles = (last_row - first_row + (tile.rows - 1)) / tile.rows
        # Sums that are ready go round this loop once, for the epilogue.
        with builder.loop(builder.select(is_summed, last_step - 1, first_step), last_step, steps) as start:
            stop = builder.lesser(start + steps, last_step)
            is_last, runs = stop.equals(last_step), left.list_runs(scope, start, stop)
            right = self._piece(unit, start, stop, is_summed)
            slab = builder.select(is_last, builder.constant(self.slab_tiles), MOST_ROWS)
            with builder.loop(0, tiles, slab) as done:
                top = first_row + done * tile.rows
                part = replace(unit, rows=(top, builder.lesser(top + slab * tile.rows, last_row)))
                # With nothing to keep between pieces, all slabs use the same lines.
                line = first_line + builder.select(is_summed | (start > first_step), done * tile.rows, 0)
                sums = builder.moved(self.sums, line * self.row_bytes)
                with builder.when(~is_summed):
                    corner = scope.having_all([self.loops.row, self.loops.column], [top, unit.columns[0]])
                    streams = self.epilogue.streams(corner, sums, is_last)
                    operands = self._operands(part, start, stop, runs, sums, streams)
                    pace, across = self._fetching(unit, Piece(start, stop, right), tiles, done)
                    self._multiply(operands(right=right, pace=pace, across=across), unit)
                with builder.when(is_last):
                    self._finish(part, sums)

    def _fetching(self, unit: _Unit, piece: Piece, tiles: Value, done: Value) -> tuple[Value, Value]:
        """A microkernel's `pace` and `across`, once so many of the block's tiles are `done`."""
        builder, steps, packer = self.builder, piece.stop - piece.start, self.packer
        pace = (tiles + (self.tile.columns * self.tile.steps * packer.size - 1)) / tiles
        if self.tile.is_packed:
            return pace, done * steps * pace
        if self.fetches is None:
            return builder.constant(0), builder.constant(0)
        if packer.down is not None and self.fetches == "lines":
            pace = builder.select(done > 0, 0, self.emitter.argument(packer.down))
        ahead = packer.ahead(unit.scope, unit.columns[0], piece.start, piece.stop)
        beyond = builder.address(piece.buffer) + steps * self.step_bytes
        return pace, builder.address(ahead) - beyond + done * steps * pace

    def _piece(self, unit: _Unit, start: Value, stop: Value, is_summed: Value) -> Buffer:
        """Those steps of the unit's panel."""
        builder, tile = self.builder, self.tile
        if tile.is_packed:
            return self._right_place(unit.scope.nested(), unit.panel, start)[0]
        copy = builder.scratch((self.longest_piece + tile.lanes) * self.step_bytes)
        piece = Piece(start, stop, builder.moved(copy, -start * self.step_bytes))
        read = builder.select(self._is_narrow(unit), unit.width, tile.columns)
        with builder.when(~is_summed):
            self.packer.pack(unit.scope, unit.columns[0], unit.width, read, piece)
        return copy

    def _operands(
        self, unit: _Unit, start: Value, stop: Value, runs: Entries, sums: Buffer, streams: Entries
    ) -> Callable[..., Operands]:
        """All but those of the right matrix."""
        return partial(
            Operands,
            *self.left.place(unit.scope.nested(), *unit.rows, start, stop),
            row_count=unit.rows[1] - unit.rows[0],
            stride=self.emitter.integer(self.left.stride, unit.scope.nested()),
            runs=runs,
            steps=stop - start,
            sums=sums,
            start=start - unit.steps[0],
            streams=streams,
        )

    def _is_narrow(self, unit: _Unit) -> Value:
        """A tile that was chosen for unknown columns may be mostly idle. Strips of one vector then do."""
        return unit.width <= (self.tile.columns // 2 if self.has_strips else 0)

    def _multiply(self, operands: Operands, unit: _Unit) -> None:
        builder, tile, kind, size = self.builder, self.tile, self._microkernel(), self.dtype.itemsize
        if self.has_strips:
            assert self.slab_tiles * tile.rows % BUSY_SUMS == 0, "a strip would spoil the next slab's sums"
            strip = replace(kind, heights=(BUSY_SUMS,), short_run=0, is_strip=True)
            with (
                builder.when(self._is_narrow(unit)),
                builder.loop(0, unit.width * size, tile.lanes * size) as place,
            ):
                right, sums = (builder.moved(each, place) for each in (operands.right, operands.sums))
                microkernel.call(builder, strip, replace(operands, right=right, sums=sums))
        with builder.otherwise() if self.has_strips else nullcontext():
            self.run_microkernel(builder, kind, operands)

    def _sum_at_once(self, unit: _Unit) -> tuple[Value, Value]:
        """The ways that need no panel. Gives whether one was taken, and the line at which the sums start."""
        emitter, builder, split = self.emitter, self.builder, self.split
        is_summed, line = builder.constant(False, BOOL), builder.constant(0)
        if split:
            is_summed = split.is_adding
            with builder.when(is_summed):
                split.add(unit.scope, self.sums, unit.rows, unit.columns)
        if self.has_dots != 0:
            has_dots = emitter.argument(self.has_dots) > 0
            with builder.when(has_dots & ~is_summed):
                ranges = unit.rows, unit.columns, unit.steps
                sum_dot_products(emitter, self.opaque, self.loops, self.tile, unit.scope, self.sums, ranges)
            is_summed |= has_dots
        if self.is_vector != 0:
            is_wide = (
                ~is_summed & (emitter.argument(self.is_vector) > 0) & unit.width.equals(self.tile.columns)
            )
            later, columns = unit.panel % self.wide, emitter.argument(extent_of(self.loops.column))
            is_joint = (unit.panel - later + self.wide) * self.tile.columns <= columns
            line = builder.select(is_wide & is_joint, later, 0)
            with builder.when(is_wide & line.equals(0)):
                self._sum_vector(unit, is_joint)
            is_summed |= is_wide
        if symbolic.is_counted(extent_of(self.loops.depth)):
            is_empty = emitter.argument(extent_of(self.loops.depth)).equals(0)
            with builder.when(is_empty):
                self._clear_sums()
            is_summed |= is_empty
        return is_summed, line

    def _clear_sums(self) -> None:
        builder, lanes = self.builder, self.tile.lanes
        with builder.loop(0, MOST_ROWS * self.row_bytes, lanes * self.dtype.itemsize) as place:
            builder.store(self.sums, place, builder.constant(0, self.dtype, lanes))

    def _sum_vector(self, unit: _Unit, is_joint: Value) -> None:
        """One row times a panel where it lies, and if it `is_joint`, times the next panels too."""
        builder, steps = self.builder, self.emitter.argument(self.piece_steps)
        kind = replace(
            self._microkernel(), right_type=self.right.dtype, heights=(1,), short_run=0, panels=self.wide
        )
        with builder.loop(*unit.steps, steps) as start:
            stop, none = builder.lesser(start + steps, unit.steps[1]), Entries(self.sums, builder.constant(0))
            right, across, down = self._right_place(unit.scope.nested(), unit.panel, start)
            operands = self._operands(
                unit, start, stop, self.left.list_runs(unit.scope, start, stop), self.sums, none
            )
            self.run_microkernel(
                builder, kind, operands(right=right, pace=down, across=builder.select(is_joint, across, 0))
            )

    def _add_excess(self, unit: _Unit, sums: Buffer) -> None:
        """The panel's extra steps, each row by row. See `_schedule/excess.py`."""
        builder, zero = self.builder, self.builder.constant(0)
        starts, steps, weights = (self.emitter.buffer(each.detail) for each in self.opaque.operands[2:])
        kind = replace(self._microkernel(), heights=(1,), short_run=0)
        first, last = (builder.load(starts, (unit.panel + each) * INT64.itemsize, INT64) for each in (0, 1))
        with builder.loop(first, last) as extra:
            step = builder.load(steps, extra * INT64.itemsize, INT64)
            runs = self.left.list_runs(unit.scope, step, step + 1)
            operands = self._operands(unit, step, step + 1, runs, sums, Entries(sums, zero))
            right, adds = builder.moved(weights, extra * self.step_bytes), builder.constant(1)
            microkernel.inline(builder, kind, operands(right=right, start=adds, pace=zero, across=zero))

    def _finish(self, unit: _Unit, sums: Buffer) -> None:
        if self.opaque.operands[2:]:
            self._add_excess(unit, sums)
        if self.split:
            with self.builder.when(self.split.is_saving):
                self.split.save(unit.scope, sums, unit.rows, unit.columns, unit.chunk)
        with self.builder.otherwise() if self.split else nullcontext():
            self.epilogue.emit(unit.scope.nested(), sums, unit.columns[0], unit.width, *unit.rows)

    def _may_be_vector(self) -> bool:
        columns, right = extent_of(self.loops.column), self.right
        has_panels = not isinstance(columns, int) or columns >= self.wide * self.tile.columns
        is_direct = self.tile.is_packed or (
            right.kind == "load"
            and cost.spacing(right, self.loops.column) == 1
            and slope(right.integers[0], self.loops.depth) is not None
        )
        is_paired = self.dtype.kind == "f" and self.tile.steps > 1
        return self.wide > 1 and has_panels and is_direct and not is_paired and self.left.may_be_one_row

    def _microkernel(self) -> Microkernel:
        left, rows, most = self.left, extent_of(self.loops.row), self.tile.rows
        heights = microkernel.usual_heights(self.tile)
        # A routine is shared by more layers if it knows nothing of their rows.
        if isinstance(rows, int) and not self.emitter.shares_sizes:
            heights = tuple(sorted({min(rows, most), rows % most or most}, reverse=True))
        return Microkernel(
            self.builder.machine,
            self.tile,
            self.dtype,
            left.term.dtype,
            self.panel_type,
            heights,
            left.rows,
            left.filler,
            has_runs=left.runs > 1,
            is_contiguous=left.stride == left.term.dtype.itemsize,
            short_run=self.run
            if isinstance(self.run, int) and self.run <= SHORT_RUN // self.tile.steps
            else 0,
            fetches=self.fetches,
        )

    def _right_place(self, scope: Scope, panel: Value, start: Value) -> tuple[Buffer, Value, Value]:
        """A panel's step `start` where it lies, the distance between panels, and that between steps."""
        emitter, loops, width = self.emitter, self.loops, self.tile.columns
        number = loop_variable("panel", ceiling_divide(extent_of(loops.column), width))
        offset = substitute(self.right.integers[0], {loops.column: number * width})
        head = substitute(offset, {loops.depth: 0})
        rates = slope(head, number), self.step_bytes if self.tile.is_packed else slope(offset, loops.depth)
        across, down = (emitter.argument(rate, scope) for rate in rates if rate is not None)
        corner = emitter.argument(substitute(head, {number: 0}), scope) + panel * across + start * down
        return self.builder.moved(emitter.buffer(self.right.detail), corner), across, down


def schedule_matmul(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    (column,), (depth,), tile = opaque.integers, opaque.bound, opaque.detail.settings
    column = variable_or_unit(column, "column")
    others = [each for each in stage.variables if each != column]
    candidates = [each for each in others if each not in opaque.operands[1].free]
    row = max(
        reversed(candidates), key=lambda each: typical(extent_of(each)), default=loop_variable("row", 1)
    )
    stores, joined, rows = list(stage.stores), [row], extent_of(row)
    if len(candidates) > 1 and not (isinstance(rows, int) and rows >= _LEAST_ROWS):
        # No one axis is sure to fill the tiles, so the rows run over all that share the right matrix.
        joined, extents = candidates, list(map(extent_of, candidates))
        row = loop_variable("row", product(extents))
        opaque, *stores = substituted(
            [opaque, *stores], dict(zip(joined, unravelled(row, extents), strict=True))
        )
    loops = Loops([each for each in others if each not in joined], row, column, depth)
    # A batch of matrices may be many tiny ones, for which a call and unknown sizes would be a real cost.
    emitter = Emitter(machine, shares_sizes=tile.is_packed or not loops.batch)
    emitter.builder.kernel.needs_few_passes = emitter.shares_sizes
    return Product(stores, opaque, loops, tile, Left(emitter, opaque, loops, tile)).schedule()
