"""ONNX's element types, tensors and type declarations as ours."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, Array, DType
from inloco._base.errors import ModelError, UnsupportedError
from inloco._dispatch.descriptions import ANY_SHAPE, TensorDesc
from inloco._dispatch.model_files import external_file
from inloco._graph.build import RANK_LIMIT
from inloco._graph.weight import PackedWeight, Weight, byte_count, releasable, values_of
from inloco._onnx.files import ModelFile, text

_TYPES: dict[int, str] = {
    TensorProto.BOOL: "bool",
    TensorProto.INT8: "int8",
    TensorProto.INT16: "int16",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.UINT8: "uint8",
    TensorProto.UINT16: "uint16",
    TensorProto.UINT32: "uint32",
    TensorProto.UINT64: "uint64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.INT2: "int2",
    TensorProto.UINT2: "uint2",
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "uint4",
    TensorProto.FLOAT4E2M1: "float4_e2m1fn",
    TensorProto.FLOAT8E4M3FN: "float8_e4m3fn",
    TensorProto.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    TensorProto.FLOAT8E5M2: "float8_e5m2",
    TensorProto.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    TensorProto.FLOAT8E8M0: "float8_e8m0fnu",
}
_CODES = {dtypes.as_dtype(name): code for code, name in _TYPES.items()}
_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()} | _TYPES


def type_name(code: int) -> str:
    return _NAMES.get(code, f"number {code}")


def is_supported(code: int) -> bool:
    return code in _TYPES


def stored_type(code: int) -> DType:
    if code not in _TYPES:
        raise UnsupportedError(f"type {type_name(code)} is not supported")
    return dtypes.as_dtype(_TYPES[code])


def element_type(code: int) -> DType:
    """A type to compute in."""
    if dtypes.is_narrow(dtype := stored_type(code)):
        raise UnsupportedError(f"type {dtype} is not supported here")
    return dtype


def type_code(dtype: DType) -> int:
    return _CODES[dtypes.as_real_dtype(dtype)]


def declared_type(value: onnx.ValueInfoProto) -> str | None:
    """An element type's name, or a kind such as "sequence"; None if the model does not say."""
    kind = value.type.WhichOneof("value")
    if kind == "tensor_type":
        return type_name(value.type.tensor_type.elem_type) if value.type.tensor_type.elem_type else None
    return None if kind is None else str(kind).removesuffix("_type")


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """None if even the rank is open. An open size without a name is named after its place."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else text(size.dim_param) or f"{text(value.name)}[{axis}]"
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
    ]


def description(value: onnx.ValueInfoProto) -> TensorDesc | None:
    """None unless this declares a tensor of a supported type."""
    shape, code = declared_shape(value), value.type.tensor_type.elem_type
    return TensorDesc(ANY_SHAPE if shape is None else shape, _TYPES[code]) if code in _TYPES else None


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in tensor.external_data}


def to_array(tensor: TensorProto, file: ModelFile | None) -> Array:
    """A packed, aligned array in native order, which does not keep the proto alive."""
    return values_of(to_weight(tensor, file))


def to_weight(tensor: TensorProto, file: ModelFile | None) -> Array | Weight:
    """As `to_array`, but large tensors of 2 or 4 bits keep the file's bytes."""
    dtype, shape = stored_type(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0 or len(shape) > RANK_LIMIT:
        raise ModelError(f"{shape} is not a valid shape")
    contents: Array | None = None
    if tensor.data_location == TensorProto.EXTERNAL:
        contents = _external_bytes(tensor, file, byte_count(dtype, shape))
    elif tensor.HasField("raw_data"):
        contents = _raw_bytes(tensor.raw_data, file)
    try:
        if contents is None:
            array = numpy_helper.to_array(tensor)
        elif dtypes.bit_width(dtype) < 8:
            if contents.size != byte_count(dtype, shape):
                raise ValueError
            return releasable(PackedWeight(contents, dtype, shape))
        else:
            bits = dtypes.unsigned_like(dtype)
            array = contents.view(bits.newbyteorder("<")).astype(bits, copy=False).reshape(shape)
            # Kernels rely on a bool being 0 or 1.
            array = np.asarray(array != 0) if dtype == BOOL else array.view(dtype)
    except (ValueError, TypeError, OverflowError):
        raise ModelError(f"its data does not match its declared type {dtype} and shape {shape}") from None
    array = np.require(array, dtype, ["C", "A"])
    return releasable(array) if dtypes.bit_width(dtype) < 8 else array


def _raw_bytes(data: bytes, file: ModelFile | None) -> Array:
    if file is not None and file.contents and data in file.contents:
        return file.contents[data]
    return np.frombuffer(data, np.uint8)


def _external_bytes(tensor: TensorProto, file: ModelFile | None, needed: int) -> Array:
    entries = external_entries(tensor)
    location = entries.get("location", "")
    path = external_file(location, file.path if file else None)
    try:
        offset, length = (int(entries.get(key) or 0) for key in ("offset", "length"))
    except ValueError:
        raise ModelError(f"the offset and length of its data are not whole numbers: {entries}") from None
    # Writers leave the length out, or give 0, to mean the tensor's own.
    if length not in (0, needed):
        raise ModelError(f"its type and shape need {needed} bytes, but {location!r} holds {length} for it")
    try:
        size = path.stat().st_size
        if not 0 <= offset <= size - needed:
            raise ModelError(f"it needs {needed} bytes at offset {offset} of {location!r}, which has {size}")
        contents = np.fromfile(path, np.uint8, needed, offset=offset)
        if file and file.hashed:
            file.hashed.note_external(location, path, offset, contents)
        return contents
    except OSError as error:
        raise ModelError(f"cannot read its data file {location!r}: {error.strerror}") from None
