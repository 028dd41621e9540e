"""Finding and parsing a model, and the files that hold its weights."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, ModelError, UnparsableModel
from inloco._base.mistaken_files import what_it_is
from inloco._dispatch.model_files import HashedFile, opened
from inloco._onnx import wire

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"


@dataclass(frozen=True)
class ModelFile:
    proto: onnx.ModelProto
    # None for a model that came from memory.
    path: Path | None
    # The bytes of large tensors, by the key that the proto has in place of their `raw_data`.
    contents: Mapping[bytes, Array]
    # If the cache is to keep it, this must be told of the external data that is read.
    hashed: HashedFile | None = None

    @property
    def title(self) -> str:
        return "the model" if self.path is None else self.path.name


def open_model(source: Source) -> ModelFile:
    if isinstance(source, onnx.ModelProto):
        return _checked(source, None, {})
    if isinstance(source, bytes | bytearray | memoryview):
        return _parsed(io.BytesIO(bytes(source)), None)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"a model is a path, bytes or an onnx.ModelProto, not a {type(source).__name__}")
    path = Path(os.fsdecode(source))
    try:
        with opened(source) as stream:
            file = _parsed(stream if stream.seekable() else io.BytesIO(stream.read()), path)
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"cannot read {path}: {reason}{what_it_is(path)}") from None
    return replace(file, hashed=source) if isinstance(source, HashedFile) else file


def _parsed(stream: BinaryIO, path: Path | None) -> ModelFile:
    message, contents = wire.split(stream)
    try:
        return _checked(onnx.ModelProto.FromString(message), path, contents)
    except (DecodeError, UnicodeDecodeError):
        raise _unparsable(path, ", or is truncated or damaged") from None


def _unparsable(path: Path | None, guess: str) -> UnparsableModel:
    return UnparsableModel(f"{path or 'the data'} is not an ONNX model{what_it_is(path) or guess}")


def _checked(proto: onnx.ModelProto, path: Path | None, contents: Mapping[bytes, Array]) -> ModelFile:
    # A file that is cut between two fields still parses.
    if not proto.HasField("graph") or not proto.opset_import:
        lacking = "opset" if proto.HasField("graph") else "graph"
        raise _unparsable(path, f", or is truncated: it has no {lacking}")
    return ModelFile(proto, path, contents)


def text(value: str | bytes) -> str:
    """Protobuf hands over a damaged name as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")
