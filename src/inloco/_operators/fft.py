"""The functions of `numpy.fft`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._operators import fourier
from inloco._operators.complex_rules import as_written, in_precision
from inloco._operators.numpy_function import numpy_function
from inloco._operators.rearranging import roll
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_sequence, as_tensor, inexact_type, one_axis
from inloco._tracing.tensor import Tensor

# The power of the length by which a forward transform is divided. The inverse takes the rest.
_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _real_type(x: Tensor) -> dtypes.DType:
    return dtypes.part_type(inexact_type(x.dtype))


def _prepared(x: Tensor, n: Any, axis: Any, norm: Any, is_inverse: bool) -> tuple[Tensor, int, int]:
    """The scaled signal, the length and the axis. Scaling comes first, as it then fuses with the reading."""
    axis = one_axis(axis, x.ndim)
    length = guards.specialise(x.sizes[axis]) if n is None else as_int(n)
    if length < 1:
        raise ShapeError(f"a transform needs at least one point, not {length}")
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise ArgumentError(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    x, power = in_precision(x, dtypes.complex_like(_real_type(x))), abs(is_inverse - _NORMS[norm])
    return x.mapped(lambda part: part * math.pow(length, -power)) if power else x, length, axis


def _last_length(x: Tensor, n: Any, axis: Any) -> Any:
    return 2 * (guards.specialise(x.sizes[one_axis(axis, x.ndim)]) - 1) if n is None else n


def _one_sided(a: Tensor, n: Any, axis: Any, norm: Any, is_inverse: bool) -> Tensor:
    if isinstance(a, ComplexTensor):
        raise DTypeError(f"it takes a real signal, not one of {a.dtype}; use fft")
    x, length, axis = _prepared(a, n, axis, norm, is_inverse)
    return fourier.real_transform(x, length, axis, length // 2 + 1)


def _to_real(a: Tensor, n: Any, axis: Any, norm: Any, is_inverse: bool) -> Tensor:
    prepared = _prepared(a, _last_length(a, n, axis), axis, norm, is_inverse)
    return as_tensor(fourier.inverse_real_transform(*prepared), _real_type(a))


@numpy_function("fft.fft")
def fft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return fourier.transform(*_prepared(a, n, axis, norm, False))


@numpy_function("fft.ifft")
def ifft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return fourier.transform(*_prepared(a, n, axis, norm, True), is_inverse=True)


@numpy_function("fft.rfft")
def rfft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return _one_sided(a, n, axis, norm, False)


@numpy_function("fft.irfft")
def irfft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return _to_real(a, n, axis, norm, True)


@numpy_function("fft.hfft")
def hfft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return _to_real(a.conj(), n, axis, norm, False)


@numpy_function("fft.ihfft")
def ihfft(a: Tensor, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tensor:
    return _one_sided(a, n, axis, norm, True).conj()


def _steps(x: Tensor, s: Any, axes: Any) -> list[tuple[Any, int]]:
    """The length and the axis of each transform, from the last. An axis may come twice."""
    lengths = None if s is None else as_sequence(s)
    axes = range(-(x.ndim if lengths is None else len(lengths)), 0) if axes is None else as_sequence(axes)
    if lengths is not None and len(lengths) != len(axes):
        raise ShapeError(f"s has {len(lengths)} lengths for {len(axes)} axes")
    lengths = lengths or [-1] * (len(axes) - 1) + [None]
    steps = zip(lengths, (one_axis(axis, x.ndim) for axis in axes), strict=False)
    return [(x.shape[axis] if n is not None and as_int(n) == -1 else n, axis) for n, axis in steps][::-1]


def _register(name: str, each: Callable[..., Tensor], last: Callable[..., Tensor]) -> None:
    """The forms for two axes and for any number: `last` transforms the last, and `each` the others."""

    def over_axes(a: Tensor, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None) -> Tensor:
        steps = [(each if number else last, *step) for number, step in enumerate(_steps(a, s, axes))]
        if not steps and last is not each:
            raise ShapeError("it needs at least one axis")
        for function, n, axis in steps[::-1] if last is irfft else steps:
            a = function(a, n, axis, norm)
        return a

    def over_two(a: Tensor, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None) -> Tensor:
        return over_axes(a, s, axes, norm)

    numpy_function(f"fft.{name}n")(over_axes)
    numpy_function(f"fft.{name}2")(over_two)
    as_written(f"fft.{name} fft.{name}2 fft.{name}n")


_register("fft", fft, fft)
_register("ifft", ifft, ifft)
_register("rfft", fft, rfft)
_register("irfft", ifft, irfft)


def _shifted(x: Tensor, axes: Any, sign: int) -> Tensor:
    axes = [one_axis(axis, x.ndim) for axis in (range(x.ndim) if axes is None else as_sequence(axes))]
    return roll(x, [x.shape[axis] // 2 * sign for axis in axes], axes)


@numpy_function("fft.fftshift")
def fftshift(x: Tensor, axes: Any = None) -> Tensor:
    return _shifted(x, axes, 1)


@numpy_function("fft.ifftshift")
def ifftshift(x: Tensor, axes: Any = None) -> Tensor:
    return _shifted(x, axes, -1)


as_written("fft.hfft fft.ihfft fft.fftshift fft.ifftshift")
