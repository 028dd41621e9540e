"""The norms of (batch, channels, *space)."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import product
from inloco._graph import build, nodes
from inloco._operators.arithmetic import power, sqrt, square
from inloco._operators.definition import float_operator
from inloco._operators.normalisations import layer_norm
from inloco._operators.reductions import reduce
from inloco._operators.validation import as_count
from inloco._operators.windows import WindowAxis, per_channel, windows
from inloco._tracing.operands import Operand, as_tensor
from inloco._tracing.tensor import Tensor

_LARGE_IMAGE = 512


def channels_of(x: Tensor) -> int:
    if x.ndim < 2:
        raise ShapeError(f"it takes a shape (batch, channels, ...), not {guards.spell(x.sizes)}")
    return guards.specialise(x.sizes[1])


def _vector(name: str, values: Tensor, x: Tensor) -> Tensor:
    return per_channel(name, as_tensor(values, x.dtype), x.sizes[1] if x.ndim > 1 else 1, x.ndim)


@float_operator
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: Operand = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with one value of each for each channel (axis 1)."""
    if not x.ndim:
        raise ShapeError("it takes a shape (batch, channels, ...), not ()")
    factor = _vector("scale", scale, x) / sqrt(_vector("var", var, x) + epsilon)
    # The mean comes off first, while that is exact. As sums and a product, the steps fold into a convolution.
    return (x + -_vector("mean", mean, x)) * factor + _vector("bias", bias, x)


def _scaled(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * _vector("scale", scale, x)
    return x if bias is None else x + _vector("bias", bias, x)


@float_operator
def instance_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: Operand = 1e-5
) -> Tensor:
    """Each channel of each batch entry brought to mean 0 and variance 1, then scaled and shifted."""
    if x.ndim < 3:
        raise ShapeError(f"it takes a shape (batch, channels, *space), not {guards.spell(x.sizes)}")
    return _scaled(layer_norm(x, axis=2, epsilon=epsilon), scale, bias)


@float_operator
def group_norm(
    x: Tensor,
    num_groups: int,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: Operand = 1e-5,
) -> Tensor:
    """`instance_norm` with one mean and variance for each of `num_groups` runs of channels."""
    channels, groups = channels_of(x), as_count("num_groups", num_groups)
    if channels % groups:
        raise ShapeError(f"{channels} channels do not divide into {groups} groups")
    grouped = Tensor(build.reshape(x.node, (x.sizes[0], groups, channels // groups, *x.sizes[2:])))
    normalised = layer_norm(grouped, axis=2, epsilon=epsilon)
    return _scaled(Tensor(build.reshape(normalised.node, x.sizes)), scale, bias)


def channel_sums(x: Tensor) -> Tensor:
    """Over all axes but the channels. Large images are summed one by one, so that threads can share them."""
    space = range(2, x.ndim)
    if guards.is_at_most(_LARGE_IMAGE, product(x.sizes[2:])):
        return reduce("add", reduce("add", x, space, keepdims=False), 0, keepdims=False)
    return reduce("add", x, [0, *space], keepdims=False)


def local_sums(x: Tensor, axes: Sequence[int], before: int, after: int) -> Tensor:
    """Each element summed with up to `before` earlier and `after` later ones, along each of `axes`."""
    for axis in axes:
        size = guards.specialise(x.sizes[axis])
        earlier, later = min(before, size - 1), min(after, size - 1)
        # Windows slide over space, so there every axis but the first goes.
        column = build.view(
            x.node, (x.sizes[0], 1, *x.sizes[1:]), (nodes.axis(0), *nodes.axes(x.ndim + 1)[2:])
        )
        geometry = [WindowAxis(each, each, 1, 1, 1, 0, 0) for each in x.sizes[1:]]
        geometry[axis - 1] = WindowAxis(size, size, earlier + later + 1, 1, 1, earlier, later)
        sums = reduce("add", windows(Tensor(column), geometry, 0), x.ndim + axis)
        x = Tensor(build.reshape(sums.node, x.sizes))
    return x


def local_axes(x: Tensor, across_channels: bool) -> range:
    return range(1, 2) if across_channels else range(2, x.ndim)


def local_response_norm(
    x: Tensor, size: int, alpha: float, beta: float, bias: float, across_channels: bool = True
) -> Tensor:
    """`x / (bias + alpha * mean(x * x)) ** beta`, with the mean over `size` neighbouring channels, or else
    over `size` neighbours along each axis of space."""
    channels_of(x)
    size, axes = as_count("size", size), local_axes(x, across_channels)
    if build.is_empty(x.sizes):
        return Tensor(x.node)
    base: Tensor = (
        local_sums(square(x), axes, (size - 1) // 2, size // 2) * (alpha / size ** len(axes)) + bias
    )
    # The usual exponent needs no logarithm.
    return x / (sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else power(base, beta))
