"""The GPU schedule for moving the elements that a mask selects together. A group takes a chunk."""

from __future__ import annotations

from inloco._base.dtypes import INT64
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._graph.sequences import COMPACTION_CHUNK
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter
from inloco._schedule.gpu.subgroups import Subgroups
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit


def schedule_compaction(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, (values, mask, tallies), (position, chunk) = GroupEmitter(machine), opaque.operands, opaque.bound
    builder, group, place = (
        emitter.builder,
        Subgroups(emitter, GROUP_SIZE),
        variable_or_unit(opaque.integers[0], "place"),
    )
    done = builder.variable(builder.constant(0))
    with group.each(0, emitter.group) as earlier:
        done.set(done.get() + emitter.value(tallies, Scope().having(chunk, earlier)).convert(INT64))
    done.set(group.fold(done.get(), Value.__add__))
    with builder.loop(0, COMPACTION_CHUNK, GROUP_SIZE) as first:
        at = emitter.group * COMPACTION_CHUNK + first + group.member
        scope, flag = Scope().having(position, at), builder.variable(builder.constant(0))
        with builder.when(at < emitter.parameter(extent_of(position))):
            flag.set(emitter.value(mask, scope.nested()).convert(INT64))
        reached = done.get() + group.scan(flag.get(), Value.__add__)
        done.set(group.post(reached)(GROUP_SIZE - 1))
        with builder.when((flag.get() > 0) & (reached <= emitter.parameter(extent_of(place)))):
            inner = Scope().having(place, reached - 1)
            inner.values[opaque] = emitter.value(values, scope.nested())
            emitter.store(inner, stage.stores)
    return emitter.launched(extent_of(chunk))
