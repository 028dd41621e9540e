"""Folding a model's constant scales, such as a batch norm's, into the convolution before them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from inloco._base.dtypes import FLOAT32, Array
from inloco._compiler.passes import constant_values, is_constant
from inloco._compiler.weights import fact_of
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, axis

# A scale of an extreme size could make or hide an overflow, which a checked run must see where it is.
_SMALLEST, _LARGEST = 2.0**-12, 2.0**12


def fold_scales(graph: Graph) -> Graph:
    """`(conv(x, w) + b) * s + t` becomes `conv(x, w * s) + (b * s + t)`."""
    if not any(isinstance(node, Convolution) for node in graph.nodes):
        return graph
    readers = Counter(each.number for node in graph.nodes for each in node.operands)
    readers.update(each.number for each in graph.outputs)

    def step(node: Node, *operations: str) -> tuple[Node, Array] | None:
        """The operand that nothing else reads, and the constant for each channel that it meets."""
        # A jitted function's element-wise results stay exact. Only a model's nodes have names.
        if not isinstance(node, nodes.Map) or node.operation not in operations or node.dtype != FLOAT32:
            return None
        if node.origin is None or node.origin.name is None:
            return None
        for source, other in (node.operands, node.operands[::-1]):
            if readers[source.number] == 1 and (values := _per_channel(other)) is not None:
                return source, values
        return None

    def rule(node: Node) -> Node:
        if (found := step(node, "add", "multiply")) is None:
            return node
        assert isinstance(node, nodes.Map)
        source, values = found
        sums, bias = step(source, "add") or (source, None)
        if not isinstance(sums, Convolution) or not _has_ordinary_weights(sums):
            return node
        if node.operation == "add":
            return node if bias is None else _with_bias(node, sums, bias + values)
        scales = values if sums.scales is None else values * sums.scales
        if not np.all((np.abs(scales) >= _SMALLEST) & (np.abs(scales) <= _LARGEST)):
            return node
        sums = _scaled(sums, scales)
        readers[sums.number] = readers[node.number] if bias is None else 1
        return sums if bias is None else _with_bias(node, sums, bias * values)

    return graph.rewritten(rule)


def _scaled(sums: Convolution, scales: Array) -> Convolution:
    """Packing applies the scales, which spares a copy. A depthwise kernel's few weights are not packed."""
    if not sums.is_depthwise:
        return replace(sums, scales=scales)
    source, old = sums.operands
    values = np.array(constant_values(old) * scales, order="C")
    weights = nodes.Constant(FLOAT32, old.shape, (), values, origin=old.origin, number=old.number)
    return replace(sums, operands=(source, weights))


def _has_ordinary_weights(sums: Convolution) -> bool:
    weights = sums.operands[1]
    if weights.dtype != FLOAT32 or not is_constant(weights):
        return False
    return fact_of(nodes.beneath_views(weights), _is_moderate)


def _is_moderate(values: Array) -> bool:
    return bool(values.min() >= -_LARGEST and values.max() <= _LARGEST)


def _per_channel(node: Node) -> Array | None:
    """The finite values of a constant that varies along the second axis at most."""
    if len(node.shape) < 3 or not isinstance(channels := node.shape[1], int):
        return None
    index = nodes.axes(len(node.shape))
    while isinstance(node, nodes.View):
        index = nodes.at(node.index, index)
        node = node.operands[0]
    if not isinstance(node, nodes.Constant) or any(entry not in (0, axis(1)) for entry in index):
        return None
    values = np.broadcast_to(
        node.values[tuple(0 if entry == 0 else np.arange(channels) for entry in index)], channels
    )
    return values if np.abs(values).max() <= _LARGEST else None


def _with_bias(node: Node, sums: Node, bias: Array) -> Node:
    constant = nodes.Constant(FLOAT32, bias.shape, (), np.array(bias), origin=node.origin, number=node.number)
    spread = nodes.View(FLOAT32, node.shape, (constant,), (axis(1),), origin=node.origin, number=node.number)
    return nodes.Map(FLOAT32, node.shape, (sums, spread), "add", origin=node.origin, number=node.number)
