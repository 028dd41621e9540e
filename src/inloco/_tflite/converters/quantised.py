"""Between a tensor's stored integers and the real numbers that they stand for."""

from __future__ import annotations

from typing import Any

import numpy as np

from inloco._base.dtypes import FLOAT32, INT32, DType
from inloco._base.errors import ModelError
from inloco._dispatch.descriptions import Quantization
from inloco._operators import quantisation
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor


def _parameters(quantization: Quantization) -> tuple[Any, Any]:
    with np.errstate(over="ignore"):
        scale, zero_point = np.array(quantization.scale, FLOAT32), np.array(quantization.zero_point, INT32)
    is_uniform = zero_point.min() == zero_point.max()
    return constant(scale), int(zero_point.min()) if is_uniform else constant(zero_point)


def real_values(x: Tensor, quantization: Quantization) -> Tensor:
    result: Tensor = quantisation.dequantize(x, *_parameters(quantization), quantization.axis or 0)
    return result


def stored_values(x: Tensor, quantization: Quantization, dtype: DType) -> Tensor:
    if not np.all(quantization.scale):
        raise ModelError("its output has a scale of 0")
    result: Tensor = quantisation.quantize(x, *_parameters(quantization), dtype, quantization.axis or 0)
    return result
