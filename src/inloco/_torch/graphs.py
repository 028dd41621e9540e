"""Runs one of AOTAutograd's graphs, step by step."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from inloco._torch.eager import EagerStep
from inloco._torch.partition import Part, partition
from inloco._torch.parts import CompiledPart
from inloco._torch.symbols import sources_for
from inloco._torch.walk import Declined
from inloco._tracing.options import Options


class Steps:
    """Computes the `wanted` values from the `given` ones. `declined` says why converters left some nodes."""

    def __init__(
        self,
        nodes: Sequence[Any],
        given: Sequence[Any],
        wanted: Sequence[Any],
        title: str,
        options: Options,
        declined: Mapping[Any, str],
    ) -> None:
        self._title, self._options = title, options
        self.steps: list[Any] = []
        self.reads, available = given, list(given)
        for step in partition(nodes, wanted, declined):
            if isinstance(step, Part):
                self.steps.append(CompiledPart(step, sources_for(step, available), title, options))
                available += step.outputs
            else:
                self.steps.append(EagerStep(step, options, declined.get(step)))
                available.append(step)
        # For each step, the values that it is the last to read.
        self._spent: list[list[Any]] = []
        kept = set(wanted)
        for step in reversed(self.steps):
            self._spent.insert(0, list(set(step.reads) - kept))
            kept.update(step.reads)

    def __call__(self, values: dict[Any, Any]) -> None:
        for number, (step, spent) in enumerate(zip(self.steps, self._spent, strict=True)):
            try:
                step(values)
            except Declined as error:
                part = step.part
                wanted = [*part.outputs, *step.reads]
                self.steps[number] = Steps(
                    part.nodes, step.reads, wanted, self._title, self._options, error.reasons
                )
                self.steps[number](values)
            for node in spent:
                del values[node]


class CompiledGraph:
    def __init__(self, module: Any, title: str, options: Options) -> None:
        # AOTAutograd then passes a list, which we empty so that each saved tensor goes after its last use.
        self._boxed_call = True
        graph = module.graph
        self._placeholders = graph.find_nodes(op="placeholder")
        self._constants = {node: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        (output,) = graph.find_nodes(op="output")
        self._results = output.args[0]
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        given = [*self._placeholders, *self._constants]
        self._steps = Steps(nodes, given, output.all_input_nodes, title, options, {})

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._placeholders, arguments, strict=True)) | self._constants
        arguments.clear()
        self._steps(values)
        return [values[each] if isinstance(each, torch.fx.Node) else each for each in self._results]
