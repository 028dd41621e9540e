"""From an ONNX file to a `Model`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from inloco._dispatch.interface import Interface
from inloco._dispatch.models import Model
from inloco._dispatch.program import Program
from inloco._models.programs import model_of
from inloco._onnx.conversion import convert
from inloco._onnx.converters.random import start_streams
from inloco._onnx.files import ModelFile, Source, open_model
from inloco._onnx.header import read_header
from inloco._onnx.model import read_model
from inloco._onnx.pickling import StrippedModel, refilled
from inloco._tracing.options import Options


def read_onnx(source: Source, outputs: list[str] | None, options: Options) -> Model:
    return _model(lambda: open_model(source), isinstance(source, onnx.ModelProto), outputs, options)


def reopen_onnx(parts: tuple[Any, ...], outputs: list[str] | None, options: dict[str, Any]) -> Model:
    return _model(lambda: refilled(*parts), False, outputs, Options(**options))


def restore_onnx(*fields: Any) -> Program:
    return reopen_onnx(*fields).program()


def _model(
    open_file: Callable[[], ModelFile], is_borrowed: bool, names: list[str] | None, options: Options
) -> Model:
    model = read_model(file := open_file(), names)
    block = model.block
    stripped = StrippedModel(replace(file, proto=copy.deepcopy(file.proto)) if is_borrowed else file, block)
    interface = Interface(
        model.title,
        model.inputs,
        block.outputs,
        model.declared_outputs,
        variables=start_streams(block),
        optional_inputs=model.optional_inputs,
        metadata=model.metadata,
        pasts=model.pasts,
        header=lambda: read_header(onnx.ModelProto.FromString(stripped.message)),
    )
    return replace(
        model_of(convert, block, interface, options),
        recipe=lambda: ("ONNX", stripped.parts(), names, options.keywords()),
        has_seeds=bool(interface.variables),
    )
