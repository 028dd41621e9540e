"""A PyTorch module's inference or training step: eager, or under the backend that the options name."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, nn

from benchmarks.libraries import Forms, Task
from benchmarks.published.modules import MODELS


class _Gradients:
    """They are joined only for the comparison, which is not timed."""

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._tensors = tensors

    def __array__(self, dtype: Any = None, copy: Any = None) -> ndarray:
        return torch.cat([each.flatten() for each in self._tensors if each is not None]).numpy()


def _compiled(module: nn.Module, backend: str | None, options: dict[str, Any], inputs: Any) -> Any:
    compiled = partial(torch.compile, module, dynamic=False, fullgraph=True)
    if backend == "inloco":
        # A checkout that is not installed has no entry point.
        from inloco._torch.backend import compile_graph

        return compiled(backend=compile_graph, options=options)
    if backend is None or not options.get("freeze"):
        return module if backend is None else compiled(backend=backend)
    from torch._inductor import config

    # Dynamo reads this setting too, while it traces.
    with config.patch(freezing=True):
        frozen = compiled(backend=backend, options={"freezing": True})
        frozen(*inputs)
    return frozen


@cache
def _step(name: str, batch: int, size: int, trains: bool, backend: str | None = None, **options: Any) -> Any:
    """Its first call compiles. It is kept, so that the call which is timed as the first is the only such."""
    torch.manual_seed(0)
    module, inputs = MODELS[name].module().train(trains), MODELS[name].inputs(batch, size)
    # Inductor draws other values, whose results could not be compared.
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    function, parameters = cache(partial(_compiled, module, backend, options, inputs)), [*module.parameters()]
    finds_anomalies = backend is None and options.get("check_numerics")

    @cache
    def incoming(shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def train() -> _Gradients:
        with torch.autograd.set_detect_anomaly(True) if finds_anomalies else nullcontext():
            result = function()(*inputs)
            return _Gradients(
                torch.autograd.grad(result, parameters, incoming(result.shape), allow_unused=True)
            )

    without_gradients: Callable[[], Any] = torch.no_grad if backend else torch.inference_mode
    return train if trains else without_gradients()(lambda: function()(*inputs))


def forms(task: Task) -> Forms:
    return {"step": _step(*task.arguments, **task.options)}
