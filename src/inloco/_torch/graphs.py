"""Runs one of AOTAutograd's graphs, step by step."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

from inloco._torch.aliases import view_inputs
from inloco._torch.blame import Failure
from inloco._torch.checked_eager import CheckedEagerStep, computes
from inloco._torch.checked_parts import CheckedPart, snapshot
from inloco._torch.draws import hoist_draws
from inloco._torch.eager import EagerStep
from inloco._torch.nodes import is_number, is_write_back
from inloco._torch.origins import Input, Origins
from inloco._torch.partition import Part, partition
from inloco._torch.parts import CompiledPart, Settings
from inloco._torch.symbols import NumberStep, Source, hoist_sizes, sources_for
from inloco._torch.walk import Declined
from inloco._tracing.options import Options


class Steps:
    """Computes the `wanted` values from the `given` ones. `declined` says why converters left some nodes."""

    def __init__(
        self,
        nodes: Sequence[Any],
        given: Sequence[Any],
        wanted: Sequence[Any],
        settings: Settings,
        declined: Mapping[Any, str],
    ) -> None:
        self.reads, self._wanted, self._settings = given, wanted, settings
        self._writes = list(filter(is_write_back, nodes))
        self.steps: list[Any] = []
        available = list(given)
        for step in partition(nodes, given, wanted, declined):
            if isinstance(step, Part):
                self.steps.append(_part_step(step, sources_for(step, available), settings))
                available += step.outputs
            else:
                # A part that has been split has no nodes for the numbers that it worked out itself.
                lacking = [each for each in filter(is_number, step.all_input_nodes) if each not in available]
                self.steps += [NumberStep(each, step, available) for each in lacking]
                self.steps.append(_eager_step(step, declined.get(step), settings))
                available.append(step)
        # For each step, the values that it is the last to read. Those of the last step go with the call.
        self._spent: list[list[Any]] = []
        kept = set(wanted)
        for step in reversed(self.steps):
            self._spent.insert(0, list(set(step.reads) - kept) if self._spent else [])
            kept.update(step.reads)

    def __call__(self, values: dict[Any, Any]) -> None:
        """It runs on a copy of `values`, as one step of others: it computes some of their views anew."""
        own = {node: values[node] for node in self.reads}
        try:
            self.run(own)
        finally:
            values.update((node, own[node]) for node in self._wanted if node in own)

    def run(self, values: dict[Any, Any]) -> None:
        for number, spent in enumerate(self._spent):
            try:
                self._run_step(number, values)
            except Failure as failure:
                raise self._earliest(failure, number, values) from None
            for node in spent:
                del values[node]

    def _run_step(self, number: int, values: dict[Any, Any]) -> None:
        step = self.steps[number]
        try:
            step(values)
        except Declined as error:
            # Only the trace can tell, and nothing of the part has run by then.
            smaller = Steps(step.part.nodes, step.reads, step.part.outputs, self._settings, error.reasons)
            self.steps[number] = smaller
            smaller(values)

    def _earliest(self, failure: Failure, failed: int, values: dict[Any, Any]) -> Failure:
        """Steps are not in program order, so those after the `failed` one may have an earlier operator."""
        # Nothing comes before an input, and a GPU hands back no results of a failed run.
        if failure.position < 0 or self._settings.options.device not in (None, "cpu"):
            return failure
        restore = snapshot(self._writes, values)
        for number, step in list(enumerate(self.steps))[failed + 1 :]:
            if isinstance(step, CheckedEagerStep) and step.position > failure.position:
                continue
            # Neither what the NaN brings about, nor the lack of a skipped step, may hide the report.
            with suppress(Exception):
                try:
                    self._run_step(number, values)
                except Failure as other:
                    failure = min(failure, other, key=attrgetter("position"))
        restore()
        return failure


def _part_step(part: Part, sources: Mapping[Any, Source], settings: Settings) -> Any:
    if settings.options.check_numerics:
        return CheckedPart(part, sources, settings)
    origins = {node: settings.origins.operators[node].origin for node in part.nodes}
    return CompiledPart(part, sources, settings, origins)


def _eager_step(node: Any, reason: str | None, settings: Settings) -> Any:
    step = EagerStep(node, reason)
    is_checked = settings.options.check_numerics and computes(node)
    return CheckedEagerStep(step, settings.origins) if is_checked else step


class CompiledGraph:
    def __init__(self, module: Any, title: str, options: Options, inputs: Sequence[Input] | None) -> None:
        # AOTAutograd then passes a list, which we empty so that each saved tensor goes after its last use.
        self._boxed_call = True
        self._title, self._options, graph = title, options, module.graph
        view_inputs(graph)
        hoist_sizes(graph)
        hoist_draws(graph)
        self._origins = Origins(graph, inputs, options.checking)
        self._placeholders = graph.find_nodes(op="placeholder")
        self._attributes = {node: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        self._nodes = [node for node in graph.nodes if node.op == "call_function"]
        (self._output,) = graph.find_nodes(op="output")
        self._results = [(isinstance(each, torch.fx.Node), each) for each in self._output.args[0]]
        self._steps: Steps | None = None

    def __call__(self, arguments: list[Any]) -> list[Any]:
        steps = self.steps_for(arguments)
        values = dict(zip(self._placeholders, arguments, strict=True))
        values.update(self._attributes)
        arguments.clear()
        try:
            steps.run(values)
        except Failure as failure:
            error = failure.error
        else:
            return [values[each] if is_node else each for is_node, each in self._results]
        # Raised in the handler, it would have its own carrier as context: a cycle that Dask cannot pickle.
        raise error from None

    def steps_for(self, arguments: Sequence[Any]) -> Steps:
        self._steps = self._steps or self._new_steps(())
        return self._steps

    def _new_steps(self, frozen: Collection[Any]) -> Steps:
        # A tensor that the user's code writes out is copied before any use. Others may be the user's own.
        copy = torch.ops.aten.lift_fresh_copy.default
        literals = (node for node in self._attributes if all(each.target is copy for each in node.users))
        settings = Settings(self._title, self._options, {*frozen, *literals}, self._origins)
        given = [*self._placeholders, *self._attributes]
        return Steps(self._nodes, given, self._output.all_input_nodes, settings, {})
