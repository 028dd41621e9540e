"""The GPU schedule for a search in sorted entries: a thread for each value."""

from __future__ import annotations

from inloco._base.target import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.bisection import Bisection
from inloco._schedule.gpu.groups import GroupEmitter, extents, group_count
from inloco._schedule.stage import Stage, Term


def schedule_search(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter = GroupEmitter(machine)
    with emitter.each_setting(stage.variables) as scope:
        value = emitter.value(opaque.operands[1], scope)
        scope.values[opaque] = Bisection(emitter, opaque).place(scope, value)
        emitter.store(scope, stage.stores)
    return emitter.launched(group_count(extents(stage.variables)))
