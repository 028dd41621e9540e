"""The primitives that work through their operand in order, and their meaning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base.dtypes import FLOAT64, Array, widened
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Shape, Symbol, evaluate
from inloco._graph.elements import ufunc_of
from inloco._graph.nodes import Index, Opaque, axes

# So many elements of any type stay in the first cache.
COMPACTION_CHUNK = 2048


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Opaque):
    """Running totals along `axis`, from first to last, by logaddexp or any associative `Map` operation."""

    operation: str
    axis: int

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        result: Array = ufunc_of(self.operation).accumulate(operands[0], self.axis, self.dtype)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Opaque):
    """The positions of the first elements along `axis` in sorted order; of equal ones, the earlier first.

    0 equals -0, and NaN is the greatest. Rows of over 2**31 elements must have a 64-bit type.
    """

    axis: int
    descending: bool

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        x = operands[0].astype(widened(operands[0].dtype))
        if self.descending:
            backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        else:
            order = np.argsort(x, self.axis, kind="stable")
        result: Array = order.take(np.arange(evaluate(self.shape[self.axis], sizes)), self.axis)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Ranking):
    """All the elements in that order. Without their positions, it has half as much to move."""

    # For checks: it makes no value of its own.
    operation = "copy"
    # If given, only the ranks from the first up to the second are ever read. The others may hold anything.
    needed: Shape = ()

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        return np.take_along_axis(operands[0], super().meaning(operands, sizes), self.axis)


class Compaction(Opaque):
    """The elements of a vector for which a mask is true, in order.

    The third operand counts the true ones in each `COMPACTION_CHUNK` elements of the mask.
    """

    # For checks: it makes no value of its own.
    operation = "copy"

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        result: Array = operands[0][operands[1]]
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Search(Opaque):
    """Where in the first operand, a sorted vector, each element of the second belongs. NaN sorts last."""

    # Of the entries that equal it.
    side: str

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        entries, values = operands
        return np.asarray(entries.searchsorted(values, "left" if self.side == "left" else "right"))


@dataclass(frozen=True, eq=False, repr=False)
class Suppression(Opaque):
    """For each image and class, the positions of the boxes that greedy suppression keeps, and then -1.

    Its operands are the scores and which of them are candidates, by image, class and box; the top, bottom,
    left and right edges, by image and box; and the intersection over union that suppresses. No candidate's
    score is NaN. Of equal scores, the earlier goes first.
    """

    # Whether an overlap that equals the threshold suppresses too.
    is_inclusive: bool

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        scores, is_candidate, *edges, threshold = operands
        result = np.full([evaluate(size, sizes) for size in self.shape], -1, self.dtype)
        for row in np.ndindex(result.shape[:2]):
            lows, highs = (np.stack([each[row[0]] for each in edges[side::2]], 1) for side in (0, 1))
            areas, order = (highs - lows).prod(1), np.argsort(-scores[row], kind="stable")
            alive = order[is_candidate[row][order]]
            for rank in range(result.shape[2]):
                if not alive.size:
                    break
                result[row][rank], taken, alive = alive[0], alive[0], alive[1:]
                sides = np.minimum(highs[taken], highs[alive]) - np.maximum(lows[taken], lows[alive])
                union = areas[taken] + areas[alive] - sides.prod(1)
                meets = (sides > 0).all(1) & (areas[taken] > 0) & (areas[alive] > 0) & (union > 0)
                overlap = np.where(meets, sides.prod(1) / union, 0)
                covers = overlap >= threshold if self.is_inclusive else (overlap > 0) & (overlap > threshold)
                alive = alive[~covers]
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Accumulation(Opaque):
    """Like `Update`, but values join what is there by add, multiply, maximum or minimum, in order.

    Each entry of `index` is one axis of the value, or a position.
    """

    operation: str
    index: Index
    limits: Shape
    # If not, runs of values may be joined among themselves first.
    in_order: bool = True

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
