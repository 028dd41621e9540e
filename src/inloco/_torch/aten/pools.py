"""Pools over `rank` axes of space, and their gradients. The batch axis may be missing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from inloco._base.symbolic import Shape, product
from inloco._graph import build, nodes
from inloco._operators import adaptive_pooling, gradients, pooling
from inloco._operators.indexing import from_start
from inloco._operators.scattering import scatter
from inloco._operators.views import expand_dims
from inloco._operators.windows import WindowAxis, window_axes
from inloco._torch.aten.convolutions import for_each_axis
from inloco._torch.aten.promotion import on_floats
from inloco._torch.nodes import example
from inloco._torch.sizes import expression
from inloco._tracing.operands import as_sizes, as_tensor, widened
from inloco._tracing.tensor import Tensor


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank + 2 else expand_dims(x, 0)


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result if x.ndim == result.ndim else result.reshaped(result.sizes[1:])


def _geometry(
    space: Shape, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[WindowAxis]:
    window, strides, pads, dilations = (
        for_each_axis(each, len(space)) for each in (window, stride or window, padding, dilation)
    )
    return window_axes(space, window, strides, pads * 2, dilations, ceil_mode=ceil_mode)


def max_pool(
    rank: int,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    source, geometry = (
        _batched(x, rank),
        _geometry(x.sizes[-rank:], window, stride, padding, dilation, ceil_mode),
    )
    peaks = pooling.maxima(source, geometry)
    if not wanted[1] or build.is_empty(peaks.sizes):
        return [_like(x, peaks)] * 2
    places = pooling.places_of_maxima(source, peaks, geometry, takes_last_nan=True)
    return [_like(x, peaks), _like(x, places)]


def adaptive_max_pool(rank: int, x: Tensor, output_size: Any) -> list[Tensor]:
    return [
        _like(x, each) for each in adaptive_pooling.adaptive_maxima(_batched(x, rank), as_sizes(output_size))
    ]


def routed(rank: int, incoming: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """Each gradient goes to the position in its plane that `indices` names."""
    planes, incoming = x.sizes[:-rank], widened(incoming)
    zeros = Tensor(build.full((*planes, product(x.sizes[-rank:])), 0, incoming.dtype))
    return scatter(zeros, [*nodes.axes(len(planes)), from_start(indices).node], incoming, "add").reshaped(
        x.sizes
    )


def max_pool_backward(
    rank: int,
    incoming: Tensor,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Tensor,
    node: Any,
) -> Tensor:
    geometry = _geometry(x.sizes[-rank:], window, stride, padding, dilation, ceil_mode)
    has_pixels = x.ndim == rank + 2 and expression(example(node.args[-1]).stride(1)) == 1
    if has_pixels and all(each.dilation == 1 and each.length <= 2 * each.stride for each in geometry):
        return gradients.gathered_from_maxima(widened(incoming), indices, geometry)
    return routed(rank, incoming, x, indices)


def _divided(sums: Tensor, geometry: Sequence[WindowAxis], counts_pads: bool, divisor: int | None) -> Tensor:
    sizes = pooling.window_sizes(geometry, counts_pads, sums.dtype) if divisor is None else divisor
    return sums / as_tensor(sizes, sums.dtype)


def average_pool(
    rank: int,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_pads: bool,
    divisor: int | None,
) -> Tensor:
    geometry = _geometry(x.sizes[-rank:], window, stride, padding, 1, ceil_mode)
    sums = pooling.window_sums(_batched(widened(x), rank), geometry)
    return _like(x, _divided(sums, geometry, counts_pads, divisor))


def average_pool_backward(
    rank: int,
    incoming: Tensor,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_pads: bool,
    divisor: int | None,
) -> Tensor:
    geometry = _geometry(x.sizes[-rank:], window, stride, padding, 1, ceil_mode)
    shares = _divided(_batched(widened(incoming), rank), geometry, counts_pads, divisor)
    return _like(x, gradients.window_sums_gradient(shares, geometry))


def adaptive_average_pool(rank: int, x: Tensor, output_size: Any) -> Tensor:
    return _like(x, adaptive_pooling.adaptive_averages(_batched(widened(x), rank), as_sizes(output_size)))


def adaptive_average_pool_backward(rank: int, incoming: Tensor, x: Tensor) -> Tensor:
    incoming = _batched(widened(incoming), rank)
    return _like(x, adaptive_pooling.adaptive_averages_gradient(incoming, x.sizes[-rank:]))


_MAXIMA: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": routed,
}
_AVERAGES: dict[str, Callable[..., Any]] = {
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_average_pool_backward,
}
CONVERTERS: dict[str, Callable[..., Any]] = {
    **{name.format(rank): partial(it, rank) for name, it in _MAXIMA.items() for rank in (2, 3)},
    **{name.format(rank): on_floats(partial(it, rank)) for name, it in _AVERAGES.items() for rank in (2, 3)},
}
