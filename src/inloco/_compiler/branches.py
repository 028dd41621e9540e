"""Lets a branch overwrite the array that stands if it is not taken, so that skipping it costs nothing."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from inloco._graph import nodes
from inloco._graph.in_place_loop import InPlaceLoop, LoopResult
from inloco._graph.nodes import Graph, Node, is_map


def absorb_joins(graph: Graph) -> Graph:
    """`where(is_taken, result, other)` becomes that result, of a branch whose state starts as `other`."""
    while joins := list(filter(_is_join, graph.nodes)):
        readers = Counter([*graph.outputs, *(each for node in graph.nodes for each in node.operands)])
        join = next((each for each in joins if readers[each.operands[1]] == 1), None)
        if join is None:
            break
        graph = _absorbed(graph, join)
    return graph


def _is_join(node: Node) -> bool:
    if not is_map(node, "where"):
        return False
    flags, result, other = node.operands
    if not (isinstance(result, LoopResult) and isinstance(flags, nodes.View) and not flags.index):
        return False
    (loop,) = result.operands
    assert isinstance(loop, InPlaceLoop)
    if loop.steps != 1 or loop.flag is None or other.number >= loop.number:
        return False
    word = loop.operands[loop.flag]
    is_taken = is_map(word, "cast") and word.operands == flags.operands
    return is_taken and loop.body.inputs[result.which] not in loop.body.nodes


def _absorbed(graph: Graph, join: Node) -> Graph:
    _, result, other = join.operands
    (loop,) = result.operands
    assert isinstance(result, LoopResult) and isinstance(loop, InPlaceLoop)
    operands, body, which = list(loop.operands), loop.body, result.which
    if other in operands[loop.states :]:
        # The body reads it as the state, or it would have to be copied.
        inputs = list(body.inputs)
        read = inputs[operands.index(other, loop.states)]
        inputs[which] = replace(read, position=which)
        body = body.rewritten(lambda node: inputs[which] if node is read else node)
        body = replace(body, inputs=tuple(inputs))
    operands[which] = other
    started = replace(loop, operands=tuple(operands), body=body)

    def rule(node: Node) -> Node:
        is_join = node.number == join.number and is_map(node, "where")
        return node.operands[1] if is_join else started if node is loop else node

    return graph.rewritten(rule)
