"""The records that fusion keeps: kernels in the making, and the reads that they ask of nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from inloco._base.dtypes import DType
from inloco._base.symbolic import Integer, Shape, Symbol, dot, loop_variable
from inloco._graph.nodes import Index, Node, at, axes
from inloco._schedule.stage import Storage, Term, lookup_variable, term


def axis_order(rank: int, innermost: int | None) -> list[int]:
    return sorted(range(rank), key=lambda number: number == innermost)


@dataclass(frozen=True)
class Place:
    """Where a node's elements lie: `offset` is a formula of the position, in bytes."""

    storage: Storage
    offset: Integer

    @staticmethod
    def strided(storage: Storage, strides: Shape) -> Place:
        return Place(storage, dot(axes(len(strides)), strides))

    def offset_at(self, index: Index) -> Integer:
        return at([self.offset], index)[0]

    def load(self, dtype: DType, index: Index) -> Term:
        return term("load", dtype, detail=self.storage, integers=[self.offset_at(index)])


@dataclass(eq=False)
class Group:
    """One kernel. It runs where `leader`, the last node that it stores, stands in program order."""

    leader: Node
    position: int
    shape: Shape
    # The axis that its loops should have innermost, if not the last.
    innermost: int | None = None
    # The variable along which its first store is contiguous, if the order of what it reads is known too.
    written_along: Integer | None = None
    stored: list[Node] = field(default_factory=list)
    # The variables that its reductions and kept rows depend on. They all agree, so none is recomputed.
    row_variables: frozenset[Symbol] | None = None
    kept_rows: int = 0
    has_opaque: bool = False
    # The query, key and type of its attention, until the product that gives the scores has joined it.
    scores_of: tuple[Integer, Integer, DType] | None = None
    # Its stores may meet, so its loops keep their order, and suit neither reductions nor products.
    is_scatter: bool = False
    cost: int = 0
    _named: int = 0

    def __post_init__(self) -> None:
        self.index: Index = tuple(0 if size == 1 else self.new_variable(size) for size in self.shape)
        ordered = (self.index[number] for number in axis_order(len(self.shape), self.innermost))
        self.variables = tuple(entry for entry in ordered if isinstance(entry, Symbol))

    def new_variable(self, extent: Integer) -> Symbol:
        """Names count up, so that like groups come out alike."""
        self._named += 1
        return loop_variable(f"i{self._named}", extent)

    def new_lookup(self, extent: Integer) -> Symbol:
        self._named += 1
        return lookup_variable(self._named, extent)

    def whole(self) -> Access:
        return Access(self, self.index)


@dataclass(frozen=True, slots=True)
class Access:
    """A group's need for the element of some node at `index`."""

    group: Group
    index: Index
    # The variables of the reduction or kept row that it is needed in.
    sweep: tuple[Symbol, ...] = ()
    # Set for an operand of an opaque operator, which reads it many times: from where it is stored, or
    # from a copy that it makes piece by piece. Attention computes each of its scores once, in its own loops.
    side: Literal["stored", "copied", "scores"] | None = None


@dataclass(frozen=True)
class Expansion:
    """How a node is computed for one access: the accesses to its operands, and the variables it opens."""

    operands: tuple[Access, ...]
    bound: tuple[Symbol, ...] = ()
