"""The GPU schedule for maps. Neighbouring threads store neighbouring vectors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce

from inloco._base.dtypes import BOOL
from inloco._base.symbolic import Symbol, ceiling_divide, extent_of, product, step
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents, group_count
from inloco._schedule.gpu.subgroups import WARP
from inloco._schedule.loop_splitting import segments
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, plain, typical, walk

_MOST_LANES = 8
# The vectors that a thread takes from a long row.
_TURNS = 4
# Work for an element, in instructions, past which memory is not what a kernel waits for.
_COSTLY = 80
# A warp covers one side of a square. One more element in a line puts each column in a bank of its own.
_SIDE, _LINE = 32, 33
_MOST_SQUARES = 3


def schedule_map(stage: Stage, machine: Machine) -> Schedule:
    emitter = GroupEmitter(machine)
    if turned := _turned_loads(stage):
        return _transposing(emitter, stage, *turned)
    if not stage.variables:
        with emitter.each_setting([]) as scope:
            emitter.store(scope, stage.stores)
        return emitter.launched(1)
    (*outer, vector), lanes = stage.variables, _lane_count(stage, machine)
    vectors = threads = ceiling_divide(extent_of(vector), lanes)
    # Finding a row takes divisions, which several vectors should share. A mere test is as soon over.
    if outer or all(each.kind == "effect" for each in stage.stores):
        threads = vectors + step(vectors - _TURNS * WARP) * (ceiling_divide(vectors, _TURNS) - vectors)
    sizes = [*extents(outer), threads]
    with emitter.each_position(sizes) as (*position, first):
        scope = Scope().having_all(outer, position)
        emitter.hoist(stage.stores, scope)
        with (
            nullcontext(first)
            if threads == vectors
            else emitter.builder.loop(first, *map(emitter.parameter, (vectors, threads)))
        ) as number:
            _store_vector(emitter, stage, scope, Lanes(vector, number * lanes, lanes))
    return emitter.launched(group_count(sizes))


def _lane_count(stage: Stage, machine: Machine) -> int:
    """As many as fill one access with the widest type in memory."""
    vector, sizes = stage.variables[-1], extents(stage.variables)
    terms = cost.varying(stage.stores, vector)
    accesses = [each for each in terms if each.kind in ("load", "store")]
    is_few = all(isinstance(size, int) for size in sizes) and typical(product(sizes)) < 16 * GROUP_SIZE
    if (
        is_few
        or sum(each.cost for each in terms) > _COSTLY
        or any(each.kind == "store" and cost.spacing(each, vector) != 1 for each in accesses)
    ):
        return 1
    lanes = min(
        machine.vector_bytes // max((each.dtype.itemsize for each in accesses), default=4), _MOST_LANES
    )
    return lanes if sizes[-1] % lanes == 0 or typical(sizes[-1]) >= 8 * lanes else 1


def _store_vector(emitter: GroupEmitter, stage: Stage, scope: Scope, lanes: Lanes) -> None:
    """One that crosses the end of a row or the edge of a pad goes element by element."""
    builder, vector, first, stop = emitter.builder, lanes.variable, lanes.first, lanes.first + lanes.count
    parts = segments(stage.stores, vector, scope.known)
    if lanes.count == 1 or (len(parts) == 1 and extent_of(vector) % lanes.count == 0):
        emitter.store(scope.spreading(lanes), stage.stores)
        return
    is_left = builder.variable(builder.constant(True, BOOL))
    for part in parts:
        # Few threads meet a thin border, so it is not worth its code.
        if (length := part.fixed_length()) is not None and length < 8 * lanes.count:
            continue
        tests = [first >= emitter.integer(each, scope) for each in part.starts]
        tests += [stop <= emitter.integer(each, scope) for each in part.stops]
        with builder.when(reduce(Value.__and__, tests)):
            emitter.store(scope.spreading(lanes), part.roots)
            is_left.set(False)
    last = builder.lesser(stop, emitter.parameter(extent_of(vector)))
    with builder.when(is_left.get()), builder.loop(first, last) as counter:
        emitter.store(scope.having(vector, counter), stage.stores)


def _turned_loads(stage: Stage) -> tuple[Symbol, list[Term]] | None:
    """A variable along which some loads run that would be scattered along the last one, and those loads."""
    long = [each for each in stage.variables if typical(extent_of(each)) >= _SIDE // 2]
    if len(long) < 2 or long[-1] != stage.variables[-1]:
        return None
    loads = [
        each
        for each in walk(plain(stage.stores))
        if each.kind == "load" and each.free <= set(stage.variables) and cost.is_scattered(each, long[-1])
    ]
    for across in reversed(long[:-1]):
        if turned := [each for each in loads if abs(cost.spacing(each, across)) == 1]:
            return across, turned[:_MOST_SQUARES]
    return None


def _transposing(emitter: GroupEmitter, stage: Stage, across: Symbol, loads: Sequence[Term]) -> Schedule:
    """A group reads a square along one side into shared memory, and writes it along the other."""
    builder, along = emitter.builder, stage.variables[-1]
    outer = [each for each in stage.variables if each not in (across, along)]
    sizes = [*extents(outer), *(ceiling_divide(extent_of(each), _SIDE) for each in (across, along))]
    *position, down, right = emitter.unravel(emitter.group, sizes)
    scope = Scope().having_all(outer, position)
    squares = {each: builder.shared(_SIDE * _LINE * each.dtype.itemsize) for each in loads}
    first_line, place = emitter.unravel(emitter.thread, (0, _SIDE))
    for is_reading in (True, False):
        with builder.loop(0, _SIDE, GROUP_SIZE // _SIDE) as lines:
            row, column = (place, first_line + lines) if is_reading else (first_line + lines, place)
            inner = scope.having_all((across, along), (down * _SIDE + row, right * _SIDE + column))
            fits = [inner.values[each] < emitter.parameter(extent_of(each)) for each in (across, along)]
            with builder.when(fits[0] & fits[1]):
                for load, square in squares.items():
                    offset = (row * _LINE + column) * load.dtype.itemsize
                    if is_reading:
                        builder.store(square, offset, conversion.to_memory(emitter.value(load, inner)))
                    else:
                        stored = builder.load(square, offset, conversion.memory_type(load.dtype))
                        inner.values[load] = conversion.from_memory(stored, load.dtype)
                if not is_reading:
                    emitter.store(inner, stage.stores)
        if is_reading:
            builder.synchronise()
    return emitter.launched(product(sizes))
