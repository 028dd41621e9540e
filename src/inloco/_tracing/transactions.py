"""Keeping variables whole: one call at a time, and the old values back if that call fails."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Symbol, dot, evaluate
from inloco._graph import nodes
from inloco._tracing.calls import Call
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable


class Locks:
    """Holds the variables among some values. All callers take locks in one order, so none waits in a ring."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.variables = sorted({each for each in values if type(each) is Variable}, key=id)

    def __enter__(self) -> None:
        taken = []
        try:
            for variable in self.variables:
                variable._lock.acquire()
                taken.append(variable)
        except BaseException:
            for variable in taken:
                variable._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        for variable in self.variables:
            variable._lock.release()


class Undo:
    """Room for the parts of variables that a call may write. It is empty if the call cannot fail."""

    def __init__(
        self, call: Call, variables: Sequence[Variable], inputs: Sequence[Array], outs: Sequence[Array]
    ) -> None:
        parts: list[Array] = []
        if call.executable.checks:
            owned = {id(variable._array) for variable in variables}
            parts += [array for array in outs if id(array) in owned]
            for position in call.traced.mutated:
                if id(inputs[position]) in owned:
                    parts += _written_parts(call.traced, position, inputs[position], call.sizes)
        self._pairs = [(part, np.empty_like(part)) for part in parts]

    def save(self) -> None:
        for part, saved in self._pairs:
            np.copyto(saved, part)

    def restore(self) -> None:
        # All were saved before the first write, so the order does not matter.
        for part, saved in self._pairs:
            np.copyto(part, saved)


def _written_parts(traced: Traced, position: int, array: Array, sizes: Mapping[Symbol, int]) -> list[Array]:
    graph = traced.graph
    versions: set[nodes.Node] = {graph.inputs[position]}
    parts = []
    for node in graph.nodes:
        if isinstance(node, nodes.Update) and node.operands[0] in versions:
            versions.add(node)
            shape = [evaluate(size, sizes) for size in node.operands[1].shape]
            offset = dot(node.index, array.strides)
            corner = {**sizes, **dict.fromkeys(map(nodes.axis, range(len(shape))), 0)}
            start = evaluate(offset, corner)
            strides = [
                evaluate(offset, corner | {nodes.axis(number): 1}) - start for number in range(len(shape))
            ]
            parts.append(np.ndarray(shape, array.dtype, array.reshape(-1).view(np.uint8), start, strides))
    last = graph.outputs[len(graph.outputs) - len(traced.mutated) + traced.mutated.index(position)]
    return parts if last in versions else [array]
