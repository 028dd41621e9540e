"""From a model to a `Program`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from inloco._base.errors import (
    ArgumentError,
    BoundsError,
    DTypeError,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from inloco._onnx.files import Source, open_model
from inloco._onnx.model import read_model
from inloco._onnx.walk import trace_model
from inloco._tracing.options import Options
from inloco._tracing.program import Interface, Program


def load_onnx(source: Source, outputs: Iterable[str] | None, options: Options) -> Program:
    names = None if outputs is None else _names(outputs)
    try:
        model = read_model(open_model(source), names)
    except ShapeError as error:
        raise ModelError(f"a tensor's declaration is invalid: {error}") from None
    origins = [node.origin for node in model.nodes]
    spellings = {name for each in origins for name in (each.name, each.operator, each.alias) if name}
    options.refuse_unknown({*spellings, *model.inputs, *model.weights})
    interface = Interface(model.title, model.inputs, model.outputs, model.declared_outputs, names_bind=False)
    try:
        program = Program(partial(trace_model, model), interface, options)
    except (ArgumentError, BoundsError, DTypeError, ShapeError) as error:
        # No caller's array has been seen yet, so the fault is the model's own.
        raise ModelError(str(error)) from None
    if unknown := [name for name in model.outputs if name not in program.outputs]:
        raise UnsupportedError(
            f"the type of output {unknown[0]!r} cannot be inferred; declare it in the model"
        )
    return program


def _names(outputs: Iterable[str]) -> list[str]:
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"outputs= must be a list of one or more tensor names, not {outputs!r}")
    return names
