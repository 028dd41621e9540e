"""Decomposes the operators on lists of tensors, which optimisers use, so that their steps fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_AS_NAMED = ("add", "sub", "mul", "div", "neg", "abs", "sign", "sqrt", "rsqrt", "reciprocal", "pow", "lerp")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _AS_NAMED},
    **dict.fromkeys(("maximum", "clamp_min"), torch.clamp_min),
    **dict.fromkeys(("minimum", "clamp_max"), torch.clamp_max),
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "norm": torch.linalg.vector_norm,
    "copy": torch.ops.aten.copy,
    "zero": torch.zeros_like,
}


def _mapped(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    for name, function in _FUNCTIONS.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        for target in (getattr(packet, each) for each in packet.overloads()):
            # This one takes a tensor with a number for each member of the lists.
            is_packed = name.startswith("addc") and target._overloadname == "Tensor"
            if not (target._schema.is_mutable or is_packed):
                found[target] = partial(_mapped, function)
    return found
