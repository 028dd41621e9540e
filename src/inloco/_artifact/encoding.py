"""Plain data as bytes: JSON, then the contents of its arrays. Only types marked `stored` can come out."""

from __future__ import annotations

import dataclasses
import importlib
import json
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from inloco._base import dtypes, symbolic
from inloco._base.dtypes import UINT8, Array
from inloco._base.memory import LINE_BYTES, aligned_empty

_Type = TypeVar("_Type", bound=type)
# For `dataclasses.field(metadata=...)`: the field is left out, and comes back as its default.
TRANSIENT = {"is_transient": True}

_LENGTH_BYTES = 8
_ATOMS = frozenset((type(None), bool, int, float, str))
_CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_types: dict[str, type] = {}


class NotStorable(TypeError):
    """A value holds something that is not plain data."""


def stored(kind: _Type) -> _Type:
    """Marks a dataclass or a NamedTuple whose fields are plain data."""
    _types[_name(kind)] = kind
    return kind


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind):
        return tuple(kind._fields)
    return tuple(each.name for each in dataclasses.fields(kind) if each.init and each.metadata != TRANSIENT)


def dumps(value: Any, place: Callable[[Array], Any] = lambda _: None) -> bytes:
    """`place` may keep some bytes elsewhere, and then gives JSON's data that says where."""
    contents = bytearray()
    spans: dict[bytes, list[int]] = {}
    # Holds the objects, so that no identity is used twice.
    numbers: dict[Hashable, tuple[int, Any]] = {}

    def located(memory: Array) -> list[Any]:
        if (elsewhere := place(memory)) is not None:
            return [elsewhere]
        if (data := memory.tobytes()) not in spans:
            contents.extend(bytes(-len(contents) % LINE_BYTES) + data)
            spans[data] = [len(contents) - len(data), len(contents)]
        return spans[data]

    def encoded(each: Any) -> Any:
        if type(each) in _ATOMS:
            return each
        if type(each) is list:
            return list(map(encoded, each))
        key = each if isinstance(each, symbolic.Expression) else id(each)
        if key in numbers:
            return {"again": numbers[key][0]}
        tag, payload = tagged(each)
        numbers[key] = len(numbers), each
        return {tag: payload}

    def tagged(each: Any) -> tuple[str, Any]:
        kind: Any = type(each)
        if kind in _CONTAINERS.values():
            return kind.__name__, list(map(encoded, each))
        if kind is dict:
            return "dict", [[encoded(key), encoded(value)] for key, value in each.items()]
        if kind is range:
            return "range", [each.start, each.stop, each.step]
        if kind is bytes:
            return "bytes", located(np.frombuffer(each, UINT8))
        if isinstance(each, np.dtype):
            return "dtype", each.name
        if kind is np.ndarray:
            memory = np.ascontiguousarray(each).reshape(-1).view(UINT8)
            return "array", [encoded(each.dtype), each.shape, located(memory)]
        if isinstance(each, symbolic.Expression):
            return "expression", [kind.__name__, *map(encoded, each.__reduce__()[1])]
        if _name(kind) not in _types:
            raise NotStorable(f"a {kind.__qualname__} cannot be stored")
        return _name(kind), [encoded(getattr(each, name)) for name in _field_names(kind)]

    text = json.dumps(encoded(value), separators=(",", ":")).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text + contents


def loads(data: bytes | memoryview, fetch: Callable[[Any], Array] | None = None) -> Any:
    """`fetch` gives the bytes that `place` kept. Arrays are read-only, and start on a cache line."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    contents = aligned_empty((len(data) - end,), UINT8)
    contents[:] = np.frombuffer(data, UINT8, offset=end)
    contents.flags.writeable = False
    made: list[Any] = []

    def memory(where: list[Any]) -> Array:
        return fetch(*where) if fetch and len(where) == 1 else contents[slice(*where)]

    makers: dict[str, Callable[[Any], Any]] = {
        **_CONTAINERS,
        "dict": dict,
        "range": lambda bounds: range(*bounds),
        "bytes": lambda where: memory(where).tobytes(),
        "dtype": dtypes.as_dtype,
        "array": lambda fields: np.ndarray(fields[1], fields[0], memory(fields[2])),
        "expression": lambda parts: getattr(symbolic, parts[0])(*parts[1:]),
    }

    def decoded(pairs: list[tuple[str, Any]]) -> Any:
        ((tag, payload),) = pairs
        if tag == "again":
            return made[payload]
        made.append(makers[tag](payload) if tag in makers else _instance(tag, payload))
        return made[-1]

    return json.loads(bytes(data[_LENGTH_BYTES:end]), object_pairs_hook=decoded)


def _instance(name: str, fields: list[Any]) -> Any:
    if name not in _types and name.startswith("inloco."):
        importlib.import_module(name.partition(":")[0])
    kind = _types[name]
    return kind(**dict(zip(_field_names(kind), fields, strict=True)))
