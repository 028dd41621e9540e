"""Giving the nodes that a pass makes the origin and the place in program order of an older one."""

from dataclasses import replace
from typing import Any

from inloco._graph.nodes import Map, Node, made_after


def in_place_of(node: Node) -> dict[str, Any]:
    """The origin and order for a tree of nodes that replaces this one."""
    return {"origin": node.origin, "number": node.number}


def placed_before(reader: Node, new: Node) -> Node:
    """With the reader's place in the program for the nodes that have just been built."""
    placed: dict[Node, Node] = {}
    for node in made_after(reader.number, [new]):
        operands = tuple(placed.get(each, each) for each in node.operands)
        placed[node] = replace(node, operands=operands, **in_place_of(reader))
    return placed.get(new, new)


def copy_of(node: Node, before: Node | None = None) -> Node:
    """A copy made just ahead of `before` in program order, or last of all."""
    copy = Map(node.dtype, node.shape, (node,), "copy", origin=(before or node).origin)
    return copy if before is None else replace(copy, number=before.number)
