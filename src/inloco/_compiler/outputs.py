"""Where results are stored. The order of a sum follows fusion and strides, so `out=` must change neither.

Each result is planned as for a new array. If its real destination cannot serve as that, it goes to a
temporary of the same layout, and is copied at the end.
"""

from collections.abc import Collection, Mapping, Sequence

from inloco._base.symbolic import packed_strides, product
from inloco._compiler.checks import Checker
from inloco._compiler.groups import Group, Place
from inloco._compiler.program_order import copy_of
from inloco._graph import nodes
from inloco._graph.build import is_empty
from inloco._graph.nodes import Graph, Node
from inloco._schedule.stage import Stage, Storage, term


def has_sums(graph: Graph) -> bool:
    """Whether the bits of its results may depend on the loops that compute them."""
    return any(isinstance(node, nodes.Reduce | nodes.Opaque) for node in graph.nodes)


def _packed(node: Node, storage: Storage) -> Place:
    return Place.strided(storage, packed_strides(node.shape, node.dtype.itemsize))


class Outputs:
    """`values` are the graph's outputs, cast to the types of their destinations."""

    def __init__(
        self,
        graph: Graph,
        values: Sequence[Node],
        destinations: Sequence[Place],
        inputs: Mapping[Node, Place],
    ) -> None:
        # Each output that needs writing has a node that lives nowhere else.
        self.places: dict[Node, Place] = {}
        # Why a node goes to a temporary.
        self.reasons: dict[Node, str] = {}
        # A stored node, itself or its cast, and where that goes.
        self._copies: list[tuple[Node, Node, Place]] = []
        self._graph, is_ordered = graph, has_sums(graph)
        wanted = [
            (node if is_ordered else value, value, place)
            for node, value, place in zip(graph.outputs, values, destinations, strict=True)
            if not is_empty(node.shape)
        ]
        in_place: dict[Node, Place] = {
            node: place
            for node, _, place in wanted
            if isinstance(node, nodes.Version)
            and node in inputs
            and inputs[node].storage.position == place.storage.position
        }
        for node, value, place in wanted:
            if in_place.get(node) is place:
                self.places[node] = inputs[node]
            elif node in in_place or (node in self.places and is_ordered):
                self._copies.append((node, value, place))
            else:
                is_taken = node in self.places or node in inputs or isinstance(node, nodes.Constant)
                own = copy_of(node) if is_taken else node
                self.places[own] = place
                if value is not node:
                    self._divert(
                        own, value, "a cast to the type of its memory could change the order of a sum"
                    )
                elif is_ordered and place != _packed(own, place.storage):
                    self._divert(own, own, "the strides of its memory could change the order of a sum")

    def _divert(self, node: Node, value: Node, reason: str) -> None:
        self._copies.append((node, value, self.places[node]))
        self.places[node] = _packed(node, Storage(size=product(node.shape) * node.dtype.itemsize))
        self.reasons[node] = f"a temporary, because {reason}"

    def avoid(self, storages: Collection[Storage]) -> None:
        """Nothing is written to these before the end."""
        for node, place in list(self.places.items()):
            if place.storage in storages:
                self._divert(node, node, "the memory it goes to is still being read")

    def final_copies(self) -> list[Stage]:
        casts = [value for node, value, _ in self._copies if value is not node]
        checker = Checker(self._graph.giving(casts))
        return [_copy(node, value, self.places[node], place, checker) for node, value, place in self._copies]


def _copy(node: Node, value: Node, source: Place, destination: Place, checker: Checker) -> Stage:
    loops = Group(node, 0, node.shape)
    element, whole = source.load(node.dtype, loops.index), loops.whole()
    if value is not node:
        cast = term("map", value.dtype, [element], "cast")
        element = checker.computed(value, whole, cast, [element], [whole], ())
    store = term("store", value.dtype, [element], destination.storage, [destination.offset_at(loops.index)])
    return Stage(loops.variables, (store,), (node.origin,) if node.origin else ())
