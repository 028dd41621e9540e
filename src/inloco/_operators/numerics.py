"""TensorFlow's CheckNumerics, and what operators do for the sake of checked runs."""

from __future__ import annotations

from typing import Any, TypeVar, cast

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError
from inloco._graph import build, nodes
from inloco._operators.definition import operator
from inloco._runtime.arrays import is_dask_array
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

Checked = TypeVar("Checked")


def reported_whole(x: Tensor) -> Tensor:
    """The same values, for a result that is cut or put together from others.

    A checked run tests an operator's last arithmetic, and should report an index into the result.
    """
    return x.mapped(lambda part: part + -0.0) if dtypes.is_float(x.dtype) else x


def _verify(x: Tensor, message: str, signed: Any = False) -> None:
    if not dtypes.is_float(x.dtype):
        raise DTypeError(f"it takes floats, not {x.dtype}")
    if not isinstance(message, str):
        raise ArgumentError(f"message must be a string, not {message!r}")
    if not build.is_empty(x.sizes):
        current_trace().effects.append(nodes.Verify(x.dtype, x.sizes, (x.node,), message, bool(signed)))


def _verified(x: Tensor, message: str, signed: Any = False) -> Tensor:
    _verify(x, message, signed)
    return x


_verify.__name__ = _verified.__name__ = "check_numerics"
# The later of the two keeps the name in the table of operators.
_run_lazily, _run = operator(_verified), operator(_verify)


def check_numerics(x: Checked, message: str, signed: bool = False) -> Checked:
    """Returns `x` itself, or raises `NumericsError` if it holds a NaN or Inf. It is never optimised away."""
    if is_dask_array(x):
        # Only an array that carries the check would ever have it run.
        return cast(Checked, _run_lazily(x, message, signed))
    _run(x, message, signed)
    return x
