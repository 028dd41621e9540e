"""Operators that ONNX withdrew with opset 10. Older models have them, and ONNX Runtime runs them."""

from collections.abc import Sequence

import numpy as np

from inloco._base import guards
from inloco._base.errors import ModelError, ShapeError
from inloco._models.arguments import Converter
from inloco._onnx.converters import moving
from inloco._operators import activations, functions, indexing
from inloco._operators.windows import per_channel
from inloco._tracing.operands import as_tensor, constant, widened
from inloco._tracing.tensor import Tensor


def _check_image(x: Tensor) -> None:
    if x.ndim != 4:
        raise ModelError(f"it needs 4 axes, not {x.ndim}")


def _scale_image(x: Tensor, *, scale: float, bias: Sequence[float] = ()) -> Tensor:
    _check_image(x)
    result = widened(x) * scale
    if bias:
        result = result + per_channel("bias", constant(np.array(bias, result.dtype)), x.sizes[1], x.ndim)
    return as_tensor(result, x.dtype)


def _crop(x: Tensor, *, border: Sequence[int] = (), scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width to keep. It takes the place of the bottom and right borders."""
    _check_image(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError(f"it cannot have border {tuple(border)} and scale {tuple(scale)}")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        stop = before + scale[axis - 2] if scale else x.sizes[axis] - after
        if guards.is_less(stop, before) or guards.is_less(x.sizes[axis], stop):
            raise ShapeError(f"its crop does not fit shape {guards.spell(x.sizes)}")
        x = indexing.range_along(x, axis, before, stop)
    return x


CONVERTERS: dict[str, Converter] = {
    "Affine": lambda x, alpha, beta: as_tensor(widened(x) * alpha + beta, x.dtype),
    "Crop": _crop,
    "DynamicSlice": moving.CONVERTERS["Slice"],
    "ImageScaler": _scale_image,
    "ParametricSoftplus": lambda x, alpha, beta: as_tensor(
        activations.softplus(widened(x) * beta) * alpha, x.dtype
    ),
    "Scale": lambda x, scale: as_tensor(widened(x) * scale, x.dtype),
    "ScaledTanh": lambda x, alpha, beta: as_tensor(functions.tanh(widened(x) * beta) * alpha, x.dtype),
}
