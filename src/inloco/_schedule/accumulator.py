"""The running result of a reduction, in each lane."""

import math

from inloco._base.dtypes import DType
from inloco._base.symbolic import Integer
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.builder import Builder
from inloco._kernel.elementary.floats import sum_with_error
from inloco._kernel.ir import Value

# The terms that are added in a row, as in NumPy's pairwise sum. A power of two.
_BLOCK = 16


class Accumulator:
    """Takes about `steps` values. Floats are summed in short blocks, and the blocks with Kahan's
    compensation, so the error does not grow with the length."""

    def __init__(self, builder: Builder, operation: str, dtype: DType, lanes: int, steps: Integer) -> None:
        self._builder, self._operation, self._dtype = builder, operation, dtype
        start = builder.constant(identity_of(operation, dtype), dtype, lanes)
        self._partial = builder.variable(start)
        is_short = isinstance(steps, int) and steps <= _BLOCK
        self._is_blocked = operation == "add" and dtype.kind == "f" and not is_short
        if self._is_blocked:
            self._count = builder.variable(builder.constant(0))
            self._total, self._lost = builder.variable(start), builder.variable(start)

    def combine(self, left: Value, right: Value) -> Value:
        return arithmetic.compute(self._operation, [left, right], self._dtype, self._dtype)

    def take(self, value: Value) -> None:
        self._partial.set(self.combine(self._partial.get(), value))
        if self._is_blocked:
            self._count.set(self._count.get() + 1)
            with self._builder.when((self._count.get() & (_BLOCK - 1)).equals(0), rare=True):
                total, lost = sum_with_error(self._total.get(), self._partial.get())
                self._total.set(total)
                self._lost.set(self._lost.get() + lost)
                self._partial.set(0)

    def result(self) -> Value:
        builder = self._builder
        if self._is_blocked:
            with builder.when(self._count.get() >= _BLOCK):
                total, lost = self._total.get(), self._lost.get()
                # What was lost is not finite beside an infinite total, and may overflow beside the largest.
                lost = builder.select(abs(lost) < math.inf, lost, 0)
                self._partial.set(total + (self._partial.get() + lost))
        return self._partial.get()
