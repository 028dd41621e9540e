"""The operators that AOTAutograd rewrites in terms of others, before we see its graphs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from inloco._torch.conversion import converter_for
from inloco._torch.foreach import foreach_decompositions

# Beyond those to core ATen: operators for which PyTorch's own decomposition serves us.
FURTHER: tuple[str, ...] = ("dist",)


def decompositions() -> dict[Any, Callable[..., Any]]:
    further = (
        get_decompositions([getattr(torch.ops.aten, name) for name in FURTHER]) | foreach_decompositions()
    )
    return {
        target: function
        for target, function in {**_core_aten_decompositions_post_autograd(), **further}.items()
        if converter_for(target) is None and not _draws(target)
    }


def resizes_ambiguously(graph: Any) -> bool:
    """Whether Dynamo's graph has a resize whose decomposition, which we cannot decline, may be wrong.

    Some of eager PyTorch's kernels ignore the factor where the size stays, or doubles with `nearest`.
    """
    interpolate = torch.nn.functional.interpolate
    for node in graph.find_nodes(op="call_function", target=interpolate):
        given = inspect.signature(interpolate).bind(*node.args, **node.kwargs).arguments
        if (factors := given.get("scale_factor")) is None or given.get("recompute_scale_factor"):
            continue
        before, after = (each.meta["example_value"].shape[2:] for each in (given["input"], node))
        factors = factors if isinstance(factors, list | tuple) else [factors] * len(before)
        wholes = (1, 2) if given.get("mode", "nearest").startswith("nearest") else (1,)
        for old, new, factor in zip(before, after, factors, strict=True):
            if any(factor != whole and new == whole * old for whole in wholes):
                return True
    return False


def _draws(target: Any) -> bool:
    """A decomposition would draw other values than eager PyTorch does."""
    is_attention = any(each.name == "dropout_p" for each in target._schema.arguments)
    return torch.Tag.nondeterministic_seeded in target.tags and not is_attention
