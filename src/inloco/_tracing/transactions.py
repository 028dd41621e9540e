"""Keeping variables whole: one call at a time, and the old values back if that call fails."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base.dtypes import Array, is_float
from inloco._base.symbolic import Symbol, dot, evaluate
from inloco._devices import transfers
from inloco._devices.device import AnyArray, DeviceArray, on_host
from inloco._graph import nodes
from inloco._graph.interpreter import interpret, written_index
from inloco._tracing.calls import Call
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.readings import inputs_on_host
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable


class Locks:
    """Holds the variables among some values. All callers take locks in one order, so none waits in a ring."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.variables = [each for each in values if isinstance(each, Variable)]
        self._residences = [each._residence for each in self.variables]
        if len(self._residences) > 1:
            self._residences = sorted(set(self._residences), key=id)

    def __enter__(self) -> None:
        taken = []
        try:
            for residence in self._residences:
                residence.lock.acquire()
                taken.append(residence)
        except BaseException:
            for residence in taken:
                residence.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            for residence in self._residences:
                if residence.mirror is not None:
                    residence.keep_live()
        finally:
            for residence in self._residences:
                residence.lock.release()


class Undo:
    """Keeps the parts of variables that a call may write. It keeps nothing if the call cannot fail."""

    def __init__(
        self, call: Call, variables: Sequence[Variable], inputs: Sequence[AnyArray], outs: Sequence[AnyArray]
    ) -> None:
        self._inputs, self._sizes = inputs, call.sizes
        self._scatters: list[tuple[AnyArray, nodes.Update]] = []
        self._scattered: list[tuple[AnyArray, tuple[Array, ...], Any]] = []
        variables = variables if call.executable.checks else ()
        owned = {id(array) for array in (*inputs, *outs) for variable in variables if variable._is(array)}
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
        self._slices = [(part, _empty_like(part)) for part in parts]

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
            inputs = inputs_on_host(nodes.ancestors(update.operands[2:]), self._inputs)
            given = interpret(update.operands[2:], inputs, self._sizes)
            limits = [evaluate(limit, self._sizes) for limit in update.limits]
            # A kernel that meets a position out of range uses 0 in its place.
            positions = [
                np.where((-limit <= each) & (each < limit), each % limit, 0)
                for each, limit in zip(given, limits, strict=True)
            ]
            index = written_index(update, positions, self._sizes)
            saved = (
                OPERATORS["gather_array"](array, index) if isinstance(array, DeviceArray) else array[index]
            )
            self._scattered.append((array, index, saved))

    def restore(self) -> None:
        # All were saved before the first write, so the order does not matter.
        for part, saved in self._slices:
            if isinstance(part, DeviceArray):
                OPERATORS["copy"](saved, out=part)
            else:
                np.copyto(part, on_host(saved))
        for array, index, saved in self._scattered:
            if isinstance(array, DeviceArray):
                OPERATORS["scatter_array"](array, index, saved)
            else:
                array[index] = saved


def _empty_like(array: AnyArray) -> AnyArray:
    if isinstance(array, DeviceArray):
        return transfers.empty(array.memory.device, array.shape, array.dtype)
    return np.empty_like(array)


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


def _slice_of(array: AnyArray, update: nodes.Update, sizes: Mapping[Symbol, int]) -> AnyArray:
    shape = [evaluate(size, sizes) for size in update.operands[1].shape]
    offset = dot(update.index, array.strides)
    corner = {**sizes, **dict.fromkeys(map(nodes.axis, range(len(shape))), 0)}
    start = evaluate(offset, corner)
    strides = [evaluate(offset, corner | {nodes.axis(number): 1}) - start for number in range(len(shape))]
    if isinstance(array, DeviceArray):
        return array.showing(start, shape, strides)
    return np.ndarray(shape, array.dtype, array.reshape(-1).view(np.uint8), start, strides)
