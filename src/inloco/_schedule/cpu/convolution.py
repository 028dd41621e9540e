"""The CPU schedule for a convolution: a product whose rows are pixels, and are read tap by tap.

No patch is ever copied. A tap that falls outside the input reads a row of zeros instead.
"""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from inloco._base.dtypes import INT64, UINT64
from inloco._base.symbolic import (
    Integer,
    Symbol,
    dot,
    extent_of,
    loop_variable,
    slope,
    substitute,
)
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.left_matrix import Left, Reader, Rows
from inloco._schedule.cpu.matmul import Product
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, typical
from inloco._schedule.windows import Loops, Window, as_product, unravelled


def rate_along(offset: Integer, variable: Symbol) -> Integer:
    rate = slope(offset, variable)
    assert rate is not None, "the input was arranged evenly"
    return rate


class _Patches(Left):
    """A run is the channels of one tap, or of several taps if they lie end to end."""

    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, window: Window) -> None:
        assert window.tile is not None
        super().__init__(emitter, opaque, loops, window.tile)
        _, channel, *self.positions = opaque.bound
        padded = window.padded
        self.window, self.padded, self.corner = window, padded, opaque.integers[1 : 1 + len(self.positions)]
        offset = self.term.integers[0]
        self.stride, self.length = rate_along(offset, channel), extent_of(channel)
        self.row_bytes = 2 * typical(self.length) * self.term.dtype.itemsize
        self.first_tap = substitute(
            offset, {channel: 0, **dict(zip(self.positions, self.corner, strict=True))}
        )
        lengths = list(window.lengths)
        steps = [
            rate_along(offset, each) * gap for each, gap in zip(self.positions, window.dilations, strict=True)
        ]
        while (
            steps
            and not any(padded)
            and (self.length == 1 or lengths[-1] == 1 or steps[-1] == self.stride * self.length)
        ):
            self.stride = steps[-1] if self.length == 1 else self.stride
            self.length = self.length * lengths.pop()
            steps.pop()
        # An image of open height and width is hardly ever one pixel, and not worth the code for that.
        self.may_be_one_row = len(self.positions) == 1 or typical(extent_of(loops.row)) <= typical(
            Symbol("batch")
        )
        self.runs = math.prod(lengths)
        self.tap = loop_variable("tap", self.runs)
        self.tap_offset = dot(unravelled(self.tap, lengths), steps)
        self.is_even = not any(padded) and slope(self.first_tap, loops.row) is not None
        if any(padded):
            self.zeros = emitter.builder.table(np.full(typical(self.length), window.filler, self.term.dtype))

    def begin_block(self, scope: Scope, first_row: Value, last_row: Value, most_rows: int) -> None:
        """Notes where each pixel's first tap lies, and which of its taps are inside."""
        if self.is_even:
            return
        emitter, builder = self.emitter, self.emitter.builder
        self.table = builder.scratch(16 * most_rows)
        with builder.loop(first_row, last_row) as row:
            pixel, place = scope.having(self.loops.row, row), (row - first_row) * 16
            builder.store(self.table, place, emitter.integer(self.first_tap, pixel))
            if any(self.padded):
                masks = [self._inside(number, pixel) for number, each in enumerate(self.padded) if each]
                builder.store(self.table, place + 8, reduce(Value.__and__, masks))

    def _inside(self, number: int, pixel: Scope) -> Value:
        """A bit for each tap that lies inside the input along one axis."""
        emitter, builder, window = self.emitter, self.emitter.builder, self.window
        corner = emitter.integer(self.corner[number], pixel)
        size = emitter.parameter(extent_of(self.positions[number])).bitcast(UINT64)
        taps = np.indices(window.lengths)[number].ravel()
        mask = builder.constant(0)
        for tap in range(window.lengths[number]):
            bits = builder.constant(sum(1 << int(each) for each in np.flatnonzero(taps == tap)))
            mask = mask | builder.select(
                (corner + tap * window.dilations[number]).bitcast(UINT64) < size, bits, 0
            )
        return mask

    def readers(self, scope: Scope, rows: Rows, height: int, run: Value) -> list[Reader]:
        emitter, builder = self.emitter, self.emitter.builder
        source = builder.moved(
            emitter.buffer(self.term.detail), emitter.integer(self.tap_offset, scope.having(self.tap, run))
        )
        readers = []
        for number in range(height):
            stride, place = emitter.parameter(self.stride), (rows.skipped + rows.line(number)) * 16
            if self.is_even:
                offset = emitter.integer(
                    self.first_tap, scope.having(self.loops.row, rows.first + rows.line(number))
                )
            else:
                offset = builder.load(self.table, place, INT64)
            line = builder.moved(source, offset)
            if any(self.padded):
                is_inside = (builder.load(self.table, place + 8, INT64) >> run & 1).differs(0)
                line = builder.either(is_inside, line, self.zeros)
                if self.stride != self.term.dtype.itemsize:
                    stride = builder.select(is_inside, stride, 0)
            readers.append(self.reader(line, stride))
        return readers


def schedule_convolution(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    stores, opaque, loops = as_product(stage, opaque)
    left = _Patches(Emitter(machine), opaque, loops, opaque.detail.settings)
    return Product(stores, opaque, loops, left.tile, left).schedule()
