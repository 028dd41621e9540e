"""Matrix products and determinants."""

from __future__ import annotations

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT32, INT64
from inloco._base.errors import ShapeError, UnsupportedError
from inloco._graph import build
from inloco._graph.sequences import Determinant
from inloco._operators.arithmetic import multiply
from inloco._operators.definition import operator
from inloco._operators.views import expand_dims, squeeze
from inloco._tracing.counts import fitted, may_equal
from inloco._tracing.operands import as_tensor, broadcast_shape, type_of, widened
from inloco._tracing.tensor import Tensor


def _product(a: Tensor, b: Tensor, widens: bool = False) -> Tensor:
    """The primitive, with NumPy's rules for vectors and leading axes."""
    shapes = f"{guards.spell(a.sizes)} and {guards.spell(b.sizes)}"
    if not a.ndim or not b.ndim:
        raise ShapeError(f"it needs at least one axis on each side, not shapes {shapes}")
    left, right = a if a.ndim > 1 else expand_dims(a, 0), b if b.ndim > 1 else expand_dims(b, 1)
    if not may_equal(left.sizes[-1], right.sizes[-2]):
        raise ShapeError(f"inner sizes of {shapes} differ")
    try:
        batch = broadcast_shape([left.sizes[:-2], right.sizes[:-2]])
    except ShapeError:
        raise ShapeError(f"leading sizes of {shapes} do not broadcast") from None
    shape = (*batch, left.sizes[-2], right.sizes[-1])
    result = Tensor(build.matmul(left.node, fitted(right.node, -2, left.sizes[-1]), shape, widens))
    return squeeze(result, [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))


def widening_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32, for int16 operands."""
    return _product(a, b, widens=True)


@operator
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with leading axes broadcast. A constant `b` is packed once, when compiling."""
    dtype = type_of([a, b])
    wide = INT64 if dtype == BOOL else dtypes.widened(dtype)
    # The kernel widens 16-bit floats on its right as it reads them.
    right = b if wide == FLOAT32 and dtypes.is_half(b.dtype) else as_tensor(b, wide)
    return Tensor(as_tensor(_product(as_tensor(a, wide), right), dtype).node)


@operator
def dot(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `dot`, for a `b` of at most two axes."""
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    if b.ndim > 2 and a.ndim > 1:
        raise UnsupportedError(f"its second operand has {b.ndim} axes; use matmul for batches")
    return matmul(a, b)


def check_square(x: Tensor) -> None:
    if x.ndim < 2 or not guards.must_equal(*x.sizes[-2:]):
        raise ShapeError(f"it needs square matrices, not shape {guards.spell(x.sizes)}")


def determinant(x: Tensor) -> Tensor:
    check_square(x)
    if build.is_empty(x.sizes):
        return Tensor(build.full(x.sizes[:-2], 1, x.dtype))
    wide = widened(x)
    return as_tensor(Tensor(Determinant(wide.dtype, x.sizes[:-2], (wide.node,))), x.dtype)
