"""Calls in Dynamo's graph that PyTorch gets wrong before it consults our table of decompositions."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from inloco._torch import resizes
from inloco._torch.nodes import example_tensors

_POWERS = (operator.pow, operator.ipow, torch.pow, "pow", "pow_")


def _hardshrink(*arguments: Any, **keywords: Any) -> Any:
    """No gradient passes at a NaN."""
    result = torch.hardshrink(*arguments, **keywords)
    return torch.where(result.isnan(), result.detach(), result) if result.requires_grad else result


def _bernoulli_(x: Any, *arguments: Any, **keywords: Any) -> Any:
    """Traced as it is, it would make `x` contiguous."""
    return x.copy_(torch.empty_like(x).bernoulli_(*arguments, **keywords))


# A method's target is its name.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.interpolate: resizes.interpolate,
    functional.hardshrink: _hardshrink,
    "hardshrink": _hardshrink,
    "bernoulli_": _bernoulli_,
}


def replace_calls(module: Any) -> None:
    for node in _calls(module):
        if node.target in REPLACEMENTS:
            node.op, node.target = "call_function", REPLACEMENTS[node.target]
            node.graph.owning_module.recompile()


def why_eager_graph(module: Any) -> str | None:
    """None unless it has a call for which there is no replacement."""
    for node in _calls(module):
        if node.target is functional.interpolate and (reason := resizes.why_eager_resize(node)):
            return reason
        if node.target in _POWERS and all(map(_is_boolean, (*node.args, *node.kwargs.values()))):
            return "it raises a boolean to a boolean power, which PyTorch traces as an integer"
    return None


def _calls(module: Any) -> Iterator[Any]:
    """Also those in inner graphs, such as a checkpoint's."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            yield from (node for node in each.graph.nodes if node.op in ("call_function", "call_method"))


def _is_boolean(operand: Any) -> bool:
    if isinstance(operand, torch.fx.Node):
        return any(each.dtype == torch.bool for each in example_tensors(operand, "example_value"))
    return isinstance(operand, bool)
