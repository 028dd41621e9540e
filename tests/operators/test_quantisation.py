import numpy as np
import pytest
from onnx import helper

import inloco as il
from tests.helpers.edge_values import BFLOAT16, assert_same
from tests.helpers.onnx_models import session_for

MEANS, STDDEVS = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def integers(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def run_onnx(operator, axis, result_type, *arrays):
    feeds = {name: np.asarray(array) for name, array in zip(("x", "scale", "zero"), arrays, strict=True)}

    def described(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        [helper.make_node(operator, list(feeds), ["y"], axis=axis)],
        operator,
        [described(name, array.dtype, array.shape) for name, array in feeds.items()],
        [described("y", result_type, arrays[0].shape)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return session_for(model).run(None, feeds)[0]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32", "float64"])
def test_normalize_computes_in_float32(dtype):
    x = integers((5, 67, 3), "uint8").astype(dtype)
    narrow = x.astype("float32")
    assert_same(il.normalize(x, 127.3, 0.7), (narrow - np.float32(127.3)) / np.float32(0.7))
    assert_same(il.normalize(x, MEANS.tolist(), STDDEVS.tolist()), (narrow - MEANS) / STDDEVS)


def test_normalize_along_another_axis_and_with_one_channel():
    x = integers((2, 3, 21), "uint8")
    assert_same(il.normalize(x, MEANS, 2, axis=1), (x - MEANS[:, None]) / 2)
    assert_same(il.normalize(x, [1], [2]), (x - np.float32(1)) / 2)
    assert_same(il.normalize(np.float32(5), [1], [2]), np.float32(2))
    assert_same(il.normalize(x[:0], MEANS, STDDEVS, axis=1), np.empty((0, 3, 21), "float32"))


@pytest.mark.parametrize("stddev", [1, 0, 0.0, np.float32(0), np.inf])
def test_a_mean_of_zero_with_no_scale_changes_nothing(stddev):
    x = np.float32([-0.0, 1.5, -7, np.inf])
    assert_same(il.normalize(x, 0, stddev), x)


@pytest.mark.parametrize(
    ("mean", "stddev"),
    [(1, 0), (1.0, -0.0), (1, 1e-60), (1, np.float32(0)), ([0], [0]), ([0, 0], [1, 0]), (0, np.zeros(2))],
)
def test_a_zero_stddev_is_refused(mean, stddev):
    x, text = np.ones((4, 2), "float32"), r"^normalize at test_quantisation.py:\d+: stddev cannot be zero"
    with pytest.raises(il.ArgumentError, match=text):
        il.normalize(x, mean, stddev=stddev)
    with pytest.raises(il.ArgumentError, match=text):
        il.jit(lambda x: il.normalize(x, mean, stddev))(x)


def test_a_run_time_stddev_is_checked_in_every_call():
    function, x = il.jit(lambda x, stddev: il.normalize(x, 1, stddev)), np.float32([3, 5])
    assert function(x, 2.0).tolist() == [1, 2]
    with pytest.raises(il.ArgumentError, match="stddev cannot be zero"):
        function(x, 0.0, out=x)
    assert x.tolist() == [3, 5]
    assert function(x, np.float32([0, 4])).tolist() == [np.inf, 1]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: il.normalize(x, [1, 2, 3], [1, 2]), il.ShapeError, "differ in length"),
        (lambda x: il.normalize(x, [1, 2], [1, 2]), il.ShapeError, r"axis 1 of shape \(2, 3\) does not fit"),
        (lambda x: il.normalize(x[:, :1], [1, 2], 1), il.ShapeError, "does not fit"),
        (lambda x: il.normalize(x, [], []), il.ShapeError, "does not fit"),
        (lambda x: il.normalize(x[0, 0], [1, 2], [1, 2]), il.ShapeError, "out of range for rank 0"),
        (lambda x: il.normalize(x, x, 1), il.ShapeError, "mean must be a number or a vector"),
        (lambda x: il.quantize(x, [1, 2], 0, "int8"), il.ShapeError, r"scale of shape \(2,\)"),
        (lambda x: il.quantize(x, 1, 0, "float16"), il.DTypeError, "dtype must be an integer type"),
        (lambda x: il.quantize(x, 1, 0.5, "int8"), il.DTypeError, "zero_point must be an integer"),
        (lambda x: il.quantize(x, 1, 128, "int8"), il.ArgumentError, "128 does not fit int8"),
        (lambda x: il.dequantize(x, [1, 2, 3], 0, axis=2), il.ShapeError, "axis 2 is out of range"),
    ],
)
def test_refusals(call, error, text):
    with pytest.raises(error, match=text):
        call(np.ones((2, 3), "float32"))


def test_quantize_rounds_to_even_before_adding_and_saturates():
    x = np.float32([0.25, 0.75, 1.25, -0.25, -0.75, 1.4, -70, 100, np.inf, -np.inf, np.nan])
    expected = np.uint8([127, 129, 129, 127, 125, 130, 0, 255, 255, 0, 0])
    for dtype in ("float16", BFLOAT16, "float32", "float64"):
        assert_same(il.quantize(np.tile(x, 41).astype(dtype), 0.5, 127, "uint8"), np.tile(expected, 41))


def test_32_bit_integers_lose_nothing_to_the_zero_point():
    assert il.quantize(np.float32([2**24, 3e9]), 1, 1, "int32").tolist() == [2**24 + 1, 2**31 - 1]
    assert il.dequantize(np.int32([2**24 + 1, -(2**31)]), 1, 2**24).tolist() == [1, -(2**31) - 2**24]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.sweep
def test_against_the_formula_and_onnx_runtime(dtype, axis):
    shape, limits, random = (3, 5, 37), np.iinfo(dtype), np.random.default_rng(1)
    channels = () if axis is None else (shape[axis],)
    scale, zero = np.float32(random.uniform(0.01, 2, channels)), integers(channels, dtype)
    others = () if axis is None else tuple(np.delete(range(3), axis))
    wide_scale, wide_zero = np.expand_dims(scale, others), np.expand_dims(zero, others)
    # Multiples of half a step, so that every second one is a tie or lies next to one.
    x = np.float32(random.integers(-2 * int(limits.max), 2 * int(limits.max), shape) / 2 * wide_scale)
    quantized = il.quantize(x, scale, zero, dtype, axis or 0)
    assert_same(quantized, np.clip(np.rint(x / wide_scale) + wide_zero, limits.min, limits.max).astype(dtype))
    assert_same(quantized, run_onnx("QuantizeLinear", axis or 0, dtype, x, scale, zero))
    restored = il.dequantize(quantized, scale, zero, axis or 0)
    assert_same(restored, (quantized.astype("float32") - wide_zero) * wide_scale)
    assert_same(restored, run_onnx("DequantizeLinear", axis or 0, "float32", quantized, scale, zero))


def test_the_type_that_dequantize_gives():
    x = integers((50, 2), "int8")
    expected = (x.astype("float32") - 3) * np.float32([0.1, 0.3])
    assert_same(il.dequantize(x, [0.1, 0.3], 3), expected)
    for dtype in ("float16", BFLOAT16):
        scale = np.array(0.1, dtype)
        assert_same(il.dequantize(x, scale), (x * scale.astype("float32")).astype(dtype))


def test_the_quantize_and_dequantize_of_tflite_support_are_normalize():
    zero_point, scale = 128, 0.5
    unrounded = il.normalize(np.float32([1.4, -70, 100]), -zero_point * scale, scale)
    assert_same(unrounded, np.float32([130.8, -12, 328]))
    stored = il.cast(unrounded, "uint8")
    assert stored.tolist() == [130, 0, 255]
    assert il.normalize(stored, zero_point, 1 / scale).tolist() == [1, -64, 63.5]
    assert il.normalize(stored, zero_point, np.inf).tolist() == [0, 0, 0]


def test_a_processor_chain_is_one_kernel_between_tensor_buffers():
    zero_point, scale = 114, 0.0186

    @il.jit
    def process(image):
        x = il.normalize(image, MEANS, STDDEVS)
        x = il.normalize(x, -zero_point * scale, scale)
        return il.cast(x, "uint8")

    pixels = integers((24, 31, 3), "uint8")
    source, result = (il.TensorBuffer.create_fixed_size(pixels.shape, "uint8") for _ in range(2))
    source.load_buffer(pixels.tobytes())
    program = process.compile(source)
    binding = program.bind(source, out=result)
    binding.dispatch()
    unrounded = ((pixels - MEANS) / STDDEVS - np.float32(-zero_point * scale)) / np.float32(scale)
    assert_same(np.asarray(result), np.clip(unrounded, 0, 255).astype("uint8"))
    assert (program.kernel_count, binding.scratch_bytes) == (1, 0)
