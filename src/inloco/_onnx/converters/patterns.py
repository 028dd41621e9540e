"""Chains of nodes that are recognised, because rounding after each node would spoil their result."""

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32
from inloco._graph import build, nodes
from inloco._graph.nodes import Node, is_map
from inloco._operators import functions, matmuls, normalisations
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _reduced(node: Node, operation: str) -> tuple[Node, tuple[int, ...]] | None:
    """The operand and axes of a reduction that keeps its rank, seen past the casts of 16-bit floats."""
    is_half = dtypes.is_half(node.dtype) and is_map(node, "cast")
    found = node.operands[0] if is_half else node
    if not isinstance(found, nodes.Reduce) or found.operation != operation:
        return None
    (source,) = found.operands
    source = source.operands[0] if is_half and is_map(source, "cast") else source
    return (source, found.axes) if source.dtype == node.dtype else None


def _is_less_its_peak(node: Node, axes: tuple[int, ...]) -> bool:
    if not is_map(node, "subtract") or not isinstance(spread := node.operands[1], nodes.View):
        return False
    index = tuple(
        0 if size == 1 else nodes.axis(number) for number, size in enumerate(spread.operands[0].shape)
    )
    return spread.index == index and _reduced(spread.operands[0], "maximum") == (node.operands[0], axes)


def logarithm(x: Tensor) -> Tensor:
    """Log. In `log(sum(exp(x - max(x))))`, the sum is 1 plus a rest that its rounding may lose."""
    found = _reduced(x.node, "add")
    if found is None or not is_map(found[0], "exp") or not _is_less_its_peak(found[0].operands[0], found[1]):
        return functions.log(x)
    shifted, weights = (
        as_tensor(Tensor(each), dtypes.widened(x.dtype)) for each in (found[0].operands[0], found[0])
    )
    return as_tensor(normalisations.log_of_total(shifted, weights, found[1]), x.dtype)


def _unrounded_softmax(node: Node, is_masked: bool = False) -> Node | None:
    if is_map(node, "cast") and (wide := node.operands[0]).origin is node.origin:
        is_softmax = wide.dtype == FLOAT32 and is_map(wide, "divide") and is_map(wide.operands[0], "exp")
        return wide if is_softmax else None
    # Attention zeroes the rows that are masked throughout.
    if is_map(node, "where") and not is_masked and (inner := _unrounded_softmax(node.operands[2], True)):
        return build.apply("where", node.operands[0], build.cast(node.operands[1], FLOAT32), inner)
    return None


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """MatMul. Attention in 16-bit floats keeps its probabilities in float32."""
    wide = _unrounded_softmax(a.node) if dtypes.is_half(a.dtype) else None
    return matmuls.matmul(a, b) if wide is None else as_tensor(matmuls.matmul(Tensor(wide), b), a.dtype)
