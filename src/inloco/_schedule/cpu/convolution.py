"""The CPU schedule for a convolution: a product whose rows are pixels, and are read tap by tap.

No patch is ever copied. A tap that falls outside the input reads a row of zeros instead.
"""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from inloco._base.dtypes import UINT64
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
from inloco._schedule.cpu.left_matrix import Left
from inloco._schedule.cpu.matmul import Product
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, typical
from inloco._schedule.windows import Loops, Window, as_product, block_of, unravelled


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
        self.window, self.corner = window, opaque.integers[1 : 1 + len(self.positions)]
        offset = self.term.integers[0]
        self.stride, self.length = rate_along(offset, channel), extent_of(channel)
        self.row_bytes = 2 * typical(self.length) * self.term.dtype.itemsize
        self.filler, self.is_padded, self.is_copied = window.filler, any(padded), False
        self.row_offset = substitute(
            offset, {channel: 0, **dict(zip(self.positions, self.corner, strict=True))}
        )
        lengths = list(window.lengths)
        steps = [
            rate_along(offset, each) * gap for each, gap in zip(self.positions, window.dilations, strict=True)
        ]
        weights, blocks = opaque.operands[1], 1
        if not window.tile.is_packed and weights.kind == "load":
            taps, size = math.prod(lengths), weights.dtype.itemsize
            self.block = block_of(weights.integers[0], loops.depth, taps, size, emitter.machine)
        if self.block:
            blocks, self.length = typical(self.length) // self.block.channels, self.block.channels
        if blocks > 1:
            lengths, steps = [blocks, *lengths], [self.stride * self.length, *steps]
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

    def inside(self, row: Scope) -> Value:
        masks = [self._inside_along(number, row) for number, each in enumerate(self.window.padded) if each]
        return reduce(Value.__and__, masks)

    def _inside_along(self, number: int, pixel: Scope) -> Value:
        """A bit for each tap that lies inside the input along one axis."""
        emitter, builder, window = self.emitter, self.emitter.builder, self.window
        corner = emitter.integer(self.corner[number], pixel)
        size = emitter.argument(extent_of(self.positions[number])).bitcast(UINT64)
        taps = np.indices(window.lengths)[number].ravel()
        mask = builder.constant(0)
        for tap in range(window.lengths[number]):
            bits = builder.constant(sum(1 << int(each) for each in np.flatnonzero(taps == tap)))
            mask = mask | builder.select(
                (corner + tap * window.dilations[number]).bitcast(UINT64) < size, bits, 0
            )
        return mask


def schedule_convolution(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    stores, opaque, loops = as_product(stage, opaque)
    left = _Patches(Emitter(machine, shares_sizes=True), opaque, loops, opaque.detail.settings)
    left.emitter.builder.kernel.needs_few_passes = True
    return Product(stores, opaque, loops, left.tile, left).schedule()
