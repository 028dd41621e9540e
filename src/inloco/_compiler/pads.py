"""Letting a convolution supply the border of zeros that a pad before it would copy its input for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer, Step, atoms, substitute
from inloco._compiler.movement import peel
from inloco._compiler.passes import is_constant
from inloco._compiler.weights import fact_of
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution
from inloco._graph.nodes import Graph, Node, axes, axis


def absorb_pads(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if not isinstance(node, Convolution) or node.is_inside or node.support:
            return node
        (source, weights), order = node.operands, axes(len(node.shape))
        while isinstance(source, nodes.View) and sorted(source.index, key=str) == sorted(order, key=str):
            order, source = nodes.at(source.index, order), source.operands[0]
        if not dtypes.is_float(node.dtype) or (found := _unpadded(source)) is None:
            return node
        places = [order.index(each) for each in axes(len(order))]
        inner, starts = found[0], [found[1][place] for place in places]
        shape = tuple(inner.shape[place] for place in places)
        # A kernel may skip its pads, where an infinite weight would make NaN of a zero.
        if (
            shape[:2] != node.operands[0].shape[:2]
            or any(each != 0 for each in starts[:2])
            or not _has_finite(weights)
        ):
            return node
        inverse = tuple(map(axis, places))
        turned = nodes.View(
            inner.dtype, shape, (inner,), order, inverse, origin=node.origin, number=node.number
        )
        pads = tuple(old + added for old, added in zip(node.pads, starts[2:], strict=True))
        return replace(node, operands=(turned, weights), pads=pads)

    return graph.rewritten(rule) if any(isinstance(node, Convolution) for node in graph.nodes) else graph


def _unpadded(node: Node) -> tuple[Node, list[Integer]] | None:
    """What lies inside a border of zeros, and where it starts."""
    moves, _ = peel(node, pads=True)
    if len(moves) < 2 or not isinstance(node, nodes.Choose) or moves[1] is not node.operands[0]:
        return None
    shown, zeros = node.operands
    if not isinstance(shown, nodes.View) or len(shown.index) != len(node.shape):
        return None
    outside = {atom: 0 for entry in shown.index for atom in atoms(entry) if isinstance(atom, Step)}
    starts = [axis(number) - substitute(entry, outside) for number, entry in enumerate(shown.index)]
    if not all(isinstance(start, int) for start in starts):
        return None
    again = build.embed(shown.operands[0], starts, zeros)
    is_same = isinstance(again, nodes.Choose) and again.condition == node.condition
    return (
        (shown.operands[0], starts)
        if is_same and getattr(again.operands[0], "index", ()) == shown.index
        else None
    )


def _has_finite(weights: Node) -> bool:
    return is_constant(weights) and fact_of(nodes.beneath_views(weights), _is_finite)


def _is_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())
