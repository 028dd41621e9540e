"""A stencil that overwrites the interior of a loop's state becomes a new state, border and all.

In place it would need a temporary and a copy back. A whole state only alternates between two blocks.
"""

from __future__ import annotations

from collections.abc import Collection

from inloco._base.symbolic import Integer, is_counted, symbols_of
from inloco._compiler.program_order import placed_before
from inloco._graph import build, nodes
from inloco._graph.nodes import Graph, Node

# The most that a border may take of an axis whose size is open.
_BORDER = 16


def replace_whole_states(body: Graph, states: Collection[int]) -> Graph:
    """`states` are the positions of those that may move."""

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Update) or (starts := _interior(node)) is None:
            return node
        first = nodes.first_version(node)
        if not (isinstance(first, nodes.Input) and first.position in states and _reads_neighbours(node)):
            return node
        return placed_before(node, build.embed(node.operands[1], starts, node.base))

    return body.rewritten(rule)


def _interior(update: nodes.Update) -> list[Integer] | None:
    """Where the block that it writes starts, if that is most of its base."""
    shape, whole = build.shape_of(update.operands[1]), build.shape_of(update)
    if update.limits or len(shape) != len(whole) or any(map(is_counted, whole)):
        return None
    starts = [entry - axis for entry, axis in zip(update.index, nodes.axes(len(shape)), strict=True)]
    for start, inner, outer in zip(starts, shape, whole, strict=True):
        border, most = outer - inner, outer // 4 if isinstance(outer, int) else _BORDER
        if not (isinstance(start, int) and isinstance(border, int) and border <= most):
            return None
    return starts


def _reads_neighbours(update: nodes.Update) -> bool:
    """Whether each element of its value reads the base at a place of its own that another one writes."""
    axes = nodes.axes(len(update.shape))
    pending = [(update.operands[1], axes)]
    seen = set(pending)
    while pending:
        node, index = pending.pop()
        if node is update.base:
            if index != update.index and set().union(*map(symbols_of, index)).issuperset(axes):
                return True
        elif isinstance(node, nodes.Map | nodes.View):
            index = nodes.at(node.index, index) if isinstance(node, nodes.View) else index
            reads = {(operand, index) for operand in node.operands} - seen
            pending += reads
            seen |= reads
    return False
