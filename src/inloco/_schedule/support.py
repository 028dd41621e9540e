"""Leaving out the taps of a convolution that fall outside its support.

The fast schedules multiply their weights by zeros. That differs only where an Inf or NaN weight makes the sum
NaN, so they stay as they are, and such a sum is taken again.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import reduce

from inloco._base.dtypes import UINT64
from inloco._base.symbolic import extent_of
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule.accumulator import Accumulator
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term
from inloco._schedule.windows import Window


def has_support(opaque: Term) -> bool:
    window = opaque.detail.settings
    return isinstance(window, Window) and window.has_support


def within_support(emitter: Emitter, opaque: Term, scope: Scope, sums: Value) -> Value:
    """The value of a product's term, from `sums` in which any taps outside a support have met zeros."""
    if not has_support(opaque):
        return sums
    builder, window = emitter.builder, opaque.detail.settings
    result, is_nan = builder.variable(sums), sums.differs(sums)
    with builder.when(builder.any(is_nan), rare=True):
        taps = _Taps(emitter, opaque, scope.nested())
        ends = [
            taps.is_inside(axis, builder.constant(tap))
            for axis, length in enumerate(window.lengths)
            for tap in (0, length - 1)
        ]
        with builder.when(~reduce(Value.__and__, ends)):
            result.set(builder.select(is_nan, taps.sum(sums.lanes), sums))
    return result.get()


class _Taps:
    """Those of one pixel."""

    def __init__(self, emitter: Emitter, opaque: Term, scope: Scope) -> None:
        self.emitter, self.opaque, self.scope = emitter, opaque, scope
        self.window: Window = opaque.detail.settings
        rank = len(self.window.lengths)
        self.corner, self.starts, self.sizes = (
            [emitter.integer(each, scope) for each in opaque.integers[first : first + rank]]
            for first in range(1, 1 + 3 * rank, rank)
        )

    def _position(self, axis: int, tap: Value) -> Value:
        return self.corner[axis] + tap * self.window.dilations[axis]

    def is_inside(self, axis: int, tap: Value) -> Value:
        distance = self._position(axis, tap) - self.starts[axis]
        return distance.bitcast(UINT64) < self.sizes[axis].bitcast(UINT64)

    def sum(self, lanes: int) -> Value:
        emitter, builder, scope, dtype = self.emitter, self.emitter.builder, self.scope, self.opaque.dtype
        depth, channel, *positions = self.opaque.bound
        total, flat = Accumulator(builder, "add", dtype, lanes, extent_of(depth)), builder.constant(0)
        with ExitStack() as loops:
            for axis, (variable, length) in enumerate(zip(positions, self.window.lengths, strict=True)):
                tap = loops.enter_context(builder.loop(0, length))
                loops.enter_context(builder.when(self.is_inside(axis, tap)))
                scope, flat = scope.having(variable, self._position(axis, tap)), flat * length + tap
            channels = emitter.parameter(extent_of(channel))
            inner = loops.enter_context(builder.loop(0, channels))
            scope = scope.having_all([channel, depth], [inner, flat * channels + inner])
            source, weight = (
                conversion.cast(emitter.value(each, scope), each.dtype, dtype)
                for each in self.opaque.operands
            )
            total.take(builder.coerce(source * weight, dtype, lanes))
        return total.result()
