"""Turning an exporter's index arithmetic into formulas, which the proof can see through.

Transformers read their mask at `arange(batch) * length + arange(length)`, and take one size from a list that
has the batch's too. Neither result depends on a member's place in the batch, though the steps do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from inloco._base.dtypes import INT64
from inloco._base.symbolic import Integer, Symbol, evaluate, is_below, loop_variable, terms_of
from inloco._dask.node_fields import substituted
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Index, Node

_NODE_LIMIT = 100
# A formula does not wrap, as int64 does, so one with numbers that no size has is given up.
_LARGEST = 1 << 31


class _NoFormula(Exception):
    pass


def simplified(graph: Graph, sizes: Mapping[Symbol, Integer]) -> Graph:
    """`sizes` replace the symbols that are the same for all chunks."""

    def rule(node: Node) -> Node:
        with suppress(_NoFormula):
            if isinstance(node, nodes.Gather):
                return _as_view(node, sizes)
            is_single = all(size == 1 for size in node.shape)
            if is_single and isinstance(node, nodes.View) and isinstance(node.operands[0], nodes.Choose):
                return nodes.Formula(
                    INT64, node.shape, (), _whole(node), origin=node.origin, number=node.number
                )
        return node

    return graph.rewritten(rule)


def _as_view(node: nodes.Gather, sizes: Mapping[Symbol, Integer]) -> Node:
    source, index, shape = node.operands[0], list(node.index), substituted(node.shape, sizes)
    box = tuple(loop_variable(f"position {axis}", size) for axis, size in enumerate(shape))
    for axis, positions in zip(node.looked_up, node.operands[1:], strict=True):
        index[axis] = _whole(positions)
        position, size = substituted((index[axis], source.shape[axis]), sizes)
        if not is_below(nodes.at([position], box)[0], size):
            return node
    return nodes.View(node.dtype, node.shape, (source,), tuple(index), origin=node.origin, number=node.number)


def _whole(node: Node) -> Integer:
    index = nodes.broadcast_index(node.shape, nodes.axes(len(node.shape)))
    return _formula(node, index, iter(range(_NODE_LIMIT)))


def _formula(node: Node, index: Index, budget: Iterator[int]) -> Integer:
    if node.dtype != INT64 or next(budget, None) is None:
        raise _NoFormula
    match node:
        case nodes.Formula():
            return nodes.at([node.value], index)[0]
        case nodes.View():
            return _formula(node.operands[0], nodes.at(node.index, index), budget)
        case nodes.Choose() if isinstance(condition := nodes.at([node.condition], index)[0], int):
            return _formula(node.operands[1 - condition], index, budget)
        case nodes.Constant() if all(isinstance(each, int) for each in index):
            return _modest(int(node.values[tuple(evaluate(each, {}) for each in index)]))
        case nodes.Map(operation="copy"):
            return _formula(node.operands[0], index, budget)
        case nodes.Map(operation="add" | "subtract" | "multiply"):
            left, right = (_formula(each, index, budget) for each in node.operands)
            if node.operation == "multiply":
                return _modest(left * right)
            return _modest(left + right if node.operation == "add" else left - right)
    raise _NoFormula


def _modest(value: Integer) -> Integer:
    terms = terms_of(value)
    if len(terms) > _NODE_LIMIT or any(abs(factor) >= _LARGEST for factor in terms.values()):
        raise _NoFormula
    return value
