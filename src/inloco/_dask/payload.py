"""A graph on its way to a worker. Unlike a program's pickle, it is for one version of inloco only."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from inloco._base.dtypes import UINT8, Array
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import Integer, Symbol
from inloco._base.version import __version__
from inloco._dask.node_fields import substituted
from inloco._graph import nodes
from inloco._graph.nodes import Graph, Node, own_fields
from inloco._graph.origin import Origin
from inloco._graph.weight import Weight, releasable, remembered


@dataclass(eq=False)
class Payload:
    """Its digest covers all that decides the results, and is the same in every process."""

    digest: str
    structure: bytes
    constants: list[Array]
    version: str = __version__
    # What a worker has made of it, which so lives as long as Dask keeps the payload.
    opened: object = None

    def __sizeof__(self) -> int:
        return len(self.structure) + sum(each.nbytes for each in self.constants)

    def __dask_tokenize__(self) -> str:
        return self.digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.digest, self.structure, self.constants, self.version)


class _Listed(NamedTuple):
    """A graph, by the places of its nodes in the payload's list."""

    inputs: list[int]
    outputs: list[int]
    effects: list[int]
    nodes: list[int]


def pack(graph: Graph, solved: Mapping[Symbol, Integer]) -> Payload:
    """Inputs take their positions from their order."""
    places: dict[Node, int] = {}
    origins: dict[Origin | None, int] = {None: -1}
    stored: dict[int, tuple[int, Array | Weight]] = {}
    records: list[tuple[type, dict[str, Any], list[int], int]] = []

    def listed(graph: Graph) -> _Listed:
        for node in (*graph.inputs, *graph.nodes):
            if node in places:
                continue
            fields = {name: substituted(value, solved) for name, value in own_fields(node).items()}
            if isinstance(node, nodes.Input):
                fields["position"] = graph.inputs.index(node)
            elif isinstance(node, nodes.Constant):
                fields["stored"] = stored.setdefault(id(node.stored), (len(stored), node.stored))[0]
            fields |= {name: listed(value) for name, value in fields.items() if isinstance(value, Graph)}
            origin = origins.setdefault(node.origin, len(origins) - 1)
            places[node] = len(records)
            records.append((type(node), fields, [places[each] for each in node.operands], origin))
        parts = (graph.inputs, graph.outputs, graph.effects, graph.nodes)
        return _Listed(*([places[node] for node in part] for part in parts))

    whole = listed(graph)
    ranks = {number: rank for rank, number in enumerate(sorted({node.number for node in places}))}
    order = [ranks[node.number] for node in places]
    pickler = pickle.Pickler(stream := io.BytesIO(), 5)
    # Without its memo, a pickle does not depend on which equal objects are one.
    pickler.fast = True
    pickler.dump((whole, records, order, [astuple(each) for each in origins if each]))
    digest, constants = hashlib.sha256(__version__.encode() + stream.getvalue()), []
    for _, each in stored.values():
        constants.append(each.values() if isinstance(each, Weight) else each)
        digest.update(remembered(each, pack, lambda: _digest(constants[-1])))
    return Payload(digest.hexdigest()[:32], stream.getvalue(), constants)


def _digest(values: Array) -> bytes:
    return hashlib.sha256(values.reshape(-1).view(UINT8).data).digest()


def unpack(payload: Payload) -> Graph:
    if payload.version != __version__:
        raise UnsupportedError(
            f"the client has inloco {payload.version} and this worker {__version__}; they must be the same"
        )
    whole, records, order, spelled = pickle.loads(payload.structure)
    origins = [*(Origin(*each) for each in spelled), None]
    constants = [releasable(np.require(each, requirements=["C", "A"])) for each in payload.constants]
    # The nodes that passes add must come after these in program order.
    numbers = [nodes.next_number() for _ in records]
    made: list[Any] = []

    def graph(listed: _Listed) -> Graph:
        return Graph(*(tuple(made[place] for place in part) for part in listed))

    for (kind, fields, operands, origin), rank in zip(records, order, strict=True):
        if issubclass(kind, nodes.Constant):
            fields["stored"] = constants[fields["stored"]]
        fields |= {name: graph(value) for name, value in fields.items() if isinstance(value, _Listed)}
        fields["operands"] = tuple(made[place] for place in operands)
        made.append(kind(**fields, origin=origins[origin], number=numbers[rank]))
    return graph(whole)
