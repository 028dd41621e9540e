"""Planning a scan loop: its body's kernels are launched again and again, on pointers that move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from inloco._base import guards
from inloco._base.symbolic import Integer, packed_strides, product
from inloco._compiler.faults import is_checked
from inloco._compiler.groups import Place
from inloco._compiler.parts import Body, Cursor, Flag, InPlaceBody, memory_of
from inloco._graph import nodes
from inloco._graph.build import shape_of
from inloco._graph.nodes import Graph, Node
from inloco._graph.scan_loop import BranchScan, ScanLoop, ScanResult, WhileScan
from inloco._schedule.stage import Storage

_HARMLESS = nodes.Input | nodes.Constant | nodes.Map | nodes.View | nodes.Choose | nodes.Reduce | nodes.Matmul


def is_plain(body: Body) -> bool:
    """Whether it is a scan that takes all its steps, has no loop inside, and cannot fail."""
    if body.flag or body.moving_states or isinstance(body, InPlaceBody) or is_checked(body.graph):
        return False
    return all(isinstance(node, _HARMLESS) for node in body.graph.nodes)


def bodies_of(node: ScanLoop, scan_results: list[ScanResult], places: Mapping[Node, Place]) -> list[Body]:
    """`scan_results` are those that something reads; the rest of the body is dropped."""
    results = {each.which: places[each].storage for each in scan_results}
    if not isinstance(node, BranchScan):
        return [_body(node, results, places, None)]
    word, half = memory_of(node.operands[0], places)[0], len(node.body.outputs) // 2
    others = {half + which: storage for which, storage in results.items()}
    return [_body(node, results, places, Flag(word, True)), _body(node, others, places, Flag(word, False))]


def _body(
    node: ScanLoop, results: dict[int, Storage], places: Mapping[Node, Place], flag: Flag | None
) -> Body:
    is_while = isinstance(node, WhileScan)
    graph, given, wanted = _pruned(node, {0, *results} if is_while else set(results))
    steps = guards.resolve(node.steps)
    spares: dict[int, Storage] = {}
    outputs = []
    for position, which in enumerate(wanted, len(given)):
        output = node.body.outputs[which]
        size = product(shape_of(output)) * output.dtype.itemsize
        if which < node.states:
            last, spares[which] = results.setdefault(which, Storage(size=size)), Storage(size=size)
            cursor = Cursor(position, odd=last, even=spares[which])
        else:
            cursor = _moving(position, results[which], size, node.writing[which], steps)
        outputs.append((cursor, packed_strides(shape_of(output), output.dtype.itemsize)))
    inputs = []
    for position, number in enumerate(given):
        operand, way = node.operands[number], node.reading[number]
        storage, strides = memory_of(operand, places)
        if number < node.states:
            cursor = Cursor(position, first=storage, odd=spares[number], even=results[number])
            packed = packed_strides(operand.shape, operand.dtype.itemsize)
            assert all(size == 1 or a == b for size, a, b in zip(operand.shape, strides, packed, strict=True))
        else:
            cursor = _moving(position, storage, strides[0] if way else 0, way, steps)
        cursor.is_input = True
        inputs.append((cursor, strides[abs(way) :]))
    return Body(graph, steps, inputs, outputs, flag, [each for each, _ in outputs[: len(spares) * is_while]])


def _moving(position: int, storage: Storage, stride: Integer, way: int, steps: Integer) -> Cursor:
    start = stride * (steps - 1) if way < 0 else 0
    return Cursor(position, odd=storage, even=storage, start=start, stride=stride * way)


def _pruned(node: ScanLoop, wanted: set[int]) -> tuple[Graph, list[int], list[int]]:
    """The body for those outputs and the states behind them, with the operands and outputs that it keeps."""
    body, (kept, used) = node.body, node.needs(wanted)
    given: list[int] = []
    inputs: list[nodes.Input] = []
    new: dict[Node, Node] = {}
    for number in used:
        old, operand = body.inputs[number], node.operands[number]
        if isinstance(operand, nodes.Constant) and number >= node.states and not node.reading[number]:
            # It has been folded since the body was traced, and a product inside can now pack it.
            new[old] = replace(operand, number=old.number)
        else:
            inputs.append(replace(old, position=len(given)))
            new[old] = inputs[-1]
            given.append(number)
    graph = Graph.of((), [body.outputs[which] for which in kept], body.effects)
    graph = graph.rewritten(lambda old: new.get(old, old))
    return Graph.of(inputs, graph.outputs, graph.effects), given, kept
