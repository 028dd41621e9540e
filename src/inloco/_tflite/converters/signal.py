"""The Fourier transform, and the parts of its results. A complex64 is carried as a uint64."""

from __future__ import annotations

from inloco._base import guards
from inloco._base.dtypes import FLOAT32, FLOAT64, UINT32, UINT64
from inloco._base.errors import ModelError
from inloco._base.symbolic import product
from inloco._graph import build
from inloco._models.arguments import Converter
from inloco._operators import fourier
from inloco._operators.arithmetic import sqrt
from inloco._operators.padding import pad
from inloco._operators.types import bitcast
from inloco._operators.views import swapaxes
from inloco._tflite.converters.layers import check_real
from inloco._tflite.converters.settings import fixed_integers
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _transformed(x: Tensor, length: int) -> Tensor:
    """Along the last axis before the parts, which is cut or padded to `length`."""
    x = pad(x, {x.ndim - 2: (0, length - guards.specialise(x.sizes[-2]))})
    if length == 1:
        return x if x.sizes[-1] == 2 else pad(x, {x.ndim - 1: (0, 1)})
    rows = Tensor(build.reshape(x.node, (product(x.sizes[:-2]), *x.sizes[-2:])))
    return Tensor(build.reshape(fourier.transform(rows).node, (*x.sizes[:-1], 2)))


def _real_transform(x: Tensor, fft_length: Tensor) -> Tensor:
    check_real(x)
    lengths = fixed_integers(fft_length)
    if x.ndim < 2 or len(lengths) != 2 or not all(1 <= each <= fourier.LENGTH_LIMIT for each in lengths):
        raise ModelError(f"it needs 2 axes or more, and two lengths from 1 to {fourier.LENGTH_LIMIT}")
    rows = _transformed(as_tensor(x, FLOAT64)[..., None], lengths[1])[..., : lengths[1] // 2 + 1, :]
    parts = as_tensor(swapaxes(_transformed(swapaxes(rows, -2, -3), lengths[0]), -2, -3), FLOAT32)
    bits = as_tensor(bitcast(parts, UINT32), UINT64)
    result: Tensor = bits[..., 0] | (bits[..., 1] << 32)
    return result


def _part(x: Tensor, shift: int) -> Tensor:
    if x.dtype != UINT64:
        raise ModelError(f"its input must be complex, not {x.dtype}")
    return bitcast(as_tensor(x >> shift, UINT32), FLOAT32)


def _magnitude(x: Tensor) -> Tensor:
    real, imaginary = (as_tensor(_part(x, shift), FLOAT64) for shift in (0, 32))
    return sqrt(real * real + imaginary * imaginary)


CONVERTERS: dict[str, Converter] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda x: _part(x, 32),
    "REAL": lambda x: _part(x, 0),
    "RFFT2D": _real_transform,
}
