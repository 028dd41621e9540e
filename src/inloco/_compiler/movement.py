"""Looking through the nodes that only move elements, and repeating them over another tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inloco._base.symbolic import product, variables_of
from inloco._graph import nodes
from inloco._graph.nodes import Index, Node, beneath_views, bounded_axes


def _is_zero(node: Node) -> bool:
    source = beneath_views(node)
    return isinstance(source, nodes.Constant) and product(source.shape) == 1 and not source.values.any()


def peel(node: Node, pads: bool = False) -> tuple[list[Node], Node]:
    """The views over a node, outermost first, and that node. With `pads`, borders of zeros count too."""
    moves: list[Node] = []
    while True:
        inner = [each for each in node.operands if not (isinstance(node, nodes.Choose) and _is_zero(each))]
        if not (
            isinstance(node, nodes.View) or (pads and isinstance(node, nodes.Choose) and len(inner) == 1)
        ):
            return moves, node
        moves.append(node)
        (node,) = inner


def moved(moves: Sequence[Node], source: Node, filler: int = 0) -> Node:
    """What `peel` found, over another source of the same shape, and with `filler` in its borders."""
    for move in reversed(moves):
        operands = tuple(
            _filled_like(each, source, filler)
            if isinstance(move, nodes.Choose) and _is_zero(each)
            else source
            for each in move.operands
        )
        source = replace(move, dtype=source.dtype, operands=operands)
    return source


def _filled_like(zeros: Node, typed: Node, filler: int) -> Node:
    moves, old = peel(zeros)
    assert isinstance(old, nodes.Constant)
    return moved(
        moves, replace(old, dtype=typed.dtype, stored=np.full(old.values.shape, filler, typed.dtype))
    )


def source_index(moves: Sequence[Node], index: Index) -> Index:
    """Where the element at `index` of some views lies beneath them."""
    for move in moves:
        assert isinstance(move, nodes.View)
        index = nodes.at(move.index, index)
    return index


def varies_along(views: Sequence[Node], top: Node, axis: int) -> bool:
    """Whether a step along `axis` of `top`, the outermost of `views`, may reach another element."""
    positions = bounded_axes(top.shape)
    return top.shape[axis] != 1 and positions[axis] in variables_of(source_index(views, positions))
