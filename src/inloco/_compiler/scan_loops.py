"""Planning a scan loop: its body's kernels are launched again and again, on pointers that move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from inloco._base import guards
from inloco._base.symbolic import Integer, Shape, Symbol, packed_strides, product, slope
from inloco._compiler.faults import is_checked
from inloco._compiler.groups import Place
from inloco._graph import nodes
from inloco._graph.build import shape_of
from inloco._graph.in_place_loop import InPlaceLoop
from inloco._graph.nodes import Graph, Node
from inloco._graph.scan_loop import Branch, ScanLoop, ScanResult, WhileLoop
from inloco._schedule.stage import Storage

_HARMLESS = nodes.Input | nodes.Constant | nodes.Map | nodes.View | nodes.Choose | nodes.Reduce | nodes.Matmul


@dataclass(eq=False, kw_only=True)
class Cursor(Storage):
    """Memory as a body sees it. In step t it lies at `start + t * stride` bytes into some outer storage.

    That is `odd` if the number of steps left, this one included, is odd, and otherwise `even`. So a state
    alternates between two blocks and ends in a known one. If there is a `first`, step 0 sees that instead.
    """

    odd: Storage
    even: Storage
    first: Storage | None = None
    start: Integer = 0
    stride: Integer = 0

    @property
    def moves(self) -> bool:
        return not (self.first is None and self.odd is self.even and self.start == self.stride == 0)

    @property
    def blocks(self) -> list[Storage]:
        return [each for each in (self.first, self.odd, self.even) if each]


class Flag(NamedTuple):
    """One side of a branch is taken if the word in `storage` has this truth."""

    storage: Storage
    truth: bool


@dataclass(frozen=True)
class Body:
    """What is needed of a scan loop's body, with a cursor and strides for each input and output."""

    graph: Graph
    steps: Integer
    inputs: list[tuple[Cursor, Shape]]
    outputs: list[tuple[Cursor, Shape]]
    flag: Flag | None
    # For a while loop, the cursors of its states, of which the first says whether it goes on. Since it may
    # end at any step, their last values lie wherever these were last aimed.
    moving_states: list[Cursor]
    # These are an `InPlaceLoop`'s: its counter, the word that ends it, and the inputs that it may overwrite.
    counter: Symbol | None = None
    condition: Storage | None = None
    mutated: Sequence[int] = ()

    @property
    def cursors(self) -> list[Cursor]:
        return [cursor for cursor, _ in (*self.inputs, *self.outputs)]

    @property
    def is_plain(self) -> bool:
        """Whether it takes all its steps, has no loop inside, and cannot fail."""
        if self.flag or self.moving_states or self.counter is not None or is_checked(self.graph):
            return False
        return all(isinstance(node, _HARMLESS) for node in self.graph.nodes)

    @property
    def written(self) -> list[Storage]:
        return [each for cursor, _ in self.outputs for each in cursor.blocks]

    @property
    def storages(self) -> list[Storage]:
        blocks = [each for cursor in self.cursors for each in cursor.blocks]
        return [*filter(None, (self.flag and self.flag.storage, self.condition)), *blocks]


def bodies_of(node: ScanLoop, scan_results: list[ScanResult], places: Mapping[Node, Place]) -> list[Body]:
    """`scan_results` are those that something reads; the rest of the body is dropped."""
    results = {each.which: places[each].storage for each in scan_results}
    if not isinstance(node, Branch):
        return [_body(node, results, places, None)]
    word, half = _memory(node.operands[0], places)[0], len(node.body.outputs) // 2
    others = {half + which: storage for which, storage in results.items()}
    return [_body(node, results, places, Flag(word, True)), _body(node, others, places, Flag(word, False))]


def in_place_body(node: InPlaceLoop, wanted: set[int], places: Mapping[Node, Place]) -> Body:
    """`wanted` are the states that something reads afterwards."""
    flag = {each for each in range(node.states) if each == node.flag}
    graph, given, kept = _pruned(node, wanted | flag)
    # A state's input and output have one position, as an argument has that a function writes.
    positions = {number: position for position, number in enumerate(dict.fromkeys([*given, *kept]))}

    def fixed(number: int, is_input: bool) -> tuple[Cursor, Shape]:
        storage, strides = _memory(node.operands[number], places)
        return Cursor(positions[number], is_input=is_input, odd=storage, even=storage), strides

    return Body(
        *(graph, guards.resolve(node.steps)),
        *([fixed(each, True) for each in given], [fixed(each, False) for each in kept]),
        None,
        [],
        node.counter,
        None if node.flag is None else _memory(node.operands[node.flag], places)[0],
        [positions[each] for each in kept],
    )


def _body(
    node: ScanLoop, results: dict[int, Storage], places: Mapping[Node, Place], flag: Flag | None
) -> Body:
    is_while = isinstance(node, WhileLoop)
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
        storage, strides = _memory(operand, places)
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


def _memory(node: Node, places: Mapping[Node, Place]) -> tuple[Storage, Shape]:
    if isinstance(node, nodes.Constant):
        return Storage(constant=node.values), packed_strides(node.shape, node.dtype.itemsize)
    rates = [slope(places[node].offset, nodes.axis(number)) for number in range(len(node.shape))]
    strides = tuple(rate for rate in rates if rate is not None)
    assert len(strides) == len(rates) and places[node].offset_at((0,) * len(rates)) == 0
    return places[node].storage, strides


def _pruned(node: ScanLoop, wanted: set[int]) -> tuple[Graph, list[int], list[int]]:
    """The body for those outputs and the states behind them, with the operands and outputs that it keeps."""
    body = node.body
    while True:
        needed = nodes.ancestors([*(body.outputs[which] for which in wanted), *body.effects])
        used = {each.position for each in needed if isinstance(each, nodes.Input)}
        if wanted.issuperset(states := used.intersection(range(node.states))):
            break
        wanted = wanted | states
    given: list[int] = []
    inputs: list[nodes.Input] = []
    new: dict[Node, Node] = {}
    for number in sorted(used):
        old, operand = body.inputs[number], node.operands[number]
        if isinstance(operand, nodes.Constant) and number >= node.states and not node.reading[number]:
            # It has been folded since the body was traced, and a product inside can now pack it.
            new[old] = replace(operand, number=old.number)
        else:
            inputs.append(replace(old, position=len(given)))
            new[old] = inputs[-1]
            given.append(number)
    kept = sorted(wanted)
    graph = Graph.of((), [body.outputs[which] for which in kept], body.effects)
    graph = graph.rewritten(lambda old: new.get(old, old))
    return Graph.of(inputs, graph.outputs, graph.effects), given, kept
