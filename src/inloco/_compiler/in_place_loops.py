"""Planning an in-place loop: its body is a function of the states, which it overwrites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from inloco._base import guards
from inloco._base.symbolic import product, slope, variables_of
from inloco._compiler import rotation
from inloco._compiler.faults import checked_body
from inloco._compiler.groups import Place
from inloco._compiler.movement import moved, peel, source_index
from inloco._compiler.parts import Cursor, InPlaceBody, memory_of
from inloco._compiler.program_order import copy_of
from inloco._compiler.stencils import replace_whole_states
from inloco._graph import nodes
from inloco._graph.in_place_loop import InPlaceLoop, LoopResult
from inloco._graph.nodes import Graph, Node, bounded_axes


def trim_loops(graph: Graph) -> Graph:
    """Drops the states that nothing needs, and moves the views and constants that a loop reads into it."""
    wanted: dict[int, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node, LoopResult):
            wanted[node.operands[0].number].add(node.which)
    kept: dict[int, list[int]] = {}

    def rule(node: Node) -> Node:
        if isinstance(node, InPlaceLoop):
            flag = {each for each in range(node.states) if each == node.flag}
            kept[node.number], used = node.needs(wanted[node.number] | flag)
            return _trimmed(node, kept[node.number], used)
        if isinstance(node, LoopResult):
            return replace(node, which=kept[node.operands[0].number].index(node.which))
        return node

    return graph.rewritten(rule) if any(isinstance(node, InPlaceLoop) for node in graph.nodes) else graph


def _trimmed(loop: InPlaceLoop, kept: list[int], used: list[int]) -> InPlaceLoop:
    """With the states `kept`. Of the other operands, the body has `used` some."""
    operands: list[Node] = []
    inputs: list[nodes.Input] = []

    def new_input(operand: Node, number: int) -> Node:
        inputs.append(nodes.Input(operand.dtype, operand.shape, (), len(inputs), origin=None, number=number))
        operands.append(operand)
        return inputs[-1]

    olds = loop.body.inputs
    new: dict[Node, Node] = {olds[each]: new_input(loop.operands[each], olds[each].number) for each in kept}
    sources: dict[Node, Node] = {}
    for old in sorted((olds[each] for each in used if each not in kept), key=lambda each: each.number):
        views, source = peel(loop.operands[old.position])
        if source not in sources:
            number = min(source.number, old.number)
            is_stored = source.operands or isinstance(source, nodes.Input)
            sources[source] = new_input(source, number) if is_stored else replace(source, number=number)
        new[old] = moved([replace(each, number=old.number) for each in views], sources[source])
    flag = kept.index(loop.flag) if loop.flag in kept else None
    if flag is None and loop.flag is not None:
        word, flag = loop.operands[loop.flag], len(inputs)
        new_input(copy_of(word, loop) if isinstance(word, nodes.View) else word, loop.number)
    body = Graph.of((), [loop.body.outputs[each] for each in kept], loop.body.effects)
    body = replace(body.rewritten(lambda node: new.get(node, node)), inputs=tuple(inputs))
    return replace(loop, operands=tuple(operands), body=body, states=len(kept), flag=flag)


def in_place_body(
    loop: InPlaceLoop, places: Mapping[Node, Place], tolerated: Mapping[Node, int]
) -> InPlaceBody:
    """`tolerated` are the kinds of value that a checked run lets pass in the nodes around the loop."""
    graph = checked_body(loop, tolerated)[0] if tolerated else loop.body
    blocks = [memory_of(each, places) for each in loop.operands]
    movable = {
        storage: node
        for node, (storage, strides) in zip(loop.overwritten, blocks, strict=False)
        if rotation.is_movable(node, strides)
    }
    storages = [storage for storage, _ in blocks]
    graph = replace_whole_states(graph, [at for at, each in enumerate(storages) if each in movable])
    graph, homes = rotation.new_homes(graph, storages[: loop.states], movable)
    # What is handed on as it came lies where it should.
    stored = [each for each, home in enumerate(homes) if graph.outputs[each] is not graph.inputs[home]]

    def fixed(position: int, is_input: bool) -> tuple[Cursor, nodes.Index]:
        storage, strides = blocks[position]
        return Cursor(position, is_input=is_input, odd=storage, even=storage), strides

    return InPlaceBody(
        graph.giving([graph.outputs[each] for each in stored]),
        guards.resolve(loop.steps),
        [fixed(each, True) for each in range(len(blocks))],
        [fixed(homes[each], False) for each in stored],
        counter=loop.counter,
        iteration=loop.iteration,
        condition=None if loop.flag is None else storages[loop.flag],
        states=loop.states,
        mutated=[homes[each] for each in stored],
        movable=movable,
        moves={storages[each]: storages[home] for each, home in enumerate(homes) if home != each},
    )


def repeated_columns(body: Graph, places: Mapping[Node, Place]) -> set[Node]:
    """Vectors with gaps that each row of a matrix meets, as in `a[i:, :i] @ a[:i, i]`. Those are worth a
    packed copy. `places` are those of the body's inputs."""
    found: set[Node] = set()
    for node in body.nodes:
        if not (isinstance(node, nodes.View) and len(node.shape) > 1 and node.shape[-1] != 1):
            continue
        (vector,), rows = node.operands, product(node.shape[:-1])
        is_broadcast = product(vector.shape) == node.shape[-1] and not (isinstance(rows, int) and rows < 4)
        views, source = peel(node)
        if is_broadcast and isinstance(vector, nodes.View) and source in places:
            index = bounded_axes(node.shape)
            offset, size = places[source].offset_at(source_index(views, index)), node.dtype.itemsize
            along = variables_of([offset])
            if along == {index[-1]} and slope(offset, *along) not in (size, -size):
                found.add(vector)
    return found
