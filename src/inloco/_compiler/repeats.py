"""Common subexpressions: a costly operator that repeats an earlier one takes over its result.

Only whole results are shared. A step inside an operator may hold an Inf on purpose, and would be blamed for
it if another operator read it.
"""

from __future__ import annotations

from dataclasses import replace

from inloco._graph import nodes
from inloco._graph.elements import OPERATIONS
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin
from inloco._graph.value_numbers import SWEEPING, ValueNumbers

# Work up to this is cheaper to repeat inside each reader than to store for them all.
_CHEAP = 8


def share_repeats(graph: Graph) -> Graph:
    values = ValueNumbers()
    results = {*graph.outputs}
    results.update(each for node in graph.nodes for each in node.operands if each.origin is not node.origin)
    costs: dict[Node, int] = {}
    firsts: dict[int, Node] = {}
    repeated: dict[Node, Node] = {}
    for node in graph.nodes:
        own = (each for each in node.operands if each.origin is node.origin)
        costs[node] = _cost(node) + max((costs[each] for each in own), default=0)
        if costs[node] > _CHEAP and node in results and firsts.setdefault(values[node], node) is not node:
            repeated[node] = firsts[values[node]]
    if not repeated:
        return graph
    origins = _stricter_origins(repeated)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = tuple(map(new.__getitem__, node.operands))
        if node in repeated:
            new[node] = new[repeated[node]]
        elif operands == node.operands and node not in origins:
            new[node] = node
        else:
            new[node] = replace(node, operands=operands, origin=origins.get(node, node.origin))
    return Graph.of(
        graph.inputs, [new[each] for each in graph.outputs], [new[each] for each in graph.effects]
    )


def _cost(node: Node) -> int:
    if isinstance(node, nodes.Map):
        return OPERATIONS[node.operation].cost
    return (_CHEAP + 1) * isinstance(node, SWEEPING)


def _stricter_origins(repeated: dict[Node, Node]) -> dict[Node, Origin]:
    """A repeat and all that leads to it may vanish, so their checks pass to the steps that stay.

    Leaving it unshared instead would let checks change the kernels, and with them the order of sums.
    """
    origins: dict[Node, Origin] = {}
    pending, seen = list(repeated.items()), set()
    for repeat, first in pending:
        if repeat is (first := repeated.get(first, first)) or (repeat, first) in seen:
            continue
        seen.add((repeat, first))
        kept = origins.get(first, first.origin)
        if kept and repeat.origin and repeat.origin.forbidden & ~kept.forbidden:
            origins[first] = repeat.origin
        pending += zip(repeat.operands, first.operands, strict=True)
    return origins
