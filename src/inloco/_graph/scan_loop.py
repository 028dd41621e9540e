"""A graph that is run many times over, each step taking the states that the one before it left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from inloco._base.dtypes import BOOL, DType
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build, nodes
from inloco._graph.nodes import Graph, Node, made_after
from inloco._graph.origin import current_origin


class Placeholder(Node):
    """While a step is traced: a value that differs from step to step. No finished graph has one."""


@dataclass(frozen=True, eq=False, repr=False)
class ScanLoop(nodes.Loop):
    """A model's loop. Each step makes its states anew, and further outputs that are stacked.

    `ScanResult` gives both.
    """

    # For each operand: 1 or -1 if a step sees one entry of its first axis, counted from the start or
    # from the end; 0 if it sees the whole.
    reading: tuple[int, ...]
    # The same for each output, where 0 marks the states.
    writing: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class WhileScan(ScanLoop):
    """Its first state is a single int64, and the step that makes that 0 is the last.

    The entries of a stack that no step has reached are undefined.
    """


@dataclass(frozen=True, eq=False, repr=False)
class BranchScan(ScanLoop):
    """One step without states. Its results are the first half of the body's outputs, or the second half if
    its first operand, a single int64, is 0. Only what that half needs is computed."""


@dataclass(frozen=True, eq=False, repr=False)
class ScanResult(nodes.Opaque):
    """For output `which` of a scan loop's body: the last value of a state, or the stack of all values."""

    which: int


def with_bodies(listed: Sequence[Node]) -> list[Node]:
    """The nodes, and all those inside the loops and branches among them."""
    inner = [each for node in listed if isinstance(node, nodes.Loop) for each in with_bodies(node.body.nodes)]
    return [*listed, *inner]


def placeholder(dtype: DType, shape: Shape) -> Node:
    return (nodes.Blank if build.is_empty(shape) else Placeholder)(dtype, shape, ())


def repeat(
    steps: Integer,
    inputs: Sequence[tuple[Node, Node, int]],
    outputs: Sequence[tuple[Node, int]],
    kind: type[ScanLoop] = ScanLoop,
) -> list[Node]:
    """The outcome for each output, which comes with its direction as in `ScanLoop.writing`.

    An input is a placeholder, the operand that it shows, and its direction. States come first in both lists.
    """
    shapes = [build.settle((steps, *node.shape) if way else node.shape) for node, way in outputs]
    results: list[Node] = [
        nodes.Blank(node.dtype, shape, ()) for (node, _), shape in zip(outputs, shapes, strict=True)
    ]
    filled = [number for number, shape in enumerate(shapes) if not build.is_empty(shape)]
    if not filled:
        return results
    roots, writing = zip(*(outputs[number] for number in filled), strict=True)
    inputs = [each for each in inputs if isinstance(each[0], Placeholder)]
    body, captured = body_of([each[0] for each in inputs], roots, hoists=kind is not BranchScan)
    states = writing.count(0)
    operands = [_packed(each[1]) if at < states else _stored(each[1]) for at, each in enumerate(inputs)]
    # A branch tests the inputs that it reads, so a loop must not test those that it only hands on to one.
    readers = (node for node in body.nodes if not isinstance(node, nodes.Loop))
    read = {*body.outputs, *(each for node in readers for each in node.operands)}
    operands += (
        each if isinstance(each, nodes.Input) and (kind is BranchScan or inner not in read) else _stored(each)
        for each, inner in zip(captured, body.inputs[len(inputs) :], strict=True)
    )
    reading = (*(way for *_, way in inputs), *[0] * len(captured))
    # The body has its own checks. What it lets pass is thereby tolerated in all that follows.
    origin = current_origin()
    origin = origin and replace(origin, forbidden=0)
    whole = kind(BOOL, (), tuple(operands), body, steps, states, reading, writing, origin=origin)
    scan_results = [
        ScanResult(results[number].dtype, shapes[number], (whole,), which, origin=origin)
        for which, number in enumerate(filled)
    ]
    for number, outcome in zip(filled, scan_results, strict=True):
        # An outcome must lie in the plan's own memory, so nothing but a copy may be an output or be updated.
        results[number] = build.apply("copy", outcome)
    return results


def _packed(node: Node) -> Node:
    if not node.shape:
        return build.apply("copy", node)
    return nodes.Arranged(node.dtype, node.shape, (node,), "copy", len(node.shape) - 1)


def _stored(node: Node) -> Node:
    return build.apply("copy", node) if isinstance(node, nodes.View) else tested(node)


def tested(node: Node) -> Node:
    """A checked run tests an input where a kernel reads it, so one that only a body reads is copied."""
    is_due = isinstance(node, nodes.Input | nodes.Version) and node.origin and node.origin.forbidden
    return build.apply("copy", node) if is_due else node


def body_of(
    placeholders: Sequence[Node],
    roots: Sequence[Node],
    hoists: bool,
    effects: Sequence[Node] = (),
    start: int | None = None,
    flag: Node | None = None,
) -> tuple[Graph, list[Node]]:
    """What was made after `start`, by default after the placeholders, and what it needs from outside.

    If it `hoists`, whatever is the same in every step stays outside. The `flag` has an input in any case.
    """
    inputs: list[nodes.Input] = []
    inner: dict[Node, Node] = {}
    captured: list[Node] = []

    def new_input(node: Node) -> Node:
        # A branch tests the inputs that it reads by itself, so that one which is not taken tests none.
        origin = node.origin if isinstance(node, nodes.Input) and not hoists else None
        inputs.append(nodes.Input(node.dtype, node.shape, (), len(inputs), origin=origin, number=node.number))
        return inputs[-1]

    def seen_inside(node: Node) -> Node:
        views = []
        while node not in inner and isinstance(node, nodes.View):
            views.append(node)
            node = node.operands[0]
        if node not in inner:
            if isinstance(node, nodes.Constant | nodes.Blank | nodes.Formula):
                inner[node] = node
            else:
                captured.append(node)
                inner[node] = new_input(node)
        for view in reversed(views):
            node = view
            inner[view] = replace(view, operands=(inner[view.operands[0]],))
        return inner[node]

    inner.update((node, new_input(node)) for node in placeholders)
    varying = set(placeholders)
    if flag is not None and flag not in inner:
        captured.append(flag)
        inner[flag] = new_input(flag)
    first = min((node.number for node in placeholders), default=None) if start is None else start
    for node in () if first is None else made_after(first, [*roots, *effects]):
        if not varying.isdisjoint(node.operands) if hoists else node.operands:
            varying.add(node)
            inner[node] = replace(node, operands=tuple(map(seen_inside, node.operands)))
    outputs = [seen_inside(root) for root in roots]
    return Graph.of(inputs, outputs, [inner[each] for each in effects]), captured
