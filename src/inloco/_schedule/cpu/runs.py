"""The CPU schedule for a map whose rows follow each other in memory, but for the edges of a pad or a join.

Between two edges all the rows are one run, and a single loop goes through it, however short they are.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, ceiling_divide, extent_of, product
from inloco._base.target import Machine
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.streaming import Streaming
from inloco._schedule.emitter import Emitter
from inloco._schedule.loop_splitting import Segment, segments
from inloco._schedule.normalise import merged
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, plain, walk

# Elements in one unit of work.
_CHUNK = 4096
# Each run is another copy of the loop to compile, so a map may have only this many terms.
_TERM_LIMIT = 24
# The most elements of a border that is no run, such as a mirrored one. They go one by one.
_BORDER_ELEMENTS = 32


@dataclass(frozen=True)
class Part:
    rows: Segment
    # The same stores over one variable, which counts from the start of row 0; None for a border.
    run: Stage | None


def parts_of(stage: Stage) -> list[Part]:
    """None at all unless this schedule suits the stage."""
    terms = walk(plain(stage.stores))
    if len(stage.variables) < 2 or len(terms) > _TERM_LIMIT or any(each.bound for each in terms):
        return []
    *outer, row, column = stage.variables
    width = extent_of(column)
    # Rows of whole vectors lose nothing by a loop of their own.
    if isinstance(width, int) and width * stage.stores[0].dtype.itemsize % LINE_BYTES == 0:
        return []
    found = segments(stage.stores, row, frozenset(outer))
    if len(found) == 1:
        return []
    parts = [Part(each, _run(each, row, column)) for each in found]
    has_small_borders = isinstance(width, int) and all(
        each.run or each.rows.is_thin(_BORDER_ELEMENTS // width) for each in parts
    )
    return parts if has_small_borders or all(each.run for each in parts) else []


def _run(rows: Segment, row: Symbol, column: Symbol) -> Stage | None:
    variables, stores = merged([row, column], list(rows.roots))
    return Stage(tuple(variables), tuple(stores)) if len(variables) == 1 else None


def schedule_runs(stage: Stage, parts: list[Part], machine: Machine) -> Schedule:
    emitter, (*outer, row, column) = Emitter(machine), stage.variables
    builder, width = emitter.builder, emitter.parameter(extent_of(column))
    extents = [*map(extent_of, outer), ceiling_divide(extent_of(row) * extent_of(column), _CHUNK)]
    # Rows within further loops are seldom long enough to stream.
    streamings = [
        Streaming.of(emitter, part.run, *part.run.variables) if part.run and not outer else None
        for part in parts
    ]
    with emitter.work_units(extents) as (position, start, stop):
        scope = Scope().having_all(outer, position)
        for part, streaming in zip(parts, streamings, strict=True):
            starts = [emitter.integer(each, scope) * width for each in part.rows.starts]
            stops = [emitter.integer(each, scope) * width for each in part.rows.stops]
            low, high = (
                reduce(builder.greater, starts, start * _CHUNK),
                reduce(builder.lesser, stops, stop * _CHUNK),
            )
            with builder.when(low < high):
                if part.run:
                    (place,), body = part.run.variables, streaming.store if streaming else emitter.store
                    emitter.vector_loop(
                        scope.nested(), place, part.run.stores, body, span=(low, high), is_ragged=True
                    )
                    continue
                # A row belongs to the unit in which it starts.
                with (
                    builder.loop((low + width - 1) / width, (high + width - 1) / width) as counter,
                    emitter.scalar_loops(scope.having(row, counter), [column], part.rows.roots) as inner,
                ):
                    emitter.store(inner, part.rows.roots)
    for streaming in filter(None, streamings):
        streaming.finish()
    return emitter.finish(product(extents), cost.work(stage.stores))
