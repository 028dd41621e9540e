"""A binary search without branches. Its steps depend only on the length, so lanes can take them together.

With `length` entries left from `low` on, a step looks at entry `low + length // 2` and halves the length.
"""

from __future__ import annotations

from dataclasses import dataclass

from inloco._base.symbolic import extent_of
from inloco._kernel.ir import Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term


@dataclass(frozen=True)
class Bisection:
    emitter: Emitter
    opaque: Term

    def _precedes(self, entry: Value, value: Value, may_be_nan: bool) -> Value:
        if self.opaque.detail.settings == "right":
            return (entry <= value) | value.differs(value) if may_be_nan else entry <= value
        return ~(entry >= value) & entry.equals(entry) if may_be_nan else entry < value

    def advanced(self, scope: Scope, low: Value, length: Value, value: Value, may_be_nan: bool) -> Value:
        """`low` after one step."""
        half, (position,) = length >> 1, self.opaque.bound
        entry = self.emitter.value(self.opaque.operands[0], scope.having(position, low + half))
        return low + self.emitter.builder.select(self._precedes(entry, value, may_be_nan), length - half, 0)

    def place(self, scope: Scope, value: Value) -> Value:
        """The whole search for one value."""
        builder, length = self.emitter.builder, self.emitter.parameter(extent_of(self.opaque.bound[0]))
        low = builder.variable(builder.constant(0))
        with builder.loop(0, self.steps(length)) as step:
            low.set(self.advanced(scope, low.get(), length >> step, value, value.dtype.kind == "f"))
        return low.get()

    def steps(self, length: Value) -> Value:
        """The bits that the length needs."""
        for level in range(6):
            length = length | length >> (1 << level)
        return self.emitter.builder.unary("count_ones", length)
