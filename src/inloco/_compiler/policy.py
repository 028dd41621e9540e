"""Whether to compute a node inside the kernels that read it. Each refusal comes with its reason.

`why_illegal` says what a kernel cannot do. `why_unprofitable` only weighs costs, and may be tuned freely.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from inloco._base import dtypes, guards
from inloco._base.symbolic import (
    Quotient,
    Symbol,
    atoms,
    dot,
    extent_of,
    key_of,
    packed_strides,
    product,
    slope,
    symbols_of,
    variables_of,
)
from inloco._compiler.attention import suits_attention
from inloco._compiler.groups import Access
from inloco._compiler.long_reductions import SERIAL_ELEMENTS, is_split
from inloco._compiler.memory_formats import innermost_axes
from inloco._compiler.passes import is_constant
from inloco._graph import nodes
from inloco._graph.block_matmul import PackedBlockMatmul
from inloco._graph.convolution import Convolution
from inloco._graph.elements import OPERATIONS
from inloco._graph.nodes import Graph, Node, beneath_views
from inloco._schedule.stage import is_lookup, typical

# In vector instructions. LLVM's time grows faster than a kernel's length.
_KERNEL_COST_LIMIT = 1500
# Work up to this is cheaper to repeat than a store and a load.
_CHEAP = 8
# Characters of an index formula; each pad or scrambling reshape can double it.
_INDEX_LIMIT = 3000
# The stack that each kept row of a kernel may take.
_KEPT_ROW_BYTES = (128 << 10, 32 << 10, 32 << 10)
# In elements: enough to fill a vector.
_LONG_AXIS = 16


def cost_of(node: Node) -> int:
    if isinstance(node, nodes.Map):
        kinds = {(each.dtype.itemsize, dtypes.is_float(each.dtype)) for each in (node, node.operands[0])}
        # Few processors convert between floats and 64-bit integers in vectors.
        is_slow = node.operation == "cast" and (8, False) in kinds and any(is_float for _, is_float in kinds)
        return 16 if is_slow else max(OPERATIONS[node.operation].cost, 1)
    if isinstance(node, nodes.Formula):
        # No processor divides vectors of integers.
        quotients = (each for each in atoms(node.value, nested=True) if isinstance(each, Quotient))
        return 16 * sum(not each.symbols.isdisjoint(nodes.axes(len(node.shape))) for each in quotients)
    if isinstance(node, nodes.Gather) and len(node.index) - 1 in node.looked_up:
        # It goes lane by lane.
        return 16
    return 0 if isinstance(node, nodes.View) or not node.operands else 2


def _widens(node: Node) -> bool:
    """What was narrowed is best stored narrow, and widened by each reader."""
    is_cast = isinstance(node, nodes.Map) and node.operation == "cast"
    return is_cast and node.operands[0].dtype.itemsize < min(node.dtype.itemsize, 4)


def _transposes(view: nodes.View) -> bool:
    return len(view.index) == len(view.shape) and set(view.index) == set(nodes.axes(len(view.shape)))


def _is_pool(node: Node) -> bool:
    """Whether it reduces a view that adds the axes of windows."""
    if not isinstance(node, nodes.Reduce):
        return False
    seen = node.operands[0]
    seen = seen.operands[0] if isinstance(seen, nodes.Choose) else seen
    return isinstance(seen, nodes.View) and seen.inverse is None and len(seen.index) < len(seen.shape)


def _has_unrelated_size(node: Node, access: Access) -> bool:
    """Whether it is looked up along an axis that may be any number of times shorter than its reader's."""
    shared = {symbol for size in access.group.shape for symbol in symbols_of(size)}
    return any(
        isinstance(entry, Symbol) and is_lookup(entry) and symbols_of(size) - shared
        for entry, size in zip(access.index, node.shape, strict=True)
    )


def _nesting_cost(node: Node) -> int:
    # These nest in the emitter, whose depth must stay well inside Python's limit.
    return 25 if isinstance(node, nodes.Choose | nodes.Gather | nodes.Reduce) else cost_of(node)


def _why_convolution_illegal(node: Node, access: Access) -> str | None:
    """Its schedule takes the reader's axes in any order, as for a model whose channels come last."""
    group = access.group
    extents = tuple(extent_of(each) if isinstance(each, Symbol) else each + 1 for each in access.index)
    if extents != node.shape or Counter(access.index) != Counter(group.index):
        return "it ends a convolution, and is read in another order"
    is_elsewhere = group.innermost is not None and group.index[group.innermost] != access.index[1]
    if isinstance(node, Convolution) and is_elsewhere and node.shape[1] != 1:
        return "it ends a convolution, and is read in another layout"
    return None


def _why_rows_too_long(reduction: Node, access: Access) -> str | None:
    assert isinstance(reduction, nodes.Reduce)
    variables = variables_of(access.index)
    rest = product(extent_of(each) for each in access.group.variables if each not in variables)
    # One thread has a row of the reduction's own length anyway. One in pieces is taken to be long.
    is_short = rest == product(reduction.operands[0].shape[axis] for axis in reduction.axes) or (
        (isinstance(rest, int) or not is_split(reduction)) and guards.is_always_at_most(rest, SERIAL_ELEMENTS)
    )
    return None if is_short else "its reader's rows are too long for one thread"


class Policy:
    def __init__(self, graph: Graph, avoids_scratch: bool) -> None:
        self._avoids_scratch = avoids_scratch
        # The position of the update that overwrites each node.
        self._overwritten = {
            each: position for position, node in enumerate(graph.nodes) for each in node.overwritten
        }
        # The latest reduction or product that a node depends on.
        self._anchor: dict[Node, Node] = {}
        # Nodes that are element for element a function of their anchor, and belong in its kernel.
        self._tied: set[Node] = set()
        # Tied nodes that are also read on behalf of a later anchor, so their own kernel stores them.
        self._escaping: set[Node] = set()
        # The cost of a node with all that would be computed for it.
        self._weight: dict[Node, int] = {}
        # Nodes that are computed from a gather, with no anchor in between.
        self._gathered: set[Node] = set()
        self._innermost = cache(partial(innermost_axes, graph))
        for node in graph.nodes:
            self._survey(node)

    def _survey(self, node: Node) -> None:
        anchors = [self._anchor[operand] for operand in node.operands if operand in self._anchor]
        if isinstance(node, nodes.Reduce | nodes.Opaque):
            self._anchor[node] = node
            self._tied.add(node)
        elif anchors:
            anchor = self._anchor[node] = max(anchors, key=lambda each: each.number)
            carries = isinstance(node, nodes.Map)
            if isinstance(node, nodes.View) and node.inverse is not None:
                carries = isinstance(anchor, nodes.Reduce) or (
                    isinstance(anchor, Convolution) and _transposes(node)
                )
            if (
                carries
                and not _widens(node)
                and any(each in self._tied and self._anchor[each] is anchor for each in node.operands)
            ):
                self._tied.add(node)
        self._escaping.update(
            each
            for each in node.operands
            if each in self._tied and self._anchor[each] is not self._anchor[node]
        )
        if isinstance(node, nodes.Gather) or (
            node not in self._tied and not self._gathered.isdisjoint(node.operands)
        ):
            self._gathered.add(node)
        is_free = node in self._tied or isinstance(node, nodes.Version)
        # A single element is hoisted or stored, and so costs its readers nothing.
        weight = cost_of(node) + sum(self._weight[each] for each in node.operands if product(each.shape) != 1)
        self._weight[node] = 0 if is_free else min(weight, _KERNEL_COST_LIMIT)

    def _is_trivial(self, node: Node) -> bool:
        """One cheap step from what lies in memory anyway."""
        if isinstance(node, nodes.Formula):
            return True
        return (
            isinstance(node, nodes.Map)
            and cost_of(node) == 1
            and not any(beneath_views(each).operands for each in node.operands)
        )

    def refusal(self, node: Node, accesses: Sequence[Access]) -> str | None:
        if isinstance(node, nodes.View):
            return self._view_refusal(node, accesses)
        return self.why_illegal(node, accesses) or self.why_unprofitable(node, accesses)

    def charge(self, node: Node, accesses: Sequence[Access]) -> None:
        for access in accesses:
            access.group.cost += _nesting_cost(node)

    def _view_refusal(self, node: nodes.View, accesses: Sequence[Access]) -> str | None:
        if any(sum(len(key_of(entry)) for entry in access.index) > _INDEX_LIMIT for access in accesses):
            return "its index would grow too intricate"
        if is_constant(node):
            return None
        # A reshape of what lies in memory is likely to come out as plain strides.
        if node.inverse is not None and not isinstance(node.operands[0], nodes.View):
            return None
        for access in accesses:
            depths = access.sweep if access.side == "stored" else ()
            if any(
                slope(entry, depth) is None
                for depth in depths
                for entry in nodes.at(node.index, access.index)
            ):
                return "a product needs it in evenly spaced rows"
        return None

    def why_illegal(self, node: Node, accesses: Sequence[Access]) -> str | None:
        deadline = min(
            (self._overwritten.get(beneath_views(each), math.inf) for each in node.operands), default=math.inf
        )
        if any(access.group.position > deadline for access in accesses):
            return "it reads something that is overwritten later"
        if any(isinstance(access.group.leader, nodes.Loop) for access in accesses):
            return "a loop reads it"
        if any(
            access.side == "stored" or (access.side == "copied" and not self._is_trivial(node))
            for access in accesses
        ):
            return "a product reads it many times"
        if isinstance(node, nodes.Arranged) and any(access != access.group.whole() for access in accesses):
            return "its reader needs it in another layout"
        if any(access.group.cost + _nesting_cost(node) > _KERNEL_COST_LIMIT for access in accesses):
            return "the kernel that reads it is full"
        if isinstance(node, nodes.Opaque):
            return self._why_matmul_illegal(node, node, accesses)
        if isinstance(node, nodes.Reduce):
            return self._why_reduction_illegal(accesses)
        return None

    def _why_matmul_illegal(self, product_node: Node, node: Node, accesses: Sequence[Access]) -> str | None:
        """`node` is the product, or is tied to it."""
        (access, *others), shape = accesses, product_node.shape
        group = access.group
        # Attention multiplies in its own type, and picks the two matrices once for a block of queries.
        gives_scores = (
            access.side == "scores"
            and (*access.index[-2:], product_node.dtype) == group.scores_of
            and variables_of(access.index[:-2]) <= set(group.variables) - variables_of(access.index[-2:])
        )
        if gives_scores and not others and suits_attention(product_node):
            return None
        if others or access.sweep or group.has_opaque or group.is_scatter or group.row_variables is not None:
            return "it ends a product, and what reads it is no epilogue"
        if isinstance(product_node, Convolution):
            return _why_convolution_illegal(node, access)
        is_same_order = dot(access.index, packed_strides(shape)) == dot(
            group.index, packed_strides(group.shape)
        )
        is_one_matrix = isinstance(product_node, nodes.Matmul) and len(product_node.operands[1].shape) == 2
        is_one_matrix |= isinstance(product_node, PackedBlockMatmul)
        keeps_rows = is_one_matrix and group.shape[-1:] == shape[-1:]
        if is_same_order and (group.shape == shape or keeps_rows):
            return None
        return "it ends a product, and is read in another order"

    def _why_reduction_illegal(self, accesses: Sequence[Access]) -> str | None:
        if len({(access.group, access.index) for access in accesses}) > 1:
            return "it is a reduction that is read in several places"
        group, variables = accesses[0].group, variables_of(accesses[0].index)
        if (
            group.has_opaque
            or group.is_scatter
            or not variables <= set(group.variables)
            or group.row_variables not in (None, variables)
        ):
            return "it is a reduction whose loops do not fit those of its reader"
        return None

    def why_unprofitable(self, node: Node, accesses: Sequence[Access]) -> str | None:
        group = accesses[0].group
        if any(access.group is not group for access in accesses) and not self._is_trivial(node):
            return "several kernels read it"
        is_uneven = _is_pool(node) or (isinstance(node, nodes.Choose) and node in self._gathered)
        if is_uneven and any(self._runs_across(node, access) for access in accesses):
            # A plain map is turned in registers, but these would go element by element.
            return "its reader runs across its rows"
        size = math.prod(map(typical, node.shape))
        if isinstance(node, nodes.Reduce):
            variables = variables_of(accesses[0].index)
            if math.prod(typical(extent_of(each)) for each in variables) > 1.5 * size:
                return "it is a reduction that would be repeated"
            return _why_rows_too_long(node, accesses[0])
        distinct = list({(access.group, access.index): access for access in accesses}.values())
        if node in self._tied:
            anchor = self._anchor[node]
            if isinstance(anchor, nodes.Opaque):
                if self._is_term_of_stored(node, accesses):
                    return None
                return self._why_matmul_illegal(anchor, node, accesses)
            is_last_step = is_split(anchor) and node.shape == anchor.shape
            return self._why_reduction_illegal(accesses) or (
                _why_rows_too_long(anchor, accesses[0]) if is_last_step else None
            )
        if len(distinct) > 8 and len(distinct) > len({access.group for access in accesses}):
            return "it is read at many different indices"
        if len(distinct) > 1 and node in self._gathered and _has_unrelated_size(node, distinct[0]):
            # As in a resize to a fixed size. Rows that are only picked cost no more than their source.
            if self._weight[node.operands[0] if isinstance(node, nodes.Gather) else node] <= _CHEAP:
                return None
        elif (
            self._weight[node] <= _CHEAP
            or sum(self._evaluations(node, access) for access in distinct) <= 1.5 * size
        ):
            return None
        if self._avoids_scratch or (
            len(distinct) <= 3 and any(access.sweep for access in distinct) and len(distinct) > 1
        ):
            return None
        return "it is costly, and its reader would compute each element several times"

    def _is_term_of_stored(self, node: Node, accesses: Sequence[Access]) -> bool:
        """As the squares that a norm sums after a matmul. In the epilogue they would be a second store."""
        is_term = len(accesses) == 1 and bool(accesses[0].sweep) and accesses[0].side is None
        tied = self._tied.intersection(node.operands)
        return is_term and isinstance(node, nodes.Map) and tied <= self._escaping

    def _runs_across(self, node: Node, access: Access) -> bool:
        written = access.group.written_along
        if not isinstance(written, Symbol) or access.sweep or written not in access.index:
            return False
        last = max((number for number, size in enumerate(node.shape) if size != 1), default=0)
        along = self._innermost().get(node, last)
        is_long = min(typical(node.shape[along]), typical(extent_of(written))) >= _LONG_AXIS
        return is_long and written not in variables_of([access.index[along]])

    def _evaluations(self, node: Node, access: Access) -> int:
        group, used = access.group, variables_of(access.index)
        if not used:
            return 0
        if access.sweep:
            loops = used | set(access.sweep) | (group.row_variables or set())
        elif any(map(is_lookup, used)):
            loops = frozenset(group.variables)
        else:
            # It is hoisted out of the loops inside the last one that it depends on.
            last = max((number for number, each in enumerate(group.variables) if each in used), default=-1)
            loops = frozenset(group.variables[: last + 1])
        count = math.prod(typical(extent_of(each)) for each in loops if not is_lookup(each))
        repeats = any(isinstance(atom, Quotient) for entry in access.index for atom in atoms(entry))
        size = math.prod(
            typical(length)
            for length, entry in zip(node.shape, access.index, strict=True)
            if variables_of([entry])
        )
        # What a pad or a concatenation adds to the loops is cut away again, or is a thin border.
        return min(count, size) if loops == used and not repeats else count

    def row_capacity(self, node: Node, accesses: Sequence[Access]) -> int:
        """Unless 0, the node is computed once a row, into so many elements that several sweeps read."""
        first = accesses[0]
        group, outer = first.group, first.index[:-1]
        if len({access.index for access in accesses}) < 2 or self._weight[node] <= _CHEAP:
            return 0
        if not (
            all(access.index[:-1] == outer for access in accesses)
            and any(access.sweep for access in accesses)
            and group.row_variables == variables_of(outer)
            and group.kept_rows < len(_KEPT_ROW_BYTES)
            and all(access.group is group for access in accesses)
            # Rows shorter than a vector or two are better spread across the lanes.
            and typical(node.shape[-1]) >= 16
        ):
            return 0
        capacity: int = _KEPT_ROW_BYTES[group.kept_rows] // node.dtype.itemsize
        return capacity if guards.is_always_at_most(node.shape[-1], capacity) else 0
