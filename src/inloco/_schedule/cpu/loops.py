"""The CPU schedule for maps, and for reductions with whatever is fused around them.

Loops nest as: the variables that threads share out, which include all that a reduction depends on;
then the others. One variable of either kind is spread over the vector lanes.
"""

from collections.abc import Sequence

from inloco._base.memory import SHUFFLE_SPACING
from inloco._base.symbolic import Integer, Symbol, ceiling_divide, extent_of, product, slope, substitute
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.access import Strip
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.runs import parts_of, schedule_runs
from inloco._schedule.cpu.streaming import Streaming
from inloco._schedule.cpu.transposing import schedule_transposing, transposed_axes
from inloco._schedule.emitter import SPAN_MULTIPLE, Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, plain, substituted, typical, walk

# Elements of the vector variable in one unit of work. Each is a multiple of SPAN_MULTIPLE.
_CHUNK = 4096
# Where each row may bring a table of its own into the cache.
_LOOKUP_CHUNK = 32 * _CHUNK
# Where each element costs a reduction.
_SWEEPING_CHUNK = 256
# Where each costs a cache line. The lines must last until the next row, even if they all fall in few sets.
_TILE_CHUNK = SPAN_MULTIPLE
# In terms and in elements.
_SHORT_MAP, _LONG_ROW = 20, 64
# Rows of up to this many elements go column by column, in bands of so many rows.
_NARROW_ROW, _BAND = 8, 128


def schedule_loops(stage: Stage, machine: Machine) -> Schedule:
    if turned := transposed_axes(stage, machine):
        return schedule_transposing(stage, *turned, machine)
    if parts := parts_of(stage):
        return schedule_runs(stage, parts, machine)
    emitter, stores = Emitter(machine, _shares_sizes(stage)), stage.stores
    sweeps = [each for each in walk(plain(stores)) if each.kind in cost.SWEEPS]
    shared = [each for each in stage.variables if not sweeps or any(each in sweep.free for sweep in sweeps)]
    if ordered := stage.ordered_variables():
        shared = [each for each in stage.variables[:-1] if each not in ordered]
    private = [each for each in stage.variables if each not in shared]
    vector = stage.variables[-1] if ordered else _vector_variable(stage, sweeps, private, machine)
    streaming = Streaming.of(emitter, stage, vector) if vector is not None and not sweeps else None
    body = streaming.store if streaming else emitter.store
    channel = None if vector is None else channel_variable(stores, vector, private if sweeps else shared)
    if channel is not None:
        shared, private = ([each for each in group if each != channel] for group in (shared, private))
        stores = tuple(
            substituted([each], {channel: number})[0]
            for each in stores
            for number in range(typical(extent_of(channel)))
        )

        def body(scope: Scope, stores: Sequence[Term]) -> None:
            store_interleaved(emitter, scope, stores, typical(extent_of(channel)))

    outer = sorted((each for each in shared if each != vector), key=lambda each: -_least_stride(stores, each))
    inner = [each for each in private if each != vector]
    chunk = 1 if vector is None else _chunk(emitter, stores, vector, bool(sweeps), bool(outer))
    # None stands for the chunks of the vector variable. They go outside the last loop, which makes tiles.
    order: list[Symbol | None] = list(outer)
    if vector in shared or not order:
        order.insert(max(len(order) - 1, 0), None)
    chunks: Integer = (
        ceiling_divide(extent_of(vector), chunk) if vector is not None and vector in shared else 1
    )
    extents = [chunks if each is None else extent_of(each) for each in order]

    def within_vector(scope: Scope, stores: Sequence[Term]) -> None:
        with emitter.scalar_loops(scope, inner, stores) as innermost:
            if outer and not sweeps and channel is None:
                _prefetch_next_row(emitter, innermost, stores, outer[-1])
            body(innermost, stores)

    may_be_narrow = (
        vector is not None
        and bool(outer)
        and not (ordered or sweeps or channel is not None or isinstance(extent_of(vector), int))
        and cost.has_scalar_tail(stores, vector, machine)
    )
    scope = Scope()
    emitter.hoist(stores, scope)
    with emitter.work_units(extents) as (position, start, stop):
        for variable, value in zip(order, position, strict=False):
            scope = scope if variable is None else scope.having(variable, value)
        emitter.hoist(stores, scope)
        if may_be_narrow and vector is not None:
            stop = _take_narrow_rows(emitter, scope, stores, outer[-1], vector, start, stop)
        if order == [None] and vector in shared and vector is not None:
            emitter.vector_loop(scope, vector, stores, within_vector, span=(start * chunk, stop * chunk))
        else:
            with emitter.builder.loop(start, stop) as counter:
                scope = scope.nested() if order[-1] is None else scope.having(order[-1], counter)
                if vector is None:
                    within_vector(scope, stores)
                elif vector in shared:
                    first = position[-1] * chunk
                    emitter.vector_loop(scope, vector, stores, within_vector, span=(first, first + chunk))
                else:
                    with emitter.scalar_loops(scope, inner, stores) as row:
                        emitter.vector_loop(row, vector, stores, body)
    if streaming:
        streaming.finish()
    return emitter.finish(product(extents), cost.work(stage.stores))


def _shares_sizes(stage: Stage) -> bool:
    """A short map over long rows has registers to spare, and hardly notices how long they are."""
    terms = walk(plain(stage.stores))
    if len(stage.variables) < 2 or len(terms) > _SHORT_MAP or any(each.bound for each in terms):
        return False
    inner = stage.variables[-1]
    accesses = (each for each in terms if each.kind in ("load", "store"))
    return typical(extent_of(inner)) >= _LONG_ROW and all(
        cost.spacing(each, inner) in (0, 1) for each in accesses
    )


def _vector_variable(
    stage: Stage, sweeps: list[Term], private: list[Symbol], machine: Machine
) -> Symbol | None:
    # A kept row holds one value for each of its own positions, so its lanes cannot run across rows.
    candidates = private if any(sweep.kind == "row" for sweep in sweeps) else stage.variables
    if not candidates:
        return None
    best = cost.best_variable(stage.stores, candidates, machine)
    if sweeps and cost.loop_cost(stage.stores, None, machine) < cost.loop_cost(stage.stores, best, machine):
        return None
    return best


def _chunk(emitter: Emitter, stores: Sequence[Term], vector: Symbol, has_sweeps: bool, has_rows: bool) -> int:
    """The elements of `vector` in one unit of work. Without rows, a thread's units join into one loop."""
    if has_sweeps:
        return _SWEEPING_CHUNK if has_rows else max(emitter.widths(stores, vector)[0], SPAN_MULTIPLE)
    if cost.transposes(stores, vector):
        return _TILE_CHUNK
    if not has_rows:
        return _CHUNK
    if cost.only_looks_up(stores, vector):
        return _LOOKUP_CHUNK
    return _CHUNK * max(4 // stores[0].dtype.itemsize, 1)


def _least_stride(stores: Sequence[Term], variable: Symbol) -> int:
    rates = [
        slope(each.integers[0], variable)
        for each in walk(plain(stores))
        if each.kind in ("load", "store") and len(each.free) > 1
    ]
    return min((typical(rate) for rate in rates if rate is not None and rate != 0), default=0)


def channel_variable(stores: Sequence[Term], vector: Symbol, candidates: Sequence[Symbol]) -> Symbol | None:
    """A short variable whose elements fill the gaps between the lanes of every store, as colours do."""
    for variable in candidates:
        extent = extent_of(variable)
        if (
            isinstance(extent, int)
            and extent <= SHUFFLE_SPACING
            and all(
                each.kind == "store"
                and not each.bound
                and cost.spacing(each, variable) == 1
                and cost.spacing(each, vector) == extent
                for each in stores
            )
        ):
            return variable
    return None


def _take_narrow_rows(
    emitter: Emitter,
    scope: Scope,
    stores: Sequence[Term],
    row: Symbol,
    column: Symbol,
    start: Value,
    stop: Value,
) -> Value:
    """Does the rows from `start` to `stop` if this call's are narrow, and gives the end of those left."""
    builder, width = emitter.builder, emitter.parameter(extent_of(column))
    with (
        builder.when(width <= _NARROW_ROW),
        builder.loop(start, stop, _BAND) as top,
        emitter.scalar_loops(scope.nested(), [column], stores) as inner,
        builder.loop(top, builder.lesser(top + _BAND, stop)) as counter,
    ):
        emitter.store(inner.having(row, counter), stores)
    return builder.select(width <= _NARROW_ROW, start, stop)


def _prefetch_next_row(emitter: Emitter, scope: Scope, stores: Sequence[Term], row: Symbol) -> None:
    """For stores with gaps, which must read their lines first, in rows that the hardware cannot foresee."""
    lanes = scope.lanes
    if lanes is None or lanes.active is not None:
        return
    accesses = [each for each in cost.varying(stores, lanes.variable) if each.kind in ("load", "store")]
    near = [
        each
        for each in accesses
        if each.free <= scope.known and not each.bound and not cost.is_scattered(each, lanes.variable)
    ]
    if any(each.kind == "store" and cost.spacing(each, lanes.variable) > 1 for each in near):
        for each in near:
            emitter.prefetch(each, substitute(each.integers[0], {row: row + 1}), scope)


def store_interleaved(emitter: Emitter, scope: Scope, stores: Sequence[Term], channels: int) -> None:
    if scope.lanes is None:
        emitter.store(scope, stores)
        return
    values = list(map(conversion.to_memory, emitter.values([each.operands[0] for each in stores], scope)))
    for first in range(0, len(stores), channels):
        strip = emitter.strip(emitter.buffer(stores[first].detail), stores[first].integers[0], scope)
        assert isinstance(strip, Strip)
        strip.store_interleaved(emitter.builder.align(*values[first : first + channels], lanes=strip.lanes))
