"""Products and softmax over compressed sparse rows."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.symbolic import Integer, Symbol, dot, packed_strides, product
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion, Group
from inloco._compiler.opaque.rule import Rule, over_box
from inloco._graph.nodes import Node, broadcast_index
from inloco._graph.sparse import SampledMatmul, SparseMatmul, SparseSoftmax
from inloco._schedule.stage import Storage, Template, Term, plain, term


def _reads(group: Group, bound: tuple[Symbol, ...], *indices: Sequence[Integer]) -> Expansion:
    return Expansion(tuple(Access(group, tuple(index), bound, "stored") for index in indices), bound)


def _segment(operation: str, value: Term, operands: Sequence[Term], entry: Symbol) -> Term:
    return term("segment", value.dtype, [value, *operands[:2]], operation, bound=[entry])


def _at_column(value: Term, operands: Sequence[Term], column: Symbol) -> Term:
    return term("lookup", value.dtype, [operands[2], value], bound=[column])


def _expand_product(node: SparseMatmul, access: Access) -> Expansion:
    starts, _, columns, values, dense, pieces = node.operands
    width = access.index[-1:] if node.has_width else ()
    *batch, row = access.index[: len(access.index) - len(width)]
    entry = access.group.new_variable(columns.shape[0])
    column = access.group.new_lookup(dense.shape[-1 - len(width)])
    pointer = broadcast_index(starts.shape, batch, row)
    field = access.group.new_variable(pieces.shape[0])
    return _reads(
        access.group,
        (entry, column, field),
        pointer,
        pointer,
        [entry],
        broadcast_index(values.shape, batch, entry),
        broadcast_index(dense.shape, batch, column, *width),
        [field],
    )


def _lower_product(
    node: SparseMatmul, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    # A piece meets at most two long rows, and has a slot for the sum of each.
    (pieces,), starts = node.limits, node.operands[0]
    slot = access.group.new_variable(2 * pieces)
    # Members with a pattern of their own have pieces of their own; those that share one each need a copy.
    is_shared = len(node.shape) - node.has_width > 1 and starts.shape[:-1] in ((), (1,))
    axes = [0] * is_shared + [-1] * node.has_width
    shape = (2 * pieces, *(node.shape[axis] for axis in axes))
    offset = dot((slot, *(access.index[axis] for axis in axes)), packed_strides(shape, node.dtype.itemsize))
    partial = term("load", node.dtype, (), Storage(size=product(shape) * node.dtype.itemsize), [offset])
    return term(
        "opaque",
        node.dtype,
        [*plain(operands), partial],
        Template("sparse matmul"),
        [pieces, access.index[-1] if node.has_width else 0],
        (*expansion.bound, slot),
    )


def _greatest_in_product(value: Term, operands: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    return _segment("maximum", _at_column(value, operands, bound[1]), operands, bound[0])


def _row_of_entry(node: Node, group: Group) -> tuple[Integer, ...]:
    """A member and a row, which the schedule keeps in step with the entry."""
    return tuple(0 if size == 1 else group.new_variable(size) for size in node.operands[0].shape)


def _expand_sampled(node: SampledMatmul, access: Access) -> Expansion:
    left, right = node.operands[3:]
    member, row = pointer = _row_of_entry(node, access.group)
    copy, entry = (0, *access.index)[-2:]
    column, depth = access.group.new_lookup(right.shape[2]), access.group.new_variable(left.shape[3])
    return _reads(
        access.group,
        (column, depth),
        pointer,
        pointer,
        [entry],
        broadcast_index(left.shape, (copy, member), row, depth),
        broadcast_index(right.shape, (copy, member), column, depth),
    )


def _lower_sampled(
    node: SampledMatmul, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    template = Template("sampled matmul")
    return term("opaque", node.dtype, plain(operands), template, access.index[-1:], expansion.bound)


def _greatest_in_sampled(value: Term, operands: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    return _at_column(over_box(value, operands, bound[1:]), operands, bound[0])


def _expand_softmax(node: SparseSoftmax, access: Access) -> Expansion:
    pointer, other = _row_of_entry(node, access.group), access.group.new_variable(node.shape[-1])
    return _reads(access.group, (other,), pointer, pointer, access.index, (*access.index[:-1], other))


def _lower_softmax(
    node: SparseSoftmax, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    dtype, (other,) = node.dtype, expansion.bound
    peak = _segment("maximum", operands[3].plain, operands, other)

    def weight(value: Term) -> Term:
        return term("map", dtype, [term("map", dtype, [value, peak], "subtract")], "exp")

    total = _segment("add", weight(operands[3].plain), operands, other)
    # The entry's own value keeps its test: a -Inf leaves no trace in the result.
    value = term("map", dtype, [weight(operands[2]), total], "divide")
    return term("opaque", dtype, [*operands[:2], value], Template("sparse softmax"), access.index[-1:])


def _greatest_in_softmax(value: Term, operands: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    return _segment("maximum", value, operands, bound[0])


RULES: dict[type[Node], Rule] = {
    SparseMatmul: Rule(_expand_product, _lower_product, _greatest_in_product),
    SampledMatmul: Rule(_expand_sampled, _lower_sampled, _greatest_in_sampled),
    SparseSoftmax: Rule(_expand_softmax, _lower_softmax, _greatest_in_softmax),
}
