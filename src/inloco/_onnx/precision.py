"""Which of a node's float32 tensors ONNX allows to take a 16-bit type."""

from __future__ import annotations

from typing import Any

from inloco._base.dtypes import DType
from inloco._models.outline import Roles
from inloco._onnx.nodes import Node

# The attribute that gives an output its type, where no input does.
TYPE_ATTRIBUTES = {
    "Cast": "to",
    "ConstantOfShape": "value",
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormal", "RandomNormalLike"), "dtype"),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), "dtype"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "output_datatype"),
}
# These take their operand in the type that it has, and need no cast before them.
INDIFFERENT = frozenset({"Cast", "Shape", "Size"})
# Their meaning depends on the exact bits of a value or a scale.
_EXACT = frozenset({"BitCast", "DequantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"})
# Inputs that place samples, and that runtimes read as float32 whatever the schema allows.
_PLACING = frozenset({("Resize", "roi"), ("Upsample", "scales")})


def roles_of(node: Node, dtype: DType) -> Roles:
    definition: Any = node.schema.definition
    inputs, outputs = (
        [formals[min(number, len(formals) - 1)] for number in range(len(names))]
        for formals, names in ((definition.inputs, node.inputs), (definition.outputs, node.outputs))
    )

    def allows(formal: Any) -> bool:
        return (
            node.operator not in _EXACT
            and f"tensor({dtype.name})" in formal.types
            and (node.operator, formal.name) not in _PLACING
        )

    given = {each.type_str for each, name in zip(inputs, node.inputs, strict=True) if name and allows(each)}
    is_chosen = node.operator in TYPE_ATTRIBUTES or bool(node.blocks)
    return Roles(
        [allows(each) and node.operator not in INDIFFERENT for each in inputs],
        [allows(each) and (is_chosen or each.type_str in given) for each in outputs],
    )
