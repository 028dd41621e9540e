"""Keeping variables whole: one call at a time, and the old values back if that call fails."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base.dtypes import Array, is_float
from inloco._base.symbolic import Symbol, dot, evaluate
from inloco._graph import nodes
from inloco._graph.interpreter import interpret, written_index
from inloco._tracing.calls import Call
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable


class Locks:
    """Holds the variables among some values. All callers take locks in one order, so none waits in a ring."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.variables = [each for each in values if isinstance(each, Variable)]
        self._guards = sorted({each._guard for each in self.variables}, key=id)

    def __enter__(self) -> None:
        taken = []
        try:
            for guard in self._guards:
                guard.lock.acquire()
                taken.append(guard)
        except BaseException:
            for guard in taken:
                guard.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.lock.release()


class Undo:
    """Keeps the parts of variables that a call may write. It keeps nothing if the call cannot fail."""

    def __init__(
        self, call: Call, variables: Sequence[Variable], inputs: Sequence[Array], outs: Sequence[Array]
    ) -> None:
        self._inputs, self._sizes = inputs, call.sizes
        self._scatters: list[tuple[Array, nodes.Update]] = []
        self._scattered: list[tuple[Array, tuple[Array, ...], Array]] = []
        owned = {id(variable._array) for variable in variables} if call.executable.checks else set()
        parts = [array for array in outs if id(array) in owned]
        for position in call.traced.mutated:
            array = inputs[position]
            if id(array) not in owned:
                continue
            updates = _updates(call.traced, position)
            if (
                updates is None
                or not array.flags.c_contiguous
                or not all(self._can_foresee(update) for update in updates)
            ):
                parts.append(array)
            else:
                parts += [_slice_of(array, update, call.sizes) for update in updates if not update.limits]
                self._scatters += [(array, update) for update in updates if update.limits]
        self._slices = [(part, np.empty_like(part)) for part in parts]

    def _can_foresee(self, update: nodes.Update) -> bool:
        """Whether its positions follow from the call's arrays by plain integer arithmetic."""
        return all(
            not is_float(node.dtype)
            and isinstance(node, nodes.Map | nodes.View | nodes.Constant | nodes.Formula | nodes.Input)
            and getattr(node, "position", 0) < len(self._inputs)
            for node in nodes.ancestors(update.operands[2:])
        )

    def save(self) -> None:
        for part, saved in self._slices:
            OPERATORS["copy"](part, out=saved)
        self._scattered.clear()
        for array, update in self._scatters:
            given = interpret(update.operands[2:], self._inputs, self._sizes)
            limits = [evaluate(limit, self._sizes) for limit in update.limits]
            # A kernel that meets a position out of range uses 0 in its place.
            positions = [
                np.where((-limit <= each) & (each < limit), each % limit, 0)
                for each, limit in zip(given, limits, strict=True)
            ]
            index = written_index(update, positions, self._sizes)
            self._scattered.append((array, index, array[index]))

    def restore(self) -> None:
        # All were saved before the first write, so the order does not matter.
        for part, saved in self._slices:
            np.copyto(part, saved)
        for array, index, saved in self._scattered:
            array[index] = saved


def _updates(traced: Traced, position: int) -> list[nodes.Update] | None:
    """All that may write to an input; None if it is replaced as a whole."""
    graph = traced.graph
    versions: set[nodes.Node] = {graph.inputs[position]}
    updates = []
    for node in graph.nodes:
        if isinstance(node, nodes.Update) and node.operands[0] in versions:
            versions.add(node)
            updates.append(node)
    last = graph.outputs[len(graph.outputs) - len(traced.mutated) + traced.mutated.index(position)]
    return updates if last in versions else None


def _slice_of(array: Array, update: nodes.Update, sizes: Mapping[Symbol, int]) -> Array:
    shape = [evaluate(size, sizes) for size in update.operands[1].shape]
    offset = dot(update.index, array.strides)
    corner = {**sizes, **dict.fromkeys(map(nodes.axis, range(len(shape))), 0)}
    start = evaluate(offset, corner)
    strides = [evaluate(offset, corner | {nodes.axis(number): 1}) - start for number in range(len(shape))]
    return np.ndarray(shape, array.dtype, array.reshape(-1).view(np.uint8), start, strides)
