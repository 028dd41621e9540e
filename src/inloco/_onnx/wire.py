"""Reading a model's large tensors straight into arrays, so that protobuf holds no second copy."""

from __future__ import annotations

import os
from typing import BinaryIO

from inloco._base.dtypes import UINT8, Array
from inloco._base.memory import aligned_empty

# A shorter field is not looked into.
_LARGE_BYTES = 16 << 10
# Protobuf refuses deeper messages.
_DEPTH_LIMIT = 100
# By kind of message and number in onnx.proto: the fields that lead to a tensor's `raw_data`.
_FIELDS = {
    ("model", 7): "graph",
    ("model", 25): "function",
    ("function", 7): "node",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    ("node", 5): "attribute",
    ("attribute", 5): "tensor",
    ("attribute", 6): "graph",
    ("tensor", 9): "data",
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def split(stream: BinaryIO) -> tuple[bytes, dict[bytes, Array]]:
    """The model with a short key in place of each large `raw_data`, and the bytes that the keys stand for."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    contents: dict[bytes, Array] = {}
    return _stripped(stream, end, "model", contents, 0), contents


def _stripped(stream: BinaryIO, end: int, kind: str, contents: dict[bytes, Array], depth: int) -> bytes:
    """The message from here to `end`. What is not understood stays as it is, for protobuf to judge."""
    parts: list[bytes] = []
    copied = position = stream.tell()
    while position < end and depth < _DEPTH_LIMIT and (field := _field(stream, position)):
        number, length_start, start, position = field
        inner = _FIELDS.get((kind, number))
        if inner is None or position - start < _LARGE_BYTES or position > end:
            continue
        stream.seek(copied)
        parts.append(stream.read(length_start - copied))
        stream.seek(start)
        if inner == "data":
            # Random, so that no small tensor's own data is taken for a key.
            body, array = os.urandom(16), aligned_empty((position - start,), UINT8)
            contents[body] = array[: stream.readinto(array.data)]  # type: ignore[attr-defined]
        else:
            body = _stripped(stream, position, inner, contents, depth + 1)
        parts += [_encoded(len(body)), body]
        copied = position
    stream.seek(copied)
    return b"".join([*parts, stream.read(end - copied)])


def _field(stream: BinaryIO, position: int) -> tuple[int, int, int, int] | None:
    """Its number, and the places of its length, its contents and its end."""
    stream.seek(position)
    head = stream.read(15)
    if (tag := _decoded(head, 0, 5)) is None:
        return None
    (number, form), after = divmod(tag[0], 8), position + tag[1]
    if form in _FIXED_BYTES:
        return number, after, after, after + _FIXED_BYTES[form]
    if form == _VARINT and (value := _decoded(head, tag[1], 10)):
        return number, after, after, position + value[1]
    if form == _DELIMITED and (length := _decoded(head, tag[1], 5)):
        return number, after, position + length[1], position + length[1] + length[0]
    return None


def _decoded(head: bytes, start: int, longest: int) -> tuple[int, int] | None:
    """A varint, and the place after it."""
    value = 0
    for count, byte in enumerate(head[start : start + longest]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    return None


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
