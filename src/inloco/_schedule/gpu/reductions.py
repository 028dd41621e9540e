"""The GPU schedule for reductions, with whatever is fused around them. A subgroup takes a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inloco._base.symbolic import product
from inloco._base.target import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import eager_operands
from inloco._schedule.gpu.groups import GroupEmitter, extents
from inloco._schedule.gpu.subgroups import subgroups_for
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, plain, rewrite, substituted, term, typical, walk


def without_rows(stage: Stage) -> Stage:
    """A GPU computes an element again sooner than it could keep and fetch it."""

    def rule(old: Term, operands: list[Term]) -> Term:
        if old.kind == "row_element":
            (row,) = operands
            return substituted(row.operands, {row.bound[0]: old.integers[0]})[0]
        return term(old.kind, old.dtype, operands, old.detail, old.integers, old.bound)

    return replace(stage, stores=tuple(rewrite(stage.stores, rule)))


def reductions_in(stores: Sequence[Term]) -> list[Term]:
    """Operands first, and without those that only a check's rare path needs."""
    return [each for each in walk(stores, operands=eager_operands) if each.kind == "reduce"]


def schedule_reductions(stage: Stage, machine: Machine) -> Schedule:
    emitter, reductions = GroupEmitter(machine), reductions_in(stage.stores)
    rows = [each for each in stage.variables if any(each in sweep.free for sweep in plain(reductions))]
    within = [each for each in stage.variables if each not in rows]
    longest = max(plain(reductions), key=lambda each: typical(product(extents(each.bound))))
    subgroups = subgroups_for(emitter, longest.operands, rows, longest.bound)
    position, is_live = subgroups.row(extents(rows))
    scope = Scope().having_all(rows, position)
    for reduction in reductions:
        emitter.hoist(reduction.operands, scope)
        length = emitter.parameter(product(extents(reduction.bound)))
        scope.values[reduction] = subgroups.reduce(reduction, scope, 0, length)
    emitter.hoist(stage.stores, scope)
    # In place, no member may write a row that another still reads.
    emitter.builder.synchronise(all_memory=True)
    with (
        emitter.builder.when(is_live),
        subgroups.each(0, emitter.parameter(product(extents(within)))) as flat,
    ):
        emitter.store(emitter.at(scope, within, flat), stage.stores)
    return emitter.launched(subgroups.group_count(extents(rows)))
