"""From a model to a `Program`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from inloco._base.errors import (
    ArgumentError,
    BoundsError,
    DTypeError,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from inloco._onnx.blocks import Block
from inloco._onnx.files import Source, open_model
from inloco._onnx.model import read_model
from inloco._onnx.nodes import Node
from inloco._onnx.segments import Segments
from inloco._onnx.walk import trace_whole
from inloco._tracing.interface import Interface
from inloco._tracing.options import Options
from inloco._tracing.program import Program


def load_onnx(source: Source, outputs: Iterable[str] | None, options: Options) -> Program:
    names = None if outputs is None else _names(outputs)
    try:
        model = read_model(open_model(source), names)
    except ShapeError as error:
        raise ModelError(f"a tensor's declaration is invalid: {error}") from None
    block = model.block
    options = _with_exemptions(options, block)
    interface = Interface(
        model.title,
        model.inputs,
        block.outputs,
        model.declared_outputs,
        names_bind=False,
        divisible=Segments(block).first,
    )
    try:
        program = Program(partial(trace_whole, block), interface, options)
    except (ArgumentError, BoundsError, DTypeError, ShapeError) as error:
        # No caller's array has been seen yet, so the fault is the model's own.
        raise ModelError(str(error)) from None
    if unknown := [name for name in block.outputs if name not in program.outputs]:
        raise UnsupportedError(
            f"the type of output {unknown[0]!r} cannot be inferred; declare it in the model"
        )
    return program


def _spellings(node: Node) -> set[str]:
    return {name for name in (node.origin.name, node.origin.operator, node.origin.alias) if name}


def _with_exemptions(options: Options, block: Block) -> Options:
    """An exempt node exempts those of its subgraphs."""
    if not options.unchecked:
        return options
    blocks = [block, *(inner for node in block.all_nodes for inner in node.blocks)]
    weights = (label for each in blocks for label, _ in each.weights.values())
    options.refuse_unknown({*block.inputs, *weights}.union(*map(_spellings, block.all_nodes)))
    exempt = [node for node in block.all_nodes if not _spellings(node).isdisjoint(options.unchecked)]
    inside = (each.origin.name or "" for node in exempt for inner in node.blocks for each in inner.all_nodes)
    return replace(options, unchecked=(*options.unchecked, *inside))


def _names(outputs: Iterable[str]) -> list[str]:
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"outputs= must be a list of one or more tensor names, not {outputs!r}")
    return names
