"""The definition of an operator in an opset: ONNX's, or else one that ONNX Runtime adds to that domain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import defs, helper
from onnx.defs import OpSchema

# ONNX Runtime's too. Older revisions broadcast by other rules.
_OLDEST_OPSET = 7
# A later revision of an operator may change its meaning, so it is refused until it has been read.
_NEWEST_REVISION = 29
_FLOATS = ["tensor(float16)", "tensor(bfloat16)", "tensor(float)", "tensor(double)"]
_INTEGERS = [f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {
    "T": _FLOATS,
    "V": _FLOATS,
    "U": ["tensor(float)"],
    "Any": [*_FLOATS, *_INTEGERS, "tensor(bool)"],
    "Index": ["tensor(int32)", "tensor(int64)"],
}
_NORM = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_FLOAT, _FLOAT_LIST, _INT_LIST = OpSchema.AttrType.FLOAT, OpSchema.AttrType.FLOATS, OpSchema.AttrType.INTS


def _formals(signature: str) -> list[OpSchema.FormalParameter]:
    """From `name:type` for each; a question mark follows one that is optional."""
    options = OpSchema.FormalParameterOption
    return [
        OpSchema.FormalParameter(
            *each.rstrip("?").split(":"), param_option=options.Optional if "?" in each else options.Single
        )
        for each in signature.split()
    ]


def _schema(name: str, inputs: str = "X:T", outputs: str = "Y:T", **attributes: Any) -> OpSchema:
    """An attribute is given by its default, or by its type if it is required or a list."""
    formals: Sequence[Any] = [
        OpSchema.Attribute(key, value, required=value == _FLOAT)
        if isinstance(value, OpSchema.AttrType)
        else OpSchema.Attribute(key, helper.make_attribute(key, value))
        for key, value in attributes.items()
    ]
    types = [(variable, allowed, "") for variable, allowed in _TYPES.items()]
    return OpSchema(
        name,
        "",
        1,
        inputs=_formals(inputs),
        outputs=_formals(outputs),
        type_constraints=types,
        attributes=formals,
    )


# Exporters and optimisers write these without a domain, in opsets where ONNX has no such operator.
_UNOFFICIAL = {
    each.name: each
    for each in (
        _schema("Affine", alpha=1.0, beta=0.0),
        _schema("Crop", border=_INT_LIST, scale=_INT_LIST),
        _schema("DynamicSlice", "data:Any starts:Index ends:Index axes:Index?", "output:Any"),
        _schema("ImageScaler", scale=1.0, bias=_FLOAT_LIST),
        _schema("LayerNormalization", "X:T Scale:V B:V?", "Y:V Mean:U? InvStdDev:U?", **_NORM),
        _schema("MeanVarianceNormalization", across_channels=0, normalize_variance=1),
        _schema("ParametricSoftplus", alpha=_FLOAT, beta=_FLOAT),
        _schema("Scale", scale=1.0),
        _schema("ScaledTanh", alpha=_FLOAT, beta=_FLOAT),
        _schema("SimplifiedLayerNormalization", "X:T scale:V", "Y:V inv_std_var:U?", **_NORM),
        _schema("ThresholdedRelu", alpha=1.0),
    )
}


def definition_of(operator: str, opset: int) -> OpSchema | None:
    """None if that opset has no such operator, or a revision of it that we have not read."""
    if not 0 < opset <= defs.onnx_opset_version():
        return None
    if not defs.has(operator, opset):
        return _UNOFFICIAL.get(operator)
    definition = defs.get_schema(operator, opset)
    oldest = defs.get_schema(operator, max(opset, _OLDEST_OPSET)).since_version
    return definition if oldest <= definition.since_version <= _NEWEST_REVISION else None
