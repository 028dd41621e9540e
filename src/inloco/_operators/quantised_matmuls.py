"""Matrix products of integers that stand for real numbers."""

from __future__ import annotations

from inloco._base import guards
from inloco._base.dtypes import FLOAT32, FLOAT64
from inloco._operators.matmuls import matmul, widening_matmul
from inloco._operators.quantisation import centred
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

# So many products of 8-bit differences always fit int32.
_DEPTH_LIMIT = (2**31 - 1) // 255**2


def centred_matmul(a: Tensor, a_zero_point: Tensor | None, b: Tensor, b_zero_point: Tensor | None) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)` as float32, from sums that cannot wrap."""
    if a.dtype.itemsize == b.dtype.itemsize == 1 and guards.is_at_most(a.sizes[-1], _DEPTH_LIMIT):
        return as_tensor(widening_matmul(centred(a, a_zero_point), centred(b, b_zero_point)), FLOAT32)
    left, right = (
        as_tensor(x, FLOAT64) - as_tensor(0 if zero_point is None else zero_point, FLOAT64)
        for x, zero_point in ((a, a_zero_point), (b, b_zero_point))
    )
    return as_tensor(matmul(left, right), FLOAT32)
