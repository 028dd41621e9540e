"""Reading a flatbuffer into plain records, with every offset and index checked."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from inloco._base.dtypes import Array
from inloco._base.errors import InlocoError, ModelError, UnsupportedError
from inloco._base.mistaken_files import what_it_is
from inloco._dispatch.descriptions import Quantization
from inloco._dispatch.model_files import opened
from inloco._graph.build import RANK_LIMIT
from inloco._tflite.identify import IDENTIFIER

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

_VERSION = 3
# Where an OperatorCode's table of fields has `builtin_code`.
_BUILTIN_CODE_SLOT = 10
# Offsets may point to one thing many times. Reading stops at this multiple of the file's size.
_REREADING = 16


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_OPTIONS, _LATER_OPTIONS = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)


@dataclass(frozen=True)
class Sparsity:
    order: Sequence[int]
    block_map: Sequence[int]
    # For each level: its size if it is dense, else its segments and indices.
    levels: Sequence[int | tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class TensorRecord:
    name: str
    # The schema's name, in lower case.
    type: str
    shape: tuple[int, ...]
    resizable: frozenset[int]
    # A view of the file; None unless the tensor is a constant.
    contents: Array | None
    quantization: Quantization | None
    has_custom_quantization: bool
    sparsity: Sparsity | None
    is_variable: bool


@dataclass(frozen=True)
class OperatorRecord:
    name: str
    is_custom: bool
    # -1 for one that is left out.
    inputs: Sequence[int]
    outputs: Sequence[int]
    # By the schema's field names. A custom operator has the bytes `custom_options`.
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Subgraph:
    tensors: Sequence[TensorRecord]
    inputs: Sequence[int]
    outputs: Sequence[int]
    operators: Sequence[OperatorRecord]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class ModelFile:
    title: str
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, Signature]
    metadata: Mapping[str, bytes]
    data: bytes


class _Bytes(bytes):
    """The generated reader checks its other reads, but would let a string run past the end."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and not 0 <= key.start <= key.stop <= len(self):
            raise IndexError(key)
        return super().__getitem__(key)


def open_model(source: Source) -> ModelFile:
    if isinstance(source, bytes | bytearray | memoryview):
        path, title, label, data = None, "the model", "the data", _Bytes(source)
    else:
        path = Path(os.fsdecode(source))
        try:
            with opened(source) as stream:
                title, label, data = path.name, str(path), _Bytes(stream.read())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not data.startswith(IDENTIFIER, 4):
        reason = what_it_is(path) or ": it lacks the identifier TFL3"
        raise ModelError(f"{label} is not a TFLite model{reason}")
    try:
        return _Reader(data).model(title)
    except ModelError as error:
        raise ModelError(f"{label} is damaged: {error}") from None
    except InlocoError:
        raise
    except (struct.error, IndexError, OverflowError, TypeError, ValueError):
        raise ModelError(f"{label} is truncated or damaged: an offset points outside it") from None


def _index(number: int, count: int, noun: str) -> int:
    if not 0 <= number < count:
        raise ModelError(f"it refers to {noun} {number}, and has {count}")
    return number


@cache
def _fields(table: type) -> list[tuple[str, str, bool]]:
    """The accessor of each field, its name in the schema, and whether it is a vector."""
    own = vars(table)
    return [
        (
            name,
            re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower(),
            f"{name}Length" in own,
        )
        for name in own
        if not re.match("_|Init$|GetRootAs|.*(HasIdentifier|AsNumpy|Length|IsNone)$", name)
    ]


class _Reader:
    def __init__(self, data: _Bytes) -> None:
        self._data, self._allowance = data, _REREADING * len(data)
        self._root = root = tflite.Model.GetRootAs(data)
        if root.Version() != _VERSION:
            raise UnsupportedError(f"version {root.Version()} of the TFLite schema is not supported")
        self._codes = self._each(root, "OperatorCodes", self._code)
        self._buffers = self._each(root, "Buffers", self._buffer)

    def model(self, title: str) -> ModelFile:
        subgraphs = self._each(self._root, "Subgraphs", self._subgraph)
        if not subgraphs:
            raise ModelError("it has no subgraph")
        signatures = self._each(self._root, "SignatureDefs", lambda each: self._signature(each, subgraphs))
        metadata = self._each(self._root, "Metadata", self._metadata)
        return ModelFile(title, subgraphs, dict(signatures), dict(metadata), self._data)

    def _metadata(self, table: Any) -> tuple[str, bytes]:
        contents = self._buffers[_index(table.Buffer(), len(self._buffers), "buffer")]
        self._spend(0 if contents is None else contents.size)
        return self._text(table.Name()), b"" if contents is None else contents.tobytes()

    def _spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise ModelError("its lists are longer than it has room for")

    def _each(self, table: Any, field: str, read: Callable[[Any], Any]) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(64 * count)
        return [read(getattr(table, field)(number)) for number in range(count)]

    def _array(self, table: Any, field: str) -> Array:
        found = getattr(table, f"{field}AsNumpy")()
        if not isinstance(found, np.ndarray):
            return np.empty(0, np.int32)
        self._spend(found.size)
        return found

    def _list(self, table: Any, field: str) -> list[Any]:
        return list(self._array(table, field).tolist())

    def _text(self, value: bytes | None) -> str:
        self._spend(len(value or b""))
        return (value or b"").decode(errors="backslashreplace")

    def _code(self, table: Any) -> tuple[str, bool]:
        # Writers fill in either field. `BuiltinCode` would pass over the newer one for codes below 127.
        code = max(table.DeprecatedBuiltinCode(), table._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))
        if code == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode()), True
        return _OPERATORS.get(code, f"number {code}"), False

    def _buffer(self, table: Any) -> Array | None:
        # A model of over 2 GB keeps its weights after the flatbuffer.
        if table.Offset() > 1:
            return np.frombuffer(self._data, np.uint8, table.Size(), table.Offset())
        found = self._array(table, "Data")
        return found if found.size else None

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = self._each(table, "Tensors", self._tensor)
        inputs, outputs = (
            [_index(each, len(tensors), "tensor") for each in self._list(table, field)]
            for field in ("Inputs", "Outputs")
        )
        operators = self._each(table, "Operators", lambda each: self._operator(each, len(tensors)))
        return Subgraph(tensors, inputs, outputs, operators)

    def _tensor(self, table: Any) -> TensorRecord:
        name, shape = self._text(table.Name()), tuple(self._list(table, "Shape"))
        signature = self._list(table, "ShapeSignature")
        if len(shape) > RANK_LIMIT or min(shape, default=0) < 0:
            raise ModelError(f"the shape of tensor {name!r} is invalid")
        parameters, buffer = table.Quantization(), table.Buffer()
        return TensorRecord(
            name,
            _TYPES.get(table.Type(), f"number {table.Type()}").lower(),
            shape,
            frozenset(axis for axis, size in enumerate(signature[: len(shape)]) if size == -1),
            self._buffers[_index(buffer, len(self._buffers), "buffer")] if buffer else None,
            None if parameters is None else self._quantization(parameters, name, shape),
            parameters is not None and parameters.DetailsType() != 0,
            None if table.Sparsity() is None else self._sparsity(table.Sparsity()),
            bool(table.IsVariable()),
        )

    def _quantization(self, table: Any, name: str, shape: Sequence[int]) -> Quantization | None:
        scales, zero_points = self._list(table, "Scale"), self._list(table, "ZeroPoint")
        if not scales or scales == [0]:
            return None
        zero_points = zero_points * len(scales) if len(zero_points) == 1 else zero_points
        if len(zero_points) != len(scales) or not all(0 <= each < math.inf for each in scales):
            raise ModelError(f"tensor {name!r} needs finite scales, none negative, and a zero point for each")
        if len(scales) == 1:
            return Quantization(scales[0], zero_points[0])
        # Early converters gave a bias the axis of its weights.
        axis = table.QuantizedDimension() if len(shape) > 1 else 0
        if not 0 <= axis < len(shape) or shape[axis] != len(scales):
            raise ModelError(f"tensor {name!r} of shape {shape} has {len(scales)} scales along axis {axis}")
        return Quantization(tuple(scales), tuple(zero_points), axis)

    def _sparsity(self, table: Any) -> Sparsity:
        levels = self._each(table, "DimMetadata", self._level)
        return Sparsity(self._list(table, "TraversalOrder"), self._list(table, "BlockMap"), levels)

    def _level(self, table: Any) -> int | tuple[Array, Array]:
        if table.Format() == tflite.DimensionType.DENSE:
            return int(table.DenseSize())
        segments = _member(_INDEX_VECTORS, table.ArraySegmentsType(), table.ArraySegments())
        indices = _member(_INDEX_VECTORS, table.ArrayIndicesType(), table.ArrayIndices())
        if segments is None or indices is None:
            raise ModelError("a sparse axis lacks its segments or indices")
        return self._array(segments, "Values"), self._array(indices, "Values")

    def _operator(self, table: Any, count: int) -> OperatorRecord:
        name, is_custom = self._codes[_index(table.OpcodeIndex(), len(self._codes), "operator code")]
        inputs = [
            each if each == -1 else _index(each, count, "tensor") for each in self._list(table, "Inputs")
        ]
        outputs = [_index(each, count, "tensor") for each in self._list(table, "Outputs")]
        if is_custom:
            data = self._array(table, "CustomOptions").tobytes()
            return OperatorRecord(name, is_custom, inputs, outputs, {"custom_options": data})
        options = _member(_OPTIONS, table.BuiltinOptionsType(), table.BuiltinOptions()) or _member(
            _LATER_OPTIONS, table.BuiltinOptions2Type(), table.BuiltinOptions2()
        )
        return OperatorRecord(name, is_custom, inputs, outputs, self._options(options) if options else {})

    def _options(self, table: Any) -> dict[str, Any]:
        options = {}
        for accessor, name, is_vector in _fields(table.__class__):
            value = self._list(table, accessor) if is_vector else getattr(table, accessor)()
            options[name] = self._text(value) if value is None or isinstance(value, bytes) else value
        return options

    def _signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> tuple[str, Signature]:
        number = _index(table.SubgraphIndex(), len(subgraphs), "subgraph")

        def entry(each: Any) -> tuple[str, int]:
            return self._text(each.Name()), _index(
                each.TensorIndex(), len(subgraphs[number].tensors), "tensor"
            )

        inputs, outputs = (dict(self._each(table, field, entry)) for field in ("Inputs", "Outputs"))
        return self._text(table.SignatureKey()), Signature(number, inputs, outputs)


def _member(kinds: Mapping[int, str], kind: int, place: Any) -> Any:
    """The table that a union holds; None if it is empty, or newer than the schema."""
    if place is None or not kind or kind not in kinds:
        return None
    table = getattr(tflite, kinds[kind])()
    table.Init(place.Bytes, place.Pos)
    return table
