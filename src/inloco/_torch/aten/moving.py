"""Operators that move elements, or show them in another shape."""

from collections.abc import Callable
from typing import Any

from inloco._operators import views

CONVERTERS: dict[str, Callable[..., Any]] = {
    "view": lambda x, size, result_shape: views.reshape(x, result_shape),
    "alias": lambda x: x,
    "unsqueeze": views.expand_dims,
    "permute": views.transpose,
    "expand": lambda x, size, implicit, result_shape: views.broadcast_to(x, result_shape),
}
