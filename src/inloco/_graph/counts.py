"""Which nodes serve for all values of the *counts*: sizes that come from data or from a loop's index.

A count may be 0. A kernel whose own shape is empty is skipped, and reductions and matmuls may run over an
empty axis. All that remains is that nothing else reads an empty operand. Operators know nothing of this.
"""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.symbolic import Expression, Integer, Shape, Symbol, symbols_of
from inloco._graph import build, nodes
from inloco._graph.nodes import Node
from inloco._graph.scan_loop import ScanResult
from inloco._graph.sequences import Accumulation, Compaction, Determinant, Ranking, Scan, Search, Suppression

# The others choose their schedules by the real sizes.
_SERVING = (nodes.Matmul, Compaction, Determinant, Ranking, Scan, Search, Suppression)


def why_unserved(node: Node) -> str | None:
    """None if the node is right for every value of the counts."""
    if isinstance(node, nodes.Update | Accumulation):
        return None if _writes_within(node) else "it may write to an empty axis"
    sizes = (size for each in (node, *node.operands) for size in build.shape_of(each))
    if isinstance(node, nodes.Loop | ScanResult | nodes.Version) or not any(map(guards.has_counts, sizes)):
        return None
    if isinstance(node, nodes.Opaque) and not isinstance(node, _SERVING):
        return "its kernel is made for sizes that are known beforehand"
    return None if _are_filled(_sizes_read(node), build.shape_of(node)) else "it may read an empty axis"


def size_symbols(node: Node) -> frozenset[Symbol]:
    """The sizes that a node's shape and formulas depend on."""
    found: set[Symbol] = set()
    pending = list(nodes.own_fields(node).values())
    while pending:
        value = pending.pop()
        if isinstance(value, Expression):
            found |= value.symbols
        elif isinstance(value, tuple):
            pending += value
        elif isinstance(value, nodes.Graph):
            found.update(*map(size_symbols, value.nodes))
    return frozenset(found & guards.examples().keys())


def counts_used(roots: Sequence[Node]) -> set[Symbol]:
    """Those in the nodes that lead to `roots`, and in the limits of those."""
    used = set[Symbol]().union(*map(size_symbols, nodes.ancestors(roots)))
    for count, limits in reversed(guards.counts().items()):
        used.update(*map(symbols_of, limits if count in used else ()))
    return used & guards.counts().keys()


def live_effects(outputs: Sequence[Node], effects: Sequence[Node]) -> list[Node]:
    """Without the reading of counts that nothing needs."""
    idle = [each for each in effects if isinstance(each, nodes.Count)]
    while idle:
        used = counts_used([*outputs, *(each for each in effects if each not in idle)])
        if not any(each.symbol in used for each in idle):
            break
        idle = [each for each in idle if each.symbol not in used]
    return [each for each in effects if each not in idle]


def _are_filled(sizes: Shape, shape: Shape) -> bool:
    return all(build.is_filled(guards.resolve(size), shape) for size in sizes)


def _writes_within(node: nodes.Update | Accumulation) -> bool:
    """A position that is out of range fails the run, and meanwhile stands for index 0."""
    shape = build.shape_of(node.operands[1])
    places = nodes.axes(len(shape) + len(node.limits))[len(shape) :]
    # Memory is laid out for the most that a count can be, so an axis of the base's own has an index 0.
    own = set(zip(node.index, node.shape, strict=True)) if isinstance(node, nodes.Update) else set()
    return _are_filled(
        tuple(each[1] for each in zip(places, node.limits, strict=True) if each not in own), shape
    )


def _sizes_read(node: Node) -> Shape:
    """Those of its operands' axes that must have an element whenever the node has."""
    first = node.operands[0].shape if node.operands else ()
    match node:
        case nodes.Reduce() | nodes.Matmul() | Compaction() | Search():
            return ()
        case nodes.View() if node.inverse is not None:
            return ()
        case nodes.View() | nodes.Gather() if isinstance(node.operands[0], nodes.Reserved):
            return ()
        case nodes.View():
            return tuple(size for size, at in zip(first, node.index, strict=True) if not _is_picked(at, size))
    return tuple(size for each in node.operands for size in each.shape)


def _is_picked(position: Integer, size: Integer) -> bool:
    """Whether it is one position, and inside the axis, as the index of an inner loop is in `a[:i][j]`."""
    is_single = symbols_of(position) <= guards.examples().keys()
    return (
        is_single and guards.is_always_at_most(0, position) and guards.is_always_at_most(position + 1, size)
    )
