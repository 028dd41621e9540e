"""Each GPU schedule at sizes on both sides of its tiles, subgroups and chunks.

Sums are of small whole numbers, so every order gives the same bits and one lost element shows. A kernel takes
long to compile and its sizes are symbols, so each function serves many shapes.
"""

import itertools

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from onnx import TensorProto, helper

import inloco as il
from inloco import sparse
from inloco._compiler.opaque import RULES
from inloco._schedule import cpu, gpu
from inloco.sparse import CSRMatrix

EDGES = (1, 5, 31, 32, 33, 70, 257)


@pytest.fixture
def whole():
    generator = np.random.default_rng(7)
    return lambda *shape, dtype="float32", most=4: generator.integers(-most, most + 1, shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_both_back_ends_schedule_every_primitive():
    # Only a processor is given these forms of convolutions, block-quantised matmuls and Fourier transforms.
    decomposed = {"block matmul", "quantised rows", "fourier"}
    assert gpu.TEMPLATES.keys() == cpu.TEMPLATES.keys() - {"planar", "winograd"} - decomposed
    # A convolution has two templates. Loops, branches, their results and a planar convolution have none.
    assert len(gpu.TEMPLATES) == len(RULES) + 1 - 6 - len(decomposed)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.sweep
def test_element_wise_results_have_the_bits_of_the_processor(device, dtype):
    def function(x, y):
        functions = il.exp, il.log, il.sin, il.tanh, il.erf, il.sqrt, il.floor
        return x * y + x, x / y, x % y, x**y, il.cast(x, "int32"), *(each(x) for each in functions)

    generator = np.random.default_rng(1)
    kind = il.cast(np.zeros(1), dtype).dtype
    x, y = generator.integers(0, 256, (2, 3001 * kind.itemsize), np.uint8).view(kind)
    x[:1000], y[:1000] = generator.standard_normal((2, 1000)) * 9
    x[-6:] = [0.0, -0.0, np.inf, -np.inf, np.nan, 1]
    for actual, expected in zip(
        il.jit(function, device=device)(x, y), il.jit(function, device="cpu")(x, y), strict=True
    ):
        # Which NaN comes out is the hardware's choice.
        with np.errstate(invalid="ignore"):
            is_number = expected == expected
            assert_same(actual == actual, is_number)
        assert actual[is_number].tobytes() == expected[is_number].tobytes()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
@pytest.mark.sweep
def test_integers_wrap_and_never_trap(device, dtype):
    def function(x, y):
        return x + y, x * y, -x, abs(x), x // y, x % y, x << y, x >> y, x + 1 > x

    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 3, limits.bits - 1, limits.bits], dtype)
    x, y = (each.ravel() for each in np.meshgrid(*[np.concatenate([edges, ~edges])] * 2))
    with np.errstate(all="ignore"):
        for actual, expected in zip(il.jit(function, device=device)(x, y), function(x, y), strict=True):
            assert_same(actual, expected)


def test_pads_and_transposes(device, whole):
    def function(x):
        return np.pad(x * 2, ((2, 1), (3, 40)), mode="reflect"), np.concatenate([x, x + 1], 1), x.T - 1

    compiled = il.jit(function, device=device)
    for shape in itertools.product((5, 33), (41, 64, 131)):
        x = whole(*shape, most=1000)
        for actual, expected in zip(compiled(x), function(x), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.sweep
def test_reductions_in_place(device, whole, axis):
    def function(x):
        x -= x.sum(axis, keepdims=True) + x.max(axis, keepdims=True)

    compiled = il.jit(function, device=device)
    for shape in [*itertools.product(EDGES[1:], repeat=2), (5, 7001)]:
        x = whole(*shape)
        expected = x.copy()
        function(expected), compiled(x)
        assert_same(x, expected)


@pytest.mark.parametrize(("dtype", "is_turned"), [("float32", False), ("float64", True), ("int32", False)])
@pytest.mark.sweep
def test_products(device, whole, dtype, is_turned):
    def function(a, b, bias):
        return np.maximum(a @ b + bias, 0)

    compiled = il.jit(function, device=device)
    shapes = [(1, 5, 5), (33, 31, 70), (70, 32, 33), (32, 33, 32), (5, 257, 31)]
    for rows, depth, columns in shapes + [(1100, 17, 1000)] * (dtype == "float32"):
        a, b = whole(rows, depth, dtype=dtype), whole(depth, columns, dtype=dtype)
        a, b = (np.asfortranarray(each) if is_turned else each for each in (a, b))
        bias = whole(columns, dtype=dtype)
        assert_same(compiled(a, b, bias), function(a, b, bias))


def test_padding_of_the_depth_turns_no_infinity_into_nan(device):
    a, b = np.ones((5, 33), np.float32), np.ones((33, 5), np.float32)
    a[2, -1] = b[-1, 3] = np.inf
    assert_same(il.jit(il.matmul, device=device)(a, b), (a[..., None] * b).sum(1))


@pytest.mark.parametrize(("outputs", "group", "stride"), [(20, 1, 1), (80, 2, 2), (6, 6, 2)])
@pytest.mark.sweep
def test_convolutions(device, whole, outputs, group, stride):
    weights = whole(outputs, 6 // group, 3, 2)
    compiled = il.jit(
        lambda x: (
            il.conv(x, weights, strides=(stride, 1), pads=(1, 2, 1, 0), dilations=(1, 2), group=group) + 1
        ),
        device=device,
    )
    for batch, height, width in [(1, 5, 7), (2, 12, 9)]:
        x = whole(batch, 6, height, width)
        padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (2, 0))).reshape(batch, group, -1, height + 2, width + 2)
        patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (3, 4))[
            :, :, :, ::stride, :, :, ::2
        ]
        sums = np.einsum("ngchwij,gocij->ngohw", patches, weights.reshape(group, -1, *weights.shape[1:]))
        assert_same(compiled(x), sums.reshape(batch, outputs, *sums.shape[3:]) + 1)


def test_attention(device, whole):
    compiled = il.jit(lambda q, k, v, mask: il.softmax(q @ k.mT * 0.125 + mask) @ v, device=device)
    for queries, keys, depth, width in [(5, 5, 8, 8), (33, 70, 40, 70), (32, 64, 32, 64)]:
        q, k, v = whole(2, queries, depth), whole(2, keys, depth), whole(2, keys, width)
        # The whole first block of keys is masked, where there are more.
        mask = np.where(np.arange(keys) < keys - 30, -np.inf, whole(queries, keys)).astype(np.float32)
        expected = scipy.special.softmax(q.astype(float) @ k.mT * 0.125 + mask, -1) @ v
        np.testing.assert_allclose(compiled(q, k, v, mask), expected, atol=1e-5)
    assert compiled.compile(q, k, v, mask).kernel_count == 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.sweep
def test_scans(device, whole, axis):
    compiled = il.jit(lambda x: il.cumsum(x + 1, axis) * 2, device=device)
    for shape in [(5, 5), (33, 70), (64, 257), (8192, 5), (8193, 5), (5, 17000)]:
        x = whole(*shape)
        assert_same(compiled(x), np.cumsum(x + 1, axis) * 2)


def test_sorts_are_stable(device, whole):
    compiled = il.jit(lambda x: (il.argsort(x), il.top_k(x, 5)[1]), device=device)
    for length in (5, 256, 257, 513, 1500):
        x = whole(5, length, most=40)
        order, best = compiled(x)
        assert_same(order, np.argsort(x, kind="stable"))
        assert_same(best, np.argsort(-x, kind="stable")[:, :5])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatters_take_their_values_in_order(device, reduction):
    compiled = il.jit(lambda x, at, values: il.scatter_nd(x, at, values, reduction), device=device)
    generator = np.random.default_rng(2)
    for places, count in [(7, 1), (7, 30), (5, 700), (900, 700)]:
        x, values = (generator.standard_normal((each, 6), np.float32) for each in (places, count))
        at, expected = generator.integers(-places, places, (count, 1)), x.copy()
        for (place,), value in zip(at, values, strict=True):
            expected[place] = value + (expected[place] if reduction == "add" else 0)
        assert_same(compiled(x, at, values), expected)
    at[[100, 600]] = [[places], [-places - 1]]
    with pytest.raises(il.BoundsError, match=f"index {-places - 1} is out of range"):
        compiled(x, at, values)


def test_determinants(device, whole):
    y = helper.make_tensor_value_info("y", TensorProto.DOUBLE, ["count"])
    x = helper.make_tensor_value_info("x", TensorProto.DOUBLE, ["count", "order", "order"])
    graph = helper.make_graph([helper.make_node("Det", ["x"], ["y"])], "determinant", [x], [y])
    program = il.load(helper.make_model(graph), device=device)
    for count, order in [(3, 2), (2, 19)]:
        matrices = whole(count, order, order, dtype="float64")
        np.testing.assert_allclose(program(matrices), np.linalg.det(matrices), 1e-11, 1e-12)


@pytest.mark.parametrize("width", [(), (37,)])
def test_sparse_products_with_empty_and_long_rows(device, whole, width):
    compiled = il.jit(lambda a, x: a @ x + 1, device=device)
    for longest in (40, 4096, 9000):
        dense = whole(7, 9000, most=1000) % 3 + 1
        dense[np.arange(9000) >= np.array([3, 0, longest, longest, 1, 0, 300])[:, None]] = 0
        x = whole(9000, *width)
        assert_same(compiled(CSRMatrix.from_dense(dense), x), dense @ x + 1)


def test_sparse_attention(device, whole):
    compiled = il.jit(lambda a, q, k: sparse.softmax(sparse.sampled_matmul(a, q, k)), device=device)
    is_stored = whole(13, 90) > 0
    is_stored[4] = False
    q, k = whole(13, 21, most=1), whole(21, 90, most=1)
    weights = np.where(is_stored, np.exp(q.astype(float) @ k), 0)
    expected = weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    result = compiled(CSRMatrix.from_scipy(scipy.sparse.csr_array(is_stored)), q, k)
    np.testing.assert_allclose(result.to_dense(), expected, 1e-5)


def blame(function, device, *arguments):
    with pytest.raises(il.NumericsError) as caught:
        il.jit(function, device=device, check_numerics=True)(*(each.copy() for each in arguments))
    error = caught.value
    return error.operator, error.origin, error.index, error.kind, str(error)


def in_place(x):
    x[...] = il.softmax(il.log(x))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: il.tanh(il.sqrt(x[::-1])), "sqrt"),
        (in_place, "log"),
        (lambda x: il.maximum(il.exp(x * -88.5) @ (x.T * 9), 0), "matmul"),
        (lambda x: il.cumsum(x * 3e38, 1), "cumsum"),
    ],
)
def test_of_many_faults_the_one_that_the_processor_blames_is_reported(device, function, operator):
    x = np.zeros((40, 300), np.float32) + 1e-3
    x[11:, 200:] = -1
    found = blame(function, device, x)
    assert found == blame(function, "cpu", x)
    assert found[0] == operator
