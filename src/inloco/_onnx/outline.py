"""An ONNX model, node by node."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass

import onnx

from inloco._base.dtypes import FLOAT16, Array
from inloco._base.errors import UnsupportedError
from inloco._dispatch.boundary import refuse_containers
from inloco._graph.origin import originating_from
from inloco._models import blocks
from inloco._models.blocks import Block, Iteration
from inloco._models.outline import Branches, Entry, Outline, Roles
from inloco._onnx import work
from inloco._onnx.conversion import convert
from inloco._onnx.converters import loops, sequences
from inloco._onnx.converters.making import constant_value
from inloco._onnx.files import ModelFile, Source, open_model, text
from inloco._onnx.model import read_model
from inloco._onnx.nodes import Node
from inloco._onnx.precision import roles_of
from inloco._onnx.structure import node_name, operator_name, without_local_functions
from inloco._tracing.traced import Static


@dataclass(frozen=True)
class OnnxOutline(Outline):
    file: ModelFile
    # Those of the main graph, with the bodies of the model's own functions in place of their calls.
    protos: Sequence[onnx.NodeProto]

    def settings(self, node: Node) -> Hashable:
        return node.opset, Static(dict(node.attributes)).key

    def needs_sizes(self, node: Node) -> bool:
        return node.schema.parameters is None

    def flow(self, node: Node) -> Branches | Iteration:
        if node.operator == "Scan" and node.opset < 9:
            raise UnsupportedError("it can be checked from opset 9 on")
        if node.operator != "If":
            return loops.iteration_of(node.operator, node.inputs, len(node.outputs), **node.attributes)
        return Branches(node.attributes["then_branch"], node.attributes["else_branch"])

    def roles(self, node: Node) -> Roles:
        # Few operators take bfloat16 in older opsets, and a check asks what would happen if they did.
        return roles_of(node, FLOAT16)

    def draws(self, node: blocks.Node) -> bool:
        return node.operator in loops.DRAWING

    def fills(self, node: blocks.Node) -> bool:
        return node.operator == "ConstantOfShape"

    def multiply_adds(self, node: Node, operands: Sequence[Array | None], results: Sequence[Array]) -> int:
        return work.multiply_adds(node, operands, results)


def outline_of(source: Source, fed: Container[str]) -> OnnxOutline:
    """An initializer that is `fed` is an input here."""
    file = open_model(source)
    model = read_model(file, None, fed)
    refuse_containers({**model.inputs, **model.declared_outputs}, "check")
    for node in model.block.all_nodes:
        if node.operator in sequences.CONVERTERS or node.operator in sequences.EXPANDED:
            with originating_from(node.origin):
                raise UnsupportedError("check cannot follow sequences or optionals, though a checked run can")
    block, protos = model.block, without_local_functions(file.proto)
    graphs = [block, *(inner for node in block.all_nodes for inner in node.blocks)]
    constants = {name: values for each in graphs for name, (_, values) in each.weights.items()}
    for node in block.all_nodes:
        if isinstance(node, Node) and node.operator == "Constant":
            with originating_from(node.origin):
                constants[node.outputs[0]] = constant_value(**node.attributes)
    entries = [Entry("input", name, "input", name, "", [name]) for name in model.inputs]
    entries += (
        each
        for each in _entries(file.proto.graph, protos, block, "")
        if each.scope or each.tensor not in model.inputs
    )
    return OnnxOutline(
        file.title, model.inputs, block.outputs, block, convert, entries, constants, file, protos
    )


def with_protos(protos: Sequence[onnx.NodeProto], block: Block) -> list[tuple[Node, onnx.NodeProto]]:
    """The block's nodes, each with what it was read from."""
    made = {block.renamed.get(name, name): each for each in protos for name in map(text, each.output)}
    return [(node, made[next(filter(None, node.outputs))]) for node in block.nodes if isinstance(node, Node)]


def inner_scope(scope: str, node: onnx.NodeProto, attribute: str) -> str:
    return "/".join(filter(None, (scope, node_name(node), attribute)))


def _entries(
    graph: onnx.GraphProto, protos: Sequence[onnx.NodeProto], block: Block | None, scope: str
) -> Iterator[Entry]:
    """The block is None inside a node that feeds no output."""
    live = {key: node for node in (block.nodes if block else ()) for key in node.outputs}

    def keys(name: str) -> list[str]:
        key = block.renamed.get(name, name) if block else None
        return [key] if block and key and (key in live or key in block.weights) else []

    for name in (text(each.name) for each in graph.initializer):
        yield Entry("constant", name, "initializer", name, scope, keys(name))
    for proto in protos:
        operator, names = operator_name(proto), [text(name) for name in proto.output if name]
        for name in names:
            kind = "constant" if operator == "Constant" else "node"
            yield Entry(kind, node_name(proto), operator, name, scope, keys(name))  # type: ignore[arg-type]
        node = next((live[key] for name in names for key in keys(name)), None)
        for attribute in proto.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                name = text(attribute.name)
                inner = node.attributes[name] if isinstance(node, Node) else None
                yield from _entries(attribute.g, attribute.g.node, inner, inner_scope(scope, proto, name))
