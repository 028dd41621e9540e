"""The selections of a trace. Equal masks share one, and so all that they select has the same size."""

from __future__ import annotations

from collections.abc import Callable

from inloco._base import guards
from inloco._base.dtypes import BOOL, INT64
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._graph.interpreter import interpret
from inloco._graph.known import is_foldable
from inloco._graph.nodes import Node
from inloco._graph.selection import Selection, tallies_of
from inloco._tracing.counts import read_count
from inloco._tracing.trace import current_trace

# Makes a size of a single int64, given the most and the least that it can be.
Counting = Callable[[Node, Integer, int], Integer]


def counted(value: Node, limit: Integer, low: int = 0) -> Integer:
    """A count, unless constants decide it."""
    if is_foldable(value, briefly=True):
        number = int(interpret([value], (), {})[0].item())
        if guards.is_always_at_most(low, number) and guards.is_always_at_most(number, limit):
            return number
    return read_count(value, limit, low)


def select(flags: Node, counting: Counting = counted, low: int = 0) -> Selection:
    """What is not zero, in row-major order. That is known to be at least `low` elements."""
    trace = current_trace()
    flags = build.cast(flags, BOOL)
    number = trace.value_numbers[flags]
    if (known := trace.selections.get(number)) and _is_in_scope(known):
        return known
    size = product(build.shape_of(flags))
    mask = trace.carried(build.reshape(flags, [size]))
    tallies = tallies_of(mask)
    count = size if size == 0 else counting(build.reduce("add", build.cast(tallies, INT64), [0]), size, low)
    trace.selections[number] = Selection.of(mask, tallies, build.settle([count])[0], build.shape_of(flags))
    return trace.selections[number]


def selection_of(size: Integer) -> Selection | None:
    """The one whose count this is."""
    known = current_trace().selections.values() if guards.has_counts(size) else ()
    return next((each for each in known if each.count == size and _is_in_scope(each)), None)


def _is_in_scope(selection: Selection) -> bool:
    """A count ends with the loop's body that reads it, and with a model's node that is taken back."""
    return any(
        isinstance(each, nodes.Count)
        and each.symbol == selection.count
        and selection.tallies.number < each.number < selection.positions.number
        for each in current_trace().effects
    )
