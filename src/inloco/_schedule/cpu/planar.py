"""The CPU schedule for a convolution whose lanes run along a row of pixels.

The rows are cut into vectors, and a unit of work is a block of those. The input holds all the zeros that are
read, so a term of the sum is the same distance away for every pixel. A table of those distances makes one
small loop do for any window.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from inloco._base.dtypes import INT64
from inloco._base.symbolic import (
    Symbol,
    ceiling_divide,
    dot,
    extent_of,
    loop_variable,
    product,
    substitute,
)
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.access import Strip
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.convolution import rate_along
from inloco._schedule.emitter import Emitter
from inloco._schedule.planar import planar_tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted, typical, variable_or_unit
from inloco._schedule.windows import Window, unravelled

# The vectors of sums that wait for the epilogue.
_BLOCK_SUMS = 192
# So many terms are summed apart, which keeps the error of a long sum low.
_PIECE_STEPS = 384
# A term's entry has the offset of its pixel, and that of its weights.
_STEP_BYTES = 16


class _Run(NamedTuple):
    """Vectors of a block that lie in one row: the first one's number in the block, and their pixels."""

    scope: Scope
    first: Value
    start: Value
    stop: Value


class _Planar:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder, self.dtype, self.size = self.emitter.builder, opaque.dtype, machine.vector_bytes
        self.builder.kernel.needs_few_passes = True
        self.window: Window = opaque.detail.settings
        channel, self.pixel = opaque.integers[0], variable_or_unit(opaque.integers[-1], "pixel")
        outputs = (typical(extent_of(channel)) if isinstance(channel, Symbol) else 1) // self.window.groups
        self.group, self.column = loop_variable("group", self.window.groups), loop_variable("column", outputs)
        split = dot([each if extent_of(each) != 1 else 0 for each in (self.group, self.column)], (outputs, 1))
        self.opaque, *self.stores = substituted(
            [opaque, *stage.stores], {channel: split} if isinstance(channel, Symbol) else {}
        )
        self.outer = [each for each in stage.variables if each not in (channel, self.pixel)]
        self.lanes, self.tile = self.size // self.dtype.itemsize, planar_tile(machine, outputs)
        self.across = ceiling_divide(extent_of(self.pixel), self.lanes)
        self.most = _BLOCK_SUMS // (self.tile.vectors * self.tile.outputs) * self.tile.vectors
        self.source, self.weights = self.opaque.operands
        self.depth, self.channel, *self.positions = self.opaque.bound
        corner = dict(zip(self.positions, self.opaque.integers[1:], strict=False))
        self.corner = substitute(self.source.integers[0], {self.channel: 0, **corner})

    def schedule(self) -> Schedule:
        emitter, builder, tile = self.emitter, self.builder, self.tile
        rows = product(map(extent_of, self.outer))
        extents = [self.window.groups, ceiling_divide(rows * self.across, self.most)]
        steps, sums = self._list_steps(), builder.scratch(_BLOCK_SUMS * self.size)
        with emitter.work_units(extents) as ((group,), start, stop), builder.loop(start, stop) as block:
            self.scope, self.first = Scope().having(self.group, group), block * self.most
            self.last = builder.lesser(self.first + self.most, emitter.parameter(rows * self.across))
            vectors = self._list_vectors()
            with builder.loop(0, emitter.parameter(extent_of(self.column)), tile.outputs) as column:
                with builder.loop(0, self.last - self.first, tile.vectors) as first:
                    self._sum(steps, vectors, first, column, builder.moved(sums, first * self.size))
                self._finish(sums, column)
        elements = rows * extent_of(self.pixel) * extent_of(self.column) * self.window.groups
        epilogue = sum(each.cost for each in cost.varying(self.stores, self.pixel))
        return emitter.finish(product(extents), elements * (extent_of(self.depth) + epilogue))

    def _list_steps(self) -> Buffer:
        """Channel by channel, so that the taps of each find its lines in the cache."""
        emitter, builder, window = self.emitter, self.builder, self.window
        offset, channels = self.source.integers[0], extent_of(self.channel)
        tap = loop_variable("tap", product(window.lengths))
        gaps = [
            rate_along(offset, each) * gap for each, gap in zip(self.positions, window.dilations, strict=True)
        ]
        offsets = (
            dot(unravelled(tap, window.lengths), gaps) + rate_along(offset, self.channel) * self.channel,
            rate_along(self.weights.integers[0], self.depth) * (tap * channels + self.channel),
        )
        steps = builder.scratch(typical(extent_of(self.depth)) * _STEP_BYTES)
        with emitter.scalar_loops(Scope(), [self.channel, tap], []) as scope:
            entry = emitter.integer((self.channel * extent_of(tap) + tap) * _STEP_BYTES, scope)
            for place, each in enumerate(offsets):
                builder.store(steps, entry + place * INT64.itemsize, emitter.integer(each, scope))
        return steps

    @contextmanager
    def _runs(self) -> Iterator[_Run]:
        emitter, builder = self.emitter, self.builder
        across, width = emitter.parameter(self.across), emitter.parameter(extent_of(self.pixel))
        with builder.loop(self.first / across, (self.last - 1) / across + 1) as row:
            scope, rest = self.scope, row
            for variable in reversed(self.outer):
                extent = emitter.parameter(extent_of(variable))
                scope, rest = scope.having(variable, rest % extent), rest / extent
            start = builder.greater(self.first - row * across, 0)
            stop = builder.lesser((self.last - row * across) * self.lanes, width)
            yield _Run(scope, row * across + start - self.first, start * self.lanes, stop)

    def _list_vectors(self) -> Buffer:
        """The offset of each one's first term."""
        builder = self.builder
        vectors = builder.scratch(self.most * INT64.itemsize)
        with self._runs() as run, builder.loop(run.start, run.stop, self.lanes) as pixel:
            number = run.first + (pixel - run.start) / self.lanes
            offset = self.emitter.integer(self.corner, run.scope.having(self.pixel, pixel))
            builder.store(vectors, number * INT64.itemsize, offset)
        return vectors

    def _sum(self, steps: Buffer, vectors: Buffer, first: Value, column: Value, sums: Buffer) -> None:
        """One tile. Past the end of the block, it repeats the last vector."""
        emitter, builder, tile, dtype = self.emitter, self.builder, self.tile, self.dtype
        numbers = (builder.lesser(first + each, self.last - self.first - 1) for each in range(tile.vectors))
        lines = [
            builder.moved(
                emitter.buffer(self.source.detail), builder.load(vectors, each * INT64.itemsize, INT64)
            )
            for each in numbers
        ]
        offset = self.weights.integers[0]
        scope = self.scope.having_all([self.column, self.depth], [column, builder.constant(0)])
        weights = builder.moved(emitter.buffer(self.weights.detail), emitter.integer(offset, scope))
        spacing, stride = (
            emitter.parameter(rate_along(offset, self.column)),
            rate_along(self.corner, self.pixel),
        )
        length, piece = typical(extent_of(self.depth)) * _STEP_BYTES, _PIECE_STEPS * _STEP_BYTES
        with builder.loop(0, length, piece) as start:
            totals = {
                (output, number): builder.variable(builder.constant(0, dtype, self.lanes))
                for output in range(tile.outputs)
                for number in range(tile.vectors)
            }
            with builder.loop(start, builder.lesser(start + piece, length), _STEP_BYTES) as entry:
                away, row = builder.load(steps, entry, INT64), builder.load(steps, entry + 8, INT64)
                rate = stride if isinstance(stride, int) else emitter.parameter(stride)
                pixels = [Strip(line, away, rate, self.lanes, None).load(dtype) for line in lines]
                factors = builder.moved(weights, row)
                for output in range(tile.outputs):
                    weight = builder.load(factors, spacing * output, dtype)
                    for number, values in enumerate(pixels):
                        totals[output, number].set(builder.fma(values, weight, totals[output, number].get()))
            places = {
                (output * self.most + number) * self.size: each for (output, number), each in totals.items()
            }
            if length > piece:
                with builder.when(start > 0):
                    for place, total in places.items():
                        total.set(total.get() + builder.load(sums, place, dtype, self.lanes))
            for place, total in places.items():
                builder.store(sums, place, total.get())

    def _finish(self, sums: Buffer, column: Value) -> None:
        emitter, builder = self.emitter, self.builder
        # Where the sums of a row's first pixel would lie.
        head = loop_variable("head", _BLOCK_SUMS * self.size)
        stores = emitter.reading(self.stores, self.opaque, sums, head + self.pixel * self.dtype.itemsize)

        with self._runs() as run, builder.loop(0, self.tile.outputs) as output:
            place = (output * self.most + run.first) * self.size - run.start * self.dtype.itemsize
            scope = run.scope.having_all([self.column, head], [column + output, place])
            widths, span = (self.lanes, self.lanes), (run.start, run.stop)
            emitter.vector_loop(scope, self.pixel, stores, emitter.store, widths, span, is_ragged=True)


def schedule_planar(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Planar(stage, opaque, machine).schedule()
