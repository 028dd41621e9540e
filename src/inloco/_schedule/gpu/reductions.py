"""The GPU schedule for reductions, with whatever is fused around them. A team takes a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from inloco._base.symbolic import Symbol, product, slope
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.ir import Value
from inloco._kernel.machine import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import eager_operands
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents, power_of_two
from inloco._schedule.gpu.teams import Teams
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, plain, rewrite, substituted, term, typical, walk

# What a member takes alone before the team joins its parts.
_MEMBER_ELEMENTS = 4
# With fewer rows than this a GPU has threads to spare, so each row gets all it can use.
_FEW_ROWS = 64
_WARP = 32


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


def teams_for(
    emitter: GroupEmitter, roots: Sequence[Term], rows: Sequence[Symbol], along: Sequence[Symbol]
) -> Teams:
    """Teams for `roots`, whose members share out `along`."""
    length, count = (math.prod(map(typical, extents(each))) for each in (along, rows))
    if rows and along and _least_stride(roots, rows[-1]) < _least_stride(roots, along[-1]):
        size = GROUP_SIZE // power_of_two(count, 1, _WARP)
        return Teams(emitter, size if length >= _MEMBER_ELEMENTS * size else 1, interleaved=True)
    share = 1 if count < _FEW_ROWS else _MEMBER_ELEMENTS
    return Teams(emitter, power_of_two(length // share, 1, GROUP_SIZE))


def _least_stride(roots: Sequence[Term], variable: Symbol) -> float:
    """Among the largest operands: those that depend on the most variables."""
    loads = [each for each in walk(plain(roots)) if each.kind == "load"]
    most = max((len(each.free) for each in loads), default=0)
    rates = [slope(each.integers[0], variable) for each in loads if len(each.free) == most]
    return min((typical(rate) for rate in rates if rate is not None and rate != 0), default=math.inf)


def schedule_reductions(stage: Stage, machine: Machine) -> Schedule:
    emitter, reductions = GroupEmitter(machine), reductions_in(stage.stores)
    rows = [each for each in stage.variables if any(each in sweep.free for sweep in plain(reductions))]
    within = [each for each in stage.variables if each not in rows]
    longest = max(plain(reductions), key=lambda each: typical(product(extents(each.bound))))
    teams = teams_for(emitter, longest.operands, rows, longest.bound)
    position, is_live = teams.row(extents(rows))
    scope = Scope().having_all(rows, position)
    for reduction in reductions:
        scope.values[reduction] = _reduce(teams, reduction, scope)
    emitter.hoist(stage.stores, scope)
    # In place, no member may write a row that another still reads.
    emitter.builder.synchronise(all_memory=True)
    with emitter.builder.when(is_live), teams.each(0, emitter.parameter(product(extents(within)))) as flat:
        emitter.store(emitter.at(scope, within, flat), stage.stores)
    return emitter.launched(teams.group_count(extents(rows)))


def _reduce(teams: Teams, reduction: Term, scope: Scope) -> Value:
    emitter, builder, dtype = teams.emitter, teams.builder, reduction.dtype

    def combine(left: Value, right: Value) -> Value:
        return arithmetic.compute(reduction.detail, [left, right], dtype, dtype)

    emitter.hoist(reduction.operands, scope)
    total = builder.variable(builder.constant(identity_of(reduction.detail, dtype), dtype))
    with teams.each(0, emitter.parameter(product(extents(reduction.bound)))) as flat:
        value = emitter.value(reduction.operands[0], emitter.at(scope, reduction.bound, flat))
        total.set(combine(total.get(), value))
    return teams.fold(total.get(), combine)
