"""The parts of an input that a run may write, which is all that a transaction must save."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from inloco._base.guards import Guards
from inloco._base.intervals import interval
from inloco._base.symbolic import Integer, Symbol, dot, evaluate, substitute
from inloco._devices.device import AnyArray, DeviceArray
from inloco._graph import nodes
from inloco._graph.in_place_loop import InPlaceLoop
from inloco._graph.nodes import Graph, Node, Update
from inloco._tracing.traced import NO_GRAPH, Traced

# For each axis of an update's base, the least and the greatest position that it may write.
_reaches: weakref.WeakKeyDictionary[Update, list[tuple[Integer, Integer]]] = weakref.WeakKeyDictionary()


def updates_of(traced: Traced, position: int) -> list[Update] | None:
    """All that may write to an input; None if it is replaced as a whole, or that is not known."""
    if (graph := traced.graph) is NO_GRAPH:
        return None
    last = graph.outputs[len(graph.outputs) - len(traced.mutated) + traced.mutated.index(position)]
    return _updates(graph, graph.inputs[position], last)


def _updates(graph: Graph, first: Node, last: Node) -> list[Update] | None:
    versions, updates = {first}, list[Update]()
    for node in graph.nodes:
        if isinstance(node, nodes.Version) and node.base in versions:
            versions.add(node)
            updates += [node] if isinstance(node, Update) else []
        elif isinstance(node, InPlaceLoop):
            for state in (at for at, base in enumerate(node.overwritten) if base in versions):
                if (inner := _state_updates(node.body, state)) is None:
                    return None
                updates += inner
    return updates if last in versions else None


def _state_updates(body: Graph, state: int) -> list[Update] | None:
    """None also if another state takes over its value, and so perhaps its memory."""
    old, others = body.inputs[state], (each for at, each in enumerate(body.outputs) if at != state)
    is_taken = any(nodes.first_version(nodes.beneath_copies(each)) is old for each in others)
    return None if is_taken else _updates(body, old, body.outputs[state])


def slice_of(array: AnyArray, update: Update, sizes: Mapping[Symbol, int]) -> AnyArray:
    """What an update without positions writes of a packed array."""
    shape = [evaluate(size, sizes) for size in update.operands[1].shape]
    offset = dot(update.index, array.strides)
    corner = {**sizes, **dict.fromkeys(map(nodes.axis, range(len(shape))), 0)}
    start = evaluate(offset, corner)
    strides = [evaluate(offset, corner | {nodes.axis(number): 1}) - start for number in range(len(shape))]
    if isinstance(array, DeviceArray):
        return array.showing(start, shape, strides)
    return np.ndarray(shape, array.dtype, array.reshape(-1).view(np.uint8), start, strides)


def hull_of(
    array: AnyArray, updates: Sequence[Update], guards: Guards, sizes: Mapping[Symbol, int]
) -> list[AnyArray]:
    """The box around all that the updates write for any values of the counts, unless that is empty."""
    box = []
    for reaches in zip(*(_reach(each, guards) for each in updates), strict=True):
        lows, highs = ([evaluate(each, sizes) for each in side] for side in zip(*reaches, strict=True))
        box.append(slice(max(min(lows), 0), max(*highs, -1) + 1))
    hull = array[tuple(box)] if box else array
    return [hull] if hull.size else []


def _reach(update: Update, guards: Guards) -> list[tuple[Integer, Integer]]:
    if update not in _reaches:
        lengths = (*update.operands[1].shape, *update.limits)
        last = {nodes.axis(number): length - 1 for number, length in enumerate(lengths)}
        ends = ([substitute(end, last) for end in interval(entry, last)] for entry in update.index)
        _reaches[update] = [(-guards.upper_bound(-low), guards.upper_bound(high)) for low, high in ends]
    return _reaches[update]
