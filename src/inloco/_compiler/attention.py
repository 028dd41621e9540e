"""Recognising attention: a product, element-wise steps, a softmax, and a product with its result."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.target import Machine
from inloco._compiler.movement import moved, peel
from inloco._graph import nodes
from inloco._graph.attention import HEAD_LIMIT, Attention, Probe
from inloco._graph.nodes import Graph, Node, beneath_views

# Scaling, masks, biases and caps take a handful.
_STEP_LIMIT = 16
# With fewer, further launches cost as much as idle lanes.
_MANY_KEYS = 128


def recognise_attention(graph: Graph, machine: Machine) -> Graph:
    if not any(isinstance(node, nodes.Reduce) for node in graph.nodes):
        return graph
    # Rewriting keeps numbers, so they identify a node before and after.
    readers = Counter(each.number for node in graph.nodes for each in set(node.operands))
    readers.update(2 * [each.number for each in (*graph.outputs, *graph.effects)])

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Matmul) or not dtypes.is_float(node.dtype):
            return node
        (weights, drops_nan), values = _unwrapped(node.operands[0], readers), node.operands[1]
        if weights is None or (scores := _softmax_operand(weights, readers)) is None:
            return node
        if weights.dtype != node.dtype or scores.shape[:-1] != node.shape[:-1]:
            return node
        product = _product_behind(scores)
        queries, keys = scores.shape[-2:]
        if product is None:
            return node
        if any(map(guards.has_counts, (*scores.shape, node.shape[-1], product.operands[0].shape[-1]))):
            return node
        # One query, as in decoding, suits no GPU's tiles.
        if (machine.is_gpu or not _has_own_keys(product)) and queries != keys and guards.is_equal(queries, 1):
            return node
        # A few queries would leave half of a processor's lanes idle, or more.
        is_few = isinstance(queries, int) and 1 < queries <= machine.vector_bytes // node.dtype.itemsize
        if is_few and not machine.is_gpu and (not isinstance(keys, int) or keys >= _MANY_KEYS):
            return node
        if not (suits_attention(product) and guards.is_at_most(node.shape[-1], HEAD_LIMIT)):
            return node
        scores = _with_plain_keys(scores, product, readers)
        probe = Probe(node.dtype, (*scores.shape[:-1], 1), (), origin=weights.origin, number=weights.number)
        return Attention(
            node.dtype,
            node.shape,
            (scores, values, probe),
            ("probe",),
            "nan" if drops_nan else "none",
            origin=node.origin,
            number=node.number,
        )

    return graph.rewritten(rule)


def suits_attention(product: Node) -> bool:
    """Whether an attention kernel can compute this product, as the first step of its scores."""
    is_real = isinstance(product, nodes.Matmul) and dtypes.is_float(product.dtype)
    return is_real and guards.is_at_most(product.operands[0].shape[-1], HEAD_LIMIT)


def _with_plain_keys(scores: Node, product: Node, readers: Counter[int]) -> Node:
    """PyTorch's exporters scale both queries and keys. If the queries take both factors, no key is copied."""
    queries, (views, keys) = product.operands[0], peel(product.operands[1])
    is_private = all(readers[each.number] == 1 for each in (product, keys, *views))
    # A jitted function's element-wise results stay exact. Only a model's nodes have names.
    is_models = keys.origin is not None and keys.origin.name is not None
    if not (_is(keys, "multiply") and keys.dtype == queries.dtype and is_private and is_models):
        return scores
    factor = beneath_views(keys.operands[1])
    # A greater one could make an overflow that a checked run must name.
    if not isinstance(factor, nodes.Constant) or factor.values.size != 1 or not abs(factor.values) <= 1:
        return scores
    place: Any = {"origin": keys.origin, "number": product.number}
    factors = nodes.View(factor.dtype, queries.shape, (factor,), (0,) * len(factor.shape), **place)
    scaled = nodes.Map(queries.dtype, queries.shape, (queries, factors), "multiply", **place)

    @cache
    def rebuilt(node: Node) -> Node:
        if node is product:
            return replace(product, operands=(scaled, moved(views, keys.operands[0])))
        if node.number < product.number or not isinstance(node, nodes.Map | nodes.View):
            return node
        operands = tuple(map(rebuilt, node.operands))
        return node if operands == node.operands else replace(node, operands=operands)

    return rebuilt(scores)


def _has_own_keys(product: Node) -> bool:
    """Whether there are heads, each with keys of its own. Otherwise matmuls serve a single query better:
    threads have no heads to share, or the heads that share keys become rows that read them once."""
    heads, own = ([size for size in each.shape[:-2] if size != 1] for each in (product, product.operands[1]))
    return bool(heads) and heads == own


def _is(node: Node, *operations: str) -> bool:
    return isinstance(node, nodes.Map | nodes.Reduce) and node.operation in operations


def _unwrapped(weights: Node, readers: Counter[int]) -> tuple[Node | None, bool]:
    """Without changes of precision, and without a step that replaces NaN by 0, which is reported.

    None if something else reads the weights too.
    """
    drops_nan, allowed = False, 1
    while readers[weights.number] == allowed:
        if _is(weights, "copy", "cast") and dtypes.is_float(weights.operands[0].dtype):
            weights, allowed = weights.operands[0], 1
        elif _is(weights, "where") and _replaces_nan_by_zero(*weights.operands):
            weights, allowed, drops_nan = weights.operands[2], 2, True
        else:
            return weights, drops_nan
    return None, False


def _replaces_nan_by_zero(condition: Node, if_true: Node, if_false: Node) -> bool:
    zero = beneath_views(if_true)
    is_zero = isinstance(zero, nodes.Constant) and not zero.values.any()
    return is_zero and _is(condition, "not_equal") and condition.operands == (if_false, if_false)


def _softmax_operand(result: Node, readers: Counter[int]) -> Node | None:
    if not _is(result, "divide"):
        return None
    powers, total = result.operands
    if not (_is(powers, "exp") and readers[powers.number] == 2 and _is_row_reduction(total, "add", powers)):
        return None
    (shifted,) = powers.operands
    if not _is(shifted, "subtract") or shifted.origin is not result.origin:
        return None
    scores, peak = shifted.operands
    return scores if _is_row_reduction(peak, "maximum", scores) and peak.origin is result.origin else None


def _is_row_reduction(spread: Node, operation: str, source: Node) -> bool:
    if not isinstance(spread, nodes.View) or not isinstance(reduction := spread.operands[0], nodes.Reduce):
        return False
    rows = nodes.broadcast_index(reduction.shape, nodes.axes(len(reduction.shape)))
    is_same = (reduction.operation, reduction.operands[0], reduction.axes) == (
        operation,
        source,
        (len(rows) - 1,),
    )
    return is_same and spread.index == rows


def _product_behind(scores: Node) -> Node | None:
    level = [scores]
    for _ in range(_STEP_LIMIT):
        for node in level:
            if isinstance(node, nodes.Matmul) and node.shape[-2:] == scores.shape[-2:]:
                return node
        steps = (node for node in level if isinstance(node, nodes.Map | nodes.View))
        level = list(dict.fromkeys(each for node in steps for each in node.operands))
    return None
