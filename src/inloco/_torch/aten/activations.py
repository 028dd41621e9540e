"""Activations and their gradients.

PyTorch's decompositions serve the rest. For most of these they overflow in a branch that is not taken, or
treat a NaN otherwise than eager PyTorch's kernels.
"""

from collections.abc import Callable
from typing import Any

from inloco._operators import activations
from inloco._operators.functions import exp, expm1, sigmoid, tanh
from inloco._operators.logic import where
from inloco._torch.aten.promotion import on_floats, widening
from inloco._tracing.tensor import Tensor


def elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return where(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale)


def elu_backward(grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Any:
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return grad * where(x > 0, scale, below * input_scale)


def hardswish_backward(grad: Tensor, x: Tensor) -> Any:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


def silu_backward(grad: Tensor, x: Tensor) -> Any:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def softplus(x: Tensor, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, x, activations.softplus(x, beta))


def softplus_backward(grad: Tensor, x: Tensor, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


def mish_backward(grad: Tensor, x: Tensor) -> Any:
    gate = tanh(activations.softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


_IN_FLOAT32: dict[str, Callable[..., Any]] = {
    "gelu": lambda x, approximate: activations.gelu(x, approximate),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": elu,
    "elu_backward": elu_backward,
    "celu": lambda x, alpha: activations.celu(x, alpha),
    "hardswish_backward": hardswish_backward,
    "hardtanh_backward": lambda grad, x, low, high: where((x > low) & (x < high), grad, 0),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": silu_backward,
    "softplus": softplus,
    "softplus_backward": softplus_backward,
    "mish": lambda x: activations.mish(x),
    "mish_backward": mish_backward,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
}

CONVERTERS: dict[str, Callable[..., Any]] = {
    "relu": activations.relu,
    **{name: on_floats(widening(converter)) for name, converter in _IN_FLOAT32.items()},
}
