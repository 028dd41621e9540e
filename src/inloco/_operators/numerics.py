"""TensorFlow's CheckNumerics."""

from __future__ import annotations

from typing import Any, TypeVar

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError
from inloco._graph import build, nodes
from inloco._tracing.definition import operator
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

Checked = TypeVar("Checked")


def _verify(x: Tensor, message: str, signed: Any = False) -> None:
    if not dtypes.is_float(x.dtype):
        raise DTypeError(f"it takes floats, not {x.dtype}")
    if not isinstance(message, str):
        raise ArgumentError(f"message must be a string, not {message!r}")
    if not build.is_empty(x.sizes):
        current_trace().effects.append(nodes.Verify(x.dtype, x.sizes, (x.node,), message, bool(signed)))


_verify.__name__ = "check_numerics"
_run = operator(_verify)


def check_numerics(x: Checked, message: str, signed: bool = False) -> Checked:
    """Returns `x` itself, or raises `NumericsError` if it holds a NaN or Inf. It is never optimised away."""
    _run(x, message, signed)
    return x
