"""From a TFLite file to a `Model`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inloco._base import capacity
from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, BoundsError, ModelError, ShapeError, UnsupportedError
from inloco._dispatch.interface import Interface
from inloco._dispatch.models import Model
from inloco._dispatch.program import Program
from inloco._graph.origin import Origin
from inloco._models.blocks import Block
from inloco._models.programs import model_of, refuse
from inloco._tflite import tensors
from inloco._tflite.file import ModelFile, Signature, Source, Subgraph, TensorRecord, open_model
from inloco._tflite.flattening import Flattener, Versions, needed
from inloco._tflite.nodes import Node, convert
from inloco._tflite.pickling import StrippedModel
from inloco._tracing.options import Options
from inloco._tracing.variable import Variable


class Selection:
    """The part of a model that a signature's outputs, or the chosen ones, need."""

    def __init__(
        self, file: ModelFile, outputs: Sequence[str] | None = None, signature: str | None = None
    ) -> None:
        entry = _entry(file, signature)
        graph, self.file, self.subgraph = file.subgraphs[entry.subgraph], file, entry.subgraph
        chosen = entry.outputs
        if outputs is not None:
            known = {**_by_name(graph, range(len(graph.tensors))), **entry.outputs}
            if unknown := [name for name in outputs if name not in known]:
                raise ArgumentError(f"outputs= names {', '.join(map(repr, unknown))}, which the model lacks")
            chosen = {name: known[name] for name in outputs}
        if not chosen:
            raise ModelError("the graph has no outputs")
        self.inputs = {name: graph.tensors[index] for name, index in entry.inputs.items()}
        self.outputs = {name: graph.tensors[index] for name, index in chosen.items()}

        self.flattener, nodes = Flattener(file), list[Node]()
        self.versions: Versions = {}
        inputs = [self.flattener.fresh() for _ in graph.inputs]
        copy = self.flattener.inline(entry.subgraph, inputs, self.versions, nodes)
        self.results = [copy.read(index) for index in chosen.values()]
        self.nodes = needed(nodes, [*self.results, *self.versions.values()])
        self.block = Block(self.nodes, inputs, [*self.results, *self.versions.values()], {})

    def missing(self) -> dict[str, str]:
        """Everything that the model needs and we lack, each with the first place that needs it."""
        found = _missing_from(self.block)
        for noun, records in (("input", self.inputs), ("output", self.outputs)):
            for name, tensor in records.items():
                if not tensors.is_plain(tensor):
                    found.setdefault(f"type {tensor.type}", f"{noun} {name!r}")
        return found


def _missing_from(block: Block) -> dict[str, str]:
    found: dict[str, str] = {}
    for node in block.all_nodes:
        assert isinstance(node, Node)
        for feature in node.missing:
            found.setdefault(feature, node.origin.place)
    return found


def _by_name(graph: Subgraph, indices: Iterable[int]) -> dict[str, int]:
    """A name that is empty, or that several of them share, gets the tensor's index."""
    names = {index: graph.tensors[index].name for index in indices}
    uses = Counter(names.values())
    return {name if name and uses[name] == 1 else f"{name}#{index}": index for index, name in names.items()}


def _entry(file: ModelFile, signature: str | None) -> Signature:
    """With the inputs and outputs in the subgraph's order."""
    if signature is None:
        graph = file.subgraphs[0]
        found = Signature(0, _by_name(graph, graph.inputs), _by_name(graph, graph.outputs))
    elif isinstance(signature, str) and signature in file.signatures:
        found = file.signatures[signature]
        graph = file.subgraphs[found.subgraph]
    else:
        listing = ", ".join(map(repr, file.signatures)) or "none"
        raise ArgumentError(f"there is no signature {signature!r}; {file.title} has {listing}")
    if sorted(found.inputs.values()) != sorted(set(graph.inputs)) or len(found.inputs) != len(graph.inputs):
        raise ModelError("each input of the graph must have one name and a tensor of its own")

    def ordered(entries: Mapping[str, int], order: Sequence[int]) -> dict[str, int]:
        places = {index: place for place, index in enumerate(order)}
        return dict(sorted(entries.items(), key=lambda entry: places.get(entry[1], len(order))))

    return Signature(
        found.subgraph, ordered(found.inputs, graph.inputs), ordered(found.outputs, graph.outputs)
    )


def completed(block: Block, flattener: Flattener) -> Block:
    """With its weights, which must be all that it takes from outside."""
    for name in block.captured:
        if name not in flattener.constants or tensors.element_type(flattener.constants[name][1]) is None:
            variables = [each for each, first in flattener.first_versions.items() if first == name]
            raise UnsupportedError(
                f"variable {variables[0]!r} is read before CALL_ONCE or this signature has given it a value"
                if variables
                else "a resource, or a constant of an unsupported type, is used as a tensor"
            )
    return replace(block, weights=flattener.weights(block.captured))


def _zeros(tensor: TensorRecord) -> Array:
    if not tensors.is_plain(tensor):
        raise UnsupportedError(f"a variable of type {tensor.type} is not supported")
    capacity.require(8 * math.prod(max(size, 1) for size in tensor.shape), f"variable {tensor.name!r}")
    return np.zeros(tensor.shape, tensors.element_type(tensor))


def initial_values(selection: Selection, options: Options) -> dict[str, Array]:
    """Runs the subgraphs of CALL_ONCE."""
    values = {name: _zeros(tensor) for name, tensor in selection.flattener.zeroed.items()}
    flattener, nodes, title = Flattener(selection.file), list[Node](), selection.file.title
    versions: Versions = {}
    for number in selection.flattener.initialisers:
        flattener.inline(number, [], versions, nodes)
    if versions:
        block = Block(needed(nodes, versions.values()), [], list(versions.values()), {})
        refuse(title, _missing_from(block))
        block, interface = completed(block, flattener), Interface(title, {}, list(versions))
        results = model_of(convert, block, interface, Options(threads=options.threads)).program()()
        values.update(zip(versions, results if len(versions) > 1 else [results], strict=True))
    return values


def _with_state(selection: Selection, variables: Mapping[str, Variable]) -> Block:
    """Variables are read before the first node, and written after the last."""
    block, flattener = selection.block, selection.flattener
    reads, writes = [], []
    for name, variable in variables.items():
        place, options = f"variable {name!r}", {"variable": variable}
        if (first := flattener.first_versions.get(name)) in block.captured:
            reads.append(
                Node("READ_VARIABLE", Origin("READ_VARIABLE", place, name), [], [first or ""], options)
            )
        if name in selection.versions:
            origin = Origin("ASSIGN_VARIABLE", place, name)
            writes.append(Node("ASSIGN_VARIABLE", origin, [selection.versions[name]], [], options))
    return Block([*reads, *block.nodes, *writes], block.inputs, selection.results, {})


def read_tflite(source: Source, outputs: list[str] | None, signature: str | None, options: Options) -> Model:
    return _model(open_model(source), outputs, signature, options)


def reopen_tflite(
    variables: Mapping[str, Variable] | None,
    title: str,
    data: bytes,
    outputs: list[str] | None,
    signature: str | None,
    options: dict[str, Any],
) -> Model:
    return _model(replace(open_model(data), title=title), outputs, signature, Options(**options), variables)


def restore_tflite(*fields: Any) -> Program:
    return reopen_tflite(None, *fields).program()


def _model(
    file: ModelFile,
    names: list[str] | None,
    signature: str | None,
    options: Options,
    variables: Mapping[str, Variable] | None = None,
) -> Model:
    title = file.title
    try:
        selection = Selection(file, names, signature)
        refuse(title, selection.missing())
        if variables is None:
            values = initial_values(selection, options)
            variables = {name: Variable._of_model(name, each) for name, each in values.items()}
        block = completed(_with_state(selection, variables), selection.flattener)
    except (BoundsError, ShapeError) as error:
        raise ModelError(str(error)) from None
    inputs, declared = (
        {name: tensors.description(tensor, name) for name, tensor in records.items()}
        for records in (selection.inputs, selection.outputs)
    )
    stripped = StrippedModel(file.data, selection.flattener, block)
    interface = Interface(
        title,
        inputs,
        list(declared),
        declared,
        variables=variables,
        is_resizable=True,
        metadata=file.metadata,
    )
    return replace(
        model_of(convert, block, interface, options),
        recipe=lambda: ("TFLite", title, stripped.refilled(), names, signature, options.keywords()),
    )
