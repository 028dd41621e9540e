"""The array API standard's differences and running totals, as NumPy has them."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._base.dtypes import BOOL
from inloco._base.errors import ArgumentError
from inloco._base.symbolic import with_entry
from inloco._operators.definition import Operator
from inloco._operators.indexing import sliced
from inloco._operators.joining import concatenate
from inloco._operators.numpy_function import numpy_function
from inloco._operators.padding import pad
from inloco._operators.scans import cumprod, cumsum
from inloco._operators.validation import as_count, as_flag
from inloco._tracing.operands import one_axis, stretch
from inloco._tracing.tensor import Tensor


@numpy_function(views=True)
def diff(
    a: Tensor, n: int = 1, axis: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if not as_count("n", n, low=0):
        return a
    axis = one_axis(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = with_entry(a.sizes, axis, 1)
        pieces = [each for each in (prepend, a, append) if each is not None]
        a = concatenate([each if each.ndim else Tensor(stretch(each, edge)) for each in pieces], axis)
    for _ in range(n):
        later, earlier = sliced(a, axis, 1, None), sliced(a, axis, None, -1)
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


def _register_cumulative(name: str, totals: Operator, initial: int) -> None:
    @numpy_function(name)
    def cumulative(
        x: Tensor,
        /,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: None = None,
        include_initial: Any = False,
    ) -> Tensor:
        if axis is None and x.ndim > 1:
            raise ArgumentError(f"it needs an axis for shape {guards.spell(x.sizes)}")
        result = totals(x, axis, dtype)
        if not as_flag("include_initial", include_initial):
            return result
        return pad(result, {axis or 0: (1, 0)}, "constant", initial)


_register_cumulative("cumulative_sum", cumsum, 0)
_register_cumulative("cumulative_prod", cumprod, 1)
