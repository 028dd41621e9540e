"""Quantised and float16 models: their values, the types that their products run in, and their memory."""

import logging
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import inloco as il
from inloco._compiler import plan
from inloco._graph.convolution import Correlation
from inloco._graph.nodes import Matmul
from tests.helpers.onnx_models import compiled, parse, random_feeds, reference, session_for


def model_of(graph, opset=21, **weights):
    model = parse(graph, opset)
    del model.opset_import[1:]
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()
    )
    return model


def integers(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def floats(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def scales(shape, seed=0):
    return np.float32(np.random.default_rng(seed).uniform(0.01, 0.03, shape))


def as_written(model, feeds):
    """ONNX Runtime without its own integer rewrites, whose 16-bit sums saturate on some processors."""
    return session_for(model, optimises=False).run(None, feeds)[0]


def run(model, feeds, **options):
    """The first output, and the types of the sums and of the weights in each product."""
    with mock.patch.object(plan, "fuse", wraps=plan.fuse) as fuse:
        result = next(iter(il.load(model, **options).run(feeds).values()))
    products = [node for node in fuse.call_args.args[0].nodes if isinstance(node, Matmul | Correlation)]
    return result, [(str(node.dtype), str(node.operands[1].dtype)) for node in products]


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result, expected, 0, tolerance * np.abs(expected).max(), strict=True)


# The operators

DYNAMIC = "(float[{0}] x) => (uint8[{0}] y, float s, uint8 z) {{ y, s, z = DynamicQuantizeLinear(x) }}"


@pytest.mark.parametrize("shape", [(), (70001,), (3, 5, 2), (2, 9, 200)])
def test_dynamic_quantisation(shape):
    model = model_of(DYNAMIC.format(",".join(map(str, shape))).replace("[]", ""))
    program, x = il.load(model), floats(shape)
    for values in map(np.asarray, (x, np.abs(x) + 1, -np.abs(x) - 1, x * 0, x * 1e-20)):
        expected = reference(model, {"x": values})
        for name, result in program.run({"x": values}).items():
            np.testing.assert_array_equal(result, expected[name], name, strict=True)


def test_dynamic_quantisation_of_nothing():
    y, scale, zero_point = il.load(model_of(DYNAMIC.format("N,4")))(np.zeros((0, 4), np.float32))
    assert (y.shape, scale, zero_point) == ((0, 4), 1, 0)


@pytest.mark.parametrize(
    ("dtype", "attributes", "shape"),
    [
        ("uint8", "", ()),
        ("int8", "", (1,)),
        ("int8", "<axis=-1>", (7,)),
        ("uint16", "<axis=1>", (5,)),
        ("int16", "<axis=2, block_size=3>", (2, 5, 3)),
        ("uint8", "<axis=1, block_size=9>", (2, 1, 7)),
    ],
)
def test_each_granularity(dtype, attributes, shape):
    model = model_of(
        f"""(float[2,5,7] x) => ({dtype}[2,5,7] q, float[2,5,7] y)
        {{ q = QuantizeLinear{attributes}(x, s, z) y = DequantizeLinear{attributes}(q, s, z) }}""",
        s=scales(shape),
        z=integers(shape, dtype),
    )
    feeds = {"x": floats((2, 5, 7)) * np.iinfo(dtype).max * np.float32(0.02)}
    expected = ReferenceEvaluator(model).run(None, feeds)
    for result, wanted in zip(il.load(model).run(feeds).values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize(("precision", "expected"), [("", 2048), (", precision=1", 2049)])
def test_the_division_is_done_in_the_type_of_the_scale_unless_told(precision, expected):
    graph = f"(float[1] x) => (int16[1] y) {{ y = QuantizeLinear<output_dtype=5{precision}>(x, s) }}"
    assert il.load(model_of(graph, 23, s=np.float16(1)))(np.float32([2049])) == expected


def test_dequantising_to_another_type_than_the_scale():
    graph = "(int32[9] x) => (float16[9] y) { y = DequantizeLinear<output_dtype=10>(x, s) }"
    x, scale = integers(9, "int32"), np.float32(1e-7)
    np.testing.assert_array_equal(
        il.load(model_of(graph, 23, s=scale))(x), np.float16(np.float32(x) * scale), strict=True
    )


def test_blocks_in_the_public_operators():
    x, scale, zero_point = floats((3, 10)), scales((3, 3)), integers((3, 3), "int8") // 8
    step, zero = (np.repeat(each, 4, 1)[:, :10] for each in (scale, zero_point))
    stored = il.quantize(x, scale, zero_point, "int8", block_size=4)
    np.testing.assert_array_equal(stored, np.clip(np.rint(x / step) + zero, -128, 127))
    np.testing.assert_array_equal(
        il.dequantize(stored, scale, zero_point, block_size=4), (np.float32(stored) - zero) * step
    )


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("left", "right", "rows", "columns"),
    [
        ((5, 33), (33, 19), (), ()),
        ((5, 33), (33, 5), (5,), (5,)),
        ((2, 3, 8), (2, 8, 17), (2, 3, 1), (2, 1, 17)),
        ((3, 8), (2, 8, 4), (1,), (4,)),
        ((9,), (9, 4), (), (4,)),
        ((4, 9), (9,), (4,), ()),
    ],
)
@pytest.mark.sweep
def test_integer_products_are_exact(left, right, rows, columns, is_constant):
    a, a_zero = integers(left, "uint8"), integers(rows, "uint8", 1)
    b, b_zero = integers(right, "int8", 2), integers(columns, "int8", 3)
    expected = (np.int32(a) - (a_zero[:, None] if len(rows) == 1 else a_zero)) @ (np.int32(b) - b_zero)
    tensors = {"a": a, "u": a_zero, "b": b, "v": b_zero}
    feeds = {name: tensors.pop(name) for name in ("au" if is_constant else "aubv")}
    inputs = ", ".join(f"{each.dtype}{list(each.shape) or ''} {name}" for name, each in feeds.items())
    graph = f"({inputs}) => (int32{list(expected.shape)} y) {{ y = MatMulInteger(a, b, u, v) }}"
    result, products = run(model_of(graph, **tensors), feeds)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert not is_constant or all(weights == "int8" for _, weights in products)


def test_extreme_bytes_do_not_saturate(target):
    graph = "(uint8[3,600] a) => (int32[3,40] y) { y = MatMulInteger(a, b) }"
    for weight in (np.int8(-128), np.uint8(255)):
        program = il.load(model_of(graph, b=np.full((600, 40), weight)))
        assert (program(np.full((3, 600), 255, np.uint8)) == 600 * 255 * int(weight)).all()


CONVOLUTIONS = [
    ((6, 8, 3, 3), "<pads=[1,0,2,1], strides=[2,1]>"),
    ((6, 4, 1, 3), '<group=2, auto_pad="SAME_LOWER">'),
    ((8, 1, 3, 3), "<group=8, pads=[2,2,2,2], dilations=[2,1]>"),
    ((16, 1, 2, 2), "<group=8>"),
    ((5, 3, 3, 3), "<pads=[1,1,1,1]>"),
]


def channels_of(shape, attributes):
    return 8 if "group" in attributes else shape[1]


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS)
@pytest.mark.sweep
def test_integer_convolutions_are_exact(shape, attributes):
    channels, count = channels_of(shape, attributes), shape[0]
    x, w = integers((2, channels, 7, 6), "uint8"), integers(shape, "uint8", 1)
    signature = "({0}[N,{1},H,W] x) => ({2}[?,?,?,?] y)"
    for zero, stored in [
        (np.uint8(0), "uint8"),
        (np.uint8(128), "int8"),
        (integers(count, "uint8"), "int16"),
    ]:
        centred = np.float32(w) - np.reshape(zero, (-1, 1, 1, 1))
        real = f"{signature.format('float', channels, 'float')} {{ y = Conv{attributes}(x, w) }}"
        graph = (
            f"{signature.format('uint8', channels, 'int32')} {{ y = ConvInteger{attributes}(x, w, u, v) }}"
        )
        result, products = run(model_of(graph, w=w, u=np.uint8(99), v=zero), {"x": x})
        expected = as_written(model_of(real, w=centred), {"x": np.float32(x) - 99})
        np.testing.assert_array_equal(result, expected.astype(np.int32), strict=True)
        assert products in ([("int32", stored)], [("int32", "float32")] * (shape[1] == 1))


@pytest.mark.parametrize(
    ("inputs", "call", "shape"),
    [
        ("uint8[2,8,7,6] x", "QLinearConv<pads=[1,1,1,1]>(x, s, z, w, t, v, r, z, b)", (6, 8, 3, 3)),
        ("uint8[2,3,4,40] x", "QLinearMatMul(x, s, z, w, t, v, r, z)", (40, 6)),
    ],
)
def test_requantised_products(inputs, call, shape):
    model = model_of(
        f"({inputs}) => (uint8[?,?,?,?] y) {{ y = {call} }}",
        w=integers(shape, "uint8"),
        s=np.float32(0.02),
        z=np.uint8(117),
        t=scales(6),
        v=np.full(6, 131, np.uint8),
        r=np.float32(0.3),
        b=np.int32(integers(6, "int16")),
    )
    program = il.load(model)
    feeds = {"x": integers(program.inputs["x"].shape, "uint8", 1)}
    np.testing.assert_array_equal(program.run(feeds)["y"], reference(model, feeds)["y"], strict=True)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ("QuantizeLinear<axis=2>(f, s3)", il.ModelError, "axis 2 is out of range"),
        ("QuantizeLinear<axis=0>(f, s3)", il.ModelError, "does not fit scale"),
        ("QuantizeLinear<block_size=-1>(f, s3)", il.ModelError, "cannot be negative"),
        ("QuantizeLinear<block_size=2>(f, f)", il.ModelError, r"must be of shape \(2, 2\)"),
        ("QuantizeLinear<block_size=9223372036854775807>(f, f)", il.ModelError, "block_size must be"),
        ("QuantizeLinear(f, f)", il.ModelError, "a number or a vector"),
        ("QuantizeLinear<output_dtype=1>(f, s)", il.ModelError, "cannot be float32"),
        ("QuantizeLinear<output_dtype=3>(f, s, z)", il.ModelError, "the zero point is uint8"),
        ("QuantizeLinear<output_dtype=27>(f, s)", il.UnsupportedError, "float6e2m3"),
        ("QuantizeLinear<precision=7>(f, s)", il.ModelError, "must be a float type"),
        ("DequantizeLinear<output_dtype=6>(q, s)", il.ModelError, "cannot be int32"),
        ("MatMulInteger(q, q)", il.ModelError, "inner sizes"),
        ("MatMulInteger(q, m, z3)", il.ModelError, "one for each row"),
        ("MatMulInteger(q, m, z, m)", il.ModelError, "one for each column"),
        ("ConvInteger(image, w, z3)", il.ModelError, "x_zero_point must be a single value"),
        ("ConvInteger(image, w, z, z3)", il.ModelError, "each output channel"),
        ("ConvInteger<kernel_shape=[2]>(image, w)", il.ModelError, "kernel_shape"),
        ("ConvInteger(z, z, z, z3)", il.ModelError, "each output channel"),
        ("QLinearConv(image, s, z, w, s3, z, s, z)", il.ModelError, "w_scale"),
        ("QLinearMatMul(q, s, z, m, s, z, s3, z)", il.ModelError, "y_scale must be a single value"),
    ],
)
def test_refusals(call, error, text):
    stored = {"z": (), "z3": 3, "q": (2, 3), "m": (3, 3), "image": (1, 2, 5), "w": (2, 2, 3)}
    model = model_of(
        f"(float[2,3] f) => (float[?,?] y) {{ r = {call} y = Cast<to=1>(r) }}",
        23,
        s=scales(()),
        s3=scales(3),
        **{name: integers(shape, "uint8") for name, shape in stored.items()},
    )
    with pytest.raises(error, match=text):
        il.load(model)(floats((2, 3)))


# Products of dequantised tensors


def dequantised(shape, product, axis=None, dtype="int8", zero=0, inputs="N,40", rank=2, **changes):
    """`product` makes y from a, the input quantised and dequantised, and from b, the weights."""
    count = () if axis is None else shape[axis]
    graph = f"""(float[{inputs}] x) => (float[{",".join("?" * rank)}] y) {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis={axis or 0}>(w, t, v) {product} }}"""
    weights = {
        "s": np.float32(0.05),
        "z": np.uint8(120),
        "w": integers(shape, dtype),
        "t": scales(count),
        "v": integers(count, dtype, 1) if zero is None else np.full(count, zero, dtype),
    }
    return model_of(graph, **weights | changes)


def assert_runs_as(model, expected_products):
    feeds = random_feeds(il.load(model), N=5)
    result, products = run(model, feeds)
    assert_close(result, as_written(model, feeds))
    assert products == expected_products
    np.testing.assert_array_equal(run(model, feeds, check_numerics=True)[0], result)


@pytest.mark.parametrize(
    ("shape", "product", "options"),
    [
        ((40, 9), "y = MatMul(a, b)", {}),
        ((40, 9), "y = MatMul(a, b)", {"axis": 1, "dtype": "uint8", "zero": None}),
        ((40, 9), "y = MatMul(a, b)", {"dtype": "uint8", "zero": 128, "z": np.int8(-3)}),
        ((9, 40), "y = Gemm<transB=1, alpha=0.5>(a, b, t)", {"axis": 0, "zero": None}),
        ((40, 9), "f = Flatten(a) y = MatMul(f, b)", {"axis": 1, "inputs": "N,8,5"}),
        ((40, 9), "f = Transpose(a) y = MatMul(f, b)", {"inputs": "40,N"}),
        ((3, 40, 9), "y = MatMul(a, b)", {"axis": 0, "zero": None, "rank": 3}),
    ],
)
@pytest.mark.sweep
def test_dequantised_matrices_multiply_as_integers(shape, product, options):
    assert_runs_as(dequantised(shape, product, **options), [("int32", options.get("dtype", "int8"))])


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS)
@pytest.mark.sweep
def test_dequantised_images_convolve_as_integers(shape, attributes, request):
    inputs = f"N,{channels_of(shape, attributes)},7,6"
    model = dequantised(shape, f"y = Conv{attributes}(a, b, t)", 0, inputs=inputs, rank=4)
    # On a processor, a depthwise sum is exact in floats.
    is_depthwise = shape[1] == 1 and not request.config.getoption("--device")
    assert_runs_as(model, [("int32", "float32" if is_depthwise else "int8")])


def test_float_weights_that_the_model_quantises():
    graph = """(float[N,40] x) => (float[N,9] y) {
        q, s, z = DynamicQuantizeLinear(x) a = DequantizeLinear(q, s, z)
        p = QuantizeLinear(w, t, v) b = DequantizeLinear(p, t, v) y = MatMul(a, b) }"""
    weights = floats((40, 9))
    assert_runs_as(model_of(graph, w=weights, t=scales(9), v=np.zeros(9, np.int8)), [("int32", "int8")])
    weights[3, 4] = np.nan
    with pytest.raises(il.NumericsError, match="constant 'w'"):
        il.load(model_of(graph, w=weights, t=scales(9), v=np.zeros(9, np.int8)), check_numerics=True)(
            floats((2, 40))
        )


@pytest.mark.parametrize(
    "model",
    [
        dequantised((40, 9), "y = MatMul(a, b)", axis=0),
        dequantised((40, 9), "y = MatMul(a, b)", s=scales(40), z=integers(40, "uint8")),
        dequantised((40, 9), "y = MatMul(a, b)", dtype="int16"),
        dequantised((40, 9), "y = MatMul(a, b)", z=np.int16(0)),
        dequantised((40, 9), "f = Pad(a, p, s) y = MatMul(f, b)", inputs="N,38", p=np.int64([0, 1, 0, 1])),
        dequantised((4, 8, 3), "y = Conv(a, b)", axis=1, inputs="N,8,6", rank=3),
    ],
    ids=["scale by depth", "input scale by depth", "wide weights", "wide input", "padded", "by channel"],
)
@pytest.mark.sweep
def test_other_products_stay_in_floats(model):
    assert_runs_as(model, [("float32", "float32")])


def test_sums_that_could_overflow_stay_in_floats():
    depth, one = 40000, np.float32(1)
    weights = np.full((depth, 2), 255, np.uint8)
    model = dequantised(
        weights.shape,
        "y = MatMul(a, b)",
        None,
        "uint8",
        0,
        f"1,{depth}",
        w=weights,
        s=one,
        t=one,
        z=np.uint8(0),
    )
    np.testing.assert_allclose(il.load(model)(np.full((1, depth), 255, np.float32)), depth * 255**2, 1e-3)


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        ({"t": np.float32(1e38)}, "b"),
        ({"t": np.float32(np.nan)}, "t"),
        ({"t": np.float32(1e35), "s": np.float32(1)}, "y"),
    ],
)
def test_checked_runs_name_the_node(changes, culprit):
    program = il.load(dequantised((40, 9), "y = MatMul(a, b)", **changes), check_numerics=True)
    with pytest.raises(il.NumericsError) as caught:
        program(floats((5, 40)) * 100)
    assert caught.value.origin == culprit


def test_a_jitted_function_gets_the_same_rewrite():
    x, w, scale = integers((7, 50), "int8"), integers((50, 20), "int8", 1), np.float32(0.02)
    dense = il.jit(lambda x, step: il.dequantize(x, step, 3) @ (il.cast(w, "float32") * scale))
    assert_close(dense(x, 0.5), np.float32((x - 3.0) * 0.5 @ (w * float(scale))))


# Whole models

NETWORKS = {
    "perceptron": (
        """(float[N,48] x) => (float[N,10] y) {
            a = MatMul(x, w1) b = Add(a, b1) c = Relu(b) y = Gemm<transB=1>(c, w2, b2) }""",
        {"w1": (48, 64), "b1": (64,), "w2": (10, 64), "b2": (10,)},
    ),
    "convolutional": (
        """(float[N,3,12,12] x) => (float[N,10] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b1) b = Relu(a)
            c = Conv<pads=[1,1,1,1], group=16>(b, w2) d = Conv(c, w3, b3) e = Add(d, b)
            f = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e) g = Flatten(f) y = MatMul(g, w4) }""",
        {
            "w1": (16, 3, 3, 3),
            "b1": (16,),
            "w2": (16, 1, 3, 3),
            "w3": (16, 16, 1, 1),
            "b3": (16,),
            "w4": (576, 10),
        },
    ),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.pending = [feeds]

    def get_next(self):
        return self.pending.pop() if self.pending else None


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", ["dynamic", "static", "static per channel"])
@pytest.mark.sweep
def test_models_from_the_quantiser_of_onnx_runtime(network, method, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    graph, shapes = NETWORKS[network]
    real = model_of(
        graph, **{name: floats(shape, seed) / 5 for seed, (name, shape) in enumerate(shapes.items())}
    )
    source, path = tmp_path / "real.onnx", tmp_path / "quantised.onnx"
    onnx.save(real, source)
    feeds = random_feeds(il.load(real), N=32)
    if method == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(source, path, Samples(feeds), per_channel="channel" in method)
    model, exact = onnx.load(path), reference(real, feeds)["y"]
    result, products = run(model, feeds)
    assert [sums for sums, _ in products] == ["int32"] * sum(name[0] == "w" for name in shapes)
    assert np.linalg.norm(result - exact) <= 1.25 * np.linalg.norm(reference(model, feeds)["y"] - exact)
    # Another order of rounding moves a few values by one step.
    assert_close(result, as_written(model, feeds), 0.01)
    np.testing.assert_array_equal(run(model, feeds, check_numerics=True)[0], result)


def test_products_share_one_quantised_input_and_new_sizes_compile_nothing():
    graph = """(float[N,L,128] x) => (float[N,L,24] y) {
        q, s, z = DynamicQuantizeLinear(x)
        i = MatMulInteger(q, v, z) a = Cast<to=1>(i) b = Mul(a, s) c = Relu(b)
        j = MatMulInteger(q, w, z) d = Cast<to=1>(j) e = Mul(d, s) y = Add(c, e) }"""
    model = model_of(graph, v=integers((128, 24), "uint8") // 2, w=integers((128, 24), "uint8", 1))
    program = il.load(model)
    program(floats((1, 4, 128)))
    # Row extremes, those of the whole, the scale, the quantised input, and two products.
    assert program.kernel_count <= 6
    before = compiled()
    for shape in [(1, 1, 128), (3, 200, 128)]:
        assert_close(program(floats(shape)), as_written(model, {"x": floats(shape)}))
    assert compiled() == before


# Memory


def memory_of(model, feeds):
    """The first output, and the bytes that the loaded model holds once its kernels are compiled."""
    il.load(model).run(feeds)
    tracemalloc.start()
    try:
        program = il.load(model)
        result = next(iter(program.run(feeds).values()))
        return result, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("dtype", "decoding", "count"),
    [
        ("uint8", "DequantizeLinear(w, s, z)", ()),
        ("uint8", "DequantizeLinear<axis=0>(w, s, z)", 4000),
        ("uint8", "DequantizeLinear<axis=1, block_size=32>(w, s, z)", (4000, 8)),
        ("float16", "Cast<to=1>(w)", ()),
    ],
)
def test_a_table_is_widened_only_where_it_is_read(dtype, decoding, count):
    table = integers((4000, 256), "uint8").astype(dtype)
    graph = f"(int64[N] x) => (float[N,256] y) {{ t = {decoding} y = Gather(t, x) }}"
    model = model_of(graph, w=table, s=scales(count), z=integers(count, "uint8"))
    feeds = {"x": np.int64([0, -1, 77, 3999, 77])}
    result, held = memory_of(model, feeds)
    np.testing.assert_array_equal(result, as_written(model, feeds), strict=True)
    assert held < 2 * table.nbytes
    with pytest.raises(il.BoundsError, match="Gather"):
        il.load(model)(np.int64([4000]))


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("float16", "y = MatMul(x, w)"),
        ("float16", "y = Gemm<transB=1>(x, w)"),
        ("float", "f = Cast<to=1>(w) y = MatMul(x, f)"),
    ],
)
def test_float16_weights_stay_in_16_bits(dtype, body, target):
    weights = np.float16(floats((70, 70)))
    model = model_of(f"({dtype}[N,70] x) => ({dtype}[N,70] y) {{ {body} }}", w=weights)
    x = floats((5, 70)).astype(np.float16 if dtype == "float16" else np.float32)
    result, products = run(model, {"x": x})
    exact = np.float64(x) @ np.float64(weights.T if "transB" in body else weights)
    assert_close(result, exact.astype(x.dtype), 1e-3 if dtype == "float16" else 1e-6)
    assert products == [("float32", "float16")]


def test_products_share_one_widened_input():
    graph = "(float16[N,32] x) => (float16[N,32] a, float16[N,32] b) { a = MatMul(x, v) b = MatMul(x, w) }"
    weights = {"v": np.float16(floats((32, 32), 1)), "w": np.float16(floats((32, 32), 2))}
    program, x = il.load(model_of(graph, **weights)), np.float16(floats((5, 32)))
    for result, each in zip(program(x), weights.values(), strict=True):
        assert_close(result, np.float16(np.float64(x) @ each), 1e-3)
    assert program.kernel_count <= 3
