"""Reductions, normalisations and matrix products."""

from collections.abc import Callable
from functools import partial

from inloco._base.errors import ModelError
from inloco._models.arguments import Converter, Integers, checked_axes, checked_axis
from inloco._onnx.converters import patterns
from inloco._onnx.tensors import element_type
from inloco._operators import matmuls, normalisations, reductions
from inloco._operators.arithmetic import absolute, sqrt, square
from inloco._operators.definition import Operator
from inloco._operators.einsum import einsum
from inloco._operators.functions import log
from inloco._tracing.operands import as_inexact, as_tensor, stretch, widened
from inloco._tracing.tensor import Tensor

_sum = partial(reductions.reduce, "add")


def _reduction(reduce: Callable[..., Tensor]) -> Converter:
    def convert(
        x: Tensor, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        reduced = [] if axes is None else checked_axes(axes, x.ndim)
        if not reduced and not noop_with_empty_axes:
            reduced = list(range(x.ndim))
        return as_tensor(reduce(widened(x), reduced, keepdims=bool(keepdims)), x.dtype)

    return convert


def _position(operation: str) -> Converter:
    def convert(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axes = [checked_axis(axis, x.ndim)]
        return reductions.position_of_extreme(operation, x, axes, bool(keepdims), bool(select_last_index))

    return convert


def _over_rows(operator: Operator) -> Converter:
    def convert(x: Tensor, *, axis: int, opset: int) -> Tensor:
        axis = checked_axis(axis, x.ndim)
        # Older opsets flatten everything from the axis on into one row.
        return operator(x, axis if opset >= 13 else list(range(axis, x.ndim)))

    return convert


def _fitted(operand: Tensor, x: Tensor) -> Tensor:
    """ONNX broadcasts scales and biases one way only."""
    return Tensor(stretch(operand, x.sizes))


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    output_count: int,
) -> list[Tensor]:
    axis = checked_axis(axis, x.ndim)
    shift = None if bias is None else _fitted(bias, x)
    result = as_tensor(
        normalisations.layer_norm(widened(x), _fitted(scale, x), shift, axis, epsilon), scale.dtype
    )
    if output_count == 1:
        return [result]
    axes = normalisations.trailing_axes(x, axis)
    mean = reductions.mean(widened(x), axes, keepdims=True)
    inverse_deviation = normalisations.inverse_root_mean_square(x - mean, axes, epsilon)
    return [result, *(as_tensor(each, element_type(stash_type)) for each in (mean, inverse_deviation))]


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int, output_count: int
) -> list[Tensor]:
    axis = checked_axis(axis, x.ndim)
    result = as_tensor(normalisations.rms_norm(widened(x), _fitted(scale, x), axis, epsilon), scale.dtype)
    if output_count == 1:
        return [result]
    inverse = normalisations.inverse_root_mean_square(
        widened(x), normalisations.trailing_axes(x, axis), epsilon
    )
    return [result, as_tensor(inverse, element_type(stash_type))]


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    opset: int,
) -> Tensor:
    if b.ndim != 2 or not (a.ndim >= 1 if opset >= 29 else a.ndim == 2):
        raise ModelError(f"it cannot multiply tensors of rank {a.ndim} and {b.ndim} in this opset")
    result = matmuls.matmul(widened(a.mT if transA and a.ndim > 1 else a), widened(b.T if transB else b))
    result = _scaled(result, alpha)
    if c is not None and beta != 0:
        result = result + _fitted(_scaled(widened(c), beta), result)
    return as_tensor(result, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else as_tensor(x * factor)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _position("maximum"),
    "ArgMin": _position("minimum"),
    "ReduceL1": _reduction(lambda x, axes, keepdims: _sum(absolute(x), axes, keepdims)),
    "ReduceL2": _reduction(lambda x, axes, keepdims: sqrt(_sum(square(as_inexact(x)), axes, keepdims))),
    "ReduceLogSum": _reduction(lambda x, axes, keepdims: log(_sum(as_inexact(x), axes, keepdims))),
    "ReduceLogSumExp": _reduction(
        lambda x, axes, keepdims: reductions.logsumexp(as_inexact(x), axes, keepdims=keepdims)
    ),
    "ReduceMax": _reduction(partial(reductions.reduce, "maximum")),
    "ReduceMean": _reduction(reductions.mean),
    "ReduceMin": _reduction(partial(reductions.reduce, "minimum")),
    "ReduceProd": _reduction(partial(reductions.reduce, "multiply")),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keepdims: _sum(square(x), axes, keepdims)),
    "Hardmax": _over_rows(normalisations.hardmax),
    "LogSoftmax": _over_rows(normalisations.log_softmax),
    "Softmax": _over_rows(normalisations.softmax),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "Gemm": gemm,
    "MatMul": patterns.matrix_product,
    "Einsum": lambda *operands, equation: einsum(equation, *operands),
    "Det": matmuls.determinant,
}
