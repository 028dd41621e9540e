"""Going through a model a node at a time, into its branches and loops, letting tensors go as they die."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from itertools import count
from operator import itemgetter
from typing import Generic, TypeVar

import numpy as np

from inloco._base.capacity import require
from inloco._base.dtypes import BOOL, INT64, Array, DType
from inloco._base.errors import ModelError, ShapeError
from inloco._graph.origin import originating_from
from inloco._models.arguments import checked_axis
from inloco._models.blocks import Block, Iteration, Node
from inloco._models.outline import Branches, Outline, Roles

Value = TypeVar("Value")


class Stepper(Generic[Value]):
    """A subclass says what it keeps of a tensor, and how it computes a node."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.iterations = 0

    def constant(self, name: str) -> Value:
        raise NotImplementedError

    def compute(self, node: Node, operands: Mapping[str, Value]) -> Mapping[str, Value]:
        raise NotImplementedError

    def read(self, node: Node, value: Value) -> Array:
        """The elements that steer a branch or a loop."""
        raise NotImplementedError

    def array(self, value: Value) -> Array:
        """For its shape and type only."""
        raise NotImplementedError

    def moved(self, function: Callable[..., Array], values: Sequence[Value]) -> Value:
        """What a function that only rearranges elements makes of the values."""
        raise NotImplementedError

    def crossing(self, node: Node, values: Sequence[Value]) -> list[Value]:
        """The values, as they enter or leave the node's subgraph."""
        raise NotImplementedError

    def given(self, node: Node, results: Mapping[str, Value]) -> Mapping[str, Value]:
        """Hears of the results of a branch or a loop."""
        return results

    def iterating(self) -> None:
        self.iterations += 1

    def walk(self, block: Block, inputs: Sequence[Value], outer: Mapping[str, Value]) -> list[Value]:
        own = dict(zip(block.inputs, inputs, strict=True))
        values: MutableMapping[str, Value] = ChainMap(own, outer)  # type: ignore[arg-type]

        def fetch(name: str) -> Value:
            return values[name] if name in values else self.constant(name)

        for number, node in enumerate(block.nodes):
            if node.outputs[0] not in self.outline.constants:
                own.update(self._step(node, {name: fetch(name) for name in node.reads}))
            for name in (*node.reads, *node.outputs):
                if block.last_reads.get(name, number) == number:
                    own.pop(name, None)
        return list(map(fetch, block.outputs))

    def _step(self, node: Node, operands: Mapping[str, Value]) -> Mapping[str, Value]:
        if not node.blocks:
            return self.compute(node, operands)
        with originating_from(node.origin):
            flow = self.outline.flow(node)
            if isinstance(flow, Branches):
                results = self._branch(node, flow, operands)
            elif (results := self._iterate(node, flow, operands)) is None:  # type: ignore[assignment]
                # The usual converter knows the shapes of what no iteration makes.
                return self.compute(node, operands)
        return self.given(
            node, {name: each for name, each in zip(node.outputs, results, strict=False) if name}
        )

    def _scalar(self, node: Node, value: Value, dtype: DType, noun: str) -> int:
        array = self.read(node, value)
        if array.dtype != dtype or array.size != 1:
            raise ModelError(f"its {noun} must be a single {dtype}, not {array.dtype} {array.shape}")
        return int(array.item())

    def _branch(self, node: Node, branches: Branches, operands: Mapping[str, Value]) -> list[Value]:
        if any(each.inputs or len(each.outputs) != len(node.outputs) for each in branches):
            raise ModelError(f"each branch must have no inputs and {len(node.outputs)} outputs")
        holds = self._scalar(node, operands[node.inputs[0]], BOOL, "condition")
        return self.crossing(node, self.walk(branches[not holds], [], operands))

    def _iterate(self, node: Node, loop: Iteration, operands: Mapping[str, Value]) -> list[Value] | None:
        """None if there are no iterations."""
        # A Loop may leave out its trip count and its condition.
        names = [*node.inputs, "", ""][: max(len(node.inputs), loop.has_count + loop.is_loop)]
        limit = None
        if loop.has_count and (name := names.pop(0)):
            limit = self._scalar(node, operands[name], INT64, "trip count")
        true = np.ones(loop.condition_shape, BOOL)
        given = [operands[name] if name else self.moved(true.copy, []) for name in names]
        given = self.crossing(node, given)
        states, sequences = given[: loop.states], list(map(self._along, given[loop.states :], loop.sequences))
        if lengths := {len(self.array(each)) for each in sequences}:
            if len(lengths) > 1:
                raise ShapeError(f"its scan inputs differ in length: {sorted(lengths)}")
            (limit,) = lengths
        rows: list[list[Value]] = []
        for step in count() if limit is None else range(limit):
            if loop.is_loop and not self._scalar(node, states[0], BOOL, "condition"):
                break
            self.iterating()
            inputs = [self.moved(np.full(loop.counter_shape, step, INT64).copy, [])] * loop.is_loop + states
            inputs += [self.moved(itemgetter((step, ...)), [each]) for each in sequences]
            results = self.crossing(node, self.walk(loop.body, inputs, operands))
            if loop.ignores_condition:
                results[0] = states[0]
            for old, new in zip(map(self.array, states), map(self.array, results), strict=False):
                if old.dtype != new.dtype:
                    raise ModelError(f"its body turns a value of type {old.dtype} into {new.dtype}")
            states = results[: loop.states]
            rows.append(results[loop.states :])
            require(3 * len(rows) * sum(self.array(each).nbytes for each in rows[-1]), "its scan outputs")
        if not rows:
            return None
        return [*states[loop.is_loop :], *map(self._stacked, zip(*rows, strict=True), loop.stacks)]

    def _along(self, sequence: Value, course: tuple[int, int]) -> Value:
        axis = checked_axis(course[0], self.array(sequence).ndim)
        return self.moved(lambda array: np.moveaxis(array, axis, 0)[:: course[1]], [sequence])

    def _stacked(self, rows: Sequence[Value], course: tuple[int, int]) -> Value:
        kinds = list(dict.fromkeys(f"{each.dtype} {each.shape}" for each in map(self.array, rows)))
        if len(kinds) > 1:
            raise ShapeError(f"a scan output is {kinds[0]} at first, and {kinds[1]} later")
        axis = checked_axis(course[0], self.array(rows[0]).ndim + 1)
        return self.moved(lambda *arrays: np.stack(arrays[:: course[1]], axis), rows)


def rounded_names(node: Node, roles: Roles) -> frozenset[str]:
    """The node's operands and results that take the 16-bit type, if they are float32."""
    pairs = zip((*node.inputs, *node.outputs), (*roles.inputs, *roles.outputs), strict=True)
    return frozenset(name for name, is_rounded in pairs if name and is_rounded)
