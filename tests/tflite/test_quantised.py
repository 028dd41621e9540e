"""Quantised models, against LiteRT's reference kernels."""

import pickle

import numpy as np
import pytest

import inloco as il
from tests.helpers.narrow_types import has_packed_matmul
from tests.helpers.tflite_models import Peer, assert_matches, layer_differences, new_graph

random = np.random.default_rng(0)


def stored(dtype, *shape):
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


class Network:
    """Makes layers. int8 weights have a scale for each channel, and uint8 ones do not."""

    def __init__(self, dtype):
        self.graph, self.dtype, self.scales = new_graph(), dtype, {}
        self.middle = 128 if dtype == "uint8" else 0

    def tensor(self, scale, zero):
        index = self.graph.tensor(self.dtype, scale=scale, zero=zero + self.middle)
        self.scales[index] = scale, zero
        return index

    def layer(self, operator, operands, scale=None, zero=0, kind=None, **fields):
        """Without a scale, the result has the parameters of the first operand."""
        result = self.tensor(*(self.scales[operands[0]] if scale is None else (scale, zero)))
        return self.graph.add(operator, operands, result, kind, **fields)

    def parameters(self, x, shape, axis=0):
        is_signed, channels = self.dtype == "int8", shape[axis]
        scale = np.float32(
            random.uniform(0.01, 0.02, channels if is_signed else 1) / np.sqrt(np.prod(shape) / channels)
        )
        values = np.maximum(stored(self.dtype, *shape), -127 * is_signed)
        w = self.graph.constant(values, scale=scale, zero=0 if is_signed else 121, axis=axis)
        bias = random.integers(-999, 999, channels, np.int32)
        return w, self.graph.constant(bias, scale=scale * np.float32(self.scales[x][0]))

    def conv(self, x, shape, stride=1, **fields):
        name, kind, axis = (
            ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", 3) if shape[0] == 1 else ("CONV_2D", "Conv2D", 0)
        )
        operands = [x, *self.parameters(x, shape, axis)]
        return self.layer(name, operands, 0.031, -17, kind, strideH=stride, strideW=stride, **fields)


def classifier(dtype):
    net = Network(dtype)
    graph, layer = net.graph, net.layer
    x = graph.add("QUANTIZE", [graph.input(shape=(1, 16, 16, 3))], net.tensor(0.02, 5))
    x = layer("PAD", [x, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]])])
    stem = net.conv(x, (16, 3, 3, 3), 2, fusedActivationFunction=3)
    x = net.conv(stem, (1, 3, 3, 16), depthMultiplier=1, fusedActivationFunction=1)
    x = net.conv(layer("HARD_SWISH", [x], 0.02, -100), (16, 1, 1, 16))
    x = layer("ADD", [x, stem], 0.04, -30, "Add")
    x = layer("MUL", [x, layer("LOGISTIC", [x], 1 / 256, -128)], 0.03, -60, "Mul")
    pool = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    pooled = [layer(f"{name}_POOL_2D", [x], kind="Pool2D", **pool) for name in ("MAX", "AVERAGE")]
    x = layer("CONCATENATION", pooled, kind="Concatenation", axis=3)
    x = layer("RESIZE_BILINEAR", [x, np.int32([8, 8])], kind="ResizeBilinear", halfPixelCenters=True)
    w, bias = net.parameters(x, (8, 2, 2, 32))
    x = layer(
        "TRANSPOSE_CONV",
        [np.int32([1, 16, 16, 8]), w, x, bias],
        0.02,
        3,
        "TransposeConv",
        strideH=2,
        strideW=2,
    )
    x = layer("LEAKY_RELU", [x], 0.015, -40, "LeakyRelu", alpha=0.2)
    x = layer("TANH", [layer("MEAN", [x, np.int32([1, 2])], 0.01, 0, "Reducer")], 1 / 128, 0)
    x = layer("FULLY_CONNECTED", [x, *net.parameters(x, (10, 8))], 0.01, 9, "FullyConnected")
    x = layer("SOFTMAX", [x], 1 / 256, -128, "Softmax", beta=4.0)
    return graph.gives(graph.add("DEQUANTIZE", [x]))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.sweep
def test_each_layer_is_within_a_step_of_the_reference_kernel(dtype):
    data, x = classifier(dtype).serialised(), random.standard_normal((1, 16, 16, 3), np.float32)
    differences = layer_differences(data, x)
    assert len(differences) == 20
    assert max(differences.values()) <= 1, differences
    np.testing.assert_allclose(il.load(data)(x), Peer(data)(x)[0], atol=4 / 256)


def test_products_are_summed_in_integers():
    """The sum passes 2**24 and comes back, which float32 would not survive."""
    graph, half = new_graph(), 8192
    x = random.integers(100, 128, half).astype(np.int8)
    w = random.integers(100, 128, (4, half)).astype(np.int8)
    x, w = (
        np.concatenate([x, x[::-1], np.int8([3])])[None],
        np.hstack([w, -w[:, ::-1], np.int8([[1], [2], [3], [4]])]),
    )
    operands = [graph.input("int8", x.shape, scale=0.3), graph.constant(w, scale=0.7), None]
    graph.gives(graph.add("FULLY_CONNECTED", operands, graph.tensor("int8", scale=0.21), "FullyConnected"))
    assert il.load(graph.serialised())(x).tolist() == [[3, 6, 9, 12]]


def test_quantisation_is_described_and_tensor_buffers_bind_without_a_copy():
    graph = new_graph()
    x = graph.input("uint8", (2, 3), name="x", scale=0.5, zero=128)
    graph.gives(graph.add("QUANTIZE", [x], graph.tensor("int8", (2, 3), name="y", scale=0.25, zero=-3)))
    program = assert_matches(graph, [stored("uint8", 2, 3)])
    given, made = program.inputs["x"].quantization, program.outputs["y"].quantization
    assert (given.scale, given.zero_point, given.axis, made.scale, made.zero_point) == (
        0.5,
        128,
        None,
        0.25,
        -3,
    )

    memory, result = bytearray(6), bytearray(6)
    source, target = (il.TensorBuffer.create_fixed_size((2, 3), each) for each in ("uint8", "int8"))
    source.load_buffer(memory)
    target.load_buffer(result)
    binding = program.bind(source, out=target)
    memory[:] = range(130, 136)
    binding.dispatch()
    assert list(result) == [1, 3, 5, 7, 9, 11]


def test_input_with_a_scale_for_each_channel():
    graph = new_graph()
    x = graph.input("int8", (2, 3), name="x", scale=[0.5, 1, 2], zero=[1, 2, 3], axis=1)
    program = assert_matches(graph.gives(graph.add("DEQUANTIZE", [x])), [stored("int8", 2, 3)])
    found = program.inputs["x"].quantization
    assert (found.scale, found.zero_point, found.axis) == ((0.5, 1, 2), (1, 2, 3), 1)
    assert [each.quantization for each in program.outputs.values()] == [None]


def test_ties_round_away_from_zero():
    graph = new_graph()
    graph.gives(graph.add("QUANTIZE", [graph.input(shape=(6,))], graph.tensor("int8", scale=1.0, zero=1)))
    assert_matches(graph, [np.float32([-2.5, -0.5, 0.5, 2.5, 400, -400])])


def test_product_of_two_quantised_inputs():
    graph = new_graph()
    operands = [graph.input("int8", shape, scale=0.02, zero=7) for shape in ((2, 3, 9), (2, 9, 4))]
    graph.gives(graph.add("BATCH_MATMUL", operands, graph.tensor("int8", scale=0.1, zero=-4), "BatchMatMul"))
    assert_matches(graph, [stored("int8", 2, 3, 9), stored("int8", 2, 9, 4)], steps=1)


@pytest.mark.parametrize("bits", [8, 4])
def test_float_inputs_meet_quantised_weights_without_being_rounded(bits):
    graph, scale = new_graph(), np.float32([0.1, 0.2, 0.3])
    w, x = stored("int8", 3, 6) >> 8 - bits, random.standard_normal((2, 6), np.float32)
    packed = w if bits == 8 else (w[:, ::2] & 15) | (w[:, 1::2] << 4)
    table = graph.tensor(f"int{bits}", w.shape, data=packed, scale=scale)
    product = graph.add(
        "FULLY_CONNECTED", [graph.input(shape=x.shape), table, None], "float32", "FullyConnected"
    )
    graph.gives(product, graph.add("EMBEDDING_LOOKUP", [graph.input("int32", (2,)), table]))
    data, rows = graph.serialised(), np.int32([2, 0])
    ours, theirs = il.load(data)(x, rows), Peer(data)(x, rows)
    np.testing.assert_allclose(ours[0], x @ (w * scale[:, None]).T, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours[0], theirs[0], atol=0.02 * np.ptp(theirs[0]))
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-6)


def test_int16_activations():
    graph, scale = new_graph(), np.float32([0.01, 0.02, 0.03, 0.01])
    w = graph.constant(np.maximum(stored("int8", 4, 3, 3, 8), -127), scale=scale)
    bias = graph.constant(random.integers(-(10**6), 10**6, 4), scale=scale * np.float32(0.001))
    operands = [graph.input("int16", (1, 5, 5, 8), scale=0.001), w, bias]
    graph.gives(
        graph.add("CONV_2D", operands, graph.tensor("int16", scale=0.1), "Conv2D", strideH=1, strideW=1)
    )
    assert_matches(graph, [stored("int16", 1, 5, 5, 8)], steps=1)


def test_concatenation_rescales_its_parts():
    graph = new_graph()
    parts = [graph.input("uint8", (9,), scale=scale, zero=100) for scale in (0.1, 0.23)]
    graph.gives(
        graph.add("CONCATENATION", parts, graph.tensor("uint8", scale=0.23, zero=100), "Concatenation")
    )
    assert_matches(graph, [stored("uint8", 9), stored("uint8", 9)], steps=1)


def legacy_weights(graph, *shape):
    """Signed bytes in a tensor that is marked uint8."""
    return graph.constant(np.maximum(stored("int8", *shape), -127).view(np.uint8), scale=0.004)


def legacy_layer(graph, operator):
    def zeros(size):
        return np.zeros(size, np.float32)

    def state(*shape):
        return graph.tensor(shape=shape, isVariable=True)

    def weights(*shapes):
        return [legacy_weights(graph, *each) for each in shapes]

    match operator:
        case "FULLY_CONNECTED":
            return (2, 8), [*weights((5, 8)), zeros(5)], "FullyConnected", {}
        case "CONV_2D":
            return (1, 3, 3, 8), [*weights((4, 2, 2, 8)), zeros(4)], "Conv2D", {"strideH": 1, "strideW": 1}
        case "RNN":
            return (2, 8), [*weights((5, 8), (5, 5)), zeros(5), state(2, 5)], "RNN", {}
        case "SVDF":
            return (2, 8), [*weights((6, 8), (6, 4)), zeros(3), state(2, 24)], "SVDF", {"rank": 2}
    operands = [*weights(*[(5, 8)] * 4, *[(5, 5)] * 4, *[(5,)] * 3), *[zeros(5)] * 4, None, None]
    return (2, 8), [*operands, state(2, 5), state(2, 5)], "LSTM", {"fusedActivationFunction": 4}


@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "CONV_2D", "RNN", "SVDF", "LSTM"])
def test_legacy_hybrid_weights_are_signed(operator):
    graph = new_graph()
    shape, operands, kind, fields = legacy_layer(graph, operator)
    graph.gives(graph.add(operator, [graph.input(shape=shape), *operands], "float32", kind, **fields))
    program, peer = il.load(graph.serialised()), Peer(graph.serialised())
    for x in random.standard_normal((3, *shape), np.float32):
        (expected,) = peer(x)
        # LiteRT rounds the input to 8 bits.
        np.testing.assert_allclose(program(x), expected, atol=0.02 * np.ptp(expected))


def test_a_uint8_table_is_signed_only_where_a_lookup_makes_floats_of_it():
    graph = new_graph()
    table, rows = legacy_weights(graph, 3, 8), graph.input("int32", (2,))
    results = [graph.add("EMBEDDING_LOOKUP", [rows, table], each) for each in ("float32", "uint8")]
    assert_matches(graph.gives(*results, graph.add("DEQUANTIZE", [table])), [np.int32([2, 0])])


@pytest.mark.parametrize(
    ("source", "target", "scale"),
    [("int32", "int8", 90.0), ("int32", "int16", 0.7), ("int16", "int32", 1.1e-5)],
)
def test_rescaling_to_and_from_int32(source, target, scale):
    graph = new_graph()
    graph.gives(
        graph.add("QUANTIZE", [graph.input(source, (99,), scale=0.3)], graph.tensor(target, scale=scale))
    )
    assert_matches(graph, [stored("int16", 99).astype(source) * (1 + (source == "int32"))], steps=1)


@pytest.mark.parametrize("parameters", [{}, {"scale": 0.02, "zero": 7}])
def test_product_of_int8_in_int32_is_that_of_the_stored_integers(parameters):
    graph = new_graph()
    operands = [graph.input("int8", shape, **parameters) for shape in ((2, 3, 9), (4, 9))]
    graph.gives(
        graph.add("BATCH_MATMUL", operands, graph.tensor("int32", **parameters), "BatchMatMul", adjY=True)
    )
    assert_matches(graph, [stored("int8", 2, 3, 9), stored("int8", 4, 9)])


@pytest.mark.parametrize("bits", [8, 4])
def test_weight_only_model_as_ai_edge_quantizer_writes_it(bits):
    """It puts a DEQUANTIZE before the layer, and gives its code in the newer field alone."""
    graph, w = new_graph(), stored("int8", 3, 6) >> 8 - bits
    packed = w if bits == 8 else (w[:, ::2] & 15) | (w[:, 1::2] << 4)
    table = graph.tensor(f"int{bits}", w.shape, data=packed, scale=[0.1, 0.2, 0.3], zero=[0, -2, 1])
    operands = [graph.input(shape=(2, 6)), graph.add("DEQUANTIZE", [table]), None]
    graph.gives(graph.add("FULLY_CONNECTED", operands, "float32", "FullyConnected"))
    graph.model.operatorCodes[0].deprecatedBuiltinCode = 0
    assert_matches(graph, [random.standard_normal((2, 6), np.float32)])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_int4_weights(dtype):
    graph, is_real = new_graph(), dtype == "float32"
    packed, scales = stored("uint8", 48 * 64), random.uniform(0.01, 0.02, 48).astype("float32")
    weights = graph.tensor("int4", (48, 128), scale=scales, data=packed)
    source = graph.input(dtype, (3, 128), scale=None if is_real else 0.02)
    result = graph.tensor(dtype, scale=None if is_real else 0.1)
    graph.gives(graph.add("FULLY_CONNECTED", [source, weights, None], result, "FullyConnected"))
    x = stored("int8", 3, 128).astype(dtype)
    program = pickle.loads(pickle.dumps(il.load(graph.serialised())))
    codes = np.stack([packed << 4, packed], 1).view("int8").reshape(48, 128) >> 4
    exact = x.astype("float64") @ codes.T * scales
    np.testing.assert_allclose(program(x), exact * (1 if is_real else 0.2), atol=1e-3 if is_real else 0.501)
    assert has_packed_matmul(lambda: il.load(graph.serialised(), device="cpu")(x)) == is_real
    (theirs,) = Peer(graph.serialised())(x)
    np.testing.assert_allclose(program(x), theirs, atol=0.02 * np.ptp(exact) if is_real else 1)
