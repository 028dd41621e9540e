"""The running totals that a scan's kernel carries."""

from __future__ import annotations

import math
from dataclasses import dataclass

from inloco._base.dtypes import DType
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Value
from inloco._schedule.stage import Stage, Term, walk


@dataclass(frozen=True)
class Total:
    """A term whose value is the running total of its first operand."""

    term: Term
    operation: str

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    def start(self, builder: Builder, lanes: int = 1) -> Value:
        # Adding to -0 keeps the sign of a first element that is a zero.
        number = -0.0 if self.operation == "add" else identity_of(self.operation, self.dtype)
        return builder.constant(number if self.dtype.kind == "f" else int(number), self.dtype, lanes)

    def combine(self, total: Value, value: Value) -> Value:
        def compute(operation: str, *operands: Value) -> Value:
            return arithmetic.compute(operation, operands, self.dtype, self.dtype)

        if self.operation != "logaddexp":
            return compute(self.operation, total, value)
        high, low = compute("maximum", total, value), compute("minimum", total, value)
        return total.builder.select(abs(high).equals(math.inf), high, high + compute("softplus", low - high))


def totals_of(stage: Stage, opaque: Term) -> list[Total]:
    """A checked run also carries the worst kind of value that it has met."""
    carried = (Total(each, each.detail) for each in walk(stage.stores) if each.kind == "segment")
    return [Total(opaque, opaque.detail.settings[0]), *carried]
