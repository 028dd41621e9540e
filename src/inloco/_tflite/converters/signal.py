"""The Fourier transform, and the parts of its results. A complex64 is carried as a uint64."""

from __future__ import annotations

from inloco._base.dtypes import COMPLEX64, FLOAT32, FLOAT64, UINT32, UINT64
from inloco._base.errors import ModelError
from inloco._models.arguments import Converter
from inloco._operators import fourier
from inloco._operators.types import bitcast
from inloco._tflite.converters.layers import check_real
from inloco._tflite.converters.settings import fixed_integers
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _real_transform(x: Tensor, fft_length: Tensor) -> Tensor:
    check_real(x)
    lengths = fixed_integers(fft_length)
    if x.ndim < 2 or len(lengths) != 2 or not all(1 <= each <= fourier.LENGTH_LIMIT for each in lengths):
        raise ModelError(f"it needs 2 axes or more, and two lengths from 1 to {fourier.LENGTH_LIMIT}")
    rows = fourier.real_transform(as_tensor(x, FLOAT64), lengths[1], x.ndim - 1, lengths[1] // 2 + 1)
    parts = as_tensor(fourier.transform(rows, lengths[0], x.ndim - 2), COMPLEX64).parts
    real, imaginary = (as_tensor(bitcast(each, UINT32), UINT64) for each in parts)
    return real | (imaginary << 32)


def _part(x: Tensor, shift: int) -> Tensor:
    if x.dtype != UINT64:
        raise ModelError(f"its input must be complex, not {x.dtype}")
    return bitcast(as_tensor(x >> shift, UINT32), FLOAT32)


def _magnitude(x: Tensor) -> Tensor:
    return abs(ComplexTensor(_part(x, 0), _part(x, 32)))


CONVERTERS: dict[str, Converter] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda x: _part(x, 32),
    "REAL": lambda x: _part(x, 0),
    "RFFT2D": _real_transform,
}
