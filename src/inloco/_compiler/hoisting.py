"""Doing once what is the same in every step of an in-place loop.

Such kernels run just before the first step, and only if there is one. So they can fail, and take time, only
where the loop would have.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from inloco._base import guards
from inloco._base.dtypes import is_float
from inloco._base.symbolic import Symbol, ceiling_divide, clamp, extent_of, is_counted, product, symbols_of
from inloco._base.target import Machine
from inloco._compiler.parts import InPlaceBody, Part, Report
from inloco._compiler.passes import is_constant
from inloco._compiler.policy import cost_of
from inloco._compiler.program_order import in_place_of
from inloco._graph import nodes
from inloco._graph.attention import Attention
from inloco._graph.counts import size_symbols
from inloco._graph.nodes import Graph, Node
from inloco._schedule.panels import tile_for
from inloco._schedule.stage import Stage, Storage, walk

# In vector instructions: what is cheaper to load than to compute again.
_COSTLY = 8
# Of a matrix to pack. A narrow or deep one has better schedules, and a large one streams as well as it lies.
_LEAST_COLUMNS, _LONGEST_SIDE = 16, 2048


def _steady_nodes(graph: Graph, body: InPlaceBody) -> set[Node]:
    """Those of the body's `graph` that no step changes. A branch has none."""
    counts, steady = guards.counts_from(body.counter), set[Node]()
    for node in graph.nodes if body.steps != 1 else ():
        is_state = isinstance(node, nodes.Input) and node.position < body.states
        if not is_state and steady.issuperset(node.operands) and counts.isdisjoint(size_symbols(node)):
            steady.add(node)
    return steady


def pack_steady_matrices(graph: Graph, body: InPlaceBody, machine: Machine) -> Graph:
    """A matmul gets a right matrix that no step changes in panels, as it would a constant."""
    if machine.is_gpu or any(isinstance(node, Attention) for node in graph.nodes):
        return graph
    steady = _steady_nodes(graph, body)
    numbers = {
        node.number
        for node in graph.nodes
        if isinstance(node, nodes.Matmul) and node not in steady and node.operands[1] in steady
    }

    def rule(node: Node) -> Node:
        if isinstance(node, nodes.Matmul) and node.number in numbers and _suits_panels(node):
            return replace(node, operands=(node.operands[0], _in_panels(node, machine)))
        return node

    return graph.rewritten(rule) if numbers else graph


def _suits_panels(matmul: Node) -> bool:
    matrix = matmul.operands[1]
    is_plain = len(matrix.shape) == 2 and matrix.dtype == matmul.dtype and is_float(matrix.dtype)
    if not is_plain or is_constant(matrix) or any(map(is_counted, matrix.shape)):
        return False
    return guards.is_at_most(_LEAST_COLUMNS, matrix.shape[1]) and all(
        guards.is_at_most(size, _LONGEST_SIDE) for size in matrix.shape
    )


def _in_panels(matmul: Node, machine: Machine) -> Node:
    """The last panel is filled up with the last column."""
    matrix, (first, second, third) = matmul.operands[1], nodes.axes(3)
    (depth, columns), place = matrix.shape, in_place_of(matmul)
    tile = tile_for(machine, matrix.dtype, columns, True, depth=depth if isinstance(depth, int) else None)
    width = tile.columns
    shape = ceiling_divide(columns, width), depth, width
    split = nodes.View(
        matrix.dtype, shape, (matrix,), (second, clamp(first * width + third, columns)), **place
    )
    panels = nodes.Panels(matrix.dtype, shape, (split,), "copy", 2, **place)
    return nodes.View(
        matrix.dtype, matrix.shape, (panels,), (second // width, first, second % width), **place
    )


def worth_keeping(graph: Graph, body: InPlaceBody) -> set[Node]:
    """The last costly nodes that no step changes. Cheap work after them stays fused into its readers."""
    steady, wanted, kept = _steady_nodes(graph, body), set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node in steady and node in wanted and _is_costly(node):
            kept.add(node)
        elif node not in steady or node in wanted:
            wanted.update(node.operands)
    return kept


def _is_costly(node: Node) -> bool:
    if isinstance(node, nodes.Map) and not isinstance(node, nodes.Panels):
        # A kernel computes a single number once anyway.
        return cost_of(node) >= _COSTLY and product(node.shape) != 1
    return isinstance(node, nodes.Reduce | nodes.Opaque | nodes.Panels) and not isinstance(node, nodes.Loop)


def hoisted(body: InPlaceBody, parts: Sequence[Part], spares: Collection[Storage]) -> list[Part]:
    """The parts of a step that need to run only once, and can go before the others."""
    counts = guards.counts_from(body.counter)
    once: list[Part] = [
        each
        for each in (parts if body.steps != 1 else ())
        if isinstance(each, Report) and each.count is None and counts.isdisjoint(_symbols_in(each.stage))
        if each.written and all(storage.position is None for storage in each.written)
    ]
    changing = {*spares, *(cursor for cursor, _ in (*body.inputs[: body.states], *body.outputs))}
    while True:
        known, passed = len(changing), set[Storage]()
        for part in parts:
            if not (part in once and changing.isdisjoint(part.storages) and passed.isdisjoint(part.written)):
                changing.update(part.written)
                passed.update(part.storages)
        if len(changing) == known:
            return [each for each in once if changing.isdisjoint(each.storages)]


def _symbols_in(stage: Stage) -> set[Symbol]:
    terms = walk(stage.stores)
    extents = map(extent_of, (*stage.variables, *(variable for each in terms for variable in each.bound)))
    integers = (integer for each in terms for integer in each.integers)
    return {symbol for each in (*extents, *integers) for symbol in symbols_of(each)}
