"""The operators that AOTAutograd rewrites in terms of others, before we see its graphs."""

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


def _draws(target: Any) -> bool:
    """A decomposition would draw other values than eager PyTorch does."""
    is_attention = any(each.name == "dropout_p" for each in target._schema.arguments)
    return torch.Tag.nondeterministic_seeded in target.tags and not is_attention
