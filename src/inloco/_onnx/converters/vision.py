"""Convolution, pooling, the norms of channels, and resizing."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import dtypes, guards
from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._graph import nodes
from inloco._onnx.converters.arguments import Converter, integers, size_numbers
from inloco._operators import channel_norms, convolution, pooling, reductions, resizing
from inloco._operators.windows import as_flag, slides, space_of
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

Ints = Sequence[int] | None


def check_kernel_shape(kernel_shape: Ints, w: Tensor) -> None:
    """The attribute only repeats what the weights say."""
    if kernel_shape is not None and not (
        len(kernel_shape) == w.ndim - 2 and all(map(guards.must_equal, kernel_shape, w.sizes[2:]))
    ):
        raise ModelError(
            f"kernel_shape {tuple(kernel_shape)} is not that of weights of shape {guards.spell(w.sizes)}"
        )


def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_kernel_shape(kernel_shape, w)
    return convolution.conv(x, w, bias, strides, pads, dilations, group, auto_pad)


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_kernel_shape(kernel_shape, w)
    # Some exporters put the batch and channels in front.
    space = output_shape[2:] if output_shape is not None and len(output_shape) == x.ndim else output_shape
    return convolution.conv_transpose(
        x, w, bias, strides, pads, dilations, group, auto_pad, output_padding, space
    )


def _max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Ints,
    storage_order: int,
    output_count: int,
    ceil_mode: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> list[Tensor]:
    is_column_major = as_flag("storage_order", storage_order)
    peaks = pooling.max_pool(x, kernel_shape, strides, pads, dilations, ceil_mode, auto_pad)
    if output_count == 1:
        return [peaks]
    geometry = slides(space_of(x), kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return [peaks, pooling.positions_of_maxima(x, peaks, geometry, is_column_major)]


def _lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Ints,
    p: int,
    ceil_mode: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    geometry = slides(space_of(x), kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return pooling.lp_pool(x, geometry, p)


def _space_axes(x: Tensor) -> list[int]:
    return list(range(2, 2 + len(space_of(x))))


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    opset: int,
    output_count: int,
    training_mode: int = 0,
) -> list[Tensor]:
    if not as_flag("training_mode", training_mode):
        if output_count > 1 and opset < 14:
            raise UnsupportedError("its training outputs are supported from opset 14 on")
        if output_count > 1:
            raise ModelError("it has running statistics only with training_mode")
        return [as_tensor(channel_norms.batch_norm(x, scale, bias, mean, var, epsilon), x.dtype)]
    wide, others = as_tensor(x, dtypes.widened(x.dtype)), [each for each in range(x.ndim) if each != 1]
    current = [statistic(wide, others).reshape(-1) for statistic in (reductions.mean, reductions.var)]
    results = [as_tensor(channel_norms.batch_norm(wide, scale, bias, *current, epsilon), x.dtype)]
    for old, new in zip((mean, var), current, strict=True):
        if old.ndim != 1 or not guards.must_equal(old.sizes[0], new.sizes[0]):
            raise ShapeError(
                f"its statistics need shape {guards.spell(new.sizes)}, not {guards.spell(old.sizes)}"
            )
        kept = as_tensor(old, dtypes.widened(old.dtype)) * momentum
        results.append(as_tensor(kept + new * (1 - momentum), old.dtype))
    return results


def _given(x: Tensor | None) -> Tensor | None:
    """Before opset 13 an empty tensor stood for an input that is left out."""
    if x is not None and x.ndim != 1 and 0 not in x.sizes:
        raise ShapeError(f"roi, scales and sizes must have one axis, not shape {guards.spell(x.sizes)}")
    return None if x is None or 0 in x.sizes else x


def _scales(x: Tensor | None) -> list[float] | None:
    if (x := _given(x)) is None:
        return None
    values = x.node.values if isinstance(x.node, nodes.Constant) else current_trace().values(x.node)
    return [float(each) for each in values]


def _upsample(x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    """Also Resize of opset 10, which rounds upward along the axes that shrink."""
    factors = _scales(scales) or []
    if len(factors) != x.ndim:
        raise ShapeError(f"scales must have {x.ndim} entries, one for each axis, not {len(factors)}")
    if mode != "nearest":
        return resizing.resize(x, factors, mode=mode, coordinate_transformation_mode="asymmetric")
    for rounding, limit in (("ceil", min), ("floor", max)):
        part = [limit(factor, 1.0) for factor in factors]
        x = resizing.resize(x, part, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    opset: int,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if opset < 11:
        assert roi is not None
        return _upsample(x, roi, mode=mode)
    sizes = _given(sizes)
    return resizing.resize(
        x,
        _scales(scales),
        None if sizes is None else size_numbers(integers(sizes)),
        axes or None,
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        antialias,
        cubic_coeff_a,
        exclude_outside,
        keep_aspect_ratio_policy,
        roi,
        extrapolation_value,
    )


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool": pooling.average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "GlobalAveragePool": lambda x: reductions.mean(x, _space_axes(x), keepdims=True),
    "GlobalLpPool": lambda x, p: as_tensor(pooling.p_norm(x, p, _space_axes(x)), x.dtype),
    "GlobalMaxPool": lambda x: reductions.max(x, _space_axes(x), keepdims=True),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": channel_norms.instance_norm,
    "Resize": _resize,
    "Upsample": _upsample,
}
