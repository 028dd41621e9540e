"""From a model to a `Program`."""

from __future__ import annotations

from collections.abc import Iterable

from inloco._base.errors import ModelError, ShapeError, UnsupportedError
from inloco._models.programs import output_names, program_of
from inloco._onnx.conversion import convert
from inloco._onnx.files import Source, open_model
from inloco._onnx.model import read_model
from inloco._tracing.interface import Interface
from inloco._tracing.options import Options
from inloco._tracing.program import Program


def load_onnx(source: Source, outputs: Iterable[str] | None, options: Options) -> Program:
    names = None if outputs is None else output_names(outputs)
    try:
        model = read_model(open_model(source), names)
    except ShapeError as error:
        raise ModelError(f"a tensor's declaration is invalid: {error}") from None
    block = model.block
    interface = Interface(model.title, model.inputs, block.outputs, model.declared_outputs)
    program = program_of(convert, block, interface, options)
    if unknown := [name for name in block.outputs if name not in program.outputs]:
        raise UnsupportedError(
            f"the type of output {unknown[0]!r} cannot be inferred; declare it in the model"
        )
    return program
