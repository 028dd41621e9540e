"""The compiler's pipeline: a graph and the layout of its arrays in, a list of launches out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from inloco._base import counters, guards
from inloco._base.dtypes import DType
from inloco._base.symbolic import Integer, Shape, Symbol
from inloco._base.target import Machine, Target
from inloco._compiler.arena import assign_slots
from inloco._compiler.bands import Chain, chains_of
from inloco._compiler.fusion import Fusion, fuse
from inloco._compiler.groups import Place
from inloco._compiler.hazards import copies_onto_itself, hazards
from inloco._compiler.kernels import Launch, launches_of
from inloco._compiler.lowering import lower
from inloco._compiler.outputs import Outputs
from inloco._compiler.pipeline import prepared
from inloco._compiler.policy import Policy
from inloco._compiler.scan_loops import Body, Cursor, Flag, bodies_of, in_place_body
from inloco._graph import build, nodes
from inloco._graph.in_place_loop import InPlaceLoop, LoopResult
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin, originating_from
from inloco._graph.scan_loop import ScanLoop, ScanResult
from inloco._schedule.stage import Stage, Storage


@dataclass(frozen=True)
class Layout:
    """Which of the call's arrays holds a tensor, and its strides in bytes. Tensors may share an array."""

    position: int
    strides: Shape
    # In the body of a loop, this takes the place of the array.
    cursor: Cursor | None = None
    # For an output, the array's type, which may not be the tensor's.
    dtype: DType | None = None

    def place(self, is_input: bool) -> Place:
        return Place.strided(self.cursor or Storage(self.position, is_input=is_input), self.strides)


@dataclass(frozen=True)
class Report:
    """What one kernel computes, and why each value that it leaves in scratch memory is not fused further."""

    stage: Stage
    kept: tuple[tuple[Origin | None, str], ...]
    # The count that it stores, if it does.
    count: Symbol | None = None

    @property
    def storages(self) -> list[Storage]:
        return self.stage.storages("load") + self.written

    @property
    def written(self) -> list[Storage]:
        return self.stage.storages("store")


@dataclass(frozen=True)
class Loop:
    """Launches, by number, that run `steps` times over."""

    launches: range
    steps: Integer
    cursors: list[Cursor]
    # As in `Body`.
    flag: Flag | None
    moving_states: list[Cursor]
    # Whether the next loop follows at once, and neither touches what the other writes.
    is_paired: bool = False
    counter: Symbol | None = None
    condition: Storage | None = None


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    slots: list[list[Storage]]
    reports: list[Report]
    # An outer loop comes before those inside it.
    loops: list[Loop] = field(default_factory=list)
    # None is inside a loop.
    chains: list[Chain] = field(default_factory=list)

    def pieces(self) -> list[range]:
        """The launches of each outer loop, each pair of them, each chain, and each kernel outside those."""
        spans = [each.launches for each in self.loops[::-1]] + [each.launches for each in self.chains]
        ends = {each.start: each.stop for each in spans}
        ends |= {each.launches.start: ends[each.launches.stop] for each in self.loops if each.is_paired}
        pieces, start = [], 0
        while start < len(self.launches):
            pieces.append(range(start, start := ends.get(start, start + 1)))
        return pieces


def make_plan(
    graph: Graph,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    mutated: Sequence[int],
    target: Target,
    origin: Origin,
) -> Plan:
    """`mutated` are the inputs that the graph may overwrite as it goes, and `origin` is that of the casts
    to the outputs' types. Guards must be active."""
    counters.count("plans")
    plan = Plan([], [], [])
    parts = _make_stages(graph, inputs, outputs, mutated, target.machine, origin)
    _add_to(plan, parts, target.machine, has_tasks=not target.machine.is_gpu)
    stages = [report.stage for report in plan.reports]
    for chain in plan.chains:
        stages[chain.launches.start : chain.launches.stop] = [each.rows.restricted() for each in chain.links]
    plan.launches.extend(launches_of(stages, target))
    return plan


def _add_to(plan: Plan, parts: Sequence[Report | Body], machine: Machine, has_tasks: bool = False) -> None:
    """`has_tasks` is whether parallel loops may be used, for chains and for pairs of loops."""
    parts, paired = _with_paired_loops(parts) if has_tasks else (parts, [])
    uses = [part.storages for part in parts]
    stages = [each.stage if isinstance(each, Report) and each.count is None else None for each in parts]
    chains = {each.launches.start: each for each in chains_of(stages, uses)} if has_tasks else {}
    # The last state of a while loop lies in either of two blocks, so both must last as long as it is read.
    spares: dict[Storage, Storage] = {}
    for number, part in enumerate(parts):
        if chain := chains.get(number):
            first, inner = len(plan.reports), {each for link in chain.links for each in link.kept}
            plan.chains.append(replace(chain, launches=range(first, first + len(chain.links))))
            # All its kernels run at once.
            outer = [each for link in chain.launches for each in uses[link] if each not in inner]
            uses[number : chain.launches.stop] = [outer, *[[]] * (len(chain.links) - 1)]
        if isinstance(part, Report):
            plan.reports.append(part)
            continue
        spares |= {each.odd: each.even for each in part.moving_states}
        inputs, outputs = (
            [Layout(cursor.position or 0, strides, cursor) for cursor, strides in each]
            for each in (part.inputs, part.outputs)
        )
        first, place = len(plan.reports), len(plan.loops)
        _add_to(plan, _make_stages(part.graph, inputs, outputs, part.mutated, machine), machine)
        launches = range(first, len(plan.reports))
        is_paired = number in paired
        steering = part.flag, part.moving_states, is_paired, part.counter, part.condition
        plan.loops.insert(place, Loop(launches, part.steps, part.cursors, *steering))
        if is_paired:
            # Both run at once, so they share no slot.
            uses[number] = uses[number + 1] = [*uses[number], *uses[number + 1]]
    plan.slots.extend(
        assign_slots([[*used, *filter(None, map(spares.get, used))] for used in uses], guards.example)
    )


def _with_paired_loops(parts: Sequence[Report | Body]) -> tuple[list[Report | Body], list[int]]:
    """Brings independent loops together, as the two directions of a recurrent layer are, so that they can
    run side by side. Gives the place of the first in each pair."""
    parts, paired, taken = list(parts), [], set[int]()
    bodies = [(number, each) for number, each in enumerate(parts) if isinstance(each, Body)]
    for (start, first), (stop, second) in pairwise(bodies):
        if not (first.is_plain and second.is_plain and first.steps == second.steps) or start in taken:
            continue
        ahead: list[Report | Body] = []
        behind: list[Report | Body] = [first]
        for part in parts[start + 1 : stop]:
            (ahead if _may_pass(part, behind) else behind).append(part)
        if _may_pass(second, behind):
            parts[start : stop + 1] = [*ahead, first, second, *behind[1:]]
            paired.append(start + len(ahead))
            taken.add(stop)
    return parts, paired


def _may_pass(part: Report | Body, others: Sequence[Report | Body]) -> bool:
    """Whether it may go before them. The call's arrays may overlap, so all must write to scratch."""
    return all(
        not (isinstance(one, Report) and one.count is not None)
        and all(each.position is None and each not in another.storages for each in one.written)
        for other in others
        for one, another in ((part, other), (other, part))
    )


def _make_stages(
    graph: Graph,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    mutated: Sequence[int],
    machine: Machine,
    origin: Origin | None = None,
) -> list[Report | Body]:
    inputs, outputs = (
        [replace(each, strides=tuple(map(guards.resolve, each.strides))) for each in layouts]
        for layouts in (inputs, outputs)
    )
    graph = prepared(graph, [each.strides for each in inputs], mutated, machine)
    places = _input_places(graph, inputs)
    with originating_from(origin):
        values = [
            build.cast(node, each.dtype or node.dtype)
            for node, each in zip(graph.outputs, outputs, strict=True)
        ]
    results = Outputs(graph, values, [each.place(is_input=False) for each in outputs], places)
    is_in_place = not {each.position for each in inputs}.isdisjoint(each.position for each in outputs)
    avoids_scratch = is_in_place and all(
        isinstance(node, nodes.Map | nodes.View | nodes.Verify) or not node.operands for node in graph.nodes
    )
    apart: set[Node] = {node for node in graph.nodes if isinstance(node, ScanLoop | ScanResult | nodes.Count)}
    graph = graph.giving(list(results.places))
    # Each round moves the values whose stores would do harm into temporaries.
    while True:
        fusion = fuse(graph, places | results.places, apart, Policy(graph, avoids_scratch))
        stages = lower(graph, fusion, machine)
        found = list(hazards(stages))
        if not found:
            break
        known = len(apart) + len(results.reasons)
        for number, written, ruined in found:
            if written is ruined:
                apart.update(fusion.groups[number].leader.operands[1:])
        results.avoid({written for _, written, ruined in found if written is not ruined})
        assert known < len(apart) + len(results.reasons), "temporaries do not remove the hazards"
    fusion.reasons |= results.reasons
    return [*_parts(graph, fusion, stages), *(Report(stage, ()) for stage in results.final_copies())]


def _parts(graph: Graph, fusion: Fusion, stages: Sequence[Stage]) -> list[Report | Body]:
    reasons = {fusion.places[node].storage: reason for node, reason in fusion.reasons.items()}
    scan_results: dict[Node, list[ScanResult]] = {}
    for group in fusion.groups:
        if isinstance(group.leader, ScanResult):
            scan_results.setdefault(group.leader.operands[0], []).append(group.leader)
    wanted: dict[Node, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node, LoopResult):
            wanted[node.operands[0]].add(node.which)
    updated = {each.leader.operands[0] for each in fusion.groups if isinstance(each.leader, nodes.Update)}
    parts: list[Report | Body] = []
    for stage, group in zip(stages, fusion.groups, strict=True):
        if isinstance(group.leader, InPlaceLoop):
            parts.append(in_place_body(group.leader, wanted[group.leader], fusion.places))
        elif isinstance(group.leader, ScanLoop):
            parts.extend(bodies_of(group.leader, scan_results[group.leader], fusion.places))
        elif isinstance(group.leader, nodes.Count):
            parts.append(Report(stage, (), group.leader.symbol))
        elif group.leader in updated and copies_onto_itself(stage, isinstance(group.leader, nodes.Carried)):
            continue
        elif not isinstance(group.leader, ScanResult):
            kept = tuple(
                (node.origin, reasons[storage])
                for node in group.stored
                if node in fusion.places and (storage := fusion.places[node].storage) in reasons
            )
            parts.append(Report(stage, kept))
    return parts


def _input_places(graph: Graph, layouts: Sequence[Layout]) -> dict[Node, Place]:
    """The inputs, and the versions of them that updates make in place."""
    places: dict[Node, Place] = {
        node: layout.place(is_input=True) for node, layout in zip(graph.inputs, layouts, strict=True)
    }
    for node in graph.nodes:
        if isinstance(node, nodes.Version) and node.base in places:
            places[node] = places[node.base]
    return places
