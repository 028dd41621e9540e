"""The strides that NumPy would give a tensor, which decide whether a reshape is a view or a copy.

They are worked out only if a write makes the difference visible, and then anew for each arrangement of a
call's arrays, as a guard. They also order the results of element-wise work on inputs that are not in C order.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeAlias

from inloco._base.symbolic import Shape, Symbol, evaluate
from inloco._devices.device import AnyArray
from inloco._graph import nodes

# How a new array is ordered: by rows, by columns, as a copy ("K") or a ufunc keeps the order of its
# operands, by rows if they all are ("plain"), or in a way that we do not foretell.
Order: TypeAlias = Literal["C", "F", "K", "ufunc", "plain", "unknown"]


class Placed(NamedTuple):
    """A layout in one call. Strides count elements, and are None if they cannot be foretold."""

    shape: tuple[int, ...]
    strides: tuple[float, ...] | None

    @staticmethod
    def of(array: AnyArray) -> Placed:
        return Placed(array.shape, tuple(stride / array.itemsize for stride in array.strides))

    def steps(self) -> list[tuple[int, float]]:
        """The size and stride of each axis that has several elements."""
        assert self.strides is not None
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]

    def order(self) -> list[int]:
        """The axes that have several elements, outermost first."""
        strides = self.strides
        assert strides is not None
        long = (axis for axis, size in enumerate(self.shape) if size > 1)
        return sorted(long, key=lambda axis: -abs(strides[axis]))


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """By itself, that of a packed array."""

    shape: Shape
    sources: tuple[Layout, ...] = ()
    number: int = field(default_factory=nodes.next_number, kw_only=True)

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        return _packed(shape, range(len(shape)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Given(Layout):
    """That of the input at a position, or of a NumPy array that the function holds."""

    array: int | Placed

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        if isinstance(self.array, Placed):
            return self.array.strides
        array = call.arrays[self.array]
        return super().strides(shape, sources, call) if array is None else Placed.of(array).strides


class Part(Layout):
    """That of the real or imaginary part of a complex array."""

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        return sources[0].strides and [2 * each for each in sources[0].strides]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Viewed(Layout):
    index: nodes.Index

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        steps = sources[0].strides
        if steps is None:
            return None

        def offset(moved: int | None) -> float:
            sizes = {**call.sizes, **{nodes.axis(axis): int(axis == moved) for axis in range(len(shape))}}
            return sum(
                int(evaluate(entry, sizes)) * step for entry, step in zip(self.index, steps, strict=True)
            )

        return [offset(axis) - offset(None) for axis in range(len(shape))]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reshaped(Viewed):
    """`reshape` copies only if no strides can show the elements, and `ravel` unless they are packed."""

    needs_packed: bool

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        if self._shows(sources[0], shape) is False:
            return _packed(shape, range(len(shape)))
        return super().strides(shape, sources, call)

    def _shows(self, source: Placed, shape: tuple[int, ...]) -> bool | None:
        if source.strides is None:
            return None
        steps = source.steps()
        if self.needs_packed and steps and steps[-1][1] != 1:
            return False
        # Where the source does not run on evenly, one of the new axes must end too.
        ends = set() if self.needs_packed else set(accumulate(shape, operator.mul))
        counts = accumulate((size for size, _ in steps), operator.mul)
        return all(
            outer == size * inner or count in ends
            for count, ((_, outer), (size, inner)) in zip(counts, pairwise(steps), strict=False)
        )

    def is_view(self, arrays: Sequence[AnyArray | None], sizes: Mapping[Symbol, int]) -> bool | None:
        """For one call; None if that cannot be foretold. An array that is None counts as packed."""
        placed = _Call(arrays, sizes).place(self)
        return self._shows(placed[self.sources[0]], placed[self].shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Made(Layout):
    """That of a new array which was computed from `sources`."""

    order: Order

    def inherited_order(self, arrays: Sequence[AnyArray], sizes: Mapping[Symbol, int]) -> list[int] | None:
        """Its axes in one call, outermost first, if they are not by rows and an input's lie the same way."""
        own = _Call(arrays, sizes).place(self)[self]
        if own.strides is None or (order := own.order()) == sorted(order):
            return None
        if not any(each.shape == own.shape and Placed.of(each).order() == order for each in arrays):
            return None
        return [*(axis for axis in range(len(own.shape)) if axis not in order), *order]

    def strides(
        self, shape: tuple[int, ...], sources: Sequence[Placed], call: _Call
    ) -> Sequence[float] | None:
        axes = range(len(shape))
        if self.order == "C" or sum(size > 1 for size in shape) < 2:
            return _packed(shape, axes)
        if self.order == "F":
            return _packed(shape, axes[::-1])
        if self.order == "unknown" or any(each.strides is None for each in sources):
            return None
        if self.order == "K":
            return _packed(shape, sources[0].order())
        if self.order == "plain":
            return (
                _packed(shape, axes)
                if all(each.order() == sorted(each.order()) for each in sources)
                else None
            )
        # A ufunc takes no order from an axis that is broadcast.
        orders = [
            [
                axis + len(shape) - len(each.shape)
                for axis in each.order()
                if each.strides and each.strides[axis]
            ]
            for each in sources
        ]
        if all(order == sorted(order) for order in orders):
            return _packed(shape, axes)
        fullest = max(orders, key=len)
        is_agreed = all(order == [axis for axis in fullest if axis in order] for order in orders)
        return (
            _packed(shape, fullest) if is_agreed and len(fullest) == sum(size > 1 for size in shape) else None
        )


class _Call(NamedTuple):
    arrays: Sequence[AnyArray | None]
    sizes: Mapping[Symbol, int]

    def place(self, layout: Layout) -> dict[Layout, Placed]:
        found, pending = {layout}, [layout]
        while pending:
            new = set(pending.pop().sources) - found
            found |= new
            pending += new
        placed: dict[Layout, Placed] = {}
        for each in sorted(found, key=lambda each: each.number):
            shape = tuple(int(evaluate(size, self.sizes)) for size in each.shape)
            strides = each.strides(shape, [placed[source] for source in each.sources], self)
            placed[each] = Placed(shape, None if strides is None else tuple(strides))
        return placed


def _packed(shape: tuple[int, ...], order: Sequence[int]) -> list[float]:
    """`order` has the axes, outermost first; those of one element may be missing."""
    inner = {axis: order[place + 1 :] for place, axis in enumerate(order)}
    return [math.prod(shape[each] for each in inner.get(axis, ())) for axis in range(len(shape))]
