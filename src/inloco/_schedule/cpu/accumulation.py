"""The CPU schedule for a scatter that accumulates.

Three passes: the base goes to scratch memory, the values join it there, and the epilogue reads it.
Values can meet only along variables that their place does not name; those run in order on one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base.symbolic import Integer, Symbol
from inloco._base.target import Machine
from inloco._kernel import arithmetic
from inloco._schedule import cost
from inloco._schedule.addresses import PASS, Pass, Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, is_lookup


def schedule_accumulation(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, dtype = Emitter(machine), opaque.dtype
    builder, (base, own, value, target, *positions) = emitter.builder, opaque.operands
    totals = emitter.buffer(own.detail)
    swept = [each for each in opaque.bound if not is_lookup(each)]
    ordered = [each for each in swept if each not in target.free]
    lanes = machine.vector_bytes // max(dtype.itemsize, 4)

    def copy(scope: Scope) -> None:
        emitter.write(totals, own.integers[0], emitter.value(base, scope), scope)

    def join(scope: Scope) -> None:
        given, *found = (emitter.value(each, scope) for each in (value, *positions))
        scope = scope.having_all(opaque.bound[len(swept) :], found)
        total = arithmetic.compute(
            opaque.detail.settings, [emitter.value(target, scope), given], dtype, dtype
        )
        emitter.write(totals, target.integers[0], total, scope)

    def finish(scope: Scope) -> None:
        scope.values[opaque] = emitter.value(own, scope)
        emitter.store(scope, stage.stores)

    with builder.when(emitter.parameter(PASS).equals(2)):
        units = _walk(emitter, stage.variables, [], lanes, copy)
    with builder.when(emitter.parameter(PASS).equals(1)):
        joining_units = _walk(emitter, swept, ordered, lanes, join)
    with builder.when(emitter.parameter(PASS).equals(0)):
        _walk(emitter, stage.variables, [], lanes, finish)
    work = cost.work([base, own])
    return emitter.finish(
        units, work, Pass(units, work), Pass(joining_units, 8 * walking.setting_count(swept))
    )


def _walk(
    emitter: Emitter,
    variables: Sequence[Symbol],
    ordered: Sequence[Symbol],
    lanes: int,
    body: Callable[[Scope], None],
) -> Integer:
    """Calls `body` throughout the box of `variables`, and gives the count of work units."""
    shared = [each for each in variables if each not in ordered]
    if not variables or variables[-1] in ordered:
        with (
            walking.each_setting(emitter, shared) as scope,
            emitter.scalar_loops(scope, ordered, []) as inner,
        ):
            body(inner)
        return walking.setting_count(shared)
    *outer, vector = shared
    with (
        walking.each_chunk(emitter, outer, vector) as (scope, span),
        emitter.scalar_loops(scope, ordered, []) as inner,
    ):
        walking.each_vector(emitter, vector, span, lanes, lambda each: body(inner.spreading(each)))
    return walking.chunk_count(outer, vector)
