"""Plain data as bytes: JSON, then the contents of its arrays. Only types marked `stored` can come out."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from inloco._base import dtypes, symbolic
from inloco._base.dtypes import UINT8, Array
from inloco._base.forks import imported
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
    encoder = _Encoder(place)
    text = json.dumps(encoder.encoded(value), separators=(",", ":")).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text + encoder.contents


class _Encoder:
    """Whatever JSON lacks becomes `{tag: payload}`, and `{"again": number}` when it is met again."""

    def __init__(self, place: Callable[[Array], Any]) -> None:
        self._place, self.contents = place, bytearray()
        self._spans: dict[bytes, list[int]] = {}
        # Holds the objects, so that no identity is used twice.
        self._numbers: dict[Hashable, tuple[int, Any]] = {}

    def encoded(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if type(value) is list:
            return self._each(value)
        key = value if isinstance(value, symbolic.Expression) else id(value)
        if key in self._numbers:
            return {"again": self._numbers[key][0]}
        tag, payload = self._tagged(value)
        self._numbers[key] = len(self._numbers), value
        return {tag: payload}

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return list(map(self.encoded, values))

    def _tagged(self, value: Any) -> tuple[str, Any]:
        kind: Any = type(value)
        if kind in _CONTAINERS.values():
            return kind.__name__, self._each(value)
        if kind is dict:
            return "dict", list(map(self._each, value.items()))
        if kind is range:
            return "range", [value.start, value.stop, value.step]
        if value is int:
            return "int", None
        if kind is bytes:
            return "bytes", self._located(np.frombuffer(value, UINT8))
        if kind is np.ndarray:
            memory = np.ascontiguousarray(value).reshape(-1).view(UINT8)
            return "array", [value.shape, self.encoded(value.dtype), self._located(memory)]
        if isinstance(value, np.dtype):
            return "dtype", value.name
        if isinstance(value, symbolic.Expression):
            return "expression", [kind.__name__, *self._each(value.__reduce__()[1])]
        if _name(kind) not in _types:
            raise NotStorable(f"a {kind.__qualname__} cannot be stored")
        return _name(kind), self._each(getattr(value, name) for name in _field_names(kind))

    def _located(self, memory: Array) -> list[Any]:
        if (elsewhere := self._place(memory)) is not None:
            return [elsewhere]
        if (data := memory.tobytes()) not in self._spans:
            self.contents += bytes(-len(self.contents) % LINE_BYTES) + data
            self._spans[data] = [len(self.contents) - len(data), len(self.contents)]
        return self._spans[data]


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
        "int": lambda _: int,
        "range": lambda bounds: range(*bounds),
        "bytes": lambda where: memory(where).tobytes(),
        "dtype": dtypes.as_dtype,
        "array": lambda fields: np.ndarray(fields[0], fields[1], memory(fields[2])),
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
        imported(name.partition(":")[0])
    kind = _types[name]
    return kind(**dict(zip(_field_names(kind), fields, strict=True)))
