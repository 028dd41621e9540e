"""The GPU schedule for non-maximum suppression. A group takes a row, and each thread a share of its boxes.

In each step the threads agree on the best box that remains, and strike out those that it covers.
"""

from __future__ import annotations

from inloco._base.dtypes import UINT8, integer_range
from inloco._base.symbolic import extent_of, product
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.boxes import Box
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents
from inloco._schedule.gpu.subgroups import Subgroups
from inloco._schedule.keys import Order
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit


def schedule_suppression(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, (score, is_candidate, *edges, threshold, flags) = GroupEmitter(machine), opaque.operands
    builder, (position,) = emitter.builder, opaque.bound
    axis, descending, is_inclusive = opaque.detail.settings
    rank, order = variable_or_unit(opaque.integers[axis], "rank"), Order(score.dtype, descending)
    rows, group = [each for each in stage.variables if each != rank], Subgroups(emitter, GROUP_SIZE)
    scope, length = emitter.at(Scope(), rows, emitter.group), emitter.parameter(extent_of(position))
    alive = builder.moved(emitter.buffer(flags.detail), emitter.group * length)

    def box_at(index: Value) -> Box:
        return Box.of(emitter.values(edges, scope.having(position, index)))

    with group.each(0, length) as index:
        builder.store(alive, index, emitter.value(is_candidate, scope.having(position, index)).convert(UINT8))
    least_overlap = emitter.value(threshold, scope)
    with builder.loop(0, emitter.parameter(extent_of(rank))) as number:
        best = builder.variable(length)
        best_key = builder.variable(builder.constant(integer_range(order.key_type)[1], order.key_type))
        with group.each(0, length) as index, builder.when(builder.load(alive, index, UINT8).differs(0)):
            key = order.key(emitter.value(score, scope.having(position, index)))
            best.set(builder.select(key < best_key.get(), index, best.get()))
            best_key.set(builder.lesser(key, best_key.get()))
        has_best = best_key.get().equals(group.fold(best_key.get(), builder.lesser))
        taken = group.fold(builder.select(has_best, best.get(), length), builder.lesser)
        with builder.when(taken < length):
            box = box_at(taken)
            with (
                group.each(0, length) as index,
                builder.when(builder.load(alive, index, UINT8).differs(0)),
                builder.when(index.equals(taken) | box.covers(box_at(index), least_overlap, is_inclusive)),
            ):
                builder.store(alive, index, builder.constant(0, UINT8))
        with builder.when(group.member.equals(0)):
            inner = scope.having(rank, number)
            inner.values[opaque] = builder.select(taken < length, taken, -1)
            emitter.store(inner, stage.stores)
    return emitter.launched(product(extents(rows)))
