"""Finding products of dequantised integers, and doing them in integers."""

from __future__ import annotations

from inloco._graph.nodes import Graph


def use_integer_products(graph: Graph) -> Graph:
    return graph
