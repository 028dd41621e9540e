"""Running totals. They are taken in order, as NumPy's are, and 16-bit floats accumulate in float32."""

from __future__ import annotations

from typing import Any

from inloco._base.dtypes import BOOL, INT64
from inloco._graph import build
from inloco._graph.elements import identity_of
from inloco._graph.sequences import Scan
from inloco._operators.definition import operator
from inloco._operators.padding import pad
from inloco._operators.views import axis_or_flat, flip
from inloco._tracing.operands import as_tensor, total_type, widened
from inloco._tracing.tensor import Tensor


def scan(operation: str, x: Tensor, axis: int) -> Tensor:
    """The primitive, in the type of `x`."""
    if build.is_empty(x.sizes) or x.sizes[axis] == 1:
        return Tensor(build.apply("copy", x.node))
    if x.dtype == BOOL:
        return as_tensor(scan(operation, as_tensor(x, INT64), axis), BOOL)
    wide = widened(x)
    return as_tensor(Tensor(Scan(wide.dtype, wide.sizes, (wide.node,), operation, axis)), x.dtype)


def directed_scan(operation: str, x: Tensor, axis: int, is_exclusive: bool, is_reversed: bool) -> Tensor:
    """An exclusive total leaves its own element out. A reversed scan starts at the end."""
    x = flip(x, axis) if is_reversed else x
    if is_exclusive and not build.is_empty(x.sizes):
        x = pad(x, {axis: (1, -1)}, "constant", identity_of(operation, x.dtype))
    totals = scan(operation, x, axis)
    return flip(totals, axis) if is_reversed else totals


def _accumulate(operation: str, x: Tensor, axis: int | None, dtype: Any) -> Tensor:
    x, axis = axis_or_flat(x, axis, takes_scalars=True)
    return scan(operation, as_tensor(x, total_type(x.dtype, dtype)), axis)


@operator
def cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along an axis, or of the flattened `x`. Integers are summed in 64 bits."""
    return _accumulate("add", x, axis, dtype)


@operator
def cumprod(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running products."""
    return _accumulate("multiply", x, axis, dtype)
