"""What `torch.compile(backend="inloco")` calls for each graph that Dynamo captures."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd

from inloco._torch.decompositions import decompositions
from inloco._torch.graphs import CompiledGraph
from inloco._tracing.options import Options


def compile_graph(module: Any, examples: Sequence[Any], options: Any = None) -> Any:
    settings = Options.of(options or {})

    def compiler(title: str) -> Callable[..., CompiledGraph]:
        return lambda graph, _: CompiledGraph(graph, title, settings)

    return aot_autograd(
        fw_compiler=compiler("the forward graph"),
        bw_compiler=compiler("the backward graph"),
        inference_compiler=compiler("the inference graph"),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)
