"""From fusion's decisions to stages."""

from collections.abc import Sequence

from inloco._artifact.checks import IndexCheck
from inloco._base.dtypes import UINT8
from inloco._base.symbolic import Symbol, extent_of, packed_strides, product
from inloco._base.target import Machine
from inloco._compiler.checks import Checker
from inloco._compiler.fusion import Fusion
from inloco._compiler.groups import Access, Expansion, Group, Place
from inloco._compiler.opaque import RULES
from inloco._graph import nodes
from inloco._graph.attention import Probe
from inloco._graph.nodes import Graph, Node, at
from inloco._graph.origin import Origin
from inloco._schedule.stage import BYTE_VALUES, Stage, Storage, Term, literal, term


def lower(graph: Graph, fusion: Fusion, machine: Machine) -> list[Stage]:
    """A stage for each of `fusion.groups`."""
    return _Lowering(fusion, machine, Checker(graph)).run(graph)


class _Lowering:
    def __init__(self, fusion: Fusion, machine: Machine, checker: Checker) -> None:
        self.fusion, self.machine, self.checker = fusion, machine, checker
        self.terms: dict[tuple[Node, Access], Term] = {}
        self.constants: dict[Storage, nodes.Constant] = {}

    def run(self, graph: Graph) -> list[Stage]:
        origins: dict[Group, dict[Origin, None]] = {group: {} for group in self.fusion.groups}
        for node in graph.nodes:
            for access, expansion in self.fusion.expansions.get(node, {}).items():
                operands = [self._read(*pair) for pair in zip(node.operands, expansion.operands, strict=True)]
                value = self._compute(node, access, expansion, operands)
                self.terms[node, access] = self.checker.computed(
                    node, access, value, operands, expansion.operands, expansion.bound
                )
                if node.origin is not None:
                    origins[access.group][node.origin] = None
            if node in self.fusion.rows:
                filling, readers, capacity = self.fusion.rows[node]
                row = term("row", node.dtype, [self.terms[node, filling]], capacity, bound=filling.sweep)
                for access in readers:
                    self.terms[node, access] = term(
                        "row_element", node.dtype, [row], integers=access.index[-1:]
                    )
        stages = []
        for group in self.fusion.groups:
            if group.leader.origin is not None:
                origins[group][group.leader.origin] = None
            stores = tuple(self._store(node, group) for node in group.stored)
            stages.append(Stage(group.variables, stores, tuple(origins[group])))
        # Only now is it known which constants are read as they are, and not from panels.
        for storage in {each for stage in stages for each in stage.storages("load")} & self.constants.keys():
            storage.constant = self.constants[storage].values
            assert storage.constant.flags.c_contiguous
        return stages

    def _store(self, node: Node, group: Group) -> Term:
        if isinstance(node, nodes.Verify):
            return self.terms[node, group.whole()]
        place, whole = self.fusion.places[node], group.whole()
        if not isinstance(node, nodes.Update):
            return term(
                "store", node.dtype, [self._read(node, whole)], place.storage, [place.offset_at(group.index)]
            )
        value, *given = (self._read(operand, whole) for operand in node.operands[1:])
        variables = [group.new_lookup(limit) for limit in node.limits]
        positions = [
            _lookup(node, position, variable, term("integer", position.dtype, integers=[variable]))
            for position, variable in zip(given, variables, strict=True)
        ]
        offset = place.offset_at(at(node.index, (*group.index, *variables)))
        return term("store", node.dtype, [value, *positions], place.storage, [offset], variables)

    def _read(self, node: Node, access: Access) -> Term:
        computed = self.terms.get((node, access))
        if computed is not None:
            return computed
        if isinstance(node, Probe):
            return self.checker.source(node, access, term("supplied", node.dtype, integers=access.index))
        if isinstance(node, nodes.Constant) and product(node.shape) == 1 and access.side != "stored":
            return self.checker.source(node, access, literal(node.values))
        if isinstance(node, nodes.Constant) and node not in self.fusion.places:
            self.constants[storage := Storage()] = node
            self.fusion.places[node] = Place.strided(storage, packed_strides(node.shape, node.dtype.itemsize))
        value = self.fusion.places[node].load(node.dtype, access.index)
        if isinstance(node, nodes.Version):
            return self.checker.updated(node, access, value)
        return value if node.operands else self.checker.source(node, access, value)

    def _compute(self, node: Node, access: Access, expansion: Expansion, operands: Sequence[Term]) -> Term:
        match node:
            case nodes.View() | nodes.Verify() | nodes.Count() | nodes.Map(operation="copy"):
                return operands[0]
            case nodes.Map(operation="masked"):
                return operands[1]
            case nodes.Map():
                return term("map", node.dtype, operands, node.operation)
            case nodes.Formula():
                return term("integer", node.dtype, integers=at([node.value], access.index))
            case nodes.Choose():
                return term("choose", node.dtype, operands, integers=at([node.condition], access.index))
            case nodes.Gather():
                result = operands[0]
                for index, variable in zip(operands[1:], expansion.bound, strict=True):
                    result = _lookup(node, index, variable, result)
                return result
            case nodes.Reduce():
                return term("reduce", node.dtype, operands, node.operation, bound=expansion.bound)
            case nodes.Opaque():
                return RULES[type(node)].lower(node, access, expansion, operands, self.machine)
        raise AssertionError(f"no lowering for {node}")


def _lookup(node: Node, position: Term, variable: Symbol, body: Term) -> Term:
    is_byte = position.kind == "map" and position.detail == "cast" and position.operands[0].dtype == UINT8
    if is_byte and extent_of(variable) == BYTE_VALUES:
        # Every byte is in range.
        return term("lookup", body.dtype, [position.operands[0], body], bound=[variable])
    check = IndexCheck(node.number, node.origin, extent_of(variable))
    return term("lookup", body.dtype, [position, body], check, bound=[variable])
