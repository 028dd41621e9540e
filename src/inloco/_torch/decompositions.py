"""The operators that AOTAutograd rewrites in terms of others, before we see its graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from inloco._torch.conversion import converter_for
from inloco._torch.foreach import foreach_decompositions

# Beyond those to core ATen: operators for which PyTorch's own decomposition serves us.
FURTHER: tuple[str, ...] = ("dist",)
_RANGES = (torch.ops.aten.linspace, torch.ops.aten.logspace)


def decompositions() -> dict[Any, Callable[..., Any]]:
    further = (
        get_decompositions([getattr(torch.ops.aten, name) for name in FURTHER]) | foreach_decompositions()
    )
    return {
        target: partial(_for_floats, function) if target.overloadpacket in _RANGES else function
        for target, function in {**_core_aten_decompositions_post_autograd(), **further}.items()
        if converter_for(target) is None and not _draws(target)
    }


def _for_floats(decomposition: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Eager PyTorch makes the integers: it truncates the ends first, and steps in float64."""
    dtype = keywords.get("dtype")
    return (
        decomposition(*arguments, **keywords) if dtype is None or dtype.is_floating_point else NotImplemented
    )


def _draws(target: Any) -> bool:
    """A decomposition would draw other values than eager PyTorch does."""
    is_attention = any(each.name == "dropout_p" for each in target._schema.arguments)
    return torch.Tag.nondeterministic_seeded in target.tags and not is_attention
