"""Scaled dot-product attention as PyTorch gives it on a CPU, and the fast paths of its transformer layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from inloco._base.errors import UnsupportedError
from inloco._graph import build, nodes
from inloco._operators.activations import gelu, relu
from inloco._operators.attention import Weighting, attention, merge_heads, split_heads
from inloco._operators.attention_gradients import attention_gradients, attention_with_log_totals
from inloco._operators.formulas import formula
from inloco._operators.joining import split
from inloco._operators.logic import where
from inloco._operators.matmuls import matmul
from inloco._operators.normalisations import layer_norm
from inloco._operators.reductions import mean
from inloco._operators.views import expand_dims
from inloco._torch.aten.matmuls import linear
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_tensor, widened
from inloco._tracing.tensor import Tensor


def _weighting(
    query: Tensor, dropout_p: float, is_causal: bool, mask: Tensor | None, scale: Any
) -> Weighting:
    if dropout_p or query.ndim != 4:
        raise UnsupportedError("it takes four axes, and no dropout")
    stops = formula(nodes.axis(0) + 1, (query.sizes[2], 1)) if is_causal else None
    return Weighting(scale, bias=mask, stops=stops, zeroes_masked_rows=True)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    weighting = _weighting(query, dropout_p, is_causal, attn_mask, scale)
    if wanted[1]:
        return attention_with_log_totals(query, key, value, weighting)
    return attention(query, key, value, weighting), None


def flash_attention_backward(
    incoming: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
) -> list[Tensor]:
    weighting = _weighting(query, dropout_p, is_causal, attn_mask, scale)
    return attention_gradients(incoming, query, key, value, weighting, result, log_totals)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: Any,
    heads: Any,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> list[Tensor]:
    """A mask hides the keys where it is not 0. One of type 1 has the axes (batch, keys)."""
    if build.is_empty(query.sizes):
        raise UnsupportedError("its queries are empty")
    projections: Iterable[Tensor]
    if query.node is key.node is value.node:
        projections = split(linear(query, weight, bias), 3, 2)
    else:
        projections = map(linear, (query, key, value), split(weight, 3), split(bias, 3))
    query, key, value = (split_heads("a projection", each, as_int(heads)) for each in projections)
    if mask is not None:
        mask = expand_dims(mask, (1, 2)) if mask_type == 1 and mask.ndim == 2 else mask
        mask = where(mask != 0, as_tensor(-math.inf, query.dtype), 0)
    weighting = Weighting(bias=mask)
    if need_weights:
        weights = weighting.weights(query, key)
        sums, weights = matmul(weights, value), mean(weights, 1) if averages_weights else weights
    else:
        sums, weights = attention(query, key, value, weighting), Tensor(build.full([0], 0, query.dtype))
    return [linear(merge_heads(sums), out_weight, out_bias), weights]


def encoder_layer(
    x: Tensor,
    width: Any,
    heads: Any,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        parameters = weight, bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *parameters, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return linear((gelu if uses_gelu else relu)(linear(x, up_weight, up_bias)), down_weight, down_bias)

    x = widened(x)
    for block, scale, shift in (
        (attend, first_scale, first_shift),
        (feed_forward, second_scale, second_shift),
    ):
        if norm_first:
            x = x + block(layer_norm(x, scale, shift, epsilon=eps))
        else:
            x = layer_norm(x + block(x), scale, shift, epsilon=eps)
    return x


CONVERTERS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": flash_attention_backward,
    "_native_multi_head_attention": multi_head_attention,
    "_transformer_encoder_layer_fwd": encoder_layer,
}
