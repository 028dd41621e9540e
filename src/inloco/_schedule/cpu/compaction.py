"""The CPU schedule for moving the elements that a mask selects together.

A unit of work is a chunk of the mask, and the tallies of the chunks before it say where its elements go. They
are gathered on the stack without a branch, and the epilogue takes them from there.
"""

from __future__ import annotations

from inloco._base import dtypes
from inloco._base.dtypes import INT32, INT64
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._graph.sequences import COMPACTION_CHUNK
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.cpu.quicksort import partitioned, true_count
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit

# With no more than this in a chunk, most blocks are empty, and a branch skips them.
_FEW, _BLOCK = COMPACTION_CHUNK // 128, 32


def schedule_compaction(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, (values, mask, tallies), (position, chunk) = Emitter(machine), opaque.operands, opaque.bound
    builder, size, place = (
        emitter.builder,
        opaque.dtype.itemsize,
        variable_or_unit(opaque.integers[0], "place"),
    )
    lanes = machine.vector_bytes // max(size, 4) if machine.lane_moves else 1
    gathered, filled = (
        builder.scratch((COMPACTION_CHUNK + lanes) * size),
        builder.variable(builder.constant(0)),
    )
    done, scope = builder.variable(builder.constant(0)), Scope()
    emitter.hoist([values, mask], scope)

    def tally(number: Value) -> Value:
        return emitter.value(tallies, scope.having(chunk, number)).convert(INT64)

    def take(some: Lanes) -> None:
        inner = scope.spreading(some)
        chosen = emitter.padded(mask, inner, False)
        stored = conversion.to_memory(emitter.value(values, inner))
        builder.store(gathered, filled.get(), _to_front(builder.coerce(stored, stored.dtype, lanes), chosen))
        filled.set(filled.get() + true_count(chosen) * size)

    with builder.loop(0, builder.kernel.begin) as number:
        done.set(done.get() + tally(number))
    with builder.loop(builder.kernel.begin, builder.kernel.end) as number:
        count, start = tally(number), builder.variable(number * COMPACTION_CHUNK)
        stop = builder.lesser(start.get() + COMPACTION_CHUNK, emitter.parameter(extent_of(position)))
        filled.set(0)
        with builder.when(count > 0):
            with builder.when(count <= _FEW):
                middle = stop & -_BLOCK
                with builder.loop(start.get(), middle, _BLOCK) as first:
                    flags = emitter.value(mask.plain, scope.spreading(Lanes(position, first, _BLOCK)))
                    with builder.when(builder.any(flags)), builder.loop(first, first + _BLOCK, lanes) as part:
                        take(Lanes(position, part, lanes))
                start.set(middle)
            walking.each_vector(emitter, position, (start.get(), stop), lanes, take)
            first = done.get()
            stores = emitter.reading(
                stage.stores, opaque, builder.moved(gathered, -first * size), place * size
            )
            emitter.vector_loop(
                Scope(), place, stores, emitter.store, span=(first, first + count), is_ragged=True
            )
            done.set(first + count)
    return emitter.finish(extent_of(chunk), cost.work(stage.stores))


def _to_front(vector: Value, chosen: Value) -> Value:
    """Lanes are moved as integers of at least 32 bits."""
    bits = vector.bitcast(dtypes.unsigned_like(vector.dtype))
    words = bits.bitcast(INT64) if bits.dtype.itemsize == 8 else bits.convert(INT32)
    return partitioned(words, chosen).convert(bits.dtype).bitcast(vector.dtype)
