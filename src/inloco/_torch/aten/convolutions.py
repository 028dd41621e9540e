"""Convolutions and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from inloco._base.errors import UnsupportedError
from inloco._operators.channel_norms import channel_sums
from inloco._operators.convolution import conv, conv_transpose, window_of
from inloco._operators.convolution_gradients import input_gradient, weight_gradient
from inloco._operators.windows import window_axes
from inloco._tracing.number import as_int
from inloco._tracing.operands import widened
from inloco._tracing.tensor import Tensor


def for_each_axis(values: Any, rank: int) -> list[int]:
    """One value may stand for all."""
    entries = [as_int(each) for each in (values if isinstance(values, list) else [values])]
    return entries * rank if len(entries) == 1 else entries


def _sliding(x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    if x.dtype.kind in "biu" or 0 in (x.sizes[1], *w.sizes):
        raise UnsupportedError("it takes floats, and weights that are not empty")
    strides, pads, dilations = (for_each_axis(each, x.ndim - 2) for each in (stride, padding, dilation))
    return {"strides": strides, "pads": pads * 2, "dilations": dilations}


def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Tensor:
    keywords = {**_sliding(x, w, stride, padding, dilation), "group": as_int(groups)}
    if transposed:
        return conv_transpose(
            x, w, bias, output_padding=for_each_axis(output_padding, x.ndim - 2), **keywords
        )
    return conv(x, w, bias, **keywords)


def convolution_backward(
    incoming: Tensor,
    x: Tensor,
    w: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    output_mask: Sequence[bool],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    incoming, x, group = widened(incoming), widened(x), as_int(groups)
    sliding = _sliding(x, w, stride, padding, dilation)
    # A transposed convolution is the gradient of one that goes the other way.
    source, result = (incoming, x) if transposed else (x, incoming)
    geometry = window_axes(source.sizes[2:], window_of(x, w), **sliding)
    geometry = [replace(each, count=count) for each, count in zip(geometry, result.sizes[2:], strict=True)]
    of_input = None
    if wanted[0] and transposed:
        of_input = conv(incoming, w, group=group, **sliding)[(..., *map(slice, x.shape[2:]))]
    elif wanted[0]:
        of_input = input_gradient(incoming, w, geometry, group)
    return [
        of_input,
        weight_gradient(source, result, geometry, group) if wanted[1] else None,
        channel_sums(incoming) if wanted[2] else None,
    ]


CONVERTERS: dict[str, Callable[..., Any]] = {
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
