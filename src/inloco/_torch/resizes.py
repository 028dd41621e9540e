"""`interpolate` as eager PyTorch's kernels compute it, where PyTorch's decomposition differs."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq
from torch.nn import functional

_SIGNATURE = inspect.signature(functional.interpolate)


def interpolate(*arguments: Any, **keywords: Any) -> Any:
    """PyTorch's linear one spreads a NaN along axes that keep their size, and makes a NaN of any Inf."""
    given = _SIGNATURE.bind(*arguments, **keywords).arguments
    # Of a linear one, only the shape, type and layout are used.
    theirs = functional.interpolate(*arguments, **keywords)
    x, mode = given["input"], "" if given.get("antialias") else given.get("mode", "")
    layout, aligns_corners = suggest_memory_format(theirs), bool(given.get("align_corners"))
    if mode == "bicubic" and theirs.requires_grad and guard_or_false(sym_eq(x.shape, theirs.shape)):
        # The result is `x` but for the NaNs that spread. Eager PyTorch copies the gradient, where none does.
        return (x + theirs.detach().where(theirs.isnan(), 0)).contiguous(memory_format=layout)
    if not mode.endswith("linear"):
        return theirs
    x = x.to(torch.promote_types(theirs.dtype, torch.float32))
    # The axes go in the order of the result's memory, so that no step transposes.
    channels, first = (1, 2) if layout == torch.contiguous_format else (-1, 1)
    steps = enumerate(zip(theirs.shape[2:], _factors(given, x.ndim - 2), strict=True), first)
    x = x.movedim(1, channels)
    for axis, (size, factor) in reversed(list(steps)):
        x = _blended(x, axis, size, factor, aligns_corners)
    return x.movedim(channels, 1).to(theirs.dtype).contiguous(memory_format=layout)


def _blended(x: Any, axis: int, new: Any, factor: Any, aligns_corners: bool) -> Any:
    old = x.shape[axis]
    if guard_or_false(new == old):
        # Both neighbours are the element itself.
        return x + x * 0
    places = torch.arange(new, device=x.device).to(x.dtype)
    if aligns_corners:
        places = places * ((old - 1) / torch.sym_max(new - 1, 1))
    else:
        places = ((places + 0.5) * (1 / factor if factor else old / new) - 0.5).clamp(min=0)
    before = places.long().clamp(max=old - 1)
    after = (before + 1).clamp(max=old - 1)
    weights = (places - before).clamp(max=1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return x.index_select(axis, before) * (1 - weights) + x.index_select(axis, after) * weights


def why_eager_resize(node: Any) -> str | None:
    """For a call in Dynamo's graph. None if `interpolate` gives eager PyTorch's result."""
    given = _SIGNATURE.bind(*node.args, **node.kwargs).arguments
    x, result = (each.meta["example_value"] for each in (given["input"], node))
    is_nearest = given.get("mode", "nearest").startswith("nearest")
    if not (is_nearest or x.is_floating_point() or given.get("antialias")):
        return "it interpolates between integers, which eager PyTorch does in fixed point"
    # Some of eager PyTorch's kernels ignore the factor where the size stays, or doubles with `nearest`.
    wholes = (1, 2) if is_nearest else (1,)
    for old, new, factor in zip(x.shape[2:], result.shape[2:], _factors(given, x.ndim - 2), strict=True):
        if factor is not None and any(factor != whole and new == whole * old for whole in wholes):
            return "it interpolates by a scale_factor that gives the size of a whole one; pass size instead"
    return None


def _factors(given: Mapping[str, Any], rank: int) -> list[Any]:
    """None for an axis whose sizes give its scale."""
    factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    return list(factors) if isinstance(factors, list | tuple) else [factors] * rank
