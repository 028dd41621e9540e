"""The GPU schedules for matrix products and convolutions, with their epilogues."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from inloco._base.dtypes import BOOL, UINT64
from inloco._base.symbolic import Symbol, ceiling_divide, extent_of, loop_variable, product
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._kernel.machine import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.convolution import Window, as_product, unravelled
from inloco._schedule.gpu.groups import GroupEmitter, extents, group_count
from inloco._schedule.gpu.strides import by_stride, runs_along
from inloco._schedule.gpu.tiles import Factor, Tiles
from inloco._schedule.left_matrix import Loops
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted


def element(emitter: GroupEmitter, operand: Term, scope: Scope, whole: Term) -> Value:
    """A factor, in the type of the sum."""
    return conversion.cast(emitter.value(operand, scope), operand.dtype, whole.dtype)


def schedule_matmul(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    """All axes that share the right matrix count as rows."""
    (column,), (depth,) = whole.integers, whole.bound
    column = column if isinstance(column, Symbol) else loop_variable("column", 1)
    others = [each for each in stage.variables if each != column]
    rows = [each for each in others if each not in whole.operands[1].free]
    row = loop_variable("row", product(extents(rows)))
    flat = dict(zip(rows, unravelled(row, extents(rows)), strict=True))
    whole, *stores = substituted([whole, *stage.stores], flat)
    emitter, left = GroupEmitter(machine), whole.operands[0]
    return _tiled(
        emitter,
        stores,
        whole,
        Loops([each for each in others if each not in rows], row, column, depth),
        whole.detail.settings,
        lambda scope: element(emitter, left, scope, whole),
        runs_along([left], depth, row),
    )


def schedule_convolution(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    emitter, (stores, whole, loops) = GroupEmitter(machine), as_product(stage, whole)
    is_channels_last = runs_along(whole.operands[:1], whole.bound[1], whole.bound[-1])
    tile = whole.detail.settings.tile
    return _tiled(emitter, stores, whole, loops, tile, lambda at: _tap(emitter, whole, at), is_channels_last)


def schedule_depthwise(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    """No factor serves another channel, so a thread takes one result and leaves reuse to the cache."""
    emitter, variables, depth = GroupEmitter(machine), by_stride(stage), whole.bound[0]
    builder = emitter.builder
    with emitter.each_setting(variables) as scope:
        total = builder.variable(builder.constant(0, whole.dtype))
        with builder.loop(0, emitter.parameter(extent_of(depth))) as step:
            inner = scope.having(depth, step)
            weight = element(emitter, whole.operands[1], inner, whole)
            total.set(builder.fma(_tap(emitter, whole, inner), weight, total.get()))
        scope.values[whole] = total.get()
        emitter.store(scope, stage.stores)
    return emitter.launched(group_count(extents(variables)))


def _tap(emitter: GroupEmitter, whole: Term, scope: Scope) -> Value:
    """The element of a convolution's input that a pixel meets at one step of the depth."""
    builder, (depth, channel, *positions) = emitter.builder, whole.bound
    window: Window = whole.detail.settings
    *taps, inner = emitter.unravel(scope.values[depth], [*window.lengths, extent_of(channel)])
    scope, tests = scope.having(channel, inner), []
    for variable, corner, tap, gap, is_padded in zip(
        positions, whole.integers[1:], taps, window.dilations, window.padded, strict=False
    ):
        position = emitter.integer(corner, scope) + tap * gap
        if is_padded:
            tests.append(position.bitcast(UINT64) < emitter.parameter(extent_of(variable)).bitcast(UINT64))
            position = builder.select(tests[-1], position, 0)
        scope = scope.having(variable, position)
    is_inside = reduce(Value.__and__, tests, builder.constant(True, BOOL))
    return builder.select(is_inside, element(emitter, whole.operands[0], scope, whole), window.filler)


def _tiled(
    emitter: GroupEmitter,
    stores: Sequence[Term],
    whole: Term,
    loops: Loops,
    tile: Tile,
    left: Callable[[Scope], Value],
    is_left_along_depth: bool,
) -> Schedule:
    builder, right = emitter.builder, whole.operands[1]
    tiles = Tiles(emitter, whole.dtype, tile.rows, min(tile.columns, tile.rows))
    sizes = [
        *extents(loops.batch),
        ceiling_divide(extent_of(loops.row), tiles.rows),
        ceiling_divide(extent_of(loops.column), tiles.columns),
    ]
    *position, down, across = emitter.unravel(emitter.group, sizes)
    scope = Scope().having_all(loops.batch, position)
    first_row, first_column = down * tiles.rows, across * tiles.columns
    rows = emitter.parameter(extent_of(loops.row)) - first_row
    columns = emitter.parameter(extent_of(loops.column)) - first_column

    # Past an edge the last row or column is repeated, and its sums are dropped.
    def read_left(row: Value, step: Value) -> Value:
        return left(
            scope.having_all((loops.row, loops.depth), (first_row + builder.lesser(row, rows - 1), step))
        )

    def read_right(column: Value, step: Value) -> Value:
        inner = scope.having(loops.column, first_column + builder.lesser(column, columns - 1))
        return element(emitter, right, inner.having(loops.depth, step), whole)

    tiles.add_product(
        Factor(read_left, is_left_along_depth),
        Factor(read_right, not tile.is_packed and runs_along([right], loops.depth, loops.column)),
        emitter.parameter(extent_of(loops.depth)),
    )
    tiles.publish()
    written = [each for each in stores if each.kind == "store"]
    with tiles.each_result(rows, columns, runs_along(written, loops.column, loops.row)) as (row, column):
        inner = scope.having_all((loops.row, loops.column), (first_row + row, first_column + column))
        inner.values[whole] = tiles.read(row, column)
        emitter.store(inner, stores)
    return emitter.launched(product(sizes))
