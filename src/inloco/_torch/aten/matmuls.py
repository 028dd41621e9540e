"""Matrix products. 16-bit floats are summed in float32, and rounded once."""

import functools
from collections.abc import Callable
from typing import Any

from inloco._base import dtypes
from inloco._base.errors import UnsupportedError
from inloco._operators.activations import gelu, relu
from inloco._operators.logic import where
from inloco._operators.matmuls import matmul
from inloco._operators.views import swapaxes
from inloco._torch.aten.promotion import is_constant
from inloco._tracing.operands import Operand, as_tensor, widened
from inloco._tracing.tensor import Tensor


def _times(x: Tensor, factor: Operand) -> Tensor:
    return x if is_constant(factor, 1) else x * as_tensor(factor, x.dtype)


def add_product(addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """With a `beta` of 0, not even a NaN in the addend counts."""
    if is_constant(alpha, 0):
        raise UnsupportedError("with an alpha of 0, its kernels differ on whether a NaN counts")
    product = _times(matmul(widened(a), b), alpha)
    if not isinstance(alpha, int | float) and not dtypes.is_half(a.dtype):
        # BLAS then reads neither matrix.
        product = where(as_tensor(alpha) == 0, 0, product)
    if is_constant(beta, 0):
        return product
    addend = as_tensor(addend, product.dtype)
    if not isinstance(beta, int | float):
        addend = where(as_tensor(beta) == 0, 0, addend)
    return product + _times(addend, beta)


def add_products(addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    """The sum over a batch of products is one product, of greater depth."""
    (batch, rows, depth), columns = a.sizes, b.sizes[2]
    a, b = swapaxes(a, 0, 1).reshaped((rows, batch * depth)), b.reshaped((batch * depth, columns))
    return add_product(addend, a, b, beta=beta, alpha=alpha)


def activated(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand, use_gelu: bool
) -> Tensor:
    return (gelu if use_gelu else relu)(add_product(addend, a, b, beta=beta, alpha=alpha))


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return add_product(bias, x, swapaxes(weight, 0, 1))


def _of_one_type(converter: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves mixed types to eager PyTorch to refuse. Its fake tensors let them pass."""

    @functools.wraps(converter)
    def convert(*operands: Tensor, **keywords: Any) -> Any:
        if len({each.dtype for each in operands}) > 1:
            raise UnsupportedError("its operands differ in type")
        return converter(*operands, **keywords)

    return convert


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _of_one_type(lambda a, b: matmul(a, b))),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _of_one_type(add_product)),
    "addbmm": _of_one_type(add_products),
    "_addmm_activation": _of_one_type(activated),
}
