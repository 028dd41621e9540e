"""Fourier transforms and mel filters. The windows run as their function bodies."""

from inloco._base import guards
from inloco._base.dtypes import FLOAT64
from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer
from inloco._graph import build, nodes
from inloco._models.arguments import Converter, checked_axis, one_integer, scalar
from inloco._onnx.tensors import element_type
from inloco._operators import fourier
from inloco._operators.arithmetic import floor_divide, maximum
from inloco._operators.formulas import formula
from inloco._operators.functions import expm1, log1p
from inloco._operators.logic import where
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _positive(value: Integer, name: str) -> Integer:
    if guards.is_less(value, 1):
        raise ShapeError(f"{name} must be positive, not {guards.example(value)}")
    return value


def _fixed_length(value: Integer) -> int:
    length = guards.specialise(_positive(value, "the length of a transform"))
    if length > fourier.LENGTH_LIMIT:
        raise UnsupportedError(f"a transform of length {length} is above the limit of {fourier.LENGTH_LIMIT}")
    return length


def _fix_parts(x: Tensor) -> None:
    if x.ndim < 2 or guards.specialise(x.sizes[-1]) not in (1, 2):
        raise ShapeError(f"a signal needs a last axis of 1 or 2 parts, not shape {guards.spell(x.sizes)}")


def _transform(x: Tensor, length: int, axis: int, is_inverse: bool, is_onesided: bool) -> Tensor:
    """In float64. The last axis holds the parts."""
    x, is_complex = as_tensor(x, FLOAT64), x.sizes[-1] == 2
    if is_onesided and is_complex != is_inverse:
        raise ShapeError("a one-sided transform takes a real signal, and its inverse a complex one")
    signal = ComplexTensor.of_pairs(x.node) if is_complex else x[..., 0]
    if is_onesided and is_inverse:
        return fourier.inverse_real_transform(signal, length, axis)[..., None] / length
    if is_onesided:
        return Tensor(fourier.real_transform(signal, length, axis, length // 2 + 1).stored())
    result = Tensor(fourier.transform(signal, length, axis, is_inverse).stored())
    return result / length if is_inverse else result


def _dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    _fix_parts(x)
    given = guards.specialise(one_integer(axis, "axis")) if isinstance(axis, Tensor) else axis
    along = checked_axis(-2 if given is None else given, x.ndim)
    if along == x.ndim - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and cannot be transformed")
    default = 2 * (x.sizes[along] - 1) if inverse and onesided else x.sizes[along]
    length = _fixed_length(default if dft_length is None else one_integer(dft_length, "dft_length"))
    return as_tensor(_transform(x, length, along, bool(inverse), bool(onesided)), x.dtype)


def _stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    # Exporters leave out the last axis of a real signal, and ONNX Runtime lets them.
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3 or (window is not None and window.ndim != 1):
        raise ModelError("it needs a signal of rank 3, and a window of rank 1")
    _fix_parts(x)
    step = guards.specialise(_positive(one_integer(frame_step, "frame_step"), "frame_step"))
    default = x.sizes[1] if window is None else window.sizes[0]
    length = _fixed_length(default if frame_length is None else one_integer(frame_length, "frame_length"))
    if window is not None and not guards.must_equal(default, length):
        raise ShapeError(f"a window of {guards.example(default)} samples does not fit frames of {length}")
    if guards.is_less(x.sizes[1], length):
        raise ShapeError(f"a signal of shape {guards.spell(x.sizes)} has no frame of {length} samples")
    batch, frame, sample, part = nodes.axes(4)
    shape = (x.sizes[0], (x.sizes[1] - length) // step + 1, length, x.sizes[2])
    index = (batch, sample + (0 if shape[1] == 1 else frame * step), part)
    frames = Tensor(build.view(as_tensor(x, FLOAT64).node, shape, index))
    frames = frames if window is None else frames * window[:, None]
    return as_tensor(_transform(frames, length, 2, False, bool(onesided)), x.dtype)


def _mel_weights(
    bands: Tensor, dft_length: Tensor, sample_rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int
) -> Tensor:
    count = _positive(one_integer(bands, "num_mel_bins"), "num_mel_bins")
    length = _positive(one_integer(dft_length, "dft_length"), "dft_length")
    rate = _positive(one_integer(sample_rate, "sample_rate"), "sample_rate")

    def real(value: Integer, *shape: Integer) -> Tensor:
        return formula(value, shape, FLOAT64)

    # The mel scale is this logarithm times a constant, which cancels.
    first, last = (log1p(as_tensor(scalar(each, "an edge"), FLOAT64) / 700) for each in (low, high))
    hertz = 700 * expm1(first + real(nodes.axis(0), count + 2) * ((last - first) / real(count + 2)))
    edges = floor_divide(hertz * real(length + 1), real(rate))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = real(nodes.axis(0), length // 2 + 1, 1)
    rising, falling = (bins - left) / maximum(centre - left, 1), (right - bins) / maximum(right - centre, 1)
    weights = where(bins == centre, 1, maximum(where(bins < centre, rising, falling), 0))
    return as_tensor(weights, element_type(output_datatype))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
