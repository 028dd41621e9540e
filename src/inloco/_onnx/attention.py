"""Rearranging ONNX's definition of Attention, so that it becomes one kernel which copies no keys."""

from __future__ import annotations

from onnx import NodeProto
from onnx.helper import make_node

_Makers = dict[str, NodeProto]


def rearranged(body: list[NodeProto]) -> list[NodeProto]:
    makers = {name: each for each in body for name in each.output}
    added = []
    for product in (each for each in body if each.op_type == "MatMul"):
        left, right = (makers[name].op_type for name in product.input)
        if left == right == "Mul":
            added += _scale_queries(product, makers)
        elif left == "Where":
            added += _mask_result(product, makers)
    return [*body, *added]


def _scale_queries(product: NodeProto, makers: _Makers) -> list[NodeProto]:
    """The queries take the keys' factor too."""
    queries, (keys, factor) = product.input[0], makers[product.input[1]].input
    product.input[:] = f"{queries}::scaled", keys
    return [make_node("Mul", [queries, factor], product.input[:1])]


def _mask_result(product: NodeProto, makers: _Makers) -> list[NodeProto]:
    """The definition puts zeros in place of the softmax of a row that is all masked.

    Here that row's scores are zeros, so that no NaN is made for a checked run to report. Its result is then
    multiplied by 0, so that the softmax goes straight into the product.
    """
    is_masked, _, weights = makers[product.input[0]].input
    softmax = makers[weights]
    while softmax.op_type == "Cast":
        softmax = makers[softmax.input[0]]
    (scores,), (result,) = softmax.input, product.output
    is_open, zero, levelled, unmasked, factor = (
        f"{result}::{name}" for name in ("is open", "zero", "levelled", "unmasked", "factor")
    )
    softmax.input[0], product.input[0], product.output[0] = levelled, weights, unmasked
    return [
        make_node("Not", [is_masked], [is_open]),
        # It is 0 wherever it is chosen.
        make_node("CastLike", [is_open, scores], [zero]),
        make_node("Where", [is_masked, zero, scores], [levelled]),
        make_node("CastLike", [is_open, unmasked], [factor]),
        make_node("Mul", [unmasked, factor], [result]),
    ]
