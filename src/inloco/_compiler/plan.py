"""The compiler's pipeline: a graph and the layout of its arrays in, a list of launches out."""

from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base import counters, guards
from inloco._base.symbolic import Shape
from inloco._compiler import passes
from inloco._compiler.arena import assign_slots
from inloco._compiler.fusion import fuse
from inloco._compiler.groups import Place
from inloco._compiler.hazards import hazards
from inloco._compiler.kernels import Launch, launch_of
from inloco._compiler.layouts import arrange_operands
from inloco._compiler.lowering import lower
from inloco._compiler.policy import Policy
from inloco._compiler.quantised import use_integer_products
from inloco._graph import nodes
from inloco._graph.build import is_empty
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin
from inloco._kernel.machine import Machine
from inloco._llvm.target import Target
from inloco._schedule.stage import Stage, Storage


@dataclass(frozen=True)
class Layout:
    """Which of the call's arrays holds a tensor, and its strides in bytes. Tensors may share an array."""

    position: int
    strides: Shape


@dataclass(frozen=True)
class Report:
    """What one kernel computes, and why each value that it leaves in scratch memory is not fused further."""

    stage: Stage
    kept: tuple[tuple[Origin | None, str], ...]


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    slots: list[list[Storage]]
    reports: list[Report]


def make_plan(
    graph: Graph, inputs: Sequence[Layout], outputs: Sequence[Layout], mutated: Sequence[int], target: Target
) -> Plan:
    """`mutated` are the inputs that the graph may overwrite as it goes. Guards must be active."""
    counters.count("plans")
    stages, reports = make_stages(graph, inputs, outputs, mutated, target.machine)
    return Plan([launch_of(stage, target) for stage in stages], assign_slots(stages), reports)


def make_stages(
    graph: Graph,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    mutated: Sequence[int],
    machine: Machine,
) -> tuple[list[Stage], list[Report]]:
    inputs, outputs = (
        [Layout(each.position, tuple(map(guards.resolve, each.strides))) for each in layouts]
        for layouts in (inputs, outputs)
    )
    graph = passes.resolve_sizes(graph)
    graph = use_integer_products(graph)
    graph = arrange_operands(graph, [each.strides for each in inputs])
    graph = passes.fold_constants(graph)
    graph = passes.copy_on_write(graph, mutated)
    places = _input_places(graph, inputs)
    results = _own_outputs(graph, outputs, places)
    is_in_place = not {each.position for each in inputs}.isdisjoint(each.position for each in outputs)
    avoids_scratch = is_in_place and all(
        isinstance(node, nodes.Map | nodes.View | nodes.Verify) or not node.operands for node in graph.nodes
    )
    apart: set[Node] = set()
    size = len(graph.nodes) + len(results)
    # Each round moves the values whose stores would do harm into temporaries.
    while True:
        graph = graph.giving(list(results))
        fusion = fuse(graph, places | results, apart, Policy(graph, avoids_scratch))
        stages = lower(graph, fusion, machine)
        found = list(hazards(stages))
        if not found:
            break
        known = len(apart)
        for number, written, ruined in found:
            if written is ruined:
                apart.update(fusion.groups[number].leader.operands[1:])
        endangering = {written for _, written, ruined in found if written is not ruined}
        for node, place in list(results.items()):
            if place.storage in endangering:
                apart.add(node)
                results[passes.copy_of(node)] = results.pop(node)
        assert known < len(apart) <= 2 * size, "temporaries do not remove the hazards"
    reasons = {fusion.places[node].storage: reason for node, reason in fusion.reasons.items()}
    return stages, [
        Report(
            stage,
            tuple(
                (node.origin, reasons[storage])
                for node in group.stored
                if node in fusion.places and (storage := fusion.places[node].storage) in reasons
            ),
        )
        for stage, group in zip(stages, fusion.groups, strict=True)
    ]


def _input_places(graph: Graph, layouts: Sequence[Layout]) -> dict[Node, Place]:
    """The inputs, and the versions of them that updates make in place."""
    places: dict[Node, Place] = {
        node: Place.strided(Storage(layout.position, is_input=True), layout.strides)
        for node, layout in zip(graph.inputs, layouts, strict=True)
    }
    for node in graph.nodes:
        if isinstance(node, nodes.Update) and node.operands[0] in places:
            places[node] = places[node.operands[0]]
    return places


def _own_outputs(graph: Graph, layouts: Sequence[Layout], inputs: dict[Node, Place]) -> dict[Node, Place]:
    """Gives each output that needs writing a node that lives nowhere else."""
    results: dict[Node, Place] = {}
    for node, layout in zip(graph.outputs, layouts, strict=True):
        place = Place.strided(Storage(layout.position), layout.strides)
        if (
            node in inputs
            and inputs[node].storage.position == layout.position
            and isinstance(node, nodes.Update)
        ):
            results[node] = inputs[node]
        elif not is_empty(node.shape):
            is_taken = node in results or node in inputs or isinstance(node, nodes.Constant)
            results[passes.copy_of(node) if is_taken else node] = place
    return results
