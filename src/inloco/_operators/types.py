"""Operators that change or copy the element type, and those that make a tensor like another."""

from __future__ import annotations

from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.errors import DTypeError
from inloco._operators.definition import operator
from inloco._tracing.operands import Operand, apply, as_tensor, constant, stretched
from inloco._tracing.tensor import Tensor


@operator
def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` as `dtype`. Floats go to integers toward zero, saturating, and NaN gives 0; integers wrap."""
    return Tensor(as_tensor(x, dtypes.as_dtype(dtype)).node)


@operator
def bitcast(x: Tensor, dtype: Any) -> Tensor:
    """The stored bits of `x`, read as a type of the same width."""
    dtype = dtypes.as_dtype(dtype)
    if dtypes.bit_width(dtype) != dtypes.bit_width(x.dtype):
        raise DTypeError(f"{x.dtype} and {dtype} differ in width")
    return Tensor(x.node) if dtype == x.dtype else apply("bitcast", x, dtype=dtype)


@operator
def copy(x: Tensor) -> Tensor:
    """A copy of `x`."""
    return apply("copy", x)


@operator
def full_like(x: Tensor, fill_value: Operand, dtype: Any = None) -> Tensor:
    """The shape of `x`, filled with a value."""
    return stretched(as_tensor(fill_value, x.dtype if dtype is None else dtypes.as_dtype(dtype)), x.sizes)


@operator
def zeros_like(x: Tensor, dtype: Any = None) -> Tensor:
    """The shape of `x`, filled with 0."""
    # A type that has no 0 gets the code 0, as in NumPy.
    return full_like(x, constant(np.zeros((), x.dtype if dtype is None else dtypes.as_dtype(dtype))), dtype)


@operator
def ones_like(x: Tensor, dtype: Any = None) -> Tensor:
    """The shape of `x`, filled with 1."""
    return full_like(x, 1, dtype)
