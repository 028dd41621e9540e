"""What `torch.compile(backend="inloco")` calls for each graph that Dynamo captures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config as inductor_config

from inloco._base.errors import ArgumentError
from inloco._base.threads import THREAD_LIMIT
from inloco._torch.calls import replace_calls, why_eager_graph
from inloco._torch.decompositions import decompositions
from inloco._torch.eager import eager_graph
from inloco._torch.freezing import FrozenGraph
from inloco._torch.graphs import CompiledGraph
from inloco._torch.nodes import example_tensors
from inloco._torch.origins import inputs_of
from inloco._torch.overlaps import WrittenInputs
from inloco._torch.saved import split_joint_graph
from inloco._tracing.options import Options


def compile_graph(module: Any, examples: Sequence[Any], options: Any = None, mode: str | None = None) -> Any:
    if mode is not None:
        raise ArgumentError(f"inloco has no modes, such as {mode!r}; it takes options=")
    settings, freezes = _settings({} if options is None else options)
    if not settings.check_numerics and (devices := _devices(module)) and "cpu" not in devices:
        return eager_graph(module, f"tensors on {min(devices)} are not supported", False)
    if reason := why_eager_graph(module):
        return eager_graph(module, reason, bool(settings.check_numerics))
    replace_calls(module)

    inputs, written = inputs_of(module), WrittenInputs(module, bool(settings.check_numerics))

    def forward(title: str, forward_module: Any, _: Any) -> CompiledGraph:
        written.learn(forward_module.graph)
        return (FrozenGraph if freezes else CompiledGraph)(forward_module, title, settings, inputs)

    backend = aot_autograd(
        fw_compiler=_refuse_training if freezes else partial(forward, "the forward graph"),
        bw_compiler=lambda backward, _: CompiledGraph(backward, "the backward graph", settings, None),
        inference_compiler=partial(forward, "the inference graph"),
        partition_fn=split_joint_graph,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # Otherwise AOTAutograd drops a draw that nothing reads, and the later ones differ from eager PyTorch's.
    with inductor_config.patch(fallback_random=True):
        return written.guarded(backend(module, examples))


def _settings(options: Any) -> tuple[Options, bool]:
    """Those of `jit`, and `freeze`."""
    if not isinstance(options, Mapping):
        raise ArgumentError(f"options must be a dict, not a {type(options).__name__}")
    keywords: Any = dict(options)
    if not isinstance(freezes := keywords.pop("freeze", False), bool):
        raise ArgumentError(f"freeze must be True or False, not {freezes!r}")
    settings = Options.of(keywords, others=["freeze"])
    # Dynamo compiles again when PyTorch's number of threads changes.
    return replace(settings, threads=settings.threads or min(torch.get_num_threads(), THREAD_LIMIT)), freezes


def _devices(module: Any) -> set[str]:
    """Where the tensors of Dynamo's graph lie, but for those without axes, which any device takes."""
    tensors = (each for node in module.graph.nodes for each in example_tensors(node, "example_value"))
    return {each.device.type for each in tensors if each.ndim or each.device.type != "cpu"}


def _refuse_training(*_: Any) -> None:
    raise ArgumentError(
        "freeze is for inference, but this call needs gradients; "
        "make it under torch.no_grad() or torch.inference_mode()"
    )
