"""What a mask selects, and how work on that is done without moving it together."""

from __future__ import annotations

from dataclasses import dataclass, replace

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, INT16, INT32, INT64
from inloco._base.symbolic import Integer, Shape, ceiling_divide, product, symbols_of, with_entry
from inloco._graph import build, nodes
from inloco._graph.counts import why_unserved
from inloco._graph.nodes import Node
from inloco._graph.origin import originating_from
from inloco._graph.sequences import COMPACTION_CHUNK, Compaction

# In elements. Wider rows fill vectors by themselves, and it pays to read only those that are selected.
_NARROW_ROW = 3


def tallies_of(mask: Node) -> Node:
    """The true elements in each chunk of a mask with one axis."""
    # Narrow counters take more bytes at once, but a comparison's results would first have to be packed.
    dtype = INT32 if nodes.beneath_views(mask).operands else INT16
    flags, (size,) = build.cast(mask, dtype), build.shape_of(mask)
    if isinstance(size, int) and size <= COMPACTION_CHUNK:
        return build.reduce("add", flags, [0])
    chunks = ceiling_divide(size, COMPACTION_CHUNK)
    padded = build.embed(flags, [0], build.full([chunks * COMPACTION_CHUNK], 0, dtype))
    return build.reshape(
        build.reduce("add", build.reshape(padded, [chunks, COMPACTION_CHUNK]), [1]), [chunks]
    )


def masked(mask: Node, values: Node) -> Node:
    """The values, in which a checked run looks for NaN and Inf only where the mask is true."""
    return build.apply("masked", mask, values) if dtypes.is_float(values.dtype) else values


def compacted(values: Node, mask: Node, tallies: Node, count: Integer) -> Node:
    if count == 0:
        return nodes.Blank(values.dtype, (0,), ())
    return Compaction(values.dtype, (count,), (masked(mask, values), mask, tallies))


@dataclass(frozen=True)
class Selection:
    # The mask, flattened from `shape`.
    mask: Node
    shape: Shape
    tallies: Node
    count: Integer
    positions: Node

    @staticmethod
    def of(mask: Node, tallies: Node, count: Integer, shape: Shape) -> Selection:
        # Narrow positions fill twice the lanes.
        dtype = INT32 if guards.is_always_at_most(mask.shape[0], 2**31) else INT64
        every = build.cast(build.formula(mask.shape, nodes.axis(0)), dtype)
        return Selection(
            mask, shape, tallies, count, build.cast(compacted(every, mask, tallies, count), INT64)
        )

    def picked(self, source: Node, axis: int) -> Node:
        """The selected elements along an axis of the mask's length."""
        shape = with_entry(build.shape_of(source), axis, self.count)
        if len(shape) == 1:
            return compacted(source, self.mask, self.tallies, self.count)
        return build.gather(source, self.index(shape, axis), shape)

    def index(self, shape: Shape, axis: int) -> list[Integer | Node]:
        """Where each element of a selection with this shape lies."""
        index: list[Integer | Node] = list(nodes.axes(len(shape)))
        index[axis] = build.view(self.positions, shape, [nodes.axis(axis)])
        return index

    def spread(self, shape: Shape, axis: int) -> Node:
        """The mask along an axis of `shape`."""
        return build.view(self.mask, shape, [nodes.axis(axis)])

    def expanded(self, root: Node) -> Node | None:
        """A node of the mask's length, which has those of `root` as its selected elements; or else None.

        It does the same work on all elements, where they lie. So that work must treat each one by itself.
        """
        region = self._region(root)
        if region is None:
            return None
        results = {
            root,
            *(each for node in region for each in node.operands if each.origin is not node.origin),
        }
        new: dict[Node, Node] = {}
        for node in sorted(region, key=lambda each: each.number):
            with originating_from(node.origin):
                whole = self._whole(node, region, [new.get(each, each) for each in node.operands])
                if whole is None or why_unserved(whole):
                    return None
                is_tested = node in results and not isinstance(node, Compaction)
                new[node] = masked(self.spread(whole.shape, region[node]), whole) if is_tested else whole
        return new[root]

    def _region(self, root: Node) -> dict[Node, int] | None:
        """The nodes that lead from the selection to `root`, each with its axis of the count's length."""
        region: dict[Node, int] = {}
        pending = [root]
        while pending:
            shape = build.shape_of(node := pending.pop())
            counted = [number for number, size in enumerate(shape) if self._depends_on_count(size)]
            if counted and node not in region:
                if (
                    len(counted) > 1
                    or shape[counted[0]] != self.count
                    or not _is_narrow(shape[counted[0] + 1 :])
                ):
                    return None
                region[node] = counted[0]
                pending += () if isinstance(node, nodes.Opaque) else node.operands
        return region if root in region else None

    def _whole(self, node: Node, region: dict[Node, int], operands: list[Node]) -> Node | None:
        length, along = build.shape_of(self.mask)[0], nodes.axis(region[node])
        formulas: list[Integer]
        match node:
            case Compaction():
                return operands[0] if operands[1] is self.mask else None
            case nodes.Gather(looked_up=(axis,)) if node.operands[1] in region:
                source, places = node.operands
                is_plain = nodes.beneath_views(places) is self.positions and source not in region
                if (
                    not is_plain
                    or build.shape_of(source)[axis] != length
                    or not self._are_free(node.index, along)
                ):
                    return None
                return build.view(source, operands[1].shape, with_entry(node.index, axis, along))
            case nodes.View():
                own = region.get(node.operands[0])
                if own is not None and node.index[own] != along:
                    return None
                formulas = [entry for number, entry in enumerate(node.index) if number != own]
                if any(map(self._depends_on_count, node.inverse or ())):
                    return None
            case nodes.Choose():
                formulas = [node.condition]
            case nodes.Formula():
                formulas = [node.value]
            case nodes.Map() | nodes.Reduce() if not isinstance(node, nodes.Arranged):
                formulas = []
            case _:
                return None
        if not self._are_free(tuple(formulas), along):
            return None
        shape = with_entry(build.shape_of(node), region[node], length)
        return replace(node, shape=shape, operands=tuple(operands), number=nodes.next_number())

    def _depends_on_count(self, value: Integer) -> bool:
        return self.count in symbols_of(value)

    def _are_free(self, formulas: Shape, along: Integer) -> bool:
        """Whether they depend neither on an element's rank among the selected ones, nor on their number."""
        return all(symbols_of(each).isdisjoint((along, self.count)) for each in formulas)


def _is_narrow(row: Shape) -> bool:
    return guards.is_always_at_most(product(row), _NARROW_ROW)


def without_tests(values: Node) -> Node:
    """For an input that is only handed on. What is computed keeps its tests."""
    is_stored = isinstance(nodes.beneath_views(values), nodes.Input | nodes.Update)
    return masked(build.full(values.shape, False, BOOL), values) if is_stored else values
