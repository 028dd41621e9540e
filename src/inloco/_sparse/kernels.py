"""The sparse operations that are generated kernels, on traced matrices and tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from inloco._base import dtypes, guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Shape
from inloco._graph import build
from inloco._graph.nodes import Node
from inloco._graph.sparse import SampledMatmul, SparseMatmul, SparseSoftmax
from inloco._operators.arithmetic import divide, multiply
from inloco._operators.complex_products import times_matrix
from inloco._operators.complex_rules import bilinear, in_precision
from inloco._sparse.traced import TracedMatrix, TracedPattern
from inloco._tracing.operands import Operand, as_tensor, broadcast_shape, stretched, type_of
from inloco._tracing.tensor import Tensor


def _common_batch(*shapes: Shape) -> Shape:
    if any(len(shape) > 3 for shape in shapes):
        raise ShapeError(f"it takes at most one batch axis, not shapes {_spelled(*shapes)}")
    try:
        return broadcast_shape([shape[:-2] for shape in shapes])
    except ShapeError:
        raise ShapeError(f"the batch sizes of shapes {_spelled(*shapes)} differ, and neither is 1") from None


def _spelled(*shapes: Shape) -> str:
    return " and ".join(map(guards.spell, shapes))


def product(a: TracedMatrix, b: Tensor) -> Tensor:
    if not b.ndim:
        raise ShapeError("it cannot multiply by a scalar; use multiply")
    batch, pattern = _common_batch(a.sizes, b.sizes), a.pattern
    if not guards.must_equal(pattern.width, b.sizes[-min(b.ndim, 2)]):
        raise ShapeError(f"the inner sizes of shapes {_spelled(a.sizes, b.sizes)} differ")
    return times_matrix(partial(_product, pattern, batch), a.values, b)


def _product(pattern: TracedPattern, batch: Shape, values: Tensor, b: Tensor) -> Tensor:
    dtype = type_of([values, b])
    shape = build.settle((*batch, pattern.rows, *b.sizes[1:][-1:]))
    if build.is_empty(shape) or pattern.entries == 0:
        return Tensor(build.full(shape, 0, dtype))
    spans = [each if batch else build.reshape(each, each.shape[1:]) for each in pattern.spans()]
    factors = (as_tensor(each, dtype).node for each in (values, b))
    operands = (*spans, pattern.columns.node, *factors, pattern.pieces.node)
    return Tensor(SparseMatmul(dtype, shape, operands, (pattern.piece_count,), b.ndim > 1))


def _sampled(pattern: TracedPattern, batch: Shape, left: Tensor, right: Tensor) -> Tensor:
    """The dot products of rows of `left` and of `right`, each of which is one matrix or `batch` of them."""
    is_shared = batch not in ((), (1,)) and guards.resolve(pattern.members) == 1
    shape = build.settle((*batch * is_shared, pattern.entries))
    if build.is_empty(shape) or left.sizes[-1] == 0:
        return Tensor(build.full(shape, 0, left.dtype))

    def arranged(x: Tensor) -> Node:
        count = x.sizes[0] if x.ndim == 3 else 1
        return build.reshape(x.node, (*((count, 1) if is_shared else (1, count)), *x.sizes[-2:]))

    operands = (*pattern.spans(), pattern.columns.node, arranged(left), arranged(right))
    return Tensor(SampledMatmul(left.dtype, shape, operands))


def sampled(where: TracedMatrix, a: Tensor, b: Tensor) -> TracedMatrix:
    shapes = where.sizes, a.sizes, b.sizes
    if a.ndim < 2 or b.ndim < 2:
        raise ShapeError(f"it takes two dense matrices, not shapes {_spelled(a.sizes, b.sizes)}")
    batch = _common_batch(*shapes)
    if not guards.must_equal(a.sizes[-1], b.sizes[-2]):
        raise ShapeError(f"the inner sizes of shapes {_spelled(a.sizes, b.sizes)} differ")
    if not (
        guards.must_equal(where.sizes[-2], a.sizes[-2]) and guards.must_equal(where.sizes[-1], b.sizes[-1])
    ):
        raise ShapeError(
            f"a pattern of shape {guards.spell(where.sizes)} does not fit the product of "
            f"{_spelled(a.sizes, b.sizes)}"
        )
    dtype = dtypes.promote(type_of([a, b]), dtypes.FLOAT32)
    values = bilinear(
        partial(_sampled, where.pattern, batch), in_precision(a, dtype), in_precision(b, dtype).mT
    )
    return TracedMatrix(where.pattern, values, bool(batch))


def softmax(a: TracedMatrix) -> TracedMatrix:
    if build.is_empty(a.values.sizes):
        return a
    node = SparseSoftmax(a.dtype, a.values.sizes, (*a.pattern.spans(), a.values.node, a.values.node))
    return replace(a, values=Tensor(node))


def scaled(a: TracedMatrix, factor: Operand, divides: bool) -> TracedMatrix:
    """`factor` is a scalar, or has the shape (batch, 1, 1)."""
    combine = divide if divides else multiply
    if not isinstance(factor, Tensor) or not factor.ndim:
        return replace(a, values=combine(a.values, factor))
    if factor.ndim != 3 or not all(guards.is_equal(size, 1) for size in factor.sizes[1:]):
        raise ShapeError(
            f"the factor must be a scalar or have the shape (batch, 1, 1), not {guards.spell(factor.sizes)}"
        )
    batch, pattern = _common_batch(a.sizes, factor.sizes), a.pattern
    if guards.resolve(pattern.members) == 1:
        return TracedMatrix(pattern, combine(a.values, factor.reshaped(factor.sizes[:2])), True)
    # A sampled matmul of depth 1 brings each entry its member's factor.
    dtype, count = type_of([a.values, factor]), factor.sizes[0]
    left = stretched(in_precision(factor, dtype), (count, guards.resolve(pattern.rows), 1))
    right = Tensor(build.full((pattern.width, 1), 1, dtypes.part_type(dtype)))
    return replace(
        a, values=combine(a.values, left.mapped(lambda part: _sampled(pattern, batch, part, right)))
    )
