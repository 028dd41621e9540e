"""Rewrites of a decoder's graph: its presents grow in place, and only the last token gets logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import Integer, symbols_of, with_entry
from inloco._compiler.concatenations import concatenations
from inloco._compiler.program_order import in_place_of
from inloco._graph import build, nodes
from inloco._graph.block_matmul import BlockMatmul
from inloco._graph.nodes import Graph, Index, Node


class Buffer:
    """One of the cache's tensors. Along `axis` it has `length` rows, and gets `count` more."""

    def __init__(self, title: str, whole: Node, axis: int, length: Integer, count: Integer) -> None:
        self.title, self.whole, self.axis, self._length, self._count = title, whole, axis, length, count
        shape = with_entry(whole.shape, axis, length)
        # `build.view` would ask whether it is empty.
        self.past: Node = (
            nodes.Blank(whole.dtype, shape, ())
            if length == 0
            else nodes.View(whole.dtype, shape, (whole,), nodes.axes(len(shape)))
        )

    def extended(self, rows: Node, **place: Any) -> Node:
        index = _shifted(len(rows.shape), self.axis, self._length)
        return nodes.Update(self.whole.dtype, self.whole.shape, (self.whole, rows), index, **place)

    def check_holds(self, present: Node) -> None:
        shape, found = with_entry(self.whole.shape, self.axis, self._length + self._count), present.shape
        if len(found) != len(shape) or not all(map(guards.is_equal, found, shape)):
            raise UnsupportedError(
                f"output {self.title!r} must be its past with the new tokens, "
                f"of shape {guards.spell(shape)}, and has shape {guards.spell(found)}"
            )

    def new_rows(self, present: Node) -> Node:
        shape = with_entry(self.whole.shape, self.axis, self._count)
        rows = build.view(present, shape, _shifted(len(shape), self.axis, self._length))
        return build.cast(rows, self.whole.dtype)


def _shifted(rank: int, axis: int, start: Integer) -> Index:
    return with_entry(nodes.axes(rank), axis, nodes.axis(axis) + start)


def grown_in_place(graph: Graph, buffers: Sequence[Buffer]) -> Graph:
    """The outputs after the first are presents. In the result they are the buffers' next versions."""
    presents = [_before_widening(each) for each in graph.outputs[1:]]
    joins, owners = concatenations(graph), dict(zip(presents, buffers, strict=True))
    new: dict[Node, Node] = {}
    versions: dict[Buffer, Node] = {}
    for node in graph.nodes:
        operands, buffer, join = tuple(new[each] for each in node.operands), owners.get(node), joins.get(node)
        if buffer and _updates_copy(node, buffer.whole):
            new[node] = versions[buffer] = replace(node, operands=(buffer.whole, *operands[1:]))
        elif buffer and join and (join.axis, join.pieces[:-1]) == (buffer.axis, (buffer.past,)):
            buffer.check_holds(node)
            place = in_place_of(node)
            versions[buffer] = buffer.extended(new[join.pieces[-1]], **place)
            index = nodes.axes(len(node.shape))
            new[node] = nodes.View(node.dtype, node.shape, (versions[buffer],), index, **place)
        else:
            new[node] = node if operands == node.operands else replace(node, operands=operands)
    # Any other present is computed as the file says, and its new rows are kept.
    for buffer, present in zip(buffers, presents, strict=True):
        if buffer not in versions:
            buffer.check_holds(present)
            versions[buffer] = buffer.extended(buffer.new_rows(new[present]))
    outputs = [new[graph.outputs[0]], *(versions[each] for each in buffers)]
    return Graph.of(graph.inputs, outputs, [new[each] for each in graph.effects])


def _before_widening(node: Node) -> Node:
    """Without the copies and casts at its end that change no value."""
    while isinstance(node, nodes.Map) and node.operation in ("copy", "cast"):
        (source,) = node.operands
        if node.dtype not in (source.dtype, dtypes.widened(source.dtype)):
            break
        node = source
    return node


def _updates_copy(node: Node, source: Node) -> bool:
    base = node.operands[0] if isinstance(node, nodes.Update) else None
    return isinstance(base, nodes.Carried) and base.cache is source


def at_last_position(result: Node, axis: int, others: Sequence[Node]) -> Node:
    """The end of `result` along an axis. What `others` do not need is computed for that position alone."""
    if build.shape_of(result)[axis] == 1:
        return result
    every, whole = nodes.ancestors([result]), set(nodes.ancestors(others))
    # The axis of each node of which only the end is read, and those of its operands if it is computed so.
    wanted, needs = {result: axis}, dict[Node, Sequence[int | None]]()
    for node in reversed(every):
        found = None if node in whole else _operand_axes(node, wanted[node])
        if found is not None:
            needs[node] = found
        for operand, along in zip(node.operands, found or [None] * len(node.operands), strict=True):
            if along is None or wanted.setdefault(operand, along) != along:
                whole.add(operand)
    ends: dict[Node, Node] = {}
    for node in filter(wanted.__contains__, every):
        shape, along = build.shape_of(node), wanted[node]
        short = with_entry(shape, along, 1)
        if node in needs:
            pairs = zip(node.operands, needs[node], strict=True)
            operands = tuple(each if at is None else ends[each] for each, at in pairs)
            ends[node] = replace(node, shape=short, operands=operands)
        else:
            ends[node] = _end_of(node, along)
    return ends[result]


def _end_of(node: Node, axis: int) -> Node:
    shape = build.shape_of(node)
    index = with_entry(nodes.axes(len(shape)), axis, shape[axis] - 1)
    short = with_entry(shape, axis, 1)
    return nodes.View(node.dtype, short, (node,), index, **in_place_of(node))


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """For each operand, the axis whose end gives the node's end, or None if all of it is read.

    None if the node cannot be computed in part.
    """
    if type(node) is nodes.Map or (isinstance(node, nodes.Reduce) and axis not in node.axes):
        return [axis] * len(node.operands)
    if isinstance(node, nodes.Matmul | BlockMatmul) and axis < len(node.shape) - 1:
        left, *others = node.operands
        is_plain = len(left.shape) == len(node.shape) and all(len(each.shape) == 2 for each in others)
        return [axis, *[None] * len(others)] if is_plain else None
    if isinstance(node, nodes.View):
        position, (source,) = nodes.axis(axis), node.operands
        moving = [at for at, entry in enumerate(node.index) if position in symbols_of(entry)]
        if not moving:
            return [None] if node.inverse is None else None
        is_same = build.shape_of(source)[moving[0]] == build.shape_of(node)[axis]
        return moving if is_same and [node.index[at] for at in moving] == [position] else None
    return None
