"""The CPU schedule for a Winograd convolution.

A unit of work is a block of tiles for one chunk of output channels. Piece by piece of the input's channels,
the block is taken to the points, where each point has a matmul of its own. The sums are then taken back to
pixels, for the epilogue. All of that happens on the stack, and so in the thread's cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from inloco._base.dtypes import FLOAT32, UINT64
from inloco._base.symbolic import (
    Integer,
    Symbol,
    ceiling_divide,
    dot,
    extent_of,
    loop_variable,
    packed_strides,
    substitute,
)
from inloco._base.target import Machine
from inloco._graph.origin import NAN
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import microkernel
from inloco._schedule.cpu.convolution import rate_along
from inloco._schedule.cpu.epilogue import Epilogue
from inloco._schedule.cpu.microkernel import Entries, Microkernel, Operands
from inloco._schedule.cpu.winograd_transforms import LINE_BYTES, input_transform, output_transform
from inloco._schedule.emitter import Emitter
from inloco._schedule.reporting import is_suspect
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted
from inloco._schedule.windows import as_product
from inloco._schedule.winograd import PIECE, Winograd

# For a block's input and sums at the points. A thread's stack may be as small as 256 KB.
_BLOCK_BYTES = 216 << 10
_STACK_BYTES = _BLOCK_BYTES + (5 << 10)
_MOST_TILES = 48
# Between the matrices of two points, which would otherwise all meet in a few sets of the cache.
_SKEW_BYTES = 64
_SIZE = FLOAT32.itemsize


class _Strip(NamedTuple):
    """Tiles of a block that lie side by side: so many, from this one of the block and this pixel on."""

    tiles: Value
    first: Value
    image: Value
    top: Value
    left: Value


class _Winograd:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter = emitter = Emitter(machine, shares_sizes=True)
        self.builder, self.machine = emitter.builder, machine
        self.builder.kernel.needs_few_passes = True
        self.way: Winograd = opaque.detail.settings
        self.tile = self.way.tile
        channel, *corner, batch, y, x = opaque.integers
        # Pixels are counted row by row, in whatever order the epilogue has its axes.
        variables = tuple(each for each in (batch, y, x, channel) if isinstance(each, Symbol))
        self.stores, self.opaque, self.loops = as_product(replace(stage, variables=variables), opaque)
        self.images, self.height, self.width = (
            extent_of(each) if isinstance(each, Symbol) else 1 for each in (batch, y, x)
        )
        self.down, self.across = (ceiling_divide(each, self.way.side) for each in (self.height, self.width))
        _, self.channel, *positions = opaque.bound
        origin: dict[Symbol, Integer] = dict.fromkeys((*variables, *opaque.bound), 0)
        offset = opaque.operands[0].integers[0]
        self.corner = [emitter.argument(substitute(each, origin)) for each in corner]
        self.sizes = [emitter.argument(extent_of(each)) for each in positions]
        self.strides = [emitter.argument(rate_along(offset, each)) for each in positions]
        self.image_bytes = emitter.argument(rate_along(offset, batch) if isinstance(batch, Symbol) else 0)
        self.source = self.builder.moved(
            emitter.buffer(opaque.operands[0].detail), emitter.argument(substitute(offset, origin))
        )
        self.channels = emitter.argument(extent_of(self.channel))
        self.columns = emitter.argument(extent_of(self.loops.column))
        self._lay_out_stack()

    def _lay_out_stack(self) -> None:
        """`patches` is (point, tile, channel), and `sums` is (point, panel, tile, column).

        `pixels` then takes the place of `patches`, as (panel, row of a tile, tile, pixel of the row, column).
        A direct sum takes that of `sums`, for its own and for its operands.
        """
        way, tile, builder = self.way, self.tile, self.builder
        self.row_bytes = tile.columns * _SIZE
        tile_bytes = way.points * (LINE_BYTES + way.panels * self.row_bytes)
        self.most_tiles = min(_BLOCK_BYTES // tile_bytes, _MOST_TILES) // tile.rows * tile.rows
        panel_bytes, patch_spacing = (
            self.most_tiles * self.row_bytes,
            self.most_tiles * LINE_BYTES + _SKEW_BYTES,
        )
        sum_spacing = way.panels * panel_bytes + _SKEW_BYTES
        patch_bytes = max(way.points * patch_spacing, way.side**2 * sum_spacing)
        # Both sizes of tile have one text, and differ in their routines and in these arguments.
        self.side, self.points, self.panel_bytes, self.patch_spacing, self.sum_spacing = map(
            self.emitter.argument, (way.side, way.points, panel_bytes, patch_spacing, sum_spacing)
        )
        direct_bytes = way.side**2 * panel_bytes + PIECE * self.row_bytes + self.most_tiles * LINE_BYTES
        sum_bytes = max(way.points * sum_spacing, direct_bytes)
        stack = builder.scratch(max(_SKEW_BYTES + patch_bytes + sum_bytes, _STACK_BYTES))
        self.patches = self.pixels = builder.moved(stack, _SKEW_BYTES)
        self.sums = builder.moved(self.patches, self.emitter.argument(patch_bytes))

    def schedule(self) -> Schedule:
        emitter, builder, tile, loops = self.emitter, self.builder, self.tile, self.loops
        tiles, chunk_columns = self.images * self.down * self.across, self.way.panels * tile.columns
        blocks = ceiling_divide(tiles, self.most_tiles)
        units = ceiling_divide(extent_of(loops.column), chunk_columns) * blocks
        groups, block_count = emitter.argument(ceiling_divide(tiles, tile.rows)), emitter.argument(blocks)
        with builder.loop(builder.kernel.begin, builder.kernel.end) as unit:
            # A thread keeps to one chunk's weights if it can.
            chunk, block = unit / block_count, unit % block_count
            # Blocks differ by one register tile at most.
            self.first = block * groups / block_count * tile.rows
            self.last = builder.lesser(
                (block + 1) * groups / block_count * tile.rows, emitter.argument(tiles)
            )
            self.first_column = chunk * chunk_columns
            rest = self.columns - self.first_column
            self.panels = builder.lesser((rest + (tile.columns - 1)) / tile.columns, self.way.panels)
            self._sum_at_points()
            with builder.when(self._to_pixels(), rare=True):
                self._sum_directly()
            self._finish()
        elements = extent_of(loops.row) * extent_of(loops.column)
        epilogue = sum(each.cost for each in cost.varying(self.stores, loops.column))
        return emitter.finish(units, elements * (4 * extent_of(self.channel) + epilogue))

    @contextmanager
    def _strips(self) -> Iterator[_Strip]:
        builder = self.builder
        down, across = map(self.emitter.argument, (self.down, self.across))
        with builder.loop(self.first / across, (self.last - 1) / across + 1) as row:
            start = builder.greater(self.first, row * across)
            count = builder.lesser(self.last, (row + 1) * across) - start
            top, left = row % down * self.side, (start - row * across) * self.side
            yield _Strip(count, start - self.first, row / down, top, left)

    @contextmanager
    def _pieces(self) -> Iterator[tuple[Value, Value]]:
        """The first input channel of each, and how many it has."""
        with self.builder.loop(0, self.channels, PIECE) as start:
            yield start, self.builder.lesser(self.channels - start, PIECE)

    def _multiply(self, left: Buffer, right: Buffer, sums: Buffer, steps: Value, start: Value) -> None:
        """A line for each tile of the block, times a piece of a panel. Unless `start` is 0, it adds."""
        builder, tile, count = self.builder, self.tile, self.last - self.first
        heights = microkernel.usual_heights(tile)
        kind = Microkernel(self.machine, tile, FLOAT32, FLOAT32, FLOAT32, heights, "even", 0, False, True, 0)
        zero, groups = builder.constant(0), (count + (tile.rows - 1)) / tile.rows
        operands = Operands(
            left=left,
            rows=builder.constant(LINE_BYTES),
            row_count=count,
            stride=builder.constant(_SIZE),
            runs=Entries(left, zero),
            right=right,
            steps=steps / tile.steps,
            sums=sums,
            start=start,
            streams=Entries(left, zero),
            pace=(groups + (self.row_bytes * tile.steps - 1)) / groups,
            across=zero,
        )
        microkernel.call(builder, kind, operands)

    def _sum_at_points(self) -> None:
        builder, points = self.builder, self.points
        weights = self.emitter.buffer(self.opaque.operands[2].detail)
        used = builder.variable(self.first_column * self.channels * (points * _SIZE))
        with self._pieces() as (start, steps):
            with self._strips() as strip, builder.loop(0, strip.tiles) as number:
                arguments: list[Buffer | Value] = [
                    builder.moved(self.source, strip.image * self.image_bytes + start * _SIZE),
                    builder.moved(self.patches, (strip.first + number) * LINE_BYTES),
                    self.corner[0] + strip.top,
                    self.corner[1] + strip.left + number * self.side,
                    *self.sizes,
                    *self.strides,
                    steps * _SIZE,
                    self.patch_spacing,
                ]
                builder.call(input_transform(self.machine, self.way.side), arguments)
            with builder.loop(0, points) as point, builder.loop(0, self.panels) as panel:
                left = builder.moved(self.patches, point * self.patch_spacing)
                sums = builder.moved(self.sums, point * self.sum_spacing + panel * self.panel_bytes)
                self._multiply(left, builder.moved(weights, used.get()), sums, steps, start)
                used.set(used.get() + steps * self.row_bytes)

    def _pixel(self, panel: Value, row: Value | int, tile: Value) -> Buffer:
        """The first in one row of a tile."""
        offset = (panel * self.side + row) * self.panel_bytes + tile * self.row_bytes
        return self.builder.moved(self.pixels, offset * self.side)

    def _to_pixels(self) -> Value:
        """Gives whether any may be Inf or NaN."""
        builder, lanes = self.builder, self.tile.lanes
        probe = builder.scratch(self.machine.vector_bytes)
        builder.store(probe, 0, builder.constant(0, FLOAT32, lanes))
        distances = self.sum_spacing, self.side * self.panel_bytes, builder.constant(self.row_bytes)
        with builder.loop(0, self.panels) as panel, builder.loop(0, self.last - self.first) as tile:
            sums = builder.moved(self.sums, panel * self.panel_bytes + tile * self.row_bytes)
            builder.call(
                output_transform(self.machine, self.way.side, lanes),
                [sums, self._pixel(panel, 0, tile), probe, *distances],
            )
        return is_suspect(builder.load(probe, 0, FLOAT32, lanes), NAN)

    def _sum_directly(self) -> None:
        """Replaces the pixels that are not finite, since the transforms spread an Inf or NaN over its tile.

        Each place in a tile has a matmul for each tap, with the weights as the model gave them.
        """
        builder, side, lanes = self.builder, self.side, self.tile.lanes
        sum_bytes = side * side * self.panel_bytes
        right = builder.moved(self.sums, sum_bytes)
        left = builder.moved(right, PIECE * self.row_bytes)
        with builder.loop(0, self.panels) as panel:
            with builder.loop(0, 3) as row, builder.loop(0, 3) as column, self._pieces() as (start, steps):
                self._copy_weights(right, panel, [row, column], start, steps)
                with builder.loop(0, side * side) as place:
                    self._copy_pixels(left, place / side + row, place % side + column, start, steps)
                    self._multiply(
                        left,
                        right,
                        builder.moved(self.sums, place * self.panel_bytes),
                        steps,
                        row + column + start,
                    )
            with builder.loop(0, sum_bytes, lanes * _SIZE) as offset:
                place, tile = offset / self.panel_bytes, offset % self.panel_bytes / self.row_bytes
                pixel = self._pixel(panel, place / side, tile)
                within = place % side * self.row_bytes + offset % self.row_bytes
                old, new = (
                    builder.load(pixel, within, FLOAT32, lanes),
                    builder.load(self.sums, offset, FLOAT32, lanes),
                )
                builder.store(pixel, within, builder.select(abs(old) < float("inf"), old, new))

    def _copy_weights(
        self, right: Buffer, panel: Value, tap: list[Value], start: Value, steps: Value
    ) -> None:
        builder, loops, width = self.builder, self.loops, self.tile.columns
        axes = [loop_variable("tap row", 3), loop_variable("tap column", 3), self.channel]
        depth = dot(axes, packed_strides(tuple(map(extent_of, axes))))
        (weights,) = substituted([self.opaque.operands[1]], {loops.depth: depth})
        with builder.loop(0, width) as place, builder.loop(0, steps) as step:
            column = builder.lesser(self.first_column + panel * width + place, self.columns - 1)
            scope = Scope().having_all([*axes, loops.column], [*tap, start + step, column])
            weight = self.emitter.value(weights, scope)
            later = step % self.tile.steps
            builder.store(right, ((step - later) * width + place * self.tile.steps + later) * _SIZE, weight)

    def _copy_pixels(self, left: Buffer, row: Value, column: Value, start: Value, steps: Value) -> None:
        """That at one place of each tile's patch."""
        builder, lanes = self.builder, self.tile.lanes
        with self._strips() as strip, builder.loop(0, strip.tiles) as number:
            y = self.corner[0] + strip.top + row
            x = self.corner[1] + strip.left + number * self.side + column
            height, width = (each.bitcast(UINT64) for each in self.sizes)
            offset = strip.image * self.image_bytes + y * self.strides[0] + x * self.strides[1]
            with builder.loop(0, steps, lanes) as step:
                line = builder.moved(left, (strip.first + number) * LINE_BYTES + step * _SIZE)
                builder.store(line, 0, builder.constant(0, FLOAT32, lanes))
                with builder.when((y.bitcast(UINT64) < height) & (x.bitcast(UINT64) < width)):
                    active = builder.lesser(steps - step, lanes)
                    values = builder.load(
                        self.source, offset + (start + step) * _SIZE, FLOAT32, lanes, active
                    )
                    builder.store(line, 0, values)

    def _finish(self) -> None:
        emitter, builder, columns = self.emitter, self.builder, self.tile.columns
        epilogue = Epilogue(emitter, self.stores, self.opaque, self.loops, self.tile)
        height, width = map(emitter.argument, (self.height, self.width))
        with (
            self._strips() as strip,
            builder.loop(0, builder.lesser(height - strip.top, self.side)) as row,
            builder.loop(0, self.panels) as panel,
        ):
            first_pixel = (strip.image * height + strip.top + row) * width + strip.left
            last_pixel = first_pixel + builder.lesser(strip.tiles * self.side, width - strip.left)
            first_column = self.first_column + panel * columns
            count = builder.lesser(self.columns - first_column, columns)
            sums = self._pixel(panel, row, strip.first)
            epilogue.emit(Scope(), sums, first_column, count, first_pixel, last_pixel)


def schedule_winograd(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Winograd(stage, opaque, machine).schedule()
