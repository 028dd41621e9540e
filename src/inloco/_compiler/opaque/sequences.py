"""Scans, sorts, searches, compaction, suppression, accumulating scatters and determinants.

Their kernels read each element of an operand once, so what makes the operands fuses into them too.
An opaque term lists the group's index among its integers, which keeps the stage's loops apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from inloco._artifact.checks import IndexCheck
from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT64, INT64, UINT8, DType
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import (
    Integer,
    Symbol,
    ceiling_divide,
    clamp,
    dot,
    extent_of,
    packed_strides,
    product,
    step,
)
from inloco._base.target import Machine
from inloco._compiler.groups import Access, Expansion
from inloco._compiler.opaque.rule import Rule, over_box
from inloco._graph.nodes import Node, at, axes
from inloco._graph.sequences import (
    Accumulation,
    Compaction,
    Determinant,
    Ranking,
    Scan,
    Search,
    Sort,
    Suppression,
)
from inloco._schedule.boxes import Box
from inloco._schedule.stage import (
    ACCUMULATION_WAYS,
    LIST_SLACK,
    RANKING_BLOCK,
    SHORT_LIST,
    Storage,
    Template,
    Term,
    is_lookup,
    term,
)

# A piece of an accumulation has at least so many values, and enough more to pay for clearing its totals.
_PIECE_VALUES, _VALUES_PER_TOTAL, _MOST_PIECES = 1 << 15, 32, 128
# Several copies of so many totals still fit the first cache.
_FEW_TOTALS = 512


def _scratch(dtype: DType, count: Integer, offset: Integer = 0) -> Term:
    return term("load", dtype, (), Storage(size=count * dtype.itemsize), [offset])


def _expand_scan(_: Scan, access: Access) -> Expansion:
    return Expansion((access.group.whole(),))


def _lower_scan(node: Scan, access: Access, _: Expansion, operands: Sequence[Term], __: Machine) -> Term:
    template = Template("scan", (node.operation, node.axis))
    return term("opaque", node.dtype, operands, template, access.group.index)


def _greatest_so_far(value: Term, _: Sequence[Term], __: Sequence[Symbol]) -> Term:
    """The schedule carries this along beside the total."""
    return term("segment", value.dtype, [value], "maximum")


def _expand_ranking(node: Ranking, access: Access) -> Expansion:
    group, index = access.group, list(access.group.index)
    index[node.axis] = position = group.new_variable(node.operands[0].shape[node.axis])
    return Expansion((Access(group, tuple(index), (position,)),), (position,))


def _list_room(size: Integer) -> Integer:
    """The bytes that a processor needs in the arena for a list of `size` bytes that it sorts."""
    return ceiling_divide(size + LIST_SLACK, LINE_BYTES) * LINE_BYTES * step(size - SHORT_LIST - 1)


def _for_each_row(node: Node, axis: int, room: Integer) -> Term:
    """A byte more, since a storage cannot be empty."""
    return _scratch(UINT8, product((*node.shape[:axis], *node.shape[axis + 1 :])) * room + 1)


def _lower_ranking(
    node: Ranking, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    """The kernel sorts between two lists for each row. The room for one is the term's last integer.

    Before it, a sort has the span of the ranks that are needed.
    """
    (x,), count, is_sort = node.operands, node.shape[node.axis], isinstance(node, Sort)
    length, enough, key_bytes = x.shape[node.axis], 2 * count + RANKING_BLOCK, max(x.dtype.itemsize, 4)
    if machine.is_gpu:
        room = length * 2 * key_bytes
    else:
        capacity = length if count == length else length - (length - enough) * step(length - enough)
        room = _list_room(capacity * (key_bytes if is_sort else INT64.itemsize))
    template = Template("sort" if is_sort else "ranking", (node.axis, node.descending))
    operands = [*operands, _for_each_row(node, node.axis, 2 * room)]
    needed = node.needed or (0, length) if isinstance(node, Sort) else ()
    return term(
        "opaque", node.dtype, operands, template, (*access.group.index, *needed, room), expansion.bound
    )


def _expand_compaction(node: Compaction, access: Access) -> Expansion:
    group = access.group
    position, chunk = (group.new_variable(each.shape[0]) for each in node.operands[1:])
    element, tally = (Access(group, (each,), (each,)) for each in (position, chunk))
    return Expansion((element, element, tally), (position, chunk))


def _lower_compaction(
    node: Compaction, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    return term("opaque", node.dtype, operands, Template("compaction"), access.index, expansion.bound)


def _expand_search(node: Search, access: Access) -> Expansion:
    group = access.group
    bound = (group.new_variable(node.operands[0].shape[0]),)
    return Expansion((Access(group, bound, bound, "stored"), group.whole()), bound)


def _lower_search(
    node: Search, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    return term("opaque", INT64, operands, Template("search", node.side), access.group.index, expansion.bound)


def _expand_suppression(node: Suppression, access: Access) -> Expansion:
    group, (image, label, _) = access.group, access.group.index
    bound = (group.new_variable(node.operands[0].shape[2]),)
    score, edge = (Access(group, (*row, *bound), bound) for row in ((image, label), (image,)))
    return Expansion((score, score, *[edge] * 4, Access(group, ())), bound)


def _lower_suppression(
    node: Suppression, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    """A GPU has a flag for each box. A processor has the boxes that it keeps, and the lists of a ranking."""
    length, template = node.operands[0].shape[2], Template("suppression", (2, True, node.is_inclusive))
    if machine.is_gpu:
        rooms, memory = [], [length]
    else:
        vectors = ceiling_divide(node.shape[2] * operands[-1].dtype.itemsize, machine.vector_bytes)
        rooms = [vectors * machine.vector_bytes * len(Box._fields), _list_room(length * INT64.itemsize)]
        memory = [rooms[0], 2 * rooms[1]]
    operands = [*operands, *(_for_each_row(node, 2, each) for each in memory)]
    return term("opaque", INT64, operands, template, (*access.group.index, *rooms), expansion.bound)


def _expand_accumulation(node: Accumulation, access: Access) -> Expansion:
    group = access.group
    index = tuple(0 if size == 1 else group.new_variable(size) for size in node.operands[1].shape)
    sweep = tuple(each for each in index if isinstance(each, Symbol))
    reads = [Access(group, index, sweep)] * (len(node.operands) - 1)
    return Expansion((group.whole(), *reads), (*sweep, *map(group.new_lookup, node.limits)))


def _copies_of(node: Accumulation) -> tuple[Integer, Integer]:
    """Where any two values may meet, threads take pieces of them, each with totals of its own.

    Few totals have several copies in each piece too, lest a value wait for the sum of the one before.
    """
    values, size = node.operands[1].shape, product(node.shape)
    is_free = not (node.in_order and dtypes.is_float(node.dtype))
    all_meet = set(node.index).isdisjoint(axes(len(values)))
    if not (is_free and all_meet) or any(map(guards.has_counts, (*values, size))):
        return 1, 1
    pieces = 1 + clamp(product(values) // (_PIECE_VALUES + _VALUES_PER_TOTAL * size), _MOST_PIECES)
    return pieces, 1 + (ACCUMULATION_WAYS - 1) * step(_FEW_TOTALS - size)


def _lower_accumulation(
    node: Accumulation, access: Access, expansion: Expansion, operands: Sequence[Term], machine: Machine
) -> Term:
    """The term's last integers are the pieces, the copies of the totals in each, and the bytes of a copy."""
    base, value, *given = operands
    lookups = [each for each in expansion.bound if is_lookup(each)]
    positions = [
        term(
            "lookup",
            INT64,
            [position, term("integer", INT64, integers=[variable])],
            IndexCheck(node.number, node.origin, extent_of(variable)),
            bound=[variable],
        )
        for position, variable in zip(given, lookups, strict=True)
    ]
    strides, index = packed_strides(node.shape, node.dtype.itemsize), access.group.index
    pieces, ways = (1, 1) if machine.is_gpu else _copies_of(node)
    copies = pieces * ways
    room = product(node.shape) * node.dtype.itemsize
    # Threads that share a cache line, or the pair that is fetched with it, would take it from each other.
    room = room if copies == 1 else ceiling_divide(room, LINE_BYTES) * LINE_BYTES + 2 * LINE_BYTES
    own = term("load", node.dtype, (), Storage(size=room * copies), [dot(index, strides)])
    offset = dot(at(node.index, (*expansion.operands[1].index, *lookups)), strides)
    target = term("load", node.dtype, (), own.detail, [offset])
    operands, template = [base, own, value, target, *positions], Template("accumulation", node.operation)
    return term("opaque", node.dtype, operands, template, (*index, pieces, ways, room), expansion.bound)


def _greatest_in_accumulation(value: Term, operands: Sequence[Term], bound: Sequence[Symbol]) -> Term:
    return over_box(value, operands, [each for each in bound if not is_lookup(each)])


def _expand_determinant(node: Determinant, access: Access) -> Expansion:
    group = access.group
    bound = tuple(map(group.new_variable, node.operands[0].shape[-2:]))
    return Expansion((Access(group, (*group.index, *bound), bound),), bound)


def _lower_determinant(
    node: Determinant, access: Access, expansion: Expansion, operands: Sequence[Term], _: Machine
) -> Term:
    matrices = _scratch(FLOAT64, product(node.operands[0].shape))
    template = Template("determinant")
    return term("opaque", node.dtype, [*operands, matrices], template, access.group.index, expansion.bound)


RULES: dict[type[Node], Rule] = {
    Scan: Rule(_expand_scan, _lower_scan, _greatest_so_far, tests_operands=True),
    Ranking: Rule(_expand_ranking, _lower_ranking, tests_operands=True),
    Sort: Rule(_expand_ranking, _lower_ranking, tests_operands=True),
    Compaction: Rule(_expand_compaction, _lower_compaction, tests_operands=True),
    Search: Rule(_expand_search, _lower_search, tests_operands=True),
    Suppression: Rule(_expand_suppression, _lower_suppression, tests_operands=True),
    Accumulation: Rule(
        _expand_accumulation, _lower_accumulation, _greatest_in_accumulation, tests_operands=True
    ),
    Determinant: Rule(_expand_determinant, _lower_determinant, tests_operands=True),
}
