"""What is asked of every node, whatever its operator."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from inloco._base import capacity, guards
from inloco._base.errors import ShapeError
from inloco._onnx.converters import elementwise
from inloco._onnx.converters.arguments import chosen
from inloco._tracing.tensor import Tensor

# ONNX defines these for 0 and 1 only, and runtimes read other values in different ways.
_FLAGS = frozenset(
    {"align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad"}
    | {"detect_negative", "detect_positive", "exclude_outside", "exclusive", "fmod", "input_forget"}
    | {"interleaved", "inverse", "is_causal", "keepdims", "largest", "noop_with_empty_axes", "onesided"}
    | {"periodic", "reverse", "saturate", "select_last_index", "sorted", "training_mode", "upper"}
)
# ONNX's function bodies take any other value for one of these.
_CHOICES: Mapping[tuple[str, str], Iterable[Any]] = {
    ("Attention", "qk_matmul_output_mode"): range(4),
    ("NegativeLogLikelihoodLoss", "reduction"): ("none", "sum", "mean"),
    ("SoftmaxCrossEntropyLoss", "reduction"): ("none", "sum", "mean"),
}
# Attention's scores pass through these and are never stored, so they may be larger than memory.
_SCORING = frozenset({*elementwise.CONVERTERS, "MatMul", "Einsum", "Softmax", "Reshape", "Transpose"})
_SCORE_LIMIT = 1 << 40


def check_attributes(operator: str, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if choices := (0, 1) if name in _FLAGS else _CHOICES.get((operator, name)):
            chosen(name, value, dict.fromkeys(choices))


def check_sizes(operator: str, results: Iterable[Tensor]) -> None:
    """Fusion needs no memory for a huge tensor that is only summed, and would work on it for days."""
    for result in results:
        shape = tuple(map(guards.example, result.node.shape))
        elements = math.prod(shape)
        if elements * result.dtype.itemsize <= min(capacity.capacity(), _SCORE_LIMIT):
            continue
        if operator not in _SCORING:
            capacity.require(elements * result.dtype.itemsize, f"a result of shape {shape}")
        if elements > _SCORE_LIMIT:
            raise ShapeError(f"a result of shape {shape} has more than 2**40 elements")
