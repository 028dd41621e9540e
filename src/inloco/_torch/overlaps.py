"""Writes to inputs that AOTAutograd's functional graphs get wrong.

Those graphs have the inputs overlap as in the first call, and no guard tells if a later call differs. And an
input's new version lacks the memory around it, which `as_strided` may read.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    PlainAOTInput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from inloco._torch.eager import eager_graph
from inloco._torch.nodes import is_write_back

_OVERLAP = "it writes an input that may overlap another"


class WrittenInputs:
    """Those of Dynamo's graph, by their positions."""

    def __init__(self, module: Any, is_checked: bool) -> None:
        self._module, self._is_checked = module, is_checked
        self._eager: Callable[..., Any] | None = None
        fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        self._tensors = [at for at, each in enumerate(fakes) if _has_storage(each)]
        self._written: set[int] = set()
        # Why no call may run the compiled graph.
        self._fault: str | None = None

    def learn(self, graph: Any) -> None:
        """From the forward graph that AOTAutograd has made."""
        (output,) = graph.find_nodes(op="output")
        roles = [node.args[0].meta.get("desc") for node in graph.nodes if is_write_back(node)]
        results = output.meta.get("desc", ())
        roles += [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
        self._written = {each.idx for each in roles if isinstance(each, PlainAOTInput)} & {*self._tensors}
        if any(isinstance(each, SyntheticBaseAOTInput | ViewBaseAOTInput) for each in roles):
            self._fault = _OVERLAP
        elif self._written and any("as_strided" in str(node.target) for node in self._module.graph.nodes):
            self._fault = "it writes an input and uses as_strided"

    def guarded(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """With eager PyTorch for the calls in which it would be wrong."""

        def call(*arguments: Any) -> Any:
            reason = self._fault or (self._may_overlap(arguments) and _OVERLAP)
            return self._run_eagerly(arguments, reason) if reason else compiled(*arguments)

        return call if self._written or self._fault else compiled

    def _run_eagerly(self, arguments: Sequence[Any], reason: str) -> Any:
        self._eager = self._eager or eager_graph(self._module, reason, self._is_checked)
        return self._eager(*arguments)

    def _may_overlap(self, arguments: Sequence[Any]) -> bool:
        # Two storages may share memory too, as those made from slices of one NumPy array do.
        storages = ((arguments[at].untyped_storage(), at) for at in self._tensors)
        groups: list[list[int]] = []
        end = 0
        for start, size, at in sorted((each.data_ptr(), each.nbytes(), at) for each, at in storages):
            if start >= end:
                groups.append([])
            groups[-1].append(at)
            end = max(end, start + size)
        shared = (each for each in groups if len(each) > 1 and not self._written.isdisjoint(each))
        return not all(_are_apart([arguments[at] for at in each]) for each in shared)


def _has_storage(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not is_traceable_wrapper_subclass(value)
    return is_plain and value.layout == torch.strided and not value.is_nested


def _are_apart(tensors: Sequence[Any]) -> bool:
    """Whether AOTAutograd too can tell that no two overlap."""
    return all(
        one.is_contiguous() and other.is_contiguous() and one.data_ptr() + one.nbytes <= other.data_ptr()
        for one, other in pairwise(sorted(tensors, key=torch.Tensor.data_ptr))
    )
