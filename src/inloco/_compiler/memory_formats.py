"""The order in which stored values lie in memory: one choice for the whole graph.

A convolution wants its channels innermost, and all that is computed from it inherits that. Nodes keep the
shapes that the user knows; only their strides differ.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from inloco._base import dtypes
from inloco._base.symbolic import (
    Integer,
    Shape,
    Symbol,
    dot,
    loop_variable,
    packed_strides,
    product,
    slope,
    symbols_of,
    unclamped,
    variables_of,
)
from inloco._base.target import Machine
from inloco._compiler.groups import axis_order
from inloco._compiler.movement import peel, source_index
from inloco._compiler.passes import constant_values, is_constant
from inloco._graph import nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, bounded_axes
from inloco._schedule.stage import typical
from inloco._schedule.windows import block_of

_CACHE_WAYS, _CACHE_WAY_BYTES = 16, 4096
# Steps of a transposed left matrix that lie this far apart crowd into a few sets of the cache.
_FAR_BYTES = 512
_LONG_SIDE, _MANY_COLUMNS = 128, 128


def innermost_axes(graph: Graph) -> dict[Node, int]:
    """The axis that should be innermost, for each node that has a preference."""
    found: dict[Node, int] = {}
    for node in graph.nodes:
        _inherit(node, found)
    return found


def _running_axis(node: Node, entry: Integer) -> int | None:
    return next((each for each in range(len(node.shape)) if slope(entry, nodes.axis(each)) in (1, -1)), None)


def _makes_channels(view: nodes.View) -> bool:
    """Whether it rearranges rows, such as a matmul's, into an image whose channels they are."""
    if len(view.shape) < 4 or product(view.shape[2:]) == 1:
        return False
    views, source = peel(view)
    if not source.shape or any(isinstance(each, nodes.View) and each.inverse is None for each in views):
        return False
    if source.shape[-1] != view.shape[1]:
        return False
    index = bounded_axes(view.shape)
    return source_index(views, index)[-1] == index[1]


def _is_table_lookup(node: Node) -> bool:
    """Such a gather is an element-wise function of its positions."""
    return isinstance(node, nodes.Gather) and len(node.index) == len(node.looked_up) == 1


def _inherit(node: Node, found: dict[Node, int]) -> None:
    number = None
    if isinstance(node, Convolution):
        number = 1
    elif isinstance(node, nodes.Arranged):
        number = node.innermost
    elif isinstance(node, nodes.View | nodes.Gather) and node.operands[0] in found:
        # A part of a concatenation follows its axis between two ends.
        number = _running_axis(node, unclamped(node.index[found[node.operands[0]]]))
    elif isinstance(node, nodes.View) and _makes_channels(node):
        number = 1
    elif isinstance(node, nodes.Update) and node.operands[1] in found and not node.limits:
        along = nodes.axis(found[node.operands[1]])
        number = next((each for each, entry in enumerate(node.index) if slope(entry, along) == 1), None)
    elif isinstance(node, nodes.Map | nodes.Choose | nodes.Reduce) or _is_table_lookup(node):
        number = next((found[each] for each in node.operands if each in found), None)
    if number is not None and node.shape[number] != 1:
        found[node] = number


def strides_of(node: Node, innermost: Mapping[Node, int]) -> Shape:
    """In bytes, for a node in memory of the plan's own."""
    order = axis_order(len(node.shape), innermost.get(node))
    strides = packed_strides(tuple(node.shape[number] for number in order), node.dtype.itemsize)
    return tuple(strides[order.index(number)] for number in range(len(order)))


def _scrambles(view: nodes.View, innermost: Mapping[Node, int]) -> bool:
    """Whether it merges its operand's innermost axis with later ones. Reading that would take divisions."""
    number = innermost.get(view.operands[0])
    if number is None or _running_axis(view, view.index[number]) is not None:
        return False
    positions = symbols_of(view.index[number]).intersection(nodes.axes(len(view.shape)))
    return any(positions & symbols_of(entry) for entry in view.index[number + 1 :])


def _collides(image: Node) -> bool:
    """Whether a pixel's channels, in planes, would overfill one set of the cache. A convolution that stored
    them there would fetch each line many times, where a transposing copy fetches it once."""
    plane_bytes = product(image.shape[2:]) * image.dtype.itemsize
    return typical(image.shape[1]) > _CACHE_WAYS and plane_bytes % _CACHE_WAY_BYTES == 0


def _widened(weights: Node, reader: Node) -> Node:
    """A depthwise kernel's weights are few, and each would be converted again for every few pixels."""
    if not dtypes.is_half(weights.dtype) or not is_constant(weights):
        return weights
    values = np.array(constant_values(weights), reader.dtype, order="C")
    if not np.isfinite(values).all():
        # A checked run must find a NaN at its place in the weights as they were given.
        return weights
    source = nodes.beneath_views(weights)
    return nodes.Constant(reader.dtype, weights.shape, (), values, origin=source.origin, number=source.number)


def _rereads_left(node: Node) -> bool:
    """Whether a matmul has so many panels that a copy of its left matrix costs little beside them."""
    if not isinstance(node, nodes.Matmul) or not all(isinstance(size, int) for size in node.shape[-2:]):
        return False
    left, right = node.operands
    # A Gram matrix is recognised by its two sides being one.
    is_apart = nodes.beneath_views(left) is not nodes.beneath_views(right)
    (rows, columns), depth = map(typical, node.shape[-2:]), typical(left.shape[-1])
    return is_apart and not is_constant(left) and min(rows, depth) >= _LONG_SIDE and columns >= _MANY_COLUMNS


def arrange_operands(graph: Graph, input_strides: Sequence[Shape], machine: Machine) -> Graph:
    """Copies the operands of opaque operators that do not lie as those need, and of some reshapes."""
    innermost: dict[Node, int] = {}

    outputs = set(graph.outputs)

    def place_of(node: Node) -> tuple[Integer, list[Symbol]]:
        """The offset of the element at some positions, and those."""
        positions = [loop_variable(f"p{number}", size) for number, size in enumerate(node.shape)]
        views, source = peel(node)
        strides = (
            input_strides[source.position]
            if isinstance(source, nodes.Input)
            else strides_of(source, innermost)
        )
        return dot(source_index(views, bounded_axes(node.shape)), strides), positions

    def is_arranged(node: Node, adjacent: int, may_broadcast: bool) -> bool:
        source = nodes.beneath_views(node)
        if source in outputs or isinstance(source, nodes.Version):
            # It lies in the caller's memory, or may.
            return False
        offset, positions = place_of(node)
        rates = [slope(offset, each) for each in positions]
        is_even = all(rate is not None and not variables_of([rate]) for rate in rates)
        return is_even and (
            rates[adjacent] == node.dtype.itemsize or (may_broadcast and rates[adjacent] == 0)
        )

    def is_packed_in_place(node: Convolution) -> bool:
        """Whether its weights go into panels from where they lie: constants always, others piece by piece."""
        weights = node.operands[1]
        if node.is_depthwise or is_constant(weights) or machine.is_gpu:
            return not node.is_depthwise and is_constant(weights)
        offset, (_, depth, output) = place_of(weights)
        is_given = isinstance(nodes.beneath_views(weights), nodes.Input) and slope(offset, output) is not None
        block = block_of(offset, depth, math.prod(node.window), weights.dtype.itemsize, machine)
        return (is_given and block is not None) or is_arranged(weights, 1, False)

    def is_read_across_pages(left: Node) -> bool:
        offset, positions = place_of(left)
        spacing = slope(offset, positions[-1])
        return spacing is not None and not variables_of([spacing]) and typical(spacing) >= _FAR_BYTES

    def arranged(old: Node, adjacent: int, reader: Node) -> Node:
        copy = nodes.Arranged(
            old.dtype, old.shape, (old,), "copy", adjacent, origin=reader.origin, number=reader.number
        )
        _inherit(copy, innermost)
        return copy

    def rule(node: Node) -> Node:
        if isinstance(node, nodes.View) and _scrambles(node, innermost):
            (source,) = node.operands
            node = replace(node, operands=(arranged(source, len(source.shape) - 1, node),))
        if isinstance(node, nodes.Opaque):
            operands = list(node.operands)
            if isinstance(node, Convolution) and node.is_depthwise:
                operands[1] = _widened(operands[1], node)
            if not machine.is_gpu and _rereads_left(node) and is_read_across_pages(operands[0]):
                operands[0] = arranged(operands[0], len(operands[0].shape) - 1, node)
            for number, adjacent in node.adjacent_axes.items():
                old = operands[number]
                is_packed = isinstance(node, Convolution) and number and is_packed_in_place(node)
                if not is_packed and not is_arranged(old, adjacent, node.reads_broadcasts):
                    operands[number] = arranged(old, adjacent, node)
            node = node if tuple(operands) == node.operands else replace(node, operands=tuple(operands))
        _inherit(node, innermost)
        return node

    def in_planes(output: Node) -> Node:
        is_computed = isinstance(output, nodes.Map | Convolution) and innermost.get(output) == 1
        return (
            arranged(output, len(output.shape) - 1, output) if is_computed and _collides(output) else output
        )

    if not any(isinstance(node, nodes.Opaque) for node in graph.nodes):
        return graph
    graph = graph.rewritten(rule)
    return graph.giving(list(map(cache(in_planes), graph.outputs)))
