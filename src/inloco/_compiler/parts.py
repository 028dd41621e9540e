"""What a graph is planned as: kernels, and loops whose bodies are still to be planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inloco._artifact.checks import Iteration
from inloco._base.symbolic import Integer, Shape, Symbol, packed_strides, slope
from inloco._compiler.groups import Place
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import Origin
from inloco._schedule.stage import Stage, Storage


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True, eq=False)
class Body:
    """What is needed of a loop's body, with a cursor and strides for each input and output."""

    graph: Graph
    steps: Integer
    inputs: list[tuple[Cursor, Shape]]
    outputs: list[tuple[Cursor, Shape]]
    flag: Flag | None = None
    # For a while loop, the cursors of its states, of which the first says whether it goes on. Since it may
    # end at any step, their last values lie wherever these were last aimed.
    moving_states: Sequence[Cursor] = ()

    @property
    def cursors(self) -> list[Cursor]:
        return [cursor for cursor, _ in (*self.inputs, *self.outputs)]

    @property
    def written(self) -> list[Storage]:
        return [each for cursor, _ in self.outputs for each in cursor.blocks]

    @property
    def storages(self) -> list[Storage]:
        blocks = [each for cursor in self.cursors for each in cursor.blocks]
        return [self.flag.storage, *blocks] if self.flag else blocks


@dataclass(frozen=True, eq=False, kw_only=True)
class InPlaceBody(Body):
    """That of an `InPlaceLoop`. An input and an output with one position are the same memory."""

    counter: Symbol
    iteration: Iteration | None
    # The word that ends the loop.
    condition: Storage | None
    # The first inputs are states. A step may overwrite those that are `mutated`.
    states: int
    mutated: Sequence[int]
    # The blocks of the states that may move to other memory, with their first values.
    movable: Mapping[Storage, Node]
    # After each step, a key's state goes on in the memory that its value had.
    moves: Mapping[Storage, Storage]

    @property
    def written(self) -> list[Storage]:
        return [cursor.odd for cursor, _ in self.inputs[: self.states]]


Part = Report | Body


def memory_of(node: Node, places: Mapping[Node, Place]) -> tuple[Storage, Shape]:
    """Where a loop's operand lies, and its strides."""
    if isinstance(node, nodes.Constant):
        return Storage(constant=node.values), packed_strides(node.shape, node.dtype.itemsize)
    rates = [slope(places[node].offset, nodes.axis(number)) for number in range(len(node.shape))]
    strides = tuple(rate for rate in rates if rate is not None)
    assert len(strides) == len(rates) and places[node].offset_at((0,) * len(rates)) == 0
    return places[node].storage, strides
