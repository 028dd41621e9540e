"""Reductions."""

from collections.abc import Callable
from typing import Any

from inloco._operators import reductions

CONVERTERS: dict[str, Callable[..., Any]] = {
    "sum.dim_IntList": lambda x, dim, keepdim, dtype, result_type: reductions.sum(
        x, dim if dim and x.ndim else None, result_type, keepdims=keepdim
    ),
}
