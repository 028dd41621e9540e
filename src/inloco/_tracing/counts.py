"""Tracing with *counts*: sizes that come from data or from a compiled loop's index.

What cannot be proved of one is tested when the code runs. A model breaks its graph instead, since with real
sizes its operators may have another way, such as broadcasting.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inloco._base import guards
from inloco._base.dtypes import INT64
from inloco._base.errors import InlocoError, ShapeError
from inloco._base.guards import DependsOnData
from inloco._base.symbolic import Integer, Symbol, step
from inloco._graph import build, nodes
from inloco._graph.counts import counts_used, live_effects, why_unserved
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin, current_origin, originating_from
from inloco._graph.scan_loop import with_bodies
from inloco._tracing.trace import call_site, current_trace


def read_count(value: Node, limit: Integer, low: int = 0) -> Symbol:
    """A single int64 as a size, brought within `low` to `limit`."""
    trace = current_trace()
    count = guards.new_count(f"count {len(trace.guards.counts)}", low, limit)
    trace.effects.append(nodes.Count(value.dtype, (), (build.reshape(value, ()),), count))
    return count


def fail_if(flags: Node, refusal: str, kind: type[InlocoError] = ShapeError) -> None:
    """The run raises that kind of error if any of the flags is true, or a positive integer."""
    trace = current_trace()
    if trace.may_break:
        raise DependsOnData
    origin = current_origin() or Origin("a size", call_site())
    refuse_where(flags, replace(origin, refusal=refusal, refusal_kind=kind.__name__))


def refuse_where(flags: Node, origin: Origin) -> None:
    """The run raises the origin's refusal if any of the flags is true, or a positive integer."""
    # A lookup is the one primitive that can fail a run.
    current_trace().check_positions(build.cast(flags, INT64), 1, origin)


def require_at_most(
    left: Integer, right: Integer, refusal: str, kind: type[InlocoError] = ShapeError
) -> None:
    if not guards.is_always_at_most(left, right):
        fail_if(build.formula((), step(left - right - 1)), refusal, kind)


def may_equal(left: Integer, right: Integer) -> bool:
    """`guards.must_equal`, but True where data decides. The caller must go on with `fitted`."""
    try:
        return guards.must_equal(left, right)
    except DependsOnData:
        return True


def may_stretch(size: Integer, wanted: Integer) -> bool:
    """`may_equal`, or whether data may make `size` 1."""
    return may_equal(size, wanted) or (guards.has_counts(size) and may_equal(size, 1))


def broadcast_size(one: Integer, other: Integer) -> Integer:
    """For sizes of which one has counts, and neither is sure to be 1. Both must then be `fitted` to it."""
    if not guards.has_counts(one):
        return one
    if not guards.has_counts(other) or guards.resolve(one) == guards.resolve(other):
        return other
    size = one + (other - one) * _equality(one, 1)
    return one if size == one else guards.new_count(f"broadcast({one}, {other})", 0, one + other, size)


def _equality(left: Integer, right: Integer) -> Integer:
    return step(left - right) * step(right - left)


def fitted(
    node: Node, axis: int, size: Integer, broadcasts: bool = False, kind: type[InlocoError] = ShapeError
) -> Node:
    """With `size` along an axis. The run fails unless it has that size, or has 1 and `broadcasts`."""
    shape = list(build.shape_of(node))
    old, shape[axis] = shape[axis], guards.resolve(size)
    if old == shape[axis] or not (guards.has_counts(old) or guards.has_counts(shape[axis])):
        return node
    misfit = (1 - _equality(old, shape[axis])) * (1 - broadcasts * _equality(old, 1))
    fail_if(
        build.formula((), misfit), "two sizes that must be equal differ, of which one depends on data", kind
    )
    return build.resized(node, tuple(shape))


def finished_graph(outputs: Sequence[Node]) -> Graph:
    """That of the trace, without the counts that it turned out not to need.

    A function is refused here if one of its nodes would be wrong for some value of a count.
    """
    trace = current_trace()
    if trace.may_break or not trace.guards.counts:
        return Graph.of(trace.inputs, outputs, trace.effects)
    graph = Graph.of(trace.inputs, outputs, live_effects(outputs, trace.effects))
    for node in with_bodies(graph.nodes):
        if reason := why_unserved(node):
            with originating_from(node.origin):
                raise DependsOnData(reason)
    # The layouts of reshapes are worked out again for each call, from the sizes that they were traced with.
    if not trace.reshapes:
        used = counts_used([*graph.outputs, *graph.effects])
        trace.guards.counts = {each: limits for each, limits in trace.guards.counts.items() if each in used}
    return graph
