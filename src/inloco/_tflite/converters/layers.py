"""Products, convolution, pooling and resizing. Channels move to the front and back again as views."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, INT8, INT16, INT32, INT64, DType
from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, ceiling_divide, product
from inloco._graph import build, nodes
from inloco._models.arguments import Converter, chosen, size_numbers
from inloco._operators import arithmetic, pooling
from inloco._operators.convolution import conv, conv_transpose
from inloco._operators.formulas import formula
from inloco._operators.indexing import take
from inloco._operators.matmuls import matmul, widening_matmul
from inloco._operators.resizing import resize
from inloco._operators.validation import as_count
from inloco._operators.views import moveaxis, ravel, swapaxes, transpose
from inloco._tflite.converters.settings import integers
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}
# The padding, then the strides along the width and the height.
_TRANSPOSED_OPTIONS = struct.Struct("<3i")


def check_rank(rank: int, **operands: Tensor) -> None:
    for name, each in operands.items():
        if each.ndim != rank:
            raise ModelError(f"its {name} must have {rank} axes, not {each.ndim}")


def check_real(*operands: Tensor | None) -> None:
    for each in operands:
        if each is not None and not dtypes.is_float(each.dtype):
            raise ModelError(f"an input of {each.dtype} needs a scale")


def _convolved(
    x: Tensor, w: Tensor, bias: Tensor | None, padding: int, strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """The weights are in our order."""
    check_real(x, w, bias)
    channels, depth = guards.specialise(x.sizes[-1]), guards.specialise(w.sizes[1])
    group, auto_pad = max(channels // max(depth, 1), 1), chosen("padding", padding, _PADDINGS)
    bias = None if bias is None else ravel(bias)
    return moveaxis(conv(moveaxis(x, -1, 1), w, bias, strides, None, dilations, group, auto_pad), 1, -1)


def _conv(order: Sequence[int]) -> Converter:
    def convert(
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
        stride_d: int = 1,
        dilation_d_factor: int = 1,
    ) -> Tensor:
        check_rank(len(order), input=x, weights=w)
        strides = (stride_d, stride_h, stride_w)[2 - x.ndim :]
        dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)[2 - x.ndim :]
        return _convolved(x, transpose(w, order), bias, padding, strides, dilations)

    return convert


def _conv_transpose(order: Sequence[int]) -> Converter:
    def convert(
        shape: Tensor,
        w: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        stride_d: int = 1,
        dilation_d_factor: int = 1,
        dilation_h_factor: int = 1,
        dilation_w_factor: int = 1,
    ) -> Tensor:
        check_rank(len(order), input=x, weights=w)
        check_real(x, w, bias)
        w, auto_pad, sizes = transpose(w, order), chosen("padding", padding, _PADDINGS), integers(shape)
        strides = [as_count("a stride", each) for each in (stride_d, stride_h, stride_w)[2 - x.ndim :]]
        dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)[2 - x.ndim :]
        lost = [
            (size - 1) * step * (auto_pad == "VALID")
            for size, step in zip(w.sizes[2:], dilations, strict=True)
        ]
        if len(sizes) != x.ndim or not all(
            guards.must_equal(ceiling_divide(new - less, stride), old)
            for new, less, stride, old in zip(sizes[1:-1], lost, strides, x.sizes[1:-1], strict=True)
        ):
            raise ShapeError(f"an input of shape {guards.spell(x.sizes)} cannot give {guards.spell(sizes)}")
        space = size_numbers(sizes[1:-1])
        result = conv_transpose(
            moveaxis(x, -1, 1), w, bias, strides, None, dilations, 1, auto_pad, None, space
        )
        return moveaxis(result, 1, -1)

    return convert


def _transposed_with_bias(x: Tensor, w: Tensor, bias: Tensor, *, custom_options: bytes) -> Tensor:
    """MediaPipe's. Its options are a C struct, whose paddings count from 1."""
    check_rank(4, input=x, weights=w)
    check_real(x, w, bias)
    if len(custom_options) < _TRANSPOSED_OPTIONS.size:
        raise ModelError("its options lack the padding or the strides")
    padding, *steps = _TRANSPOSED_OPTIONS.unpack_from(custom_options)
    strides, pads = [as_count("a stride", each) for each in reversed(steps)], [0] * 4
    if chosen("padding", padding, {1: True, 2: False}):
        for number, (old, length, stride) in enumerate(zip(x.sizes[1:3], w.sizes[1:3], strides, strict=True)):
            cut = max(guards.specialise(length) - guards.specialise((old - 1) % stride) - 1, 0)
            pads[number::2] = cut // 2, cut - cut // 2
    return moveaxis(
        conv_transpose(moveaxis(x, -1, 1), transpose(w, (3, 0, 1, 2)), bias, strides, pads), 1, -1
    )


def _pool(function: Callable[..., Tensor]) -> Converter:
    def convert(
        x: Tensor, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
    ) -> Tensor:
        check_rank(4, input=x)
        window, auto_pad = (filter_height, filter_width), chosen("padding", padding, _PADDINGS)
        return moveaxis(function(moveaxis(x, -1, 1), window, (stride_h, stride_w), auto_pad=auto_pad), 1, -1)

    return convert


def _fully_connected(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, keep_num_dims: bool = False, weights_format: int = 0
) -> Tensor:
    if weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    check_rank(2, weights=w)
    check_real(x, w, bias)
    if not keep_num_dims:
        count, depth = product(x.sizes), guards.specialise(w.sizes[1])
        if not depth or not guards.must_equal(count % depth, 0):
            raise ShapeError(f"an input of shape {guards.spell(x.sizes)} has no rows of {depth}")
        x = Tensor(build.reshape(x.node, (count // depth, depth)))
    result = matmul(x, w.T)
    return result if bias is None else result + ravel(bias)


def _batch_matmul(a: Tensor, b: Tensor, *, dtype: DType, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    if min(a.ndim, b.ndim) < 2:
        raise ModelError("each of its inputs needs at least 2 axes")
    a, b = swapaxes(a, -1, -2) if adj_x else a, swapaxes(b, -1, -2) if adj_y else b
    if (a.dtype, b.dtype, dtype) == (INT8, INT8, INT32):
        # The sums of the stored integers: scales and zero points are left to the operators that follow.
        return widening_matmul(as_tensor(a, INT16), as_tensor(b, INT16))
    if not dtypes.is_float(dtype):
        raise UnsupportedError(f"a product of {dtype} without a scale is not supported")
    check_real(a, b)
    return matmul(a, b)


def _new_sizes(x: Tensor, size: Tensor) -> list[Integer]:
    check_rank(4, input=x)
    sizes = integers(size)
    if len(sizes) != 2 or any(guards.is_less(each, 1) for each in (*sizes, *x.sizes[1:3])):
        raise ShapeError(f"shape {guards.spell(x.sizes)} cannot be resized to {guards.spell(sizes)}")
    return sizes


def _resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise ModelError("it cannot have both align_corners and half_pixel_centers")
    way = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    sizes = size_numbers(_new_sizes(x, size))
    return moveaxis(resize(moveaxis(x, -1, 1), None, sizes, (2, 3), "linear", way), 1, -1)


def _resize_nearest(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    def real(value: Integer, *shape: Integer) -> Tensor:
        return formula(value, shape, FLOAT32)

    for axis, new in enumerate(_new_sizes(x, size), 1):
        old = x.sizes[axis]
        if not align_corners and any(guards.resolve(new - (old * (1 << bits))) == 0 for bits in range(6)):
            x = resize(x, None, size_numbers([new]), axis, "nearest", "asymmetric", "floor")
            continue
        # LiteRT finds the source in float32, whose rounding decides where the exact position is whole.
        less = int(align_corners and guards.is_less(1, new))
        places = (real(nodes.axis(0), new) + 0.5 * half_pixel_centers) * (real(old - less) / real(new - less))
        places = as_tensor(arithmetic.round_away(places) if align_corners else places, INT64)
        x = take(x, arithmetic.minimum(places, formula(old - 1)), axis)
    return x


CUSTOM: dict[str, Converter] = {"Convolution2DTransposeBias": _transposed_with_bias}
CONVERTERS: dict[str, Converter] = {
    **CUSTOM,
    "AVERAGE_POOL_2D": _pool(pooling.average_pool),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv((0, 3, 1, 2)),
    "CONV_3D": _conv((4, 3, 0, 1, 2)),
    "CONV_3D_TRANSPOSE": _conv_transpose((4, 3, 0, 1, 2)),
    "DEPTHWISE_CONV_2D": _conv((3, 0, 1, 2)),
    "FULLY_CONNECTED": _fully_connected,
    "L2_POOL_2D": _pool(
        lambda x, *rest, **named: arithmetic.sqrt(pooling.average_pool(x * x, *rest, **named))
    ),
    "MAX_POOL_2D": _pool(pooling.max_pool),
    "RESIZE_BILINEAR": _resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "TRANSPOSE_CONV": _conv_transpose((3, 0, 1, 2)),
}
ON_STORED = frozenset({"RESIZE_NEAREST_NEIGHBOR"})
# The places of the source, the weights and the bias among the inputs.
BIASES = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}
