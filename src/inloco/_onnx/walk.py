"""Running a model's nodes on traced tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto

from inloco._base.errors import ModelError
from inloco._graph.origin import Origin, originating_from, stamped
from inloco._onnx.converters import CONVERTERS
from inloco._onnx.files import text
from inloco._onnx.model import Model, missing_from, refuse
from inloco._onnx.nodes import Node, check_types, read_node
from inloco._onnx.structure import in_order, instantiate
from inloco._onnx.tensors import type_code
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor


def trace_model(model: Model, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    values = dict(zip(model.inputs, inputs, strict=True))
    for name, array in model.weights.items():
        with originating_from(stamped(Origin("constant", f"initializer {name!r}", name))):
            values[name] = constant(array)
    for node in model.nodes:
        with originating_from(stamped(node.origin)):
            _run(node, values)
    # Handles of their own, so that a jitted caller who writes to one changes no input and no other output.
    results = tuple(Tensor(values[name].node) for name in model.outputs)
    return results[0] if len(results) == 1 else results


def _run(node: Node, values: dict[str, Tensor]) -> None:
    operands = [values[name] if name else None for name in node.inputs]
    check_types(node.schema, [None if each is None else each.dtype for each in operands])
    parameters = node.schema.parameters
    if parameters is None:
        for inner in _body(node, operands):
            _run(inner, values)
        return
    context = {"opset": node.opset, "output_count": len(node.outputs)}
    keywords: Mapping[str, Any] = {**node.attributes, **context}
    results = CONVERTERS[node.origin.operator](
        *operands, **{name: value for name, value in keywords.items() if name in parameters}
    )
    values.update(zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False))


def _body(node: Node, operands: Sequence[Tensor | None]) -> list[Node]:
    """The nodes by which ONNX defines the operator, for these operands."""
    call, function = NodeProto.FromString(node.serialised), _function(node, operands)
    opset = next((each.version for each in function.opset_import if not each.domain), node.opset)
    nodes = in_order(
        instantiate(function, call, node.schema.defaults.values()),
        node.inputs,
        map(text, filter(None, call.output)),
    )
    refuse("its definition", missing_from(nodes, opset))
    return [read_node(each, opset, None) for each in nodes]


def _function(node: Node, operands: Sequence[Tensor | None]) -> FunctionProto:
    definition: Any = node.schema.definition
    function = FunctionProto()
    if definition.has_function:
        function.ParseFromString(definition.get_function_with_opset_version(node.opset))
        return function
    types = [
        onnx.TypeProto()
        if each is None
        else onnx.helper.make_tensor_type_proto(
            type_code(each.dtype), [size if isinstance(size, int) else None for size in each.sizes]
        )
        for each in operands
    ]
    try:
        function.ParseFromString(
            definition.get_context_dependent_function_with_opset_version(
                node.opset, node.serialised, [each.SerializeToString() for each in types]
            )
        )
    except (ValueError, IndexError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    if not function.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    return function
