"""Softmax and the norms, with their gradients."""

import math
from collections.abc import Callable
from typing import Any

from inloco._base.dtypes import DType
from inloco._graph import build
from inloco._operators import channel_norms, normalisations
from inloco._operators.arithmetic import sqrt, square
from inloco._operators.channel_norms import channel_sums
from inloco._operators.functions import exp
from inloco._operators.gradients import standardised_gradient
from inloco._operators.reductions import element_count, reduce
from inloco._operators.windows import per_channel
from inloco._torch.aten.promotion import on_floats
from inloco._tracing.number import as_int
from inloco._tracing.operands import Operand, as_tensor, widened
from inloco._tracing.tensor import Tensor


def _axis(x: Tensor, dim: int) -> int | None:
    return dim if x.ndim else None


def safe_softmax(x: Tensor, dim: int, dtype: Any, result_type: DType) -> Tensor:
    """A row that is all -Inf gives zeros."""
    powers, total, _ = normalisations.masked_softmax_parts(widened(as_tensor(x, result_type)), _axis(x, dim))
    return powers / total


def softmax_backward(incoming: Tensor, result: Tensor, dim: int, input_dtype: DType) -> Tensor:
    incoming, result = widened(incoming), widened(result)
    return (incoming - reduce("add", incoming * result, _axis(result, dim))) * result


def log_softmax_backward(incoming: Tensor, result: Tensor, dim: int, input_dtype: DType) -> Tensor:
    incoming = widened(incoming)
    return incoming - exp(widened(result)) * reduce("add", incoming, _axis(result, dim))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * as_tensor(weight, x.dtype)
    return x if bias is None else x + as_tensor(bias, x.dtype)


def _standardised(x: Tensor, axes: list[int], eps: Operand) -> tuple[Tensor, Tensor, Tensor]:
    if build.is_empty(x.sizes):
        total = reduce("add", x, axes)
        return x, total, total + math.nan
    return normalisations.standardised(widened(x), axes, eps)


def layer_norm(
    x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> list[Tensor]:
    result, *statistics = _standardised(x, list(range(x.ndim - len(shape), x.ndim)), eps)
    return [_affine(result, weight, bias), *statistics]


def layer_norm_backward(
    incoming: Tensor,
    x: Tensor,
    shape: Any,
    average: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Any,
) -> list[Tensor]:
    (incoming, x, average, rstd), first = map(widened, (incoming, x, average, rstd)), x.ndim - len(shape)
    # Each reader standardises for itself, since a value that kernels shared would be stored.
    return [
        standardised_gradient((x - average) * rstd, _affine(incoming, weight), rstd, range(first, x.ndim)),
        *(
            reduce("add", each, range(first), keepdims=False)
            for each in (incoming * ((x - average) * rstd), incoming)
        ),
    ]


def _by_channel(values: Tensor | None, x: Tensor) -> Any:
    return values if values is None else per_channel("a vector", widened(values), x.sizes[1], x.ndim)


def _count_in_channel(x: Tensor) -> Tensor:
    return element_count(x, [0, *range(2, x.ndim)])


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshaped((x.sizes[0], groups, x.sizes[1] // groups, *x.sizes[2:]))


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Any,
    c: Any,
    area: Any,
    groups: Any,
    eps: Operand,
) -> list[Tensor]:
    result, *statistics = _standardised(_grouped(x, as_int(groups)), list(range(2, x.ndim + 1)), eps)
    return [
        _affine(result.reshaped(x.sizes), _by_channel(weight, x), _by_channel(bias, x)),
        *(each.reshaped(each.sizes[:2]) for each in statistics),
    ]


def group_norm_backward(
    incoming: Tensor,
    x: Tensor,
    average: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    n: Any,
    c: Any,
    area: Any,
    groups: Any,
    output_mask: Any,
) -> list[Tensor]:
    incoming, rows = widened(incoming), _grouped(widened(x), as_int(groups))
    average, rstd = (
        widened(each).reshaped((*rows.sizes[:2], *[1] * (x.ndim - 1))) for each in (average, rstd)
    )
    scaled = _affine(incoming, _by_channel(weight, x)).reshaped(rows.sizes)
    return [
        standardised_gradient((rows - average) * rstd, scaled, rstd, range(2, rows.ndim)).reshaped(x.sizes),
        channel_sums(incoming * ((rows - average) * rstd).reshaped(x.sizes)),
        channel_sums(incoming),
    ]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> list[Tensor]:
    """The result, the batch's mean and inverse deviation, and the new running statistics if there are any."""
    x, channels = widened(x), x.sizes[1:2]
    scale, shift = (
        Tensor(build.full(channels, default, x.dtype)) if each is None else each
        for each, default in ((weight, 1), (bias, 0))
    )
    if not training:
        nothing = Tensor(build.full([0], 0, x.dtype))
        result = channel_norms.batch_norm(x, scale, shift, running_mean, running_var, eps)
        return [result, nothing, nothing, running_mean, running_var]
    count = _count_in_channel(x)
    average = channel_sums(x) / count
    variance = channel_sums(square(x - _by_channel(average, x))) / count
    rstd = 1 / sqrt(variance + eps)
    result = (x - _by_channel(average, x)) * _by_channel(rstd * scale, x) + _by_channel(shift, x)
    pairs = ((running_mean, average), (running_var, variance * (count / (count - 1))))
    running = [widened(old) * (1 - momentum) + new * momentum for old, new in pairs if old is not None]
    return [result, average, rstd, *running]


def batch_norm_backward(
    incoming: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    average: Any,
    rstd: Any,
    training: bool,
    eps: Operand,
    output_mask: Any,
) -> list[Tensor]:
    incoming, x = widened(incoming), widened(x)
    if not training:
        average, rstd = running_mean, 1 / sqrt(widened(running_var) + eps)
    average, rstd = _by_channel(average, x), widened(rstd)
    of_weight, of_bias = channel_sums(incoming * (x - average)) * rstd, channel_sums(incoming)
    if training:
        # These are the sums that `standardised_gradient` would take again.
        slope, offset = (_by_channel(each / _count_in_channel(x), x) for each in (of_weight * rstd, of_bias))
        incoming = incoming - offset - (x - average) * slope
    return [incoming * _by_channel(_affine(rstd, weight), x), of_weight, of_bias]


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "_softmax": lambda x, dim, half_to_float: normalisations.softmax(widened(x), _axis(x, dim)),
    "_log_softmax": lambda x, dim, half_to_float: normalisations.log_softmax(widened(x), _axis(x, dim)),
    "_softmax_backward_data": softmax_backward,
    "_log_softmax_backward_data": log_softmax_backward,
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
    "_native_batch_norm_legit_functional": batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, average, variance, momentum, eps: (
        batch_norm(x, weight, bias, average, variance, False, momentum, eps)
    ),
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, training, momentum, eps: batch_norm(
        x, weight, bias, None, None, training, momentum, eps
    ),
    "native_batch_norm_backward": batch_norm_backward,
}
CONVERTERS: dict[str, Callable[..., Any]] = {
    "_safe_softmax": safe_softmax,
    **{name: on_floats(converter) for name, converter in _ON_FLOATS.items()},
}
