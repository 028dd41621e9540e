"""Letting a convolution supply the border of zeros that a pad before it would copy its input for."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from inloco._base import dtypes
from inloco._base.symbolic import Integer, is_nonnegative, unclamped
from inloco._compiler.movement import peel
from inloco._compiler.opaque.convolution import has_finite_weights
from inloco._compiler.program_order import in_place_of
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, axes, axis


def absorb_pads(graph: Graph) -> Graph:
    return graph.rewritten(_absorbed) if any(isinstance(node, Convolution) for node in graph.nodes) else graph


def _absorbed(node: Node) -> Node:
    if not isinstance(node, Convolution) or node.is_inside or node.support or not dtypes.is_float(node.dtype):
        return node
    (source, weights), every = node.operands, axes(len(node.shape))
    padded, index = source, every
    while isinstance(padded, nodes.View) and padded.inverse and Counter(padded.index) == Counter(every):
        index, padded = nodes.at(padded.index, index), padded.operands[0]
    # A kernel may skip its pads, where an infinite weight would make NaN of a zero.
    if (found := _unpadded(padded)) is None or not has_finite_weights(node):
        return node
    (inner, starts), order = found, list(map(index.index, every))
    shape = tuple(inner.shape[number] for number in order)
    if shape[:2] != source.shape[:2]:
        return node
    turned = nodes.View(inner.dtype, shape, (inner,), index, tuple(map(axis, order)), **in_place_of(node))
    pads = tuple(pad + starts[number] for pad, number in zip(node.pads, order[2:], strict=True))
    return replace(node, operands=(turned, weights), pads=pads)


def _unpadded(node: Node) -> tuple[Node, list[Integer]] | None:
    """What lies inside a border of zeros, and where it starts."""
    moves, _ = peel(node, pads=True)
    if len(moves) < 2 or not isinstance(node, nodes.Choose) or moves[1] is not node.operands[0]:
        return None
    shown, zeros = node.operands
    if not isinstance(shown, nodes.View) or len(shown.index) != len(node.shape):
        return None
    inner = shown.operands[0]
    starts = [axis(number) - unclamped(entry) for number, entry in enumerate(shown.index)]
    for start, size, whole in zip(starts, inner.shape, node.shape, strict=True):
        is_within = isinstance(start, int) and start >= 0 and is_nonnegative(whole - start - size)
        if not is_within or build.may_be_zero(size):
            return None
    match build.embed(inner, starts, zeros):
        case nodes.Choose(condition=node.condition, operands=(nodes.View(index=shown.index), _)):
            return inner, starts
    return None
