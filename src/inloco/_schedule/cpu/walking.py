"""Plain loops, for schedules that supply the value of an opaque term themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from inloco._base.symbolic import Integer, Symbol, ceiling_divide, extent_of, product
from inloco._kernel.ir import Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope

# Elements of the vector variable in one unit of work.
CHUNK = 256


def each_vector(
    emitter: Emitter, variable: Symbol, span: tuple[Value, Value], count: int, body: Callable[[Lanes], None]
) -> None:
    """Calls `body` for the whole vectors within `span`, then for the rest."""
    builder, (start, stop) = emitter.builder, span
    middle = start + ((stop - start) & -count)
    with builder.loop(start, middle, count) as first:
        body(Lanes(variable, first, count))
    with builder.when(middle < stop):
        body(Lanes(variable, middle, count, stop - middle))


@contextmanager
def each_setting(emitter: Emitter, variables: Sequence[Symbol]) -> Iterator[Scope]:
    """This thread's share of the settings of `variables`, each of which is a unit of work."""
    with (
        emitter.work_units(list(map(extent_of, variables)) or [1]) as (position, begin, end),
        emitter.builder.loop(begin, end) as last,
    ):
        yield Scope().having_all(variables, [*position, last][: len(variables)])


@contextmanager
def each_chunk(
    emitter: Emitter, outer: Sequence[Symbol], vector: Symbol
) -> Iterator[tuple[Scope, tuple[Value, Value]]]:
    """Likewise, where a unit is a setting of `outer` and a span of `vector`."""
    builder, extents = emitter.builder, [*map(extent_of, outer), chunk_count([], vector)]
    with emitter.work_units(extents) as (position, begin, end), builder.loop(begin, end) as chunk:
        start = chunk * CHUNK
        stop = builder.lesser(start + CHUNK, emitter.parameter(extent_of(vector)))
        yield Scope().having_all(outer, position), (start, stop)


def chunk_count(outer: Sequence[Symbol], vector: Symbol) -> Integer:
    return setting_count(outer) * ceiling_divide(extent_of(vector), CHUNK)


def setting_count(variables: Sequence[Symbol]) -> Integer:
    return product(map(extent_of, variables))
