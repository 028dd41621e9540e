"""The GPU schedule for running totals.

A subgroup takes a chunk of a row, a tile at a time. If a row has several chunks, a first pass runs the same
code without its stores, to learn the total of each.
"""

from __future__ import annotations

from inloco._base.symbolic import ceiling_divide, extent_of, product, step
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import PASS, WORKSPACE, Schedule
from inloco._schedule.gpu.groups import GroupEmitter, extents
from inloco._schedule.gpu.strides import by_stride
from inloco._schedule.gpu.subgroups import subgroups_for
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit
from inloco._schedule.totals import totals_of

_CHUNK = 8192
_SLOT_BYTES = 8


def schedule_scan(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, totals = GroupEmitter(machine), totals_of(stage, opaque)
    builder, along = emitter.builder, opaque.integers[opaque.detail.settings[1]]
    along = variable_or_unit(along, "along")
    rows = [each for each in by_stride(stage) if each != along]
    subgroups = subgroups_for(emitter, stage.stores, rows, [along])
    chunks, length = ceiling_divide(extent_of(along), _CHUNK), emitter.parameter(extent_of(along))
    sizes = [chunks, product(extents(rows))]
    (chunk, row), is_live = subgroups.row(sizes)
    scope, is_last_pass = emitter.at(Scope(), rows, row), emitter.parameter(PASS).equals(0)

    def slot(number: int, of_chunk: Value) -> Value:
        return ((row * emitter.parameter(chunks) + of_chunk) * len(totals) + number) * _SLOT_BYTES

    carries = [builder.variable(total.start(builder)) for total in totals]
    for number, (total, carry) in enumerate(zip(totals, carries, strict=True) if chunks != 1 else ()):
        with subgroups.each(0, builder.select(is_last_pass, chunk, 0)) as earlier:
            part = builder.load(emitter.buffer(WORKSPACE), slot(number, earlier), total.dtype)
            carry.set(total.combine(carry.get(), part))
        carry.set(subgroups.fold(carry.get(), total.combine))
    # Every subgroup takes as many turns as the longest chunk needs, since they wait for each other.
    with builder.loop(0, builder.lesser(length, _CHUNK), subgroups.size) as first:
        position = chunk * _CHUNK + first + subgroups.member
        inner, is_real = scope.having(along, position), is_live & (position < length)
        for total, carry in zip(totals, carries, strict=True):
            given = builder.variable(total.start(builder))
            with builder.when(is_real):
                given.set(emitter.value(total.term.operands[0], inner.nested()))
            running = total.combine(carry.get(), subgroups.scan(given.get(), total.combine))
            carry.set(running if subgroups.size == 1 else subgroups.post(running)(subgroups.size - 1))
            inner.values[total.term] = running
        with builder.when(is_real & is_last_pass):
            emitter.store(inner, stage.stores)
    groups = subgroups.group_count(sizes)
    if chunks == 1:
        return emitter.launched(groups)
    with builder.when(~is_last_pass & is_live & subgroups.member.equals(0)):
        for number, carry in enumerate(carries):
            builder.store(emitter.buffer(WORKSPACE), slot(number, chunk), carry.get())
    workspace = product(sizes) * len(totals) * _SLOT_BYTES
    return emitter.launched(groups * step(chunks - 2), groups, workspace=workspace)
