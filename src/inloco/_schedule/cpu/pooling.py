"""The CPU schedule for a reduction over sliding windows.

A tile's part of the operand is computed once, pads and all, into a buffer. That is reduced along one axis
after another, in whole vectors, so a window costs the sum of its lengths and not their product. A long one
is put together from shorter runs, which its neighbours share. Nothing is subtracted, so a NaN or Inf stays
in its windows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, reduce

from inloco._base.memory import SHUFFLE_SPACING
from inloco._base.symbolic import Symbol, ceiling_divide, extent_of, product
from inloco._base.target import Machine
from inloco._kernel import arithmetic
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.access import Strip
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.loops import schedule_loops
from inloco._schedule.emitter import Emitter, eager_operands
from inloco._schedule.scope import Scope
from inloco._schedule.sliding import SlidingAxis, by_positions
from inloco._schedule.stage import Stage, Term, replaced, rewrite, substituted, term, typical, walk

# A tile stays in the first cache unless a doubling saves this share of its work. The stack holds two.
_TILE_BYTES, _LARGEST_TILE_BYTES, _WORTHWHILE = 16 << 10, 96 << 10, 1 / 8
# What it costs to start a row, in elements; and to make a pass over a tile, in taps.
_ROW_COST, _PASS_COST = 128, 1
_FEW_TAPS, _MOST_TAPS = 9, 16


def schedule_pooling(stage: Stage, reduction: Term, axes: list[SlidingAxis], machine: Machine) -> Schedule:
    if axes[-1].length == 1 and typical(extent_of(axes[-1].window)) <= SHUFFLE_SPACING:
        # Colours that come last are too few for a vector, so the tile holds them as planes.
        axes = [axes[-1], *axes[:-1]]
    elif axes[-1].length == 1 and math.prod(axis.length for axis in axes) <= _FEW_TAPS:
        # With lanes across channels, a small window is read as quickly from where it lies.
        return schedule_loops(_written_out(stage, reduction), machine)
    if (tile := _tile(axes, reduction.dtype.itemsize, machine)) is None:
        return schedule_loops(stage, machine)
    return _Pooling(stage, reduction, axes, tile, machine).schedule()


def _written_out(stage: Stage, reduction: Term) -> Stage:
    """With a term for each tap, whose address is worked out once for all channels."""

    def rule(old: Term, operands: list[Term]) -> Term:
        if old.kind != "reduce" or old.plain is not reduction:
            return term(old.kind, old.dtype, operands, old.detail, old.integers, old.bound)
        taps = itertools.product(*(range(typical(extent_of(each))) for each in old.bound))
        values = (substituted(operands, dict(zip(old.bound, tap, strict=True)))[0] for tap in taps)
        return reduce(lambda *pair: term("map", old.dtype, pair, old.detail), values)

    return replace(stage, stores=tuple(rewrite(stage.stores, rule)))


def _elements(axes: Sequence[SlidingAxis], tile: Sequence[int]) -> int:
    """Rows are rounded up to a multiple of their stride."""
    *spans, row = (typical(axis.span(count)) for axis, count in zip(axes, tile, strict=True))
    return math.prod(spans) * -(-row // axes[-1].stride) * axes[-1].stride


def _overrun(axes: Sequence[SlidingAxis], machine: Machine) -> int:
    """In bytes. No loop has a tail: its last vector runs into what is written later, or past the end."""
    return machine.vector_bytes * axes[-1].stride


def _tile(axes: Sequence[SlidingAxis], size: int, machine: Machine) -> list[int] | None:
    """Its windows along each axis. It grows wherever that saves most; of equals, along the innermost."""

    def effort(tile: Sequence[int]) -> float:
        return _elements(axes, tile) * (1 + _ROW_COST / typical(axes[-1].span(tile[-1]))) / math.prod(tile)

    def doublings(tile: list[int]) -> Iterator[list[int]]:
        for number, count in reversed(list(enumerate(tile))):
            extent, larger = extent_of(axes[number].window), list(tile)
            larger[number] = min(2 * count, extent) if isinstance(extent, int) else 2 * count
            room = largest if effort(larger) < (1 - _WORTHWHILE) * effort(tile) else min(largest, _TILE_BYTES)
            if larger != tile and _elements(axes, larger) * size <= room:
                yield larger

    tile, largest = [1] * len(axes), _LARGEST_TILE_BYTES - _overrun(axes, machine)
    while larger := min(doublings(tile), key=effort, default=None):
        tile = larger
    return tile if _elements(axes, tile) * size <= largest else None


@cache
def _radices(length: int, halo: float) -> tuple[float, tuple[int, ...]]:
    """The cost of a window, and how many shorter runs each longer one joins.

    Runs are made at every position, and there are `halo` positions for each window.
    """
    choices: list[tuple[float, tuple[int, ...]]] = [(length, ())] if length <= _MOST_TAPS else []
    for radix in range(2, min(length // 2, 5) + 1):
        (later, radices), rest = _radices(length // radix, halo), length % radix
        choices.append(
            ((radix + _PASS_COST) * halo + rest + 2 * _PASS_COST * bool(rest) + later, (radix, *radices))
        )
    return min(choices)


class _Pooling:
    def __init__(
        self,
        stage: Stage,
        reduction: Term,
        axes: Sequence[SlidingAxis],
        tile: Sequence[int],
        machine: Machine,
    ) -> None:
        self.emitter = Emitter(machine)
        self.builder, self.axes, self.tile = self.emitter.builder, axes, tile
        self.operation, self.dtype, self.size = reduction.detail, reduction.dtype, reduction.dtype.itemsize
        self.lanes = machine.vector_bytes // self.size
        terms = walk(stage.stores, operands=eager_operands)
        checked = next(each for each in terms if each.kind == "reduce" and each.plain is reduction)
        self.operand = by_positions(checked.operands[0], axes)
        self.result = term("supplied", self.dtype, integers=stage.variables)
        self.stores = replaced(stage.stores, reduction, self.result)
        room = _elements(axes, tile) * self.size + _overrun(axes, machine)
        self.source, self.target = self.builder.scratch(room), self.builder.scratch(room)

    def schedule(self) -> Schedule:
        emitter, builder, scope = self.emitter, self.builder, Scope()
        extents = [extent_of(axis.window) for axis in self.axes]
        tiles = list(map(ceiling_divide, extents, self.tile))
        emitter.hoist([self.operand, *self.stores], scope)
        with emitter.work_units(tiles) as (position, start, stop), builder.loop(start, stop) as last:
            firsts = [each * count for each, count in zip([*position, last], self.tile, strict=True)]
            counts = [
                builder.lesser(emitter.parameter(extent) - first, count)
                if extent % count != 0
                else builder.constant(count)
                for extent, first, count in zip(extents, firsts, self.tile, strict=True)
            ]
            self._pool(scope, firsts, counts)
        taps = sum(axis.length for axis in self.axes) * product(extents)
        return emitter.finish(product(tiles), cost.work([self.operand, *self.stores]) + taps)

    def _pool(self, scope: Scope, firsts: list[Value], counts: list[Value]) -> None:
        builder, axes = self.builder, self.axes
        spans = [
            (count + -1) * axis.stride + typical(axis.span(1))
            for axis, count in zip(axes, counts, strict=True)
        ]
        pitch = counts[-1] + (typical(axes[-1].span(1)) - 1) // axes[-1].stride
        shape = [*spans[:-1], pitch * axes[-1].stride]

        def fill(inner: Scope, roots: Sequence[Term], offset: Value, lanes: int) -> None:
            builder.store(
                self.source, offset, builder.coerce(self.emitter.value(roots[0], inner), self.dtype, lanes)
            )

        def store(inner: Scope, roots: Sequence[Term], offset: Value, lanes: int) -> None:
            inner.values[self.result] = builder.load(self.source, offset, self.dtype, lanes)
            self.emitter.store(inner, roots)

        corner = [first * axis.stride for axis, first in zip(axes, firsts, strict=True)]
        self._over_box(
            scope, [axis.position for axis in axes], corner, spans, shape[-1], [self.operand], fill
        )
        for number, axis in enumerate(axes):
            if axis.length > 1:
                self._reduce(shape, number, counts[number])
                self.source, self.target, shape[number] = self.target, self.source, counts[number]
        self._over_box(scope, [axis.window for axis in axes], firsts, counts, pitch, self.stores, store)

    def _over_box(
        self,
        scope: Scope,
        variables: Sequence[Symbol],
        corner: Sequence[Value],
        counts: Sequence[Value],
        pitch: Value,
        roots: Sequence[Term],
        body: Callable[[Scope, Sequence[Term], Value, int], None],
    ) -> None:
        """`body` also gets the offset in a buffer whose rows are `pitch` apart, and the number of lanes."""
        emitter, row, along = self.emitter, self.builder.constant(0), variables[-1]
        with ExitStack() as loops:
            for variable, first, count in zip(variables[:-1], corner, counts, strict=False):
                counter = loops.enter_context(self.builder.loop(0, count))
                scope, row = scope.having(variable, first + counter), row * count + counter
                emitter.hoist(roots, scope)
            start = row * pitch - corner[-1]

            def at_offset(inner: Scope, roots: Sequence[Term]) -> None:
                first, lanes = (
                    (inner.lanes.first, inner.lanes.count) if inner.lanes else (inner.values[along], 1)
                )
                body(inner, roots, (start + first) * self.size, lanes)

            lanes = min(self.lanes, cost.lane_count(roots, along, emitter.machine))
            span = corner[-1], corner[-1] + counts[-1]
            emitter.vector_loop(scope.nested(), along, roots, at_offset, (lanes, lanes), span, is_ragged=True)

    def _reduce(self, shape: Sequence[Value], number: int, count: Value) -> None:
        """From the source to the target along one axis, of which `count` elements remain."""
        builder, axis, tile = self.builder, self.axes[number], self.tile[number]
        outer, inner = (
            math.prod(each, start=builder.constant(1)) for each in (shape[:number], shape[number + 1 :])
        )
        spacing = axis.stride if number == len(shape) - 1 else 1
        # The source holds runs, which start `gap` apart. The target holds each window up to `taken`.
        runs, gap, taken = axis.length, axis.dilation, 0
        for radix in (*_radices(runs, typical(axis.span(tile)) / tile)[1], None):
            if rest := runs % radix if radix else runs:
                with self._over_windows(shape, number, count, outer, inner) as (first, place, left):
                    total = self._combined(self._taps(first + inner * taken, inner * gap, rest, spacing))
                    self._put(total, place * self.size, left, adds=taken > 0)
                taken += rest * gap
            if radix:
                stop = (outer * shape[number] - (gap * radix - axis.dilation)) * inner
                with builder.loop(0, stop, self.lanes) as first:
                    longer = self._combined(self._taps(first, inner * gap, radix, 1))
                    builder.store(self.source, first * self.size, longer)
                runs, gap = runs // radix, gap * radix

    def _put(self, total: Value, offset: Value, left: Value, adds: bool) -> None:
        builder = self.builder
        if adds:
            earlier = builder.load(self.target, offset, self.dtype, self.lanes)
            is_own = builder.first_lanes(builder.lesser(left, self.lanes), self.lanes, self.dtype)
            total = builder.select(is_own, self._combined([earlier, total]), earlier)
        builder.store(self.target, offset, total)

    @contextmanager
    def _over_windows(
        self, shape: Sequence[Value], number: int, count: Value, outer: Value, inner: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """For each vector of windows: its start in the source and the target, and what is left of its row."""
        builder, stride = self.builder, self.axes[number].stride
        if number == len(shape) - 1:
            # All rows go as one. What lies between them is never used.
            length = (outer - 1) * (shape[-1] / stride) + count
            with builder.loop(0, length, self.lanes) as done:
                yield done * stride, done, length - done
            return
        rows, length = (1, count * inner) if stride == 1 else (count, inner)
        with builder.loop(0, outer) as block, builder.loop(0, rows) as row:
            first, place = (block * shape[number] + row * stride) * inner, (block * count + row) * inner
            with builder.loop(0, length, self.lanes) as done:
                yield first + done, place + done, length - done

    def _taps(self, first: Value, gap: Value, count: int, spacing: int) -> list[Value]:
        line = self.builder.moved(self.source, first * self.size)
        strips = (
            Strip(line, gap * (tap * self.size), spacing * self.size, self.lanes, None)
            for tap in range(count)
        )
        return [strip.load(self.dtype) for strip in strips]

    def _combined(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        return arithmetic.compute(self.operation, list(map(self._combined, halves)), self.dtype, self.dtype)
