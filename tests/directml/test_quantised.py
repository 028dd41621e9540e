"""DirectML's quantised operators, against their formulas in float64."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import inloco as il
from inloco import TensorDesc
from inloco.directml import compile_graph
from tests.helpers.directml_calls import (
    assert_near,
    average_of_windows,
    by_onnx_runtime,
    call,
    floats,
    like,
    normal,
    windows_of,
)
from tests.helpers.narrow_types import has_packed_matmul

PRODUCTS = ["MATRIX_MULTIPLY_INTEGER", "MATRIX_MULTIPLY_INTEGER_TO_FLOAT", "QUANTIZED_LINEAR_MATRIX_MULTIPLY"]
CONVOLUTIONS = ["CONVOLUTION_INTEGER", "QUANTIZED_LINEAR_CONVOLUTION"]
TESTED = [*PRODUCTS, *CONVOLUTIONS, "QUANTIZE", "DEQUANTIZE", "DYNAMIC_QUANTIZE_LINEAR"]
TESTED += ["ELEMENT_WISE_QUANTIZE_LINEAR", "ELEMENT_WISE_DEQUANTIZE_LINEAR"]
TESTED += ["ELEMENT_WISE_QUANTIZED_LINEAR_ADD", "QUANTIZED_LINEAR_AVERAGE_POOLING"]

ONE = (1, 1, 1, 1)
with_and_without = pytest.mark.parametrize("is_full", [False, True])


class Maker:
    """Collects a description's fields. Scales are powers of two, so that float32 and float64 round alike."""

    def __init__(self, has_zero_points=True, has_scales=True):
        self.random, self.fields = np.random.default_rng(0), {}
        self.has_zero_points, self.has_scales = has_zero_points, has_scales

    def integers(self, shape, dtype):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def parameters(self, prefix, shape, dtype, unit=1):
        scale, zero_point = 1, 0
        if self.has_scales:
            scale = (unit * 2.0 ** self.random.integers(-1, 2, shape)).astype("float32")
            self.fields[f"{prefix}ScaleTensor"] = scale
        if self.has_zero_points:
            zero_point = self.fields[f"{prefix}ZeroPointTensor"] = self.integers(shape, dtype)
        return scale, zero_point

    def operand(self, prefix, shape, dtype, parameter_shape=ONE):
        """The real values of a new input, and its scale."""
        values = self.fields[f"{prefix}Tensor"] = self.integers(shape, dtype)
        scale, zero_point = self.parameters(prefix, parameter_shape, dtype)
        return (values.astype("float64") - zero_point) * scale, scale

    def stored(self, real, dtype, unit, parameter_shape=ONE):
        return quantised(real, *self.parameters("Output", parameter_shape, dtype, unit), dtype)

    def check(self, name, expected, **fields):
        result = call(name, OutputTensor=like(expected), **self.fields, **fields)
        assert_near(result, expected, 1e-6 * (expected.dtype.kind == "f"))


def quantised(x, scale, zero_point, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(x.astype("float64") / scale) + zero_point, limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize(
    ("source", "dtype", "is_full"),
    [("float32", "uint8", True), ("float16", "int8", False), ("int32", "int8", True)],
)
def test_quantize_linear(source, dtype, is_full):
    maker, x = Maker(is_full), np.arange(-300, 300, 3).reshape(4, 50).astype(source)
    expected = quantised(x, *maker.parameters("", x.shape, dtype), dtype)
    if source == "float16":
        maker.fields["ScaleTensor"] = maker.fields["ScaleTensor"].astype(source)
    maker.check("ELEMENT_WISE_QUANTIZE_LINEAR", expected, InputTensor=x)


@pytest.mark.parametrize(("dtype", "is_full"), [("uint8", True), ("int16", False), ("uint32", True)])
def test_dequantize_linear(dtype, is_full):
    maker = Maker(is_full)
    x, (scale, zero_point) = maker.integers((3, 9), dtype), maker.parameters("", (3, 9), dtype)
    expected = (x.astype("float64") - zero_point) * scale
    maker.check("ELEMENT_WISE_DEQUANTIZE_LINEAR", expected.astype("float32"), InputTensor=x)


@with_and_without
def test_blocks(is_full):
    maker, x = Maker(is_full), normal(0)(2, 4, 6) * 100
    parameters = maker.parameters("", (1, 2, 2), "int8")
    scale, zero_point = (np.kron(each, np.ones((2, 2, 3))) if np.ndim(each) else 0 for each in parameters)
    fields = {
        "QuantizationType": "SCALE" + "_ZERO_POINT" * is_full,
        "QuantizationTensors": [*maker.fields.values()],
    }
    stored = quantised(x, scale, zero_point, "int8")
    Maker().check("QUANTIZE", stored, InputTensor=x, **fields)
    Maker().check(
        "DEQUANTIZE", ((stored * 1.0 - zero_point) * scale).astype("float32"), InputTensor=stored, **fields
    )


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", 0), ("int8", 9)])
def test_dynamic(dtype, shift):
    x = normal(1)(5, 7) + shift
    values, scale, zero_point = by_onnx_runtime("DynamicQuantizeLinear", [x], 3)
    outputs = {"OutputScaleTensor": floats(1, 1), "OutputZeroPointTensor": TensorDesc((1, 1), dtype)}
    results = call("DYNAMIC_QUANTIZE_LINEAR", InputTensor=x, OutputTensor=like(x, dtype), **outputs)
    assert_near(results[0], values.astype(int) + np.iinfo(dtype).min, 0)
    assert (results[1].item(), results[2].item()) == (scale, int(zero_point) + np.iinfo(dtype).min)


@with_and_without
def test_add(is_full):
    maker = Maker(is_full)
    (a, _), (b, _) = (
        maker.operand(name, (2, 37), dtype, (1,)) for name, dtype in (("A", "int8"), ("B", "uint8"))
    )
    maker.check("ELEMENT_WISE_QUANTIZED_LINEAR_ADD", maker.stored(a + b, "int8", 4, (1, 1)))


@with_and_without
def test_average_pooling(is_full):
    maker, each = Maker(is_full), (1, 3, 1, 1) if is_full else ONE
    fields = {"Strides": [1, 2], "WindowSize": [2, 2], "StartPadding": [1, 0], "EndPadding": [0, 2]}
    fields |= {"Dilations": [1, 2], "IncludePadding": is_full}
    x, _ = maker.operand("Input", (2, 3, 4, 7), "uint8", each)
    expected = maker.stored(average_of_windows(x, fields), "uint8", 1, each)
    maker.check("QUANTIZED_LINEAR_AVERAGE_POOLING", expected, **fields)


@with_and_without
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, is_full):
    maker = Maker(is_full, has_scales=name != PRODUCTS[0])
    rows, columns = ((1, 1, 5, 1), (1, 1, 1, 5)) if is_full else (ONE, ONE)
    result = (
        maker.operand("A", (2, 1, 5, 7), "uint8", rows)[0]
        @ maker.operand("B", (2, 1, 7, 5), "int8", columns)[0]
    )
    if name == PRODUCTS[0]:
        maker.check(name, result.astype("int32"))
    elif name == PRODUCTS[1]:
        bias = normal(2)(*result.shape) if is_full else None
        maker.check(name, (result + bias if is_full else result).astype("float32"), BiasTensor=bias)
    else:
        maker.check(name, maker.stored(result, "int8", 512, rows))


def test_products_as_floats_do_not_wrap():
    maker = Maker()
    result = maker.operand("A", (3, 9), "uint32", (3, 1))[0] @ maker.operand("B", (9, 2), "int16", (1, 2))[0]
    maker.check(PRODUCTS[1], result.astype("float32"))
    a, one = np.full((1, 40000), 255, "uint8"), np.ones(1, "float32")
    fields = {"ATensor": a, "BTensor": a.T, "AScaleTensor": one, "BScaleTensor": one}
    Maker().check(PRODUCTS[1], np.array([[40000.0 * 255**2]], "float32"), **fields)


@pytest.mark.parametrize(("rank", "is_full"), [(2, False), (2, True), (1, True)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.sweep
def test_convolutions(name, rank, is_full):
    maker, one, each = Maker(is_full, name == CONVOLUTIONS[1]), (1,) * (rank + 2), (1, 6, *[1] * rank)
    fields = {"Strides": [2, 1], "Dilations": [1, 2], "StartPadding": [1, 0], "EndPadding": [0, 2]}
    fields, window = {field: value[:rank] for field, value in fields.items()}, (3, 2)[:rank]
    x, x_scale = maker.operand("Input", (2, 4, 7, 6)[: rank + 2], "uint8", one)
    w, w_scale = maker.operand("Filter", (6, 2, *window), "int8", (6, 1, *[1] * rank) if is_full else one)
    for field in {"FilterScaleTensor", "FilterZeroPointTensor"} & maker.fields.keys():
        maker.fields[field] = maker.fields[field].swapaxes(0, 1)
    seen = windows_of(x, fields | {"WindowSize": window}, 0)
    sums = np.einsum("ngc...t,goct->ngo...", seen.reshape(2, 2, 2, *seen.shape[2:]), w.reshape(2, 3, 2, -1))
    result = sums.reshape(2, 6, *sums.shape[3:])
    if name == CONVOLUTIONS[0]:
        return maker.check(name, result.astype("int32"), GroupCount=2, **fields)
    if is_full:
        bias = maker.fields["BiasTensor"] = maker.integers(each, "int16").astype("int32")
        result = result + bias * x_scale * w_scale.reshape(each)
    return maker.check(name, maker.stored(result, "uint8", 1024, one), GroupCount=2, **fields)


def signed(*shape):
    return TensorDesc(shape, "int8")


VALID = {
    "QUANTIZE": {"InputTensor": floats(4, 6), "OutputTensor": signed(4, 6)}
    | {"QuantizationType": "SCALE", "QuantizationTensors": [floats(2, 3)]},
    PRODUCTS[2]: {"ATensor": signed(2, 3), "BTensor": signed(3, 4), "OutputTensor": signed(2, 4)}
    | dict.fromkeys(["AScaleTensor", "BScaleTensor", "OutputScaleTensor"], floats(1)),
    CONVOLUTIONS[0]: {"InputTensor": signed(1, 2, 5), "FilterTensor": signed(3, 2, 2), "GroupCount": 1}
    | {"Strides": [1], "Dilations": [1], "StartPadding": [0], "EndPadding": [0]}
    | {"OutputTensor": TensorDesc((1, 3, 4), "int32")},
}


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("QUANTIZE", "QuantizationTensors", [floats(2, 4)]),
        ("QUANTIZE", "QuantizationTensors", [signed(2, 3)]),
        ("QUANTIZE", "QuantizationTensors", []),
        ("QUANTIZE", "QuantizationType", "NONE"),
        (PRODUCTS[2], "BTensor", signed(2, 4)),
        (PRODUCTS[2], "AScaleTensor", floats(1, 3)),
        (PRODUCTS[2], "BZeroPointTensor", TensorDesc((1,), "uint8")),
        (PRODUCTS[2], "OutputTensor", signed(3, 4)),
        (CONVOLUTIONS[0], "GroupCount", 2),
        (CONVOLUTIONS[0], "FilterTensor", signed(3, 2, 6)),
        (CONVOLUTIONS[0], "InputZeroPointTensor", signed(1, 2, 1)),
        (CONVOLUTIONS[0], "FilterZeroPointTensor", signed(1, 2, 1)),
        (CONVOLUTIONS[0], "Strides", [1, 1]),
    ],
)
def test_errors_name_the_field(name, field, value):
    with pytest.raises(il.InlocoError, match=field):
        call(name, **VALID[name] | {field: value})


@pytest.mark.parametrize(("name", "low"), [("int4", -8), ("uint4", 0)])
def test_four_bits(name, low):
    dtype, x = np.dtype(getattr(ml_dtypes, name)), normal(0)(4, 6) * 6
    scale, zero_point = np.float32([[0.5, 2], [1, 4]]), np.array([[1, 2], [3, 7]], dtype)
    step, zero = (np.kron(each.astype("float32"), np.ones((2, 3))) for each in (scale, zero_point))
    codes = np.clip(np.rint(x / step) + zero, low, low + 15)
    fields = {"QuantizationType": "SCALE_ZERO_POINT", "QuantizationTensors": [scale, zero_point]}
    stored = call("QUANTIZE", InputTensor=x, OutputTensor=like(x, name), **fields)
    assert (stored.dtype, stored.tolist()) == (dtype, codes.tolist())
    assert_near(
        call("DEQUANTIZE", InputTensor=stored, OutputTensor=like(x), **fields), (codes - zero) * step, 0
    )
    with pytest.raises(il.DTypeError, match=f"InputTensor .* not {name}"):
        call("ELEMENT_WISE_IDENTITY", InputTensor=stored, OutputTensor=like(stored))


@pytest.mark.parametrize(("count", "source"), [(8, "bytes"), (8192, "bytes"), (8192, "array"), (8, "input")])
def test_a_graph_has_four_bits_two_to_a_byte(count, source):
    data = np.random.default_rng(0).integers(0, 256, count // 2, "uint8")
    codes = np.stack([data << 4, data], 1).view("int8").ravel() >> 4
    nibbles, octets = TensorDesc((count,), "int4"), TensorDesc((count // 2,), "uint8")
    fields = {"QuantizationType": "SCALE", "QuantizationTensors": [floats(1)]}
    first = {
        "bytes": data.tobytes(),
        "array": codes.astype(ml_dtypes.int4),
        "input": ("ELEMENT_WISE_IDENTITY", {"InputTensor": octets, "OutputTensor": octets}),
    }
    program = compile_graph(
        Nodes=[
            first[source],
            ("DEQUANTIZE", fields | {"InputTensor": nibbles, "OutputTensor": floats(count)}),
            ("QUANTIZE", fields | {"InputTensor": floats(count), "OutputTensor": nibbles}),
            first["input"],
        ],
        InputEdges=[(0, 1, 1), (0, 2, 1), *[(1, 0, 0)] * (source == "input")],
        IntermediateEdges=[(0, 0, 1, 0), (1, 0, 2, 0), (2, 0, 3, 0)],
        OutputEdges=[(1, 0, 0), (3, 0, 1)],
    )
    real, again = pickle.loads(pickle.dumps(program))(np.float32([2]), *[data] * (source == "input"))
    assert (real.tolist(), again.tolist()) == ((2 * codes).tolist(), data.tolist())


@pytest.mark.parametrize("real", ["float32", "float16"])
def test_gemm_reads_four_bit_constants_as_they_are_packed(real):
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(0, 16, (1, 1, 70, n)).astype(ml_dtypes.uint4) for n in (96, 3))
    scales, x = random.random(zeros.shape).astype(real), random.random((1, 1, 2, 96)).astype(real)
    w, y = like(codes, real), TensorDesc((1, 1, 2, 70), real)
    blocks = {"QuantizationType": "SCALE_ZERO_POINT", "QuantizationTensors": [like(scales), like(zeros)]}
    gemm = {"TransA": "NONE", "TransB": "TRANSPOSE", "Alpha": 1, "Beta": 0}

    def run():
        return compile_graph(
            Nodes=[
                *(codes, scales, zeros),
                ("DEQUANTIZE", blocks | {"InputTensor": like(codes), "OutputTensor": w}),
                ("GEMM", gemm | {"ATensor": like(x), "BTensor": w, "OutputTensor": y}),
            ],
            InputEdges=[(0, 4, 0)],
            IntermediateEdges=[(0, 0, 3, 0), (1, 0, 3, 1), (2, 0, 3, 2), (3, 0, 4, 1)],
            OutputEdges=[(4, 0, 0)],
            device="cpu",
        )(x)

    weights = (codes.astype(float) - zeros.astype(float).repeat(32, -1)) * scales.repeat(32, -1)
    assert_near(run(), x @ weights.mT, 1e-4 if real == "float32" else 1e-3)
    assert has_packed_matmul(run)
