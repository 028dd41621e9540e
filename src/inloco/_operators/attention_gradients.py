"""Attention for training, with neither sinks nor a soft cap. The weights are stored, in either pass."""

from __future__ import annotations

from inloco._operators.attention import Weighting, for_each_head
from inloco._operators.functions import exp, log
from inloco._operators.matmuls import matmul
from inloco._operators.normalisations import masked_softmax_parts
from inloco._operators.reductions import reduce
from inloco._operators.views import expand_dims, squeeze, swapaxes
from inloco._tracing.operands import widened
from inloco._tracing.tensor import Tensor


def attention_with_log_totals(
    query: Tensor, key: Tensor, value: Tensor, weighting: Weighting
) -> tuple[Tensor, Tensor]:
    """Also the logarithm of each softmax's divisor. A query whose keys are all masked gives 0 for both."""
    powers, total, shift = masked_softmax_parts(weighting.hiding(weighting.scores(query, key)), 3)
    return matmul(powers, for_each_head(value, query)) / total, squeeze(log(total) + shift, 3)


def attention_gradients(
    incoming: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weighting: Weighting,
    result: Tensor,
    log_totals: Tensor,
) -> list[Tensor]:
    """With respect to the queries, the keys and the values."""
    incoming = widened(incoming)
    weights = exp(weighting.hiding(weighting.scores(query, key)) - expand_dims(log_totals, 3))
    of_weights = matmul(incoming, swapaxes(for_each_head(value, query), 2, 3))
    of_scores = weighting.scaled((of_weights - reduce("add", incoming * result, 3)) * weights, query)

    def over_queries(left: Tensor, right: Tensor) -> Tensor:
        """The heads that share keys count as further queries."""
        (batch, heads, length, _), groups = query.sizes, key.sizes[1]
        rows = (batch, groups, heads // groups * length if groups != 0 else 0)
        left, right = (each.reshaped((*rows, each.sizes[3])) for each in (left, right))
        return matmul(swapaxes(left, 2, 3), right)

    return [
        matmul(of_scores, for_each_head(key, query)),
        over_queries(of_scores, query),
        over_queries(weights, incoming),
    ]
