"""Recognising a reduction over sliding windows, as in a pool, so that neighbours can share their work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from inloco._base.dtypes import BOOL
from inloco._base.symbolic import (
    Integer,
    Symbol,
    ceiling_divide,
    extent_of,
    loop_variable,
    slope,
    step,
    substitute,
    terms_of,
    unclamped,
)
from inloco._schedule.cost import SWEEPS
from inloco._schedule.stage import Stage, Term, integers_in, plain, typical, walk, with_integers


@dataclass(frozen=True)
class SlidingAxis:
    """The operand depends on `window` and `tap` only through `window * stride + tap * dilation`.

    Those factors are coprime. An axis along which nothing is reduced has one tap.
    """

    window: Symbol
    tap: Symbol
    stride: int = 1
    dilation: int = 1

    @property
    def length(self) -> int:
        return typical(extent_of(self.tap))

    @property
    def overlaps(self) -> bool:
        return self.stride < self.length and self.dilation < typical(extent_of(self.window))

    @property
    def position(self) -> Symbol:
        return loop_variable(f"{self.window.name}p", self.span(extent_of(self.window)))

    def span(self, windows: Integer) -> Integer:
        return (windows - 1) * self.stride + (self.length - 1) * self.dilation + 1

    def exactly(self, integer: Integer) -> Integer | None:
        """`integer` in terms of the position, if that takes no division."""
        taps = pow(self.dilation, -1, self.stride)
        windows = (1 - taps * self.dilation) // self.stride
        guess = substitute(integer, {self.window: self.position * windows, self.tap: self.position * taps})
        position = self.window * self.stride + self.tap * self.dilation
        return guess if substitute(guess, {self.position: position}) == integer else None

    def by_position(self, integer: Integer) -> Integer:
        """Only what a check computes after a hit can need the divisions, which find a window and its tap."""
        if (direct := self.exactly(integer)) is not None:
            return direct
        tap = self.position * pow(self.dilation, -1, self.stride) % self.stride
        surplus = (self.position - tap * self.dilation) // self.stride - extent_of(self.window) + 1
        tap = tap + ceiling_divide(surplus, self.dilation) * step(surplus) * self.stride
        window = (self.position - tap * self.dilation) // self.stride
        return substitute(integer, {self.window: window, self.tap: tap})


def by_positions(operand: Term, axes: Sequence[SlidingAxis]) -> Term:
    return reduce(lambda each, axis: with_integers([each], axis.by_position)[0], axes, operand)


def sliding_axes(stage: Stage) -> tuple[Term, list[SlidingAxis]] | None:
    """The stage's one reduction, without checks, and an axis for each of its loops, if it is a pool."""
    sweeps = [each for each in walk(plain(stage.stores)) if each.kind in SWEEPS]
    if len(sweeps) != 1 or not stage.variables or sweeps[0].free != set(stage.variables):
        return None
    (reduction,) = sweeps
    if reduction.kind != "reduce" or reduction.dtype == BOOL:
        return None
    if not all(isinstance(extent_of(tap), int) for tap in reduction.bound):
        return None
    integers, found = integers_in(reduction.operands), {}
    # A window as long as its axis has no loop.
    whole = []
    for tap in reduction.bound:
        free = (each for each in stage.variables if each not in found)
        pairs = [axis for window in free if (axis := _paired(integers, window, tap))]
        if pairs:
            best = min(pairs, key=lambda axis: axis.stride * axis.dilation)
            found[best.window] = best
        else:
            whole.append(SlidingAxis(loop_variable(f"{tap.name}w", 1), tap))
    # Adjacent windows along one axis are just rows.
    if len(found) < 2 and not any(axis.overlaps for axis in found.values()):
        return None
    axes = [found.get(each) or SlidingAxis(each, loop_variable("no tap", 1)) for each in stage.variables]
    return reduction, [*whole, *_in_order_of_reading(axes, reduction)]


def _in_order_of_reading(axes: list[SlidingAxis], reduction: Term) -> list[SlidingAxis]:
    """A pool reads more than it writes."""
    for load in (each for each in walk([reduction]) if each.kind == "load"):
        rates = {axis: slope(unclamped(load.integers[0]), axis.window) for axis in axes}
        steps = {
            axis: typical(rate) / axis.stride
            for axis, rate in rates.items()
            if rate is not None and rate != 0
        }
        if len(steps) == len(axes):
            return sorted(axes, key=lambda axis: -steps[axis])
    return axes


def _paired(integers: Sequence[Integer], window: Symbol, tap: Symbol) -> SlidingAxis | None:
    for integer in integers:
        rates = [slope(unclamped(integer), each) for each in (window, tap)]
        factors = [
            abs(max(terms_of(rate).values(), key=abs, default=0)) for rate in rates if rate is not None
        ]
        if len(factors) == 2 and all(factors):
            axis = SlidingAxis(window, tap, *(each // math.gcd(*factors) for each in factors))
            is_dense = axis.overlaps or (axis.dilation == 1 and axis.stride == axis.length)
            return axis if is_dense and None not in map(axis.exactly, integers) else None
    return None
