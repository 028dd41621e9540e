"""Replacing element-wise work on one byte by a look-up in a table of its 256 results.

Quantised models have long runs of it: an activation and its scales, each rounded to bytes again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import INT64, UINT8
from inloco._compiler.narrow import BYTES
from inloco._compiler.passes import constant_values
from inloco._compiler.policy import cost_of
from inloco._compiler.program_order import in_place_of
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Node, beneath_views
from inloco._schedule.stage import BYTE_VALUES, typical

# In vector instructions on 32-bit lanes. About one dequantisation and one quantisation.
_LOOKUP_COST = 12
# A smaller tensor would hardly pay for its table.
_LEAST_ELEMENTS = 4 * BYTE_VALUES
_SHAPE = (BYTE_VALUES,)


@dataclass(frozen=True)
class _Function:
    """A node as a function of the bytes of `source`."""

    source: Node
    # The same work on all 256, and its result as a constant.
    table: Node
    values: nodes.Constant
    cost: int


def use_byte_tables(graph: Graph) -> Graph:
    if not any(node.dtype in BYTES and isinstance(node, nodes.Map) for node in graph.nodes):
        return graph
    functions: dict[Node, _Function] = {}

    def rule(node: Node) -> Node:
        found = _function_of(node, functions)
        if found is None:
            return node
        result = _looked_up(node, found) if node.dtype in BYTES and found.cost > _LOOKUP_COST else node
        # Its readers go on from the same source, so that a whole run ends in one table.
        functions[result] = found
        return result

    return graph.rewritten(rule)


def _is_number(node: Node) -> bool:
    source = beneath_views(node)
    return isinstance(source, nodes.Constant) and all(size == 1 for size in source.shape)


def _identity(source: Node) -> _Function:
    every = np.arange(BYTE_VALUES, dtype=UINT8).view(source.dtype)
    table = nodes.Constant(source.dtype, _SHAPE, (), every, **in_place_of(source))
    return _Function(source, table, table, 0)


def _function_of(node: Node, functions: dict[Node, _Function]) -> _Function | None:
    if type(node) is not nodes.Map or math.prod(map(typical, node.shape)) < _LEAST_ELEMENTS:
        return None
    varying = [each for each in node.operands if not _is_number(each)]
    if not all(each in functions or each.dtype in BYTES for each in varying):
        return None
    parts = {each: functions.get(each) or _identity(each) for each in varying}
    if len({each.source for each in parts.values()}) != 1:
        return None

    def over_table(is_evaluated: bool) -> Node:
        def operand(old: Node) -> Node:
            if old in parts:
                return parts[old].values if is_evaluated else parts[old].table
            number = beneath_views(old)
            return nodes.View(old.dtype, _SHAPE, (number,), (0,) * len(number.shape), **in_place_of(node))

        return replace(node, shape=_SHAPE, operands=tuple(map(operand, node.operands)))

    with np.errstate(all="ignore"):
        values = constant_values(over_table(True))
    # A checked run would report a NaN or Inf in the table, even for a byte that never occurs.
    if dtypes.is_float(node.dtype) and not np.isfinite(values).all():
        return None
    costliest = max(parts.values(), key=lambda each: each.cost)
    known = nodes.Constant(node.dtype, _SHAPE, (), values)
    return _Function(costliest.source, over_table(False), known, costliest.cost + cost_of(node))


def _looked_up(node: Node, function: _Function) -> Node:
    place, source = in_place_of(node), function.source
    bits = source if source.dtype == UINT8 else nodes.Map(UINT8, node.shape, (source,), "bitcast", **place)
    index = nodes.Map(INT64, node.shape, (bits,), "cast", **place)
    return nodes.Gather(node.dtype, node.shape, (function.table, index), (0,), (0,), **place)
