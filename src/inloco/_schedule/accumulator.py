"""The running result of a reduction, in each lane."""

import math

from inloco._base.dtypes import DType
from inloco._base.symbolic import Integer
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.builder import Builder
from inloco._kernel.elementary.floats import sum_with_error
from inloco._kernel.ir import Value

# The terms that are added in a row, as in NumPy's pairwise sum.
_BLOCK = 16


class Accumulator:
    """Takes about `steps` values. Floats are summed in short blocks, and the blocks with Kahan's
    compensation, so the error does not grow with the length. The result has `kept` lanes, by default all."""

    def __init__(
        self, builder: Builder, operation: str, dtype: DType, lanes: int, steps: Integer, kept: int = 0
    ) -> None:
        self._builder, self._operation, self._dtype, self._kept = builder, operation, dtype, kept or lanes
        self._partial = builder.variable(builder.constant(identity_of(operation, dtype), dtype, lanes))
        is_short = isinstance(steps, int) and steps <= _BLOCK
        self._is_blocked = operation == "add" and dtype.kind == "f" and not is_short
        if self._is_blocked:
            self._room = builder.variable(builder.constant(_BLOCK))
            zero = builder.constant(0, dtype, self._kept)
            self._total, self._lost = builder.variable(zero), builder.variable(zero)

    def combine(self, left: Value, right: Value) -> Value:
        if self._dtype.kind == "f" and self._operation in ("maximum", "minimum"):
            # Any NaN will do. To keep the operand's own, LLVM would make a slow chain of masks.
            pick = self._builder.greater if self._operation == "maximum" else self._builder.lesser
            return self._builder.select(right.differs(right), math.nan, pick(right, left))
        return arithmetic.compute(self._operation, [left, right], self._dtype, self._dtype)

    def take(self, value: Value) -> None:
        builder = self._builder
        self._partial.set(self.combine(self._partial.get(), value))
        if self._is_blocked:
            self._room.set(self._room.get() - 1)
            with builder.when(self._room.get().equals(0), rare=True):
                total, lost = sum_with_error(self._total.get(), self._block() + self._lost.get())
                self._total.set(total)
                # What was lost is not finite beside an infinite total, and may overflow beside the largest.
                self._lost.set(builder.select(abs(lost) < math.inf, lost, 0))
                self._partial.set(0)
                self._room.set(_BLOCK)

    def _block(self) -> Value:
        return self._builder.fold(self._partial.get(), self.combine, self._kept)

    def result(self) -> Value:
        return self._total.get() + (self._block() + self._lost.get()) if self._is_blocked else self._block()
