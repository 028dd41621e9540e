"""Reading the nodes of a graph description."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from inloco._base import capacity
from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, ShapeError
from inloco._directml.description import Description, describe
from inloco._directml.table import TABLE
from inloco._dispatch.descriptions import TensorDesc
from inloco._graph.origin import Origin, originating_from
from inloco._runtime.arrays import as_input


@dataclass(frozen=True, eq=False)
class Operator:
    origin: Origin
    description: Description


@dataclass(frozen=True, eq=False)
class Constant:
    origin: Origin
    # Its elements, along one axis.
    tensor: TensorDesc
    # Plain bytes may be read as any type.
    is_bytes: bool


GraphNode = Operator | Constant


def read_nodes(given: Any) -> tuple[list[GraphNode], dict[Constant, Array]]:
    """The nodes, and apart from them the caller's arrays, which the program must not keep."""
    if isinstance(given, Mapping):
        if unfit := [name for name in given if not isinstance(name, str)]:
            raise ArgumentError(f"Nodes has the key {unfit[0]!r}, and a node's name must be a string")
        entries = [(value, name, f"node {name!r}") for name, value in given.items()]
    elif isinstance(given, list | tuple):
        entries = [(value, f"node {number}", f"node {number}") for number, value in enumerate(given)]
    else:
        raise ArgumentError(f"Nodes must be a list, or a dict by name, not a {type(given).__name__}")
    nodes: list[GraphNode] = []
    arrays = {}
    for value, name, place in entries:
        if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Mapping):
            nodes.append(_operator(value[0], value[1], name, place))
        else:
            constant, array = _constant(value, name, place)
            nodes.append(constant)
            arrays[constant] = array
    return nodes, arrays


def _operator(operator_type: Any, fields: Mapping[str, Any], name: str, place: str) -> Operator:
    is_known = isinstance(operator_type, str) and operator_type in TABLE
    origin = Origin(operator_type if is_known else "compile_graph", place, name)
    with originating_from(origin):
        return Operator(origin, describe(operator_type, fields))


def _constant(value: Any, name: str, place: str) -> tuple[Constant, Array]:
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    if not (is_bytes or hasattr(value, "__array__") or hasattr(value, "__dlpack__")):
        raise ArgumentError(
            f"{place} must be a pair of a type and a dict of its fields, or a constant as an array or bytes, "
            f"not a {type(value).__name__}"
        )
    origin = Origin("constant", place, name)
    with originating_from(origin):
        array = np.frombuffer(bytes(value), np.uint8) if is_bytes else as_input(value, "its data")
        if not array.size:
            raise ShapeError("it is empty")
        capacity.require(array.nbytes, "a copy of it")
        return Constant(origin, TensorDesc(array.size, array.dtype), is_bytes), array
