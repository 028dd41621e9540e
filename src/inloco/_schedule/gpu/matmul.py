"""The GPU schedules for matrix products and convolutions, with their epilogues."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from inloco._base.dtypes import BOOL, UINT64
from inloco._base.symbolic import Integer, ceiling_divide, extent_of, loop_variable, product, step
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.gpu.groups import GroupEmitter, extents, group_count
from inloco._schedule.gpu.strides import by_stride, runs_along
from inloco._schedule.gpu.tiles import Factor, Tiles
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted, variable_or_unit
from inloco._schedule.support import within_support
from inloco._schedule.windows import Loops, Window, as_product, unravelled

# The sides of a group's block. A large one reuses more of what it loads, but pays only if there are enough
# for all of a GPU's processors. In 64 bits it would not fit shared memory.
_SMALL, _LARGE, _BUSY_GROUPS = 32, 64, 256


def element(operand: Term, opaque: Term, emitter: GroupEmitter, scope: Scope) -> Value:
    """A factor, in the type of the sum."""
    return conversion.cast(emitter.value(operand, scope), operand.dtype, opaque.dtype)


def schedule_matmul(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """All axes that share the right matrix count as rows."""
    (column,), (depth,) = opaque.integers, opaque.bound
    column = variable_or_unit(column, "column")
    others = [each for each in stage.variables if each != column]
    rows = [each for each in others if each not in opaque.operands[1].free]
    row = loop_variable("row", product(extents(rows)))
    flat = dict(zip(rows, unravelled(row, extents(rows)), strict=True))
    opaque, *stores = substituted([opaque, *stage.stores], flat)
    loops, left = Loops([each for each in others if each not in rows], row, column, depth), opaque.operands[0]
    read = partial(element, left, opaque)
    return _Product(
        stores, opaque, loops, opaque.detail.settings, read, runs_along([left], depth, row)
    ).schedule(machine)


def schedule_convolution(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    stores, opaque, loops = as_product(stage, opaque)
    is_channels_last = runs_along(opaque.operands[:1], opaque.bound[1], opaque.bound[-1])
    tile = opaque.detail.settings.tile
    return _Product(stores, opaque, loops, tile, partial(_tap, opaque), is_channels_last).schedule(machine)


def schedule_depthwise(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """No factor serves another channel, so a thread takes one result and leaves reuse to the cache."""
    emitter, variables, depth = GroupEmitter(machine), by_stride(stage), opaque.bound[0]
    builder = emitter.builder
    with emitter.each_setting(variables) as scope:
        total = builder.variable(builder.constant(0, opaque.dtype))
        with builder.loop(0, emitter.parameter(extent_of(depth))) as tap:
            inner = scope.having(depth, tap)
            weight = element(opaque.operands[1], opaque, emitter, inner)
            total.set(builder.fma(_tap(opaque, emitter, inner), weight, total.get()))
        scope.values[opaque] = within_support(emitter, opaque, scope, total.get())
        emitter.store(scope, stage.stores)
    return emitter.launched(group_count(extents(variables)))


def _tap(opaque: Term, emitter: GroupEmitter, scope: Scope) -> Value:
    """The element of a convolution's input that a pixel meets at one step of the depth."""
    builder, (depth, channel, *positions) = emitter.builder, opaque.bound
    window: Window = opaque.detail.settings
    *taps, inner = emitter.unravel(scope.values[depth], [*window.lengths, extent_of(channel)])
    scope, tests = scope.having(channel, inner), []
    for variable, corner, tap, gap, is_padded in zip(
        positions, opaque.integers[1:], taps, window.dilations, window.padded, strict=False
    ):
        position = emitter.integer(corner, scope) + tap * gap
        if is_padded:
            tests.append(position.bitcast(UINT64) < emitter.parameter(extent_of(variable)).bitcast(UINT64))
        scope = scope.having(variable, position)
    value = builder.variable(builder.constant(window.filler, opaque.dtype))
    with builder.when(reduce(Value.__and__, tests, builder.constant(True, BOOL))):
        value.set(element(opaque.operands[0], opaque, emitter, scope))
    return value.get()


@dataclass(frozen=True)
class _Product:
    stores: Sequence[Term]
    opaque: Term
    loops: Loops
    tile: Tile
    read_left: Callable[[GroupEmitter, Scope], Value]
    is_left_along_depth: bool

    def schedule(self, machine: Machine) -> Schedule:
        """Open sizes get both kernels, which give the same bits, so that no new size compiles anything."""
        is_narrow = self.opaque.dtype.itemsize <= 4
        is_large = step(product(self._blocks(_LARGE)) - _BUSY_GROUPS) if is_narrow else 0
        first, *others = (
            self._in_blocks(GroupEmitter(machine), side, is_used)
            for side, is_used in ((_SMALL, 1 - is_large), (_LARGE, is_large))
            if is_used != 0
        )
        return replace(first, alternative=others[0]) if others else first

    def _blocks(self, side: int) -> list[Integer]:
        rows, columns = extent_of(self.loops.row), extent_of(self.loops.column)
        across = ceiling_divide(columns, min(self.tile.columns, side))
        return [*extents(self.loops.batch), ceiling_divide(rows, side), across]

    def _in_blocks(self, emitter: GroupEmitter, side: int, is_used: Integer) -> Schedule:
        builder, opaque, loops, right = emitter.builder, self.opaque, self.loops, self.opaque.operands[1]
        tiles, blocks = Tiles(emitter, opaque.dtype, side, min(self.tile.columns, side)), self._blocks(side)
        *position, down, across = emitter.unravel(emitter.group, blocks)
        scope = Scope().having_all(loops.batch, position)
        first_row, first_column = down * tiles.rows, across * tiles.columns
        rows = emitter.parameter(extent_of(loops.row)) - first_row
        columns = emitter.parameter(extent_of(loops.column)) - first_column

        # Past an edge the last row or column is repeated, and its sums are dropped.
        def read_left(row: Value, depth: Value) -> Value:
            inner = scope.having(loops.row, first_row + builder.lesser(row, rows - 1))
            return self.read_left(emitter, inner.having(loops.depth, depth))

        def read_right(column: Value, depth: Value) -> Value:
            inner = scope.having(loops.column, first_column + builder.lesser(column, columns - 1))
            return element(right, opaque, emitter, inner.having(loops.depth, depth))

        tiles.add_product(
            Factor(read_left, self.is_left_along_depth),
            Factor(read_right, not self.tile.is_packed and runs_along([right], loops.depth, loops.column)),
            emitter.parameter(extent_of(loops.depth)),
        )
        tiles.publish()
        with tiles.each_result(rows, columns, runs_along(self.stores, loops.column, loops.row)) as (
            row,
            column,
        ):
            inner = scope.having_all((loops.row, loops.column), (first_row + row, first_column + column))
            inner.values[opaque] = within_support(emitter, opaque, inner, tiles.read(row, column))
            emitter.store(inner, self.stores)
        return emitter.launched(product(blocks) * is_used)
