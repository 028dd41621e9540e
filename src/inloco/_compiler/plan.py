"""The compiler's pipeline: a graph and the layout of its arrays in, a list of launches out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, pairwise

from inloco._artifact.checks import Iteration
from inloco._base import counters, guards
from inloco._base.dtypes import DType
from inloco._base.symbolic import CountedSize, Integer, Shape, Symbol, step, substitute
from inloco._base.target import Machine, Target
from inloco._compiler.arena import assign_slots
from inloco._compiler.bands import Chain, chains_of
from inloco._compiler.faults import place_tests
from inloco._compiler.fusion import Fusion, fuse
from inloco._compiler.groups import Place
from inloco._compiler.hazards import copies_onto_itself, hazards
from inloco._compiler.hoisting import hoisted, pack_steady_matrices, worth_keeping
from inloco._compiler.in_place_loops import in_place_body, repeated_columns
from inloco._compiler.kernels import Launch, launches_of
from inloco._compiler.lowering import lower
from inloco._compiler.outputs import Outputs
from inloco._compiler.parts import Body, Cursor, Flag, InPlaceBody, Part, Report
from inloco._compiler.pipeline import prepared
from inloco._compiler.policy import Policy
from inloco._compiler.rotation import Rotation, copy_back, rotated
from inloco._compiler.scan_loops import bodies_of, is_plain
from inloco._graph import build, nodes
from inloco._graph.in_place_loop import InPlaceLoop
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
class Loop:
    """Launches, by number, that run `steps` times over."""

    launches: range
    steps: Integer
    cursors: list[Cursor]
    # As in `Body`.
    flag: Flag | None = None
    moving_states: Sequence[Cursor] = ()
    # Whether the next loop follows at once, and neither touches what the other writes.
    is_paired: bool = False
    # As in `InPlaceBody`.
    counter: Symbol | None = None
    iteration: Iteration | None = None
    condition: Storage | None = None
    # The last launches, one for each of these, run after the last step.
    rotations: Sequence[Rotation] = ()
    # Whether it has the kernels that were hoisted out of the next loop, and one step if that has any.
    is_preheader: bool = False
    # What its preheader leaves for it.
    kept: Sequence[Storage] = ()


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    slots: list[list[Storage]]
    reports: list[Report]
    # An outer loop comes before those inside it.
    loops: list[Loop] = field(default_factory=list)
    # None is inside a loop.
    chains: list[Chain] = field(default_factory=list)

    def loops_within(self, loop: Loop) -> list[Loop]:
        """It, and those inside it."""
        later = dropwhile(lambda each: each is not loop, self.loops)
        return [each for each in later if each.launches.start in loop.launches]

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


def _add_to(
    plan: Plan,
    parts: Sequence[Part],
    machine: Machine,
    has_tasks: bool = False,
    lasting: Sequence[Storage] = (),
) -> None:
    """`has_tasks` is whether parallel loops may be used, for chains and for pairs of loops. The `lasting`
    temporaries of a body keep their contents from step to step."""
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
        _add_loop(plan, part, machine, is_paired=number in paired)
        if number in paired:
            # Both run at once, so they share no slot.
            uses[number] = uses[number + 1] = [*uses[number], *uses[number + 1]]
    alive = [[*used, *filter(None, map(spares.get, used))] for used in uses]
    plan.slots.extend(assign_slots([lasting, *alive, lasting], guards.example))


def _add_loop(plan: Plan, body: Body, machine: Machine, is_paired: bool) -> None:
    inputs, outputs = (
        [Layout(cursor.position or 0, strides, cursor) for cursor, strides in each]
        for each in (body.inputs, body.outputs)
    )
    first, place = len(plan.reports), len(plan.loops)
    if not isinstance(body, InPlaceBody):
        _add_to(plan, _make_stages(body.graph, inputs, outputs, (), machine), machine)
        launches = range(first, len(plan.reports))
        plan.loops.insert(
            place, Loop(launches, body.steps, body.cursors, body.flag, body.moving_states, is_paired)
        )
        return
    parts, rotations = rotated(
        body, _make_stages(body.graph, inputs, outputs, body.mutated, machine, body=body)
    )
    spares = [block for each in rotations for block in each.blocks if block not in body.movable]
    once = hoisted(body, parts, spares)
    steps = [each for each in parts if each not in once]
    read = {storage for each in steps for storage in each.storages}
    kept = [storage for each in once for storage in each.written if storage in read]
    _add_to(plan, [*once, *steps], machine, lasting=[*spares, *kept])
    plan.reports.extend(copy_back(each, body.movable) for each in rotations)
    loop = Loop(
        range(first + len(once), len(plan.reports)),
        body.steps,
        body.cursors,
        counter=body.counter,
        iteration=body.iteration,
        condition=body.condition,
        rotations=rotations,
        kept=kept,
    )
    plan.loops[place:place] = [_preheader(loop, first), loop] if once else [loop]


def _preheader(loop: Loop, first: int) -> Loop:
    """For the launches from `first` up to the loop's."""
    assert loop.counter is not None and loop.iteration is not None
    counter = CountedSize(f"before {loop.counter}", 0)
    return replace(
        loop,
        launches=range(first, loop.launches.start),
        steps=step(loop.steps - 1),
        counter=counter,
        iteration=loop.iteration._replace(value=substitute(loop.iteration.value, {loop.counter: 0})),
        rotations=(),
        is_preheader=True,
    )


def _with_paired_loops(parts: Sequence[Part]) -> tuple[list[Part], list[int]]:
    """Brings independent loops together, as the two directions of a recurrent layer are, so that they can
    run side by side. Gives the place of the first in each pair."""
    parts, paired, taken = list(parts), [], set[int]()
    bodies = [(number, each) for number, each in enumerate(parts) if isinstance(each, Body)]
    for (start, first), (stop, second) in pairwise(bodies):
        if not (is_plain(first) and is_plain(second) and first.steps == second.steps) or start in taken:
            continue
        ahead: list[Part] = []
        behind: list[Part] = [first]
        for part in parts[start + 1 : stop]:
            (ahead if _may_pass(part, behind) else behind).append(part)
        if _may_pass(second, behind):
            parts[start : stop + 1] = [*ahead, first, second, *behind[1:]]
            paired.append(start + len(ahead))
            taken.add(stop)
    return parts, paired


def _may_pass(part: Part, others: Sequence[Part]) -> bool:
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
    body: InPlaceBody | None = None,
) -> list[Part]:
    """`body` is given if the graph is that of an in-place loop."""
    inputs, outputs = (
        [replace(each, strides=tuple(map(guards.resolve, each.strides))) for each in layouts]
        for layouts in (inputs, outputs)
    )
    graph = prepared(graph, [each.strides for each in inputs], mutated, machine)
    graph = pack_steady_matrices(graph, body, machine) if body else graph
    places = _input_places(graph, inputs)
    with originating_from(origin):
        values = [
            build.cast(node, each.dtype or node.dtype)
            for node, each in zip(graph.outputs, outputs, strict=True)
        ]
    results = Outputs(graph, values, [each.place(is_input=False) for each in outputs], places)
    is_in_place = not {each.position for each in inputs}.isdisjoint(each.position for each in outputs)
    avoids_scratch = (
        is_in_place
        and body is None
        and all(
            isinstance(node, nodes.Map | nodes.View | nodes.Verify) or not node.operands
            for node in graph.nodes
        )
    )
    apart: set[Node] = {
        node for node in graph.nodes if isinstance(node, nodes.Loop | ScanResult | nodes.Count)
    }
    graph = graph.giving(list(results.places))
    kept: dict[Node, str] = {}
    if body:
        kept |= dict.fromkeys(repeated_columns(graph, places), "it has gaps, and is read for many rows")
        kept |= dict.fromkeys(worth_keeping(graph, body), "it is the same in every step")
    apart.update(kept)
    # Each round moves the values whose stores would do harm into temporaries.
    while True:
        fusion = fuse(graph, places | results.places, apart, Policy(graph, avoids_scratch))
        stages = lower(graph, fusion, machine)
        aside, avoided = hazards(stages, fusion, is_body=body is not None)
        if not aside and not avoided:
            break
        known = len(apart) + len(results.reasons)
        apart |= aside
        results.avoid(avoided)
        assert known < len(apart) + len(results.reasons), "temporaries do not remove the hazards"
    fusion.reasons |= results.reasons | kept
    return [*_parts(graph, fusion, stages), *(Report(stage, ()) for stage in results.final_copies())]


def _parts(graph: Graph, fusion: Fusion, stages: Sequence[Stage]) -> list[Part]:
    reasons = {fusion.places[node].storage: reason for node, reason in fusion.reasons.items()}
    scan_results: dict[Node, list[ScanResult]] = {}
    for group in fusion.groups:
        if isinstance(group.leader, ScanResult):
            scan_results.setdefault(group.leader.operands[0], []).append(group.leader)
    tolerated = place_tests(graph)[1] if any(isinstance(each, InPlaceLoop) for each in graph.nodes) else {}
    updated = {each.leader.operands[0] for each in fusion.groups if isinstance(each.leader, nodes.Update)}
    parts: list[Part] = []
    for stage, group in zip(stages, fusion.groups, strict=True):
        if isinstance(group.leader, InPlaceLoop):
            parts.append(in_place_body(group.leader, fusion.places, tolerated))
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
