"""Which indices a run is sure to test.

An index out of range is an error in NumPy, even if nothing uses what it picks. But a kernel computes only the
elements that are read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from inloco._base import guards
from inloco._base.symbolic import Integer
from inloco._graph import build, nodes
from inloco._graph.nodes import Node
from inloco._graph.origin import Origin
from inloco._graph.sequences import Accumulation, Compaction


class Lookup(NamedTuple):
    positions: Node
    # The same, in the shape of what is read or written.
    spread: Node
    # That of the axis.
    size: Integer
    origin: Origin


def untested(lookups: Sequence[Lookup], roots: Sequence[Node]) -> list[Lookup]:
    """Those with a position that a run for `roots` may never look at."""
    whole, singles, arrays = set(roots), set(), set[Node]()
    for node in sorted(nodes.ancestors(roots), key=lambda each: -each.number):
        is_whole = node in whole or isinstance(node, nodes.Update | Accumulation | nodes.Loop)
        whole.update(_read_whole(node) if is_whole else ())
        for positions, size in _lookups_of(node):
            singles.add((nodes.beneath_views(positions), guards.resolve(size)))
            arrays.update([positions] if is_whole else ())

    def is_tested(each: Lookup) -> bool:
        if not each.positions.shape:
            return (nodes.beneath_views(each.positions), guards.resolve(each.size)) in singles
        return each.spread in arrays and _is_filled_with(each.spread, each.positions)

    return [each for each in lookups if not is_tested(each)]


def _lookups_of(node: Node) -> Iterable[tuple[Node, Integer]]:
    if isinstance(node, nodes.Gather):
        source, *positions = node.operands
        return zip(positions, (source.shape[axis] for axis in node.looked_up), strict=True)
    return zip(node.operands[2:], node.limits, strict=True) if isinstance(node, nodes.Update) else ()


def _read_whole(node: Node) -> Sequence[Node]:
    """The operands of which it needs every element."""
    match node:
        case nodes.Gather() | Compaction():
            return node.operands[1:]
        case nodes.Choose():
            return ()
        case nodes.View() if node.inverse is None and not _is_broadcast(node):
            return ()
    return node.operands


def _is_broadcast(view: nodes.View) -> bool:
    source, shape = view.operands[0], build.shape_of(view)
    shown = [each for each in zip(view.index, build.shape_of(source), strict=True) if each[1] != 1]
    axes = set(zip(nodes.axes(len(shape)), shape, strict=True))
    return len(axes.intersection(shown)) == len(shown) and _is_filled_with(view, source)


def _is_filled_with(node: Node, other: Node) -> bool:
    """Whether it has elements whenever the other has."""
    return all(build.is_filled(size, build.shape_of(other)) for size in build.shape_of(node))
