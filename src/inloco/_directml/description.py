"""Checking an operator description against its row of the table, and computing it."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT64
from inloco._base.errors import AliasingError, ArgumentError, DTypeError, ShapeError
from inloco._directml.parameters import read_parameters, read_scale_bias
from inloco._directml.table import TABLE, Row
from inloco._operators.activations import linear
from inloco._operators.types import cast
from inloco._tracing.descriptions import TensorDesc
from inloco._tracing.tensor import Tensor

_RANK_LIMIT = 8


@dataclass(frozen=True)
class Description:
    row: Row
    inputs: dict[str, TensorDesc]
    output: TensorDesc
    parameters: list[Any]
    scale_bias: tuple[float, float] | None
    activation: tuple[Row, list[Any]] | None

    def compute(self, *tensors: Tensor) -> Tensor:
        # As in DirectML without ALLOW_HALF_PRECISION_COMPUTATION, float16 rounds once, at the end.
        if not self.row.keeps_bits or self.scale_bias:
            tensors = tuple(cast(each, dtypes.widened(each.dtype)) for each in tensors)
        first, *others = tensors
        if self.scale_bias:
            first = _scaled(first, *self.scale_bias)
        result = self.row.function(first, *others, *self.parameters)
        if self.activation:
            row, parameters = self.activation
            result = row.function(result, *parameters)
        return cast(result, self.output.dtype)


def _scaled(x: Tensor, scale: float, bias: float) -> Tensor:
    if dtypes.is_float(x.dtype):
        return linear(x, scale, bias)
    # A neutral pair must not cost a 64-bit integer its low bits.
    return x if (scale, bias) == (1, 0) else cast(linear(cast(x, FLOAT64), scale, bias), x.dtype)


def describe(operator_type: Any, given: Mapping[str, Any]) -> Description:
    row = _row(operator_type)
    tensor_names = (*row.inputs, "OutputTensor")
    fields = dict(given)
    mode = fields.get("PaddingMode")
    if "PaddingValue" in row.parameters and isinstance(mode, str) and mode != "CONSTANT":
        # No other mode reads the value.
        fields.setdefault("PaddingValue", 0)
        if "PaddingValueDataType" in row.parameters:
            output = fields.get("OutputTensor")
            fields.setdefault(
                "PaddingValueDataType", output.dtype.name.upper() if isinstance(output, TensorDesc) else None
            )
    _check_names(fields, (*tensor_names, *row.parameters), row.optional, "its")
    tensors = {name: _tensor(name, fields[name]) for name in tensor_names}
    _check_types(row, tensors)
    output = tensors.pop("OutputTensor")
    _check_ranks(tensors, output)
    parameters = read_parameters(row.parameters, fields, output)
    if "StartPadding" in row.parameters:
        _check_padded_sizes(tensors["InputTensor"], output, *parameters[-2:])
    else:
        _check_sizes(row, tensors, output)
    if any(
        stride == 0 and size != 1 for size, stride in zip(output.shape, output.strides or (), strict=False)
    ):
        raise AliasingError(f"OutputTensor has strides {output.strides}, and an output cannot broadcast")
    scale_bias, activation = fields.get("ScaleBias"), fields.get("FusedActivation")
    return Description(
        row,
        tensors,
        output,
        parameters,
        None if scale_bias is None else read_scale_bias(scale_bias),
        None if activation is None else _activation(activation, output),
    )


def _row(operator_type: Any) -> Row:
    if isinstance(operator_type, str) and operator_type in TABLE:
        return TABLE[operator_type]
    spelling = str(operator_type).upper().removeprefix("DML_OPERATOR_")
    near = [name for name in TABLE if f"_{name}".endswith(f"_{spelling}")]
    near = near or difflib.get_close_matches(spelling, TABLE, 1, 0.9)
    advice = f"did you mean {near[0]!r}?" if near else "see inloco.directml.OPERATOR_TYPES"
    raise ArgumentError(f"type {operator_type!r} is not a supported operator type; {advice}")


def _check_names(
    fields: Mapping[Any, Any], required: Sequence[str], optional: Sequence[str], owner: str
) -> None:
    known = [*required, *optional]
    faults = [f"there is no field {name}" for name in fields if name not in known]
    faults += [f"field {name} is missing" for name in required if name not in fields]
    if faults:
        raise ArgumentError(f"{'; '.join(faults)} ({owner} fields are: {', '.join(known) or 'none'})")


def _tensor(name: str, value: Any) -> TensorDesc:
    if not isinstance(value, TensorDesc):
        raise ArgumentError(f"{name} must be a TensorDesc, not a {type(value).__name__}")
    if not 1 <= len(value.shape) <= _RANK_LIMIT:
        raise ShapeError(f"{name} must have 1 to {_RANK_LIMIT} axes, not {len(value.shape)}")
    if not all(isinstance(size, int) and size > 0 for size in value.shape):
        raise ShapeError(f"{name} must have fixed sizes of 1 or more, not {value.shape}")
    return value


def _check_types(row: Row, tensors: Mapping[str, TensorDesc]) -> None:
    first = next(name for name in tensors if name not in row.own_types)
    for name, tensor in tensors.items():
        allowed = row.own_types.get(name, row.types)
        if tensor.dtype not in allowed:
            raise DTypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {tensor.dtype}")
        if name not in row.own_types and tensor.dtype != tensors[first].dtype:
            raise DTypeError(f"{name} must be {tensors[first].dtype}, as {first} is, not {tensor.dtype}")


def _check_ranks(inputs: Mapping[str, TensorDesc], output: TensorDesc) -> None:
    for name, tensor in inputs.items():
        if len(tensor.shape) != len(output.shape):
            raise ShapeError(f"{name} of shape {tensor.shape} needs the rank of OutputTensor, {output.shape}")


def _check_sizes(row: Row, inputs: Mapping[str, TensorDesc], output: TensorDesc) -> None:
    for name, tensor in inputs.items():
        if tensor.shape != output.shape:
            raise ShapeError(
                f"{name} has shape {tensor.shape} and OutputTensor {output.shape}; "
                "to broadcast, give the full sizes and strides of 0"
            )
    if row.needs_matrix and any(size != 1 for size in output.shape[:-2]):
        raise ShapeError(f"all but the last two sizes of InputTensor must be 1, not {output.shape}")


def _check_padded_sizes(source: TensorDesc, output: TensorDesc, starts: list[int], ends: list[int]) -> None:
    padded = tuple(
        start + int(size) + end for start, size, end in zip(starts, source.shape, ends, strict=True)
    )
    if padded != output.shape:
        raise ShapeError(
            f"OutputTensor must have shape {padded}, which is InputTensor's with StartPadding and "
            f"EndPadding, not {output.shape}"
        )


def _activation(value: Any, output: TensorDesc) -> tuple[Row, list[Any]]:
    pair: Any = (value, {}) if isinstance(value, str) else value
    if not (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and isinstance(pair[1], Mapping)
    ):
        raise ArgumentError(
            f"FusedActivation must be a type, or a pair of a type and a dict of its fields, not {value!r}"
        )
    name, fields = pair
    if name not in TABLE or not TABLE[name].is_fusable:
        fusable = ", ".join(each for each, row in TABLE.items() if row.is_fusable)
        raise ArgumentError(f"FusedActivation must be one of {fusable}, not {name!r}")
    row = TABLE[name]
    _check_names(fields, row.parameters, (), f"FusedActivation is {name}, whose")
    return row, read_parameters(row.parameters, fields, output)
