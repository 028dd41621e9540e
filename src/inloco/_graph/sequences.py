"""The primitives that work through their operand in order, and their meaning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base.dtypes import FLOAT64, Array
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Shape, Symbol, evaluate
from inloco._graph.nodes import Index, Opaque, axes


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Opaque):
    """Running totals along `axis`, from first to last, by add, multiply or logaddexp."""

    operation: str
    axis: int

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        result: Array = getattr(np, self.operation).accumulate(operands[0], self.axis, self.dtype)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Opaque):
    """The positions of the least keys along `axis`, in rising order; of equal keys, the earlier first.

    The keys are uint32 or uint64, and wide enough to hold a position too.
    """

    axis: int

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        count = evaluate(self.shape[self.axis], sizes)
        return np.argsort(operands[0], self.axis, kind="stable").take(np.arange(count), self.axis)


@dataclass(frozen=True, eq=False, repr=False)
class Accumulation(Opaque):
    """Like `Update`, but values join what is there by add, multiply, maximum or minimum, in order.

    Each entry of `index` is one axis of the value, or a position.
    """

    operation: str
    index: Index
    limits: Shape

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        base, values, *positions = operands
        for each, limit in zip(positions, (evaluate(size, sizes) for size in self.limits), strict=True):
            if (outside := each[(each < -limit) | (each >= limit)]).size:
                raise BoundsError(f"index {outside[0]} is out of range for an axis of size {limit}")
        entries = [*np.indices(values.shape), *positions]
        bindings = dict(zip(axes(len(entries)), entries, strict=True))
        result = base.copy()
        getattr(np, self.operation).at(result, tuple(bindings[each] for each in self.index), values)
        return result


class Determinant(Opaque):
    """Of each matrix in the last two axes, by elimination with row pivoting in float64."""

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        result: Array = np.linalg.det(operands[0].astype(FLOAT64))
        return result
