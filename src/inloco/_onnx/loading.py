"""From a model to a `Program`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import onnx

from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._dispatch.interface import Interface
from inloco._dispatch.program import Program
from inloco._models.programs import output_names, program_of
from inloco._onnx.conversion import convert
from inloco._onnx.converters.random import start_streams
from inloco._onnx.files import ModelFile, Source, open_model
from inloco._onnx.model import read_model
from inloco._onnx.pickling import StrippedModel, refilled
from inloco._tracing.options import Options


def load_onnx(source: Source, outputs: Iterable[str] | None, options: Options) -> Program:
    names = None if outputs is None else output_names(outputs)
    return _program(lambda: open_model(source), isinstance(source, onnx.ModelProto), names, options)


def restore_onnx(parts: tuple[Any, ...], outputs: list[str] | None, options: dict[str, Any]) -> Program:
    return _program(lambda: refilled(*parts), False, outputs, Options(**options))


def _program(
    open_file: Callable[[], ModelFile], is_borrowed: bool, names: list[str] | None, options: Options
) -> Program:
    try:
        model = read_model(file := open_file(), names)
    except ShapeError as error:
        raise ModelError(f"a tensor's declaration is invalid: {error}") from None
    block = model.block
    stripped = StrippedModel(replace(file, proto=copy.deepcopy(file.proto)) if is_borrowed else file, block)
    # Lets the file go before anything is compiled.
    del file
    interface = Interface(
        model.title,
        model.inputs,
        block.outputs,
        model.declared_outputs,
        variables=start_streams(block),
        optional_inputs=model.optional_inputs,
        metadata=model.metadata,
        pasts=model.pasts,
    )
    program = program_of(convert, block, interface, options)
    if unknown := [name for name in block.outputs if name not in program.outputs]:
        raise UnsupportedError(
            f"the type of output {unknown[0]!r} cannot be inferred; declare it in the model"
        )
    program._recipe = lambda: ("ONNX", stripped.parts(), names, options.keywords())
    return program
