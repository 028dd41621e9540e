"""Doing once what is the same in every step of an in-place loop.

Such kernels run just before the first step, and only if there is one. So they can fail, and take time, only
where the loop would have.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from inloco._base import guards
from inloco._base.symbolic import Symbol, extent_of, product, symbols_of
from inloco._compiler.parts import InPlaceBody, Part, Report
from inloco._compiler.policy import cost_of
from inloco._graph import nodes
from inloco._graph.counts import size_symbols
from inloco._graph.nodes import Graph, Node
from inloco._schedule.stage import Stage, Storage, walk

# In vector instructions: what is cheaper to load than to compute again.
_COSTLY = 8


def steady_nodes(graph: Graph, body: InPlaceBody) -> set[Node]:
    """Those of the body's `graph` that no step changes. A branch has none."""
    counts, steady = guards.counts_from(body.counter), set[Node]()
    for node in graph.nodes if body.steps != 1 else ():
        is_state = isinstance(node, nodes.Input) and node.position < body.states
        if not is_state and steady.issuperset(node.operands) and counts.isdisjoint(size_symbols(node)):
            steady.add(node)
    return steady


def worth_keeping(graph: Graph, steady: Collection[Node]) -> set[Node]:
    """The last costly nodes among the `steady` ones. Cheap work after them stays fused into its readers."""
    wanted, kept = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node in steady and node in wanted and _is_costly(node):
            kept.add(node)
        elif node not in steady or node in wanted:
            wanted.update(node.operands)
    return kept


def _is_costly(node: Node) -> bool:
    if isinstance(node, nodes.Map):
        # A kernel computes a single number once anyway.
        return cost_of(node) >= _COSTLY and product(node.shape) != 1
    return isinstance(node, nodes.Reduce | nodes.Opaque) and not isinstance(node, nodes.Loop)


def hoisted(body: InPlaceBody, parts: Sequence[Part], spares: Collection[Storage]) -> list[Part]:
    """The parts of a step that need to run only once, and can go before the others."""
    counts = guards.counts_from(body.counter)
    once: list[Part] = [
        each
        for each in (parts if body.steps != 1 else ())
        if isinstance(each, Report) and each.count is None and counts.isdisjoint(_symbols_in(each.stage))
        if each.written and all(storage.position is None for storage in each.written)
    ]
    changing = {*spares, *(cursor for cursor, _ in (*body.inputs[: body.states], *body.outputs))}
    while True:
        known, passed = len(changing), set[Storage]()
        for part in parts:
            if not (part in once and changing.isdisjoint(part.storages) and passed.isdisjoint(part.written)):
                changing.update(part.written)
                passed.update(part.storages)
        if len(changing) == known:
            return [each for each in once if changing.isdisjoint(each.storages)]


def _symbols_in(stage: Stage) -> set[Symbol]:
    terms = walk(stage.stores)
    extents = map(extent_of, (*stage.variables, *(variable for each in terms for variable in each.bound)))
    integers = (integer for each in terms for integer in each.integers)
    return {symbol for each in (*extents, *integers) for symbol in symbols_of(each)}
