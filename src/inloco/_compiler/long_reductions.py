"""Doing a long reduction in pieces, which threads can share.

The pieces depend on the sizes alone, so the result is the same on any number of threads. An image is not
asked for its size where one form suits all, since each answer is a plan of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from inloco._base import guards
from inloco._base.symbolic import Integer, Shape, ceiling_divide, product, step, terms_of
from inloco._base.target import Machine
from inloco._compiler.memory_formats import innermost_axes
from inloco._graph import build, extremes, nodes
from inloco._graph.elements import identity_of
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import originating_from

# The most elements that one thread takes, where it may be the only one with work.
SERIAL_ELEMENTS = 1 << 15
_PIECE_ELEMENTS = 1 << 13
# This many planes keep a processor's threads busy, each with all the sweeps over its own.
_MANY_PLANES = 16


def split_long_reductions(graph: Graph, input_strides: Sequence[Shape], machine: Machine) -> Graph:
    if not any(isinstance(node, nodes.Reduce) for node in graph.nodes):
        return graph
    # Rewriting keeps numbers, so they identify a node before and after.
    innermost = {node.number: axis for node, axis in innermost_axes(graph).items()}
    has_planes = not machine.is_gpu and all(
        strides[-1:] in ((), (node.dtype.itemsize,))
        for node, strides in zip(graph.inputs, input_strides, strict=True)
    )

    def rule(node: Node) -> Node:
        # Counts are mostly far below their limits.
        if not isinstance(node, nodes.Reduce) or any(map(guards.has_counts, node.operands[0].shape)):
            return node
        (source,), last = node.operands, len(node.shape) - 1
        open_axes = [axis for axis in node.axes if not isinstance(source.shape[axis], int)]
        is_area = any(len(each) > 1 for each in terms_of(product(source.shape[axis] for axis in open_axes)))
        lanes_cross_planes = innermost.get(source.number, last) not in node.axes
        planes = math.prod(size for size in node.shape if isinstance(size, int))
        if is_area and has_planes and not lanes_cross_planes and planes >= _MANY_PLANES:
            return node
        first = nodes.next_number()
        with originating_from(node.origin):
            if len(open_axes) > 1 and lanes_cross_planes and source.number in innermost:
                result = _by_lines(node.operation, source, node.axes)
            elif _is_short(source, node.axes):
                return node
            elif not lanes_cross_planes and (search := extremes.searched(node)):
                result = build.cast(_position(*search, node.axes), node.dtype)
            else:
                result = _in_pieces(node.operation, source, node.axes)
        return _numbered(result, first, node.number)

    return graph.rewritten(rule)


def is_split(node: Node) -> bool:
    """Whether it joins the pieces of a reduction."""
    return isinstance(node.operands[0], nodes.Reduce) and node.operands[0].number == node.number


def _is_short(source: Node, reduced: Sequence[int]) -> bool:
    return guards.is_at_most(product(source.shape[axis] for axis in reduced), SERIAL_ELEMENTS)


def _by_lines(operation: str, source: Node, reduced: Sequence[int]) -> Node:
    for axis in reversed(reduced):
        source = _in_pieces(operation, source, [axis])
    return source


def _rows_of_piece(source: Node, reduced: Sequence[int]) -> Integer | None:
    """How much of the first reduced axis makes a piece; None if one row of it is enough already."""
    inner = product(source.shape[axis] for axis in reduced[1:])
    if not guards.is_at_most(inner, _PIECE_ELEMENTS // 16 - 1 if isinstance(inner, int) else SERIAL_ELEMENTS):
        return None
    return _PIECE_ELEMENTS // inner if isinstance(inner, int) else ceiling_divide(_PIECE_ELEMENTS, inner)


def _pieces(operation: str, source: Node, first: int, rows: Integer) -> Node:
    """With two axes for `first`: the pieces, and their rows."""
    shape, every = source.shape, nodes.axes(len(source.shape) + 1)
    before, count, after = shape[:first], ceiling_divide(shape[first], rows), shape[first + 1 :]
    start = every[first] * rows
    if operation in ("maximum", "minimum"):
        # These may take an element twice, so the last piece moves back to be whole.
        excess = start + rows - shape[first]
        start -= excess * step(excess)
    else:
        filler = build.full(
            (*before, count * rows, *after), identity_of(operation, source.dtype), source.dtype
        )
        source = build.embed(source, [0] * len(shape), filler)
    index = (*every[:first], start + every[first + 1], *every[first + 2 :])
    return build.view(source, (*before, count, rows, *after), index)


def _result_shape(source: Node, reduced: Sequence[int]) -> Shape:
    return tuple(1 if axis in reduced else size for axis, size in enumerate(source.shape))


def _in_pieces(operation: str, source: Node, reduced: Sequence[int]) -> Node:
    if _is_short(source, reduced):
        return build.reduce(operation, source, reduced)
    first, *others = reduced
    if (rows := _rows_of_piece(source, reduced)) is None:
        return _in_pieces(operation, _in_pieces(operation, source, others), [first])
    partial = build.reduce(operation, _pieces(operation, source, first, rows), [axis + 1 for axis in reduced])
    return build.reshape(_in_pieces(operation, partial, [first]), _result_shape(source, reduced))


def _position(operation: str, source: Node, reduced: Sequence[int]) -> Node:
    """Reads the source once for the extreme of each piece, then only the first piece with the best."""
    if _is_short(source, reduced):
        return extremes.position_of(operation, source, reduced)
    first, *others = reduced
    if (rows := _rows_of_piece(source, reduced)) is None:
        rows = 1
    pieces = _pieces(operation, source, first, rows)
    within = [axis + 1 for axis in (others if rows == 1 else reduced)]
    best = _position(operation, _in_pieces(operation, pieces, within), [first])
    shape = _result_shape(pieces, [first])
    index: list[Integer | Node] = list(nodes.axes(len(shape)))
    index[first] = build.broadcast(best, shape)
    inside = _position(operation, build.gather(pieces, index, shape), within)

    def number(value: Integer) -> Node:
        return build.formula(best.shape, value)

    row = build.apply(
        "minimum", build.apply("multiply", best, number(rows)), number(source.shape[first] - rows)
    )
    start = build.apply("multiply", row, number(product(source.shape[axis] for axis in others)))
    return build.reshape(build.apply("add", start, inside), _result_shape(source, reduced))


def _numbered(result: Node, first: int, number: int) -> Node:
    """With the nodes made since `first` at that place in program order."""

    @cache
    def moved(node: Node) -> Node:
        if node.number < first:
            return node
        return replace(node, operands=tuple(map(moved, node.operands)), number=number)

    return moved(result)
