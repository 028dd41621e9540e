"""The forms of the product kernel: vectors, bytes, folded scales, and weights that are kept only once."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import inloco as il
from inloco._base.target import TARGETS, with_int8_matmul
from inloco._graph import build
from inloco._graph.weight import Weight
from inloco._llvm import codegen
from inloco._operators.convolution import convolve
from inloco._operators.matmuls import widening_matmul
from inloco._tracing.operands import constant
from inloco._tracing.tensor import Tensor
from tests.helpers.buffers import fenced
from tests.helpers.kernels import kernel_texts
from tests.helpers.onnx_models import parse, reference


@pytest.mark.parametrize("columns", [7, 64, 100, 330])
@pytest.mark.sweep
def test_a_row_gives_the_same_bits_alone_as_in_a_matrix(columns, target):
    generator = np.random.default_rng(columns)
    x, w = (generator.standard_normal(shape, np.float32) for shape in [(9, 501), (501, columns)])
    captured = il.jit(lambda x: il.relu(x @ w)).compile(il.TensorDesc(("rows", 501), "float32"))
    passed = il.jit(lambda x, w: il.relu(x @ w))
    whole = captured(x)
    np.testing.assert_allclose(whole, np.maximum(x.astype(float) @ w, 0), atol=2e-4)
    np.testing.assert_array_equal(captured(x[4:5]), whole[4:5])
    np.testing.assert_array_equal(passed(x[4:5], fenced(w)), whole[4:5])
    np.testing.assert_array_equal(passed(x, fenced(w)), whole)
    # A few rows take a transposed matrix by dot products, which sum in another order.
    turned = fenced(w.T.copy()).T
    np.testing.assert_array_equal(passed(np.tile(x, (3, 1)), turned)[:9], whole)
    np.testing.assert_array_equal(passed(x[4:5], turned), passed(x, turned)[4:5])


def whole_numbers(generator, shape, dtype, order="C"):
    """Their sums are exact in any order."""
    values = generator.integers(-3, 4, shape).astype(dtype)
    return fenced(values) if order == "C" else fenced(values.mT.copy()).mT


@pytest.mark.parametrize(("dtype", "orders"), [("float32", "CC"), ("float32", "CF"), ("float64", "FC")])
@pytest.mark.sweep
def test_skinny_and_deep_products(dtype, orders, target):
    generator, function = np.random.default_rng(0), il.jit(lambda x, y: x @ y + 1)
    sizes = [(1, 130, 70), (1, 5000, 200), (24, 128, 5), (23, 2100, 67), (25, 300, 33), (8, 60_001, 8)]
    for rows, depth, columns in [*sizes, (150, 4097, 81), (157, 129, 17), (9, 4096, 257)]:
        x, y = map(whole_numbers, [generator] * 2, [(rows, depth), (depth, columns)], [dtype] * 2, orders)
        np.testing.assert_array_equal(function(x, y), x @ y + 1, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
@pytest.mark.sweep
def test_transposed_and_shallow_products_of_other_types(dtype, target):
    generator, function = np.random.default_rng(0), il.jit(lambda x, y: x @ y)
    for rows, depth, columns in [(5, 131, 70), (30, 131, 21), (31, 3, 75)]:
        x, y = (
            whole_numbers(generator, (rows, depth), dtype),
            whole_numbers(generator, (depth, columns), dtype, "F"),
        )
        np.testing.assert_array_equal(function(x, y), x @ y, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_gram_matrices(order):
    generator, function = np.random.default_rng(0), il.jit(lambda x: x.mT @ x)
    for shape in [(2, 5000, 20), (3, 4100, 70), (1, 4096, 161), (2, 300, 70)]:
        x = whole_numbers(generator, shape, "float32", order)
        np.testing.assert_array_equal(function(x), x.mT @ x, strict=True)


def test_a_deep_product_has_the_same_bits_on_any_threads_and_when_checked():
    generator = np.random.default_rng(0)
    x, y = (generator.standard_normal(shape, np.float32) for shape in [(9, 50_000), (50_000, 11)])
    checked = il.jit(lambda x, y: x @ y, threads=3, check_numerics=True)
    np.testing.assert_array_equal(checked(x, y), il.jit(lambda x, y: x @ y, threads=1)(x, y))
    x[5, 40_000] = y[40_000, 7] = 1e30
    with pytest.raises(il.NumericsError, match=r"matmul.*\(5, 7\)"):
        checked(x, y)


@pytest.mark.cpu_only
def test_a_batch_of_deep_products_has_the_same_bits_at_fixed_sizes():
    generator, function = np.random.default_rng(0), il.jit(lambda x, y, bias: x @ y + bias)
    arguments = [
        generator.standard_normal(shape, np.float32) for shape in [(6, 50, 4100), (4100, 9), (6, 1, 9)]
    ]
    np.testing.assert_array_equal(function.compile(*arguments)(*arguments), function(*arguments))


@pytest.mark.cpu_only
def test_the_workspace_of_deep_products_does_not_grow_with_their_batch():
    x, y = np.ones((30, 1, 9, 4096), np.float32), np.ones((30, 4096, 9), np.float32)
    assert il.jit(lambda x, y: x @ y).compile(x, y).bind(x, y, out=x @ y).scratch_bytes == 0


def test_a_depth_that_comes_from_data_crosses_the_sizes_of_the_chunks():
    graph = "(float[N,K] x, bool[N] m) => (float[K,K] y) { c = Compress<axis=0>(x, m) t = Transpose(c) "
    program = il.load(parse(graph + "y = MatMul(t, c) }"))
    x = whole_numbers(np.random.default_rng(0), (50_000, 5), "float32")
    # Fewer steps may make more chunks, and so need more of the workspace.
    for depth in (0, 4095, 4096, 49_152, 49_153):
        result = program.run({"x": x, "m": np.arange(len(x)) < depth})["y"]
        np.testing.assert_array_equal(result, x[:depth].T @ x[:depth])


@pytest.mark.parametrize(
    ("channels", "outputs", "window"), [(16, 3, 1), (24, 16, 3), (64, 24, 1), (300, 37, 1), (90, 72, 3)]
)
def test_narrow_convolutions_take_their_steps_in_pairs(channels, outputs, window, target):
    generator = np.random.default_rng(channels)
    x = generator.standard_normal((2, 9, 11, channels), np.float32)
    x[1, 4, 5, -1] = np.inf
    w = generator.standard_normal((outputs, channels, window, window), np.float32)
    function = il.jit(lambda x: il.conv(x.transpose(0, 3, 1, 2), w, pads=(window // 2,) * 4))
    edges = (window // 2,) * 2
    padded = np.pad(x.astype(float), [(0, 0), edges, edges, (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (window, window), (1, 2))
    result = function.compile(x)(fenced(x))
    np.testing.assert_allclose(result, np.einsum("nhwcij,ocij->nohw", patches, w), atol=2e-4)


@pytest.mark.parametrize("depth", [5, 450])
def test_rows_that_lie_along_several_axes(depth, target):
    generator = np.random.default_rng(depth)
    w = generator.standard_normal((depth, 150), np.float32)
    function = il.jit(lambda x: x.mT @ w + x[:, 0, :, None])
    program = function.compile(il.TensorDesc(("batch", depth, "length"), "float32"))
    for batch, length in [(1, 1), (1, 40), (40, 1), (7, 29)]:
        x = fenced(generator.standard_normal((batch, depth, length), np.float32))
        np.testing.assert_allclose(program(x), x.mT.astype(float) @ w + x[:, 0, :, None], atol=2e-4)


def centred(x, zero_point):
    return il.cast(x, "int16") - il.cast(zero_point, "int16")


@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("largest", [64, 127])
@pytest.mark.parametrize("depth", [30, 31, 600])
@pytest.mark.sweep
def test_products_of_bytes_are_exact(kind, largest, depth, target):
    generator, limits = np.random.default_rng(depth), np.iinfo(kind)
    x = generator.choice([limits.min, limits.max, 5], (2, 13, depth)).astype(kind)
    w = generator.choice([-largest, largest, largest, 3], (depth, 41)).astype(np.int8)
    function = il.jit(lambda x, zero: widening_matmul(centred(x, zero), il.cast(constant(w), "int16")))
    function = function.compile(il.TensorDesc(("batch", "rows", depth), kind), il.TensorDesc((), kind))
    for zero in (limits.min, 7, limits.max):
        np.testing.assert_array_equal(function(x, np.array(zero, kind)), (x.astype(int) - zero) @ w)


@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.sweep
def test_convolutions_of_bytes_pad_with_the_zero_point(kind, is_fixed, window):
    generator, limits = np.random.default_rng(0), np.iinfo(kind)
    x = generator.integers(limits.min, limits.max, (1, 16, 6, 7), kind, endpoint=True)
    w, zero = generator.integers(-64, 65, (20, 8, window, window), np.int8), np.array(99, kind)

    def function(x, given):
        source = centred(x, constant(zero) if is_fixed else given)
        return convolve(source, constant(w), np.dtype("int32"), pads=(1, 0, 1, 1), group=2)

    expected = il.conv(x.astype(float) - 99, w.astype(float), pads=(1, 0, 1, 1), group=2)
    np.testing.assert_array_equal(il.jit(function).compile(x, zero)(x, zero), expected)


@pytest.mark.parametrize(("kind", "high"), [("int8", 5), ("int16", 250)])
def test_a_product_of_int16_with_small_constants_wraps_as_in_numpy(kind, high):
    generator = np.random.default_rng(high)
    x, w = generator.integers(-128, 128, (5, 32), kind), generator.integers(0, high, (32, 20), np.int16)
    np.testing.assert_array_equal(il.jit(lambda x: x @ w).compile(x)(x), x @ w, strict=True)


def with_outliers(generator, shape):
    """Small weights, but for a few neighbours along axis 1 whose products would saturate 16 bits."""
    weights = generator.integers(-30, 30, shape, np.int8)
    for value in (127, -128, 100):
        output, pair, *tap = (generator.integers(size) for size in (shape[0], shape[1] // 2, *shape[2:]))
        weights[(output, slice(2 * pair, 2 * pair + 2), *tap)] = value
    return weights


def test_the_excess_of_a_few_large_weights_is_added_exactly(target):
    generator = np.random.default_rng(3)
    x, w = generator.choice(np.uint8([255, 254, 3]), (150, 1700)), with_outliers(generator, (150, 1700)).T
    weights = Weight(w.copy())
    # The second plan packs what it has restored from the first one's panels.
    for columns in (150, 40):
        function = il.jit(
            lambda x, stop=columns: widening_matmul(
                centred(x, 7), il.cast(Tensor(build.constant(weights))[:, :stop], "int16")
            )
        ).compile(il.TensorDesc(("rows", 1700), "uint8"))
        for rows in (x, x[:1], x[:8]):
            np.testing.assert_array_equal(function(rows), (rows - 7.0) @ w[:, :columns])


@pytest.mark.parametrize(("kind", "channels"), [("int8", 3), ("uint8", 10)])
def test_convolutions_of_bytes_with_any_channels_and_a_few_large_weights(kind, channels):
    generator = np.random.default_rng(channels)
    x = generator.choice([np.iinfo(kind).max, 5], (2, channels, 9, 8)).astype(kind)
    w, zero = with_outliers(generator, (70, channels, 5, 3)), np.array(99, kind)
    function = il.jit(
        lambda x: convolve(centred(x, constant(zero)), constant(w), np.dtype("int32"), pads=(2, 0, 1, 1))
    )
    np.testing.assert_array_equal(function.compile(x)(x), il.conv(x - 99.0, w * 1.0, pads=(2, 0, 1, 1)))


def test_a_strided_pointwise_convolution_of_bytes_pads_with_the_zero_point():
    generator = np.random.default_rng(1)
    x, w = (
        generator.integers(0, 256, (1, 8, 3, 3), np.uint8),
        generator.integers(-64, 65, (5, 8, 1, 1), np.int8),
    )
    geometry = {"strides": (2, 2), "pads": (1, 1, 1, 1)}
    function = il.jit(lambda x, zero: convolve(centred(x, zero), constant(w), np.dtype("int32"), **geometry))
    np.testing.assert_array_equal(
        function.compile(x, np.uint8(99))(x, np.uint8(99)), il.conv(x - 99.0, w * 1.0, **geometry)
    )


def test_products_share_bytes_that_were_centred_in_another_order():
    generator = np.random.default_rng(2)
    x, w = (generator.integers(-64, 65, shape, np.int8) for shape in [(8, 8), (8, 5)])

    def function(x):
        early, late = il.cast(x, "int32").astype("int8"), il.cast(constant(w), "int16")
        turned = il.cast(early, "int16").T
        return widening_matmul(il.cast(early, "int16"), late), widening_matmul(turned, late)

    for result, left in zip(il.jit(function).compile(x)(x), (x, x.T), strict=True):
        np.testing.assert_array_equal(result, left.astype(int) @ w)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (TARGETS["avx2"], "vpmaddubsw"),
        (TARGETS["avx512"], "vpmaddubsw"),
        (TARGETS["baseline"], "pmaddwd"),
        (with_int8_matmul(TARGETS["avx2"]), "vpdpbusd"),
        (with_int8_matmul(TARGETS["avx512"]), "vpdpbusd"),
        (with_int8_matmul(TARGETS["neon"]), "sdot"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.cpu_only
def test_each_target_uses_its_dot_product(monkeypatch, target, instruction):
    w = np.arange(64 * 64).reshape(64, 64).astype(np.int8) // 2
    texts = kernel_texts(
        monkeypatch,
        target,
        lambda x, zero: widening_matmul(centred(x, zero), il.cast(constant(w), "int16")),
        il.TensorDesc(("rows", 64), "uint8"),
        il.TensorDesc((), "uint8"),
    )
    assert instruction in codegen.assembly(texts[-1], target)


@pytest.mark.parametrize("group", [1, 2, 8])
@pytest.mark.parametrize(("scale", "is_folded"), [(1.5, True), (1e30, False), (0.0, False)])
@pytest.mark.sweep
def test_a_models_constant_scales_are_folded(group, scale, is_folded):
    generator = np.random.default_rng(group)
    model = parse(
        f"""(float[1,8,H,W] x) => (float[1,8,H,W] y) {{
            c = Conv<pads=[1,1,1,1], group={group}>(x, w, b)
            n = BatchNormalization(c, g, b, b, g)
            m = Mul(s, n)
            y = Add(m, s)
        }}"""
    )
    values = {
        "w": generator.standard_normal((8, 8 // group, 3, 3)),
        "b": generator.standard_normal(8),
        "g": generator.uniform(0.5, 2, 8),
        "s": np.array([scale]),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(each.astype("f"), name) for name, each in values.items()
    )
    feeds, program = {"x": generator.standard_normal((1, 8, 5, 6), np.float32)}, il.load(model)
    result = program.run(feeds)["y"]
    np.testing.assert_allclose(result, reference(model, feeds)["y"], atol=2e-5 * scale)
    np.testing.assert_array_equal(il.load(model, check_numerics=True).run(feeds)["y"], result)
    assert ("Mul" not in program.explain()) == is_folded


def test_a_packed_weight_lets_its_array_go_and_can_restore_it():
    generator = np.random.default_rng(0)
    original = generator.standard_normal((320, 9, 3, 3), np.float32)
    array = original.copy()
    weight, alive = Weight(array), weakref.ref(array)
    del array
    x = generator.standard_normal((1, 9, 5, 5), np.float32)
    function = il.jit(lambda x: il.conv(x, Tensor(build.constant(weight))))
    np.testing.assert_array_equal(function(x), il.conv(x, original))
    gc.collect()
    assert alive() is None
    np.testing.assert_array_equal(weight.values(), original)


@pytest.mark.parametrize("rows", [1, 7, 53])
def test_a_left_matrix_whose_depth_has_no_stride(target, rows):
    generator = np.random.default_rng(rows)
    x, w = (generator.integers(-4, 5, shape).astype(np.float32) for shape in ((rows, 31, 25), (19 * 25, 70)))
    result = il.jit(lambda x: x.reshape(x.shape[0], -1) @ w)(x[:, :19].transpose(0, 2, 1))
    np.testing.assert_array_equal(result, x[:, :19].transpose(0, 2, 1).reshape(rows, -1) @ w)
