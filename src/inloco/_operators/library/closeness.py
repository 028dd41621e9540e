"""Comparing whole arrays, and comparing within a tolerance."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._operators.arithmetic import subtract
from inloco._operators.logic import equal, isfinite, isnan
from inloco._operators.numpy_function import numpy_function
from inloco._tracing.operands import Operand, as_inexact
from inloco._tracing.tensor import Tensor


def _are_same(a: Any, b: Any, equal_nan: bool) -> Any:
    return equal(a, b) | (isnan(a) & isnan(b)) if equal_nan else equal(a, b)


@numpy_function(order="ufunc")
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Any:
    wanted: Any = as_inexact(b) if isinstance(b, Tensor) else b * 1.0
    is_near = abs(subtract(a, wanted)) <= atol + rtol * abs(wanted)
    return (is_near & isfinite(wanted)) | _are_same(a, wanted, equal_nan)


@numpy_function()
def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Any:
    return isclose(a, b, rtol, atol, equal_nan).all()


@numpy_function()
def array_equal(a1: Tensor, a2: Tensor, equal_nan: bool = False) -> Any:
    is_alike = a1.ndim == a2.ndim and all(map(guards.is_equal, a1.sizes, a2.sizes))
    return is_alike and _are_same(a1, a2, equal_nan).all()
