"""Dividing a graph into kernels.

Nodes are visited from last to first. By then all that reads a node is known, as a list of accesses.
The node is either computed at each of them, which hands the accesses on to its operands, or stored.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from inloco._base.symbolic import product, slope, variables_of
from inloco._compiler.groups import Access, Expansion, Group, Place, axis_order
from inloco._compiler.memory_formats import innermost_axes, strides_of
from inloco._compiler.opaque import RULES
from inloco._compiler.policy import Policy
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Node, at
from inloco._schedule.stage import Storage

# Of one kernel. With more, pointers no longer fit in registers, and compiling takes more than linear time.
_STORE_LIMIT = 32


@dataclass
class Fusion:
    places: dict[Node, Place]
    groups: list[Group] = field(default_factory=list)
    expansions: dict[Node, dict[Access, Expansion]] = field(default_factory=dict)
    # For a node kept a row at a time: the access that fills the row, those that read it, and its room.
    rows: dict[Node, tuple[Access, list[Access], int]] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)


def fuse(graph: Graph, places: Mapping[Node, Place], apart: Collection[Node], policy: Policy) -> Fusion:
    """`places` has the inputs and outputs. Nodes in `apart` get a kernel and memory of their own."""
    return _Fuser(graph, places, apart, policy).run()


class _Fuser:
    def __init__(
        self, graph: Graph, places: Mapping[Node, Place], apart: Collection[Node], policy: Policy
    ) -> None:
        self.graph, self.apart, self.policy = graph, apart, policy
        self.result = Fusion(dict(places))
        self.accesses: dict[Node, dict[Access, None]] = {node: {} for node in graph.nodes}
        self.readers = Counter(operand for node in graph.nodes for operand in node.operands)
        self.outputs = set(graph.outputs)
        self.innermost = innermost_axes(graph)
        self.reads_rows = all(
            not node.shape or node.shape[-1] == 1 or _adjacent_axis(node, places[node]) == len(node.shape) - 1
            for node in graph.inputs
        )
        self.output_groups: dict[object, Group] = {}

    def run(self) -> Fusion:
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            accesses = list(self.accesses.pop(node))
            if isinstance(node, nodes.Update):
                self._update(node, position)
            elif isinstance(node, nodes.Version):
                self.result.places[node.base] = self._place(node)
            elif isinstance(node, nodes.Verify):
                self._verify(node, position)
            elif node.operands or isinstance(node, nodes.Formula):
                self._visit(node, position, accesses)
        self.result.groups.reverse()
        return self.result

    def _place(self, node: Node) -> Place:
        if node not in self.result.places:
            storage = Storage(size=product(node.shape) * node.dtype.itemsize)
            self.result.places[node] = Place.strided(storage, strides_of(node, self.innermost))
        return self.result.places[node]

    def _new_group(self, leader: Node, position: int, shaped_like: Node) -> Group:
        self.result.groups.append(Group(leader, position, shaped_like.shape, self.innermost.get(shaped_like)))
        return self.result.groups[-1]

    def _update(self, node: nodes.Update, position: int) -> None:
        base, value, *positions = node.operands
        self.result.places[base] = self._place(node)
        group = self._new_group(node, position, value)
        group.stored.append(node)
        group.is_scatter = bool(positions)
        for operand in (value, *positions):
            self.accesses[operand][group.whole()] = None

    def _verify(self, node: nodes.Verify, position: int) -> None:
        """Joins the first kernel that reads each element of the operand anyway, if there is one."""
        reading = [
            access.group
            for access in self.accesses[node.operands[0]]
            if access == access.group.whole()
            and access.group.shape == node.shape
            and not self.policy.why_illegal(node, [access])
        ]
        group = (
            min(reading, key=lambda group: group.position)
            if reading
            else self._new_group(node, position, node)
        )
        group.stored.insert(0, node)
        self._expand(node, [group.whole()])

    def _visit(self, node: Node, position: int, accesses: list[Access]) -> None:
        if node in self.apart:
            self.result.reasons[node] = "a temporary, because the memory it goes to is still being read"
        elif node not in self.result.places:
            if not accesses:
                return
            if (
                not isinstance(node, nodes.View)
                and not self.policy.why_illegal(node, accesses)
                and (capacity := self.policy.row_capacity(node, accesses))
            ):
                self._keep_row(node, accesses, capacity)
                return
            reason = self.policy.refusal(node, accesses)
            if reason is None:
                self._expand(node, accesses)
                return
            self.result.reasons[node] = reason
        if self._hand_down(node, self._place(node)):
            return
        group = self._host(node, accesses) or self._new_group(node, position, node)
        if (
            self.reads_rows
            and not group.stored
            and (along := _adjacent_axis(node, self._place(node))) is not None
        ):
            group.written_along = group.index[along]
        group.stored.insert(0, node)
        if node in self.outputs:
            self.output_groups[node.shape] = group
        self._expand(node, [group.whole()])

    def _hand_down(self, node: Node, place: Place) -> bool:
        """Lets the operand of a reshape or transpose be written straight into the view's memory."""
        if not isinstance(node, nodes.View) or node.inverse is None or node in self.apart:
            return False
        (source,) = node.operands
        if source in self.result.places or source in self.apart:
            return False
        if not source.operands or isinstance(source, nodes.Version):
            return False
        offset = place.offset_at(node.inverse)
        order = axis_order(len(source.shape), self.innermost.get(source))
        rates = [slope(offset, nodes.axis(number)) for number in order if source.shape[number] != 1]
        if None in rates or rates[-1:] not in ([], [node.dtype.itemsize]):
            return False
        if self.readers[source] > 1:
            # Other readers may share a result that nothing writes again, if it lies as they expect.
            is_final = node in self.outputs and not self.readers[node] and source in self.innermost
            if (
                not is_final
                or offset != Place.strided(place.storage, strides_of(source, self.innermost)).offset
            ):
                return False
        self.result.places[source] = Place(place.storage, offset)
        return True

    def _host(self, node: Node, accesses: list[Access]) -> Group | None:
        """A later kernel that can store the node on the side."""
        if node in self.apart or isinstance(node, nodes.View):
            return None
        if accesses:
            group = min((access.group for access in accesses), key=lambda group: group.position)
            if any(access.group is group and access != group.whole() for access in accesses):
                return None
        elif node in self.outputs and not self.readers[node] and node.shape in self.output_groups:
            group = self.output_groups[node.shape]
        else:
            return None
        if group.shape != node.shape or isinstance(group.leader, nodes.Update):
            return None
        if len(group.stored) >= _STORE_LIMIT or isinstance(group.leader, nodes.Count):
            return None
        return None if self.policy.refusal(node, [group.whole()]) else group

    def _keep_row(self, node: Node, accesses: list[Access], capacity: int) -> None:
        group = accesses[0].group
        variable = group.new_variable(node.shape[-1])
        group.kept_rows += 1
        filling = Access(group, (*accesses[0].index[:-1], variable), (variable,))
        self.result.rows[node] = filling, accesses, capacity
        self._expand(node, [filling])

    def _expand(self, node: Node, accesses: list[Access]) -> None:
        expansions = self.result.expansions[node] = {}
        self.policy.charge(node, accesses)
        for access in accesses:
            # All accesses to a reduction have one index, and share its loops.
            is_scan_loop = isinstance(node, nodes.Reduce) and expansions
            expansion = expansions[access] = (
                expansions[accesses[0]] if is_scan_loop else _expansion(node, access)
            )
            for operand, needed in zip(node.operands, expansion.operands, strict=True):
                self.accesses[operand][needed] = None


def _adjacent_axis(node: Node, place: Place) -> int | None:
    long = (number for number in reversed(range(len(node.shape))) if node.shape[number] != 1)
    return next((each for each in long if slope(place.offset, nodes.axis(each)) == node.dtype.itemsize), None)


def _expansion(node: Node, access: Access) -> Expansion:
    group = access.group
    match node:
        case nodes.View():
            return Expansion((replace(access, index=at(node.index, access.index)),))
        case nodes.Gather():
            index = list(at(node.index, access.index))
            bound = tuple(group.new_lookup(node.operands[0].shape[axis]) for axis in node.looked_up)
            for axis, variable in zip(node.looked_up, bound, strict=True):
                index[axis] = variable
            return Expansion((replace(access, index=tuple(index)), *[access] * len(bound)), bound)
        case nodes.Reduce():
            group.row_variables = variables_of(access.index)
            index = list(access.index)
            bound = tuple(group.new_variable(node.operands[0].shape[axis]) for axis in node.axes)
            for axis, variable in zip(node.axes, bound, strict=True):
                index[axis] = variable
            return Expansion((Access(group, tuple(index), bound),), bound)
        case nodes.Opaque():
            group.has_opaque = True
            return RULES[type(node)].expand(node, access)
    return Expansion((access,) * len(node.operands))
