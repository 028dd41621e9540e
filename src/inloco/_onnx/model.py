"""A whole model, validated and taken out of its proto."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
from onnx import ValueInfoProto

from inloco._base.errors import ArgumentError, InlocoError, ModelError, ShapeError, locate
from inloco._dispatch.descriptions import ANY_SHAPE, TensorDesc
from inloco._graph.weight import releasable
from inloco._models.blocks import Block
from inloco._models.programs import refuse
from inloco._onnx import containers, tensors
from inloco._onnx.appending import with_gathering
from inloco._onnx.files import ModelFile, text
from inloco._onnx.inference import inferred_values
from inloco._onnx.nodes import Reader
from inloco._onnx.pasts import pasts_of, with_blocks_marked
from inloco._onnx.refusals import advice_on, missing_from, missing_versions
from inloco._onnx.structure import (
    OWN_DOMAIN,
    in_order,
    names_read,
    without_local_functions,
)

# Before this version of the format every initializer was listed among the inputs, and none could be fed.
OPTIONAL_INPUTS = 4


@dataclass(frozen=True)
class Model:
    title: str
    inputs: Mapping[str, TensorDesc]
    # Those that have an initializer.
    optional_inputs: Mapping[str, TensorDesc]
    block: Block
    # Those outputs whose type the file gives, or implies.
    declared_outputs: Mapping[str, TensorDesc]
    metadata: Mapping[str, str]
    # The axis of each input that is a decoder's past.
    pasts: Mapping[str, int]


class Selection:
    """The part of a model that its chosen outputs need."""

    def __init__(
        self, file: ModelFile, outputs: Sequence[str] | None = None, fed: Container[str] = ()
    ) -> None:
        """The optional inputs that are `fed` count as required."""
        graph = file.proto.graph
        self.file, self.opset = file, default_opset(file.proto)
        self.weights = {text(each.name): each for each in graph.initializer}
        self.sparse = {text(each.values.name) for each in graph.sparse_initializer}
        inputs = {text(each.name): each for each in graph.input}
        if len(inputs) < len(graph.input) or len(self.weights) < len(graph.initializer):
            raise ModelError("two of the graph's inputs, or two of its initializers, have one name")
        replaceable = self.weights.keys() - fixed_initializers(file.proto)
        self.weights = {
            name: each for name, each in self.weights.items() if name not in replaceable or name not in fed
        }
        constants = self.weights.keys() | self.sparse
        self.inputs = {name: each for name, each in inputs.items() if name not in constants}
        self.optional_inputs = {
            name: each for name, each in inputs.items() if name in replaceable and name not in fed
        }
        nodes, given = without_local_functions(file.proto), constants | inputs.keys()
        if outputs is not None:
            known = given.union(text(name) for node in nodes for name in node.output if name)
            if unknown := [name for name in outputs if name not in known]:
                raise ArgumentError(f"outputs= names {', '.join(map(repr, unknown))}, which the model lacks")
        self.outputs = list(dict.fromkeys(outputs or (text(each.name) for each in graph.output)))
        if not self.outputs:
            raise ModelError("the graph has no outputs")
        self.nodes = in_order(nodes, given, self.outputs)
        self.used = {*self.outputs, *(name for node in self.nodes for name in names_read(node))}

    def missing(self) -> dict[str, str]:
        """Everything that the model needs and we lack, each with the first place that needs it."""
        found = missing_from(self.nodes, self.opset) | missing_versions(self.file.proto, self.nodes)
        for name, value in self.inputs.items():
            if name in self.used and containers.description(value) is None:
                kind = tensors.declared_type(value)
                if kind is None:
                    raise ModelError(f"input {name!r} has no type")
                found.setdefault(f"type {kind}", f"input {name!r}")
        for name, tensor in self.weights.items():
            if name in self.used and not tensors.is_supported(tensor.data_type):
                found.setdefault(f"type {tensors.type_name(tensor.data_type)}", f"initializer {name!r}")
        for name in sorted(self.sparse & self.used):
            found.setdefault("type sparse_tensor", f"initializer {name!r}")
        return found


def default_opset(model: onnx.ModelProto) -> int:
    """The highest that the model imports under either name of ONNX's own domain; 0 if it imports none."""
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        if versions := [each.version for each in imports if each.domain in OWN_DOMAIN]:
            return int(max(versions))
    return 0


def fixed_initializers(model: onnx.ModelProto) -> set[str]:
    """Those of the main graph that a caller cannot replace."""
    listed = {text(each.name) for each in model.graph.input if model.ir_version >= OPTIONAL_INPUTS}
    return {text(each.name) for each in model.graph.initializer} - listed


@contextmanager
def _concerning(place: str) -> Iterator[None]:
    try:
        yield
    except InlocoError as error:
        locate(error, place)
        raise


def read_model(file: ModelFile, outputs: Sequence[str] | None, fed: Container[str] = ()) -> Model:
    try:
        return _read(file, outputs, fed)
    except ShapeError as error:
        raise ModelError(f"a tensor's declaration is invalid: {error}") from None


def _read(file: ModelFile, outputs: Sequence[str] | None, fed: Container[str]) -> Model:
    selection = Selection(file, outputs, fed)
    missing = selection.missing()
    refuse(file.title, missing, advice_on(missing))
    nodes = list(map(Reader(selection.opset, file).node, selection.nodes))
    weights = {}
    for name, tensor in selection.weights.items():
        if name in selection.used:
            with _concerning(f"initializer {name!r}"):
                weights[name] = tensors.to_weight(tensor, file)
    # Inputs that feed nothing stay, so that one set of feeds serves every choice of outputs.
    inputs = {
        name: found for name, each in selection.inputs.items() if (found := containers.description(each))
    }
    graph = file.proto.graph
    optional = {
        name: tensors.description(value) or TensorDesc(ANY_SHAPE, tensors.stored_type(code))
        for name, value in selection.optional_inputs.items()
        if tensors.is_supported(code := selection.weights[name].data_type)
    }
    for name in optional.keys() & weights.keys():
        if optional[name].dtype != weights[name].dtype:
            raise ModelError(
                f"input {name!r} is {optional[name].dtype}, and its initializer {weights[name].dtype}"
            )
    declared = _descriptions(selection.outputs, [*graph.value_info, *graph.input, *graph.output])
    if unranked := [
        name for name in selection.outputs if name not in declared or declared[name].shape == ANY_SHAPE
    ]:
        inferred = inferred_values(
            selection.nodes, nodes, selection.opset, selection.inputs.values(), weights
        )
        declared |= _descriptions(unranked, inferred)
    declared = {name: declared[name] for name in selection.outputs if name in declared}
    fixed = {name: each for name, each in weights.items() if name not in optional}
    block = Block(
        with_blocks_marked(with_gathering(nodes, fixed), selection.outputs),
        list(inputs),
        selection.outputs,
        {name: (name, releasable(each)) for name, each in weights.items()},
    )
    metadata = {text(each.key): text(each.value) for each in file.proto.metadata_props}
    pasts = pasts_of(nodes, list(inputs), selection.outputs)
    return Model(file.title, inputs, optional, block, declared, metadata, pasts)


def _descriptions(names: Sequence[str], values: Sequence[ValueInfoProto]) -> dict[str, TensorDesc]:
    wanted = set(names)
    return {
        each.name: found for each in values if each.name in wanted and (found := containers.description(each))
    }
