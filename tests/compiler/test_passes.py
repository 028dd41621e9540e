"""Folded constants, shared repeats, absorbed pads and layouts: their values, then their kernels."""

import numpy as np
import pytest
from onnx import numpy_helper

import inloco as il
from inloco._base.target import TARGETS
from tests.helpers.kernels import kernel_texts
from tests.helpers.onnx_models import assert_matches_reference, parse, random_feeds


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def model_of(inputs, body, **weights):
    model = parse(f"({inputs}) => (float[] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def loaded(inputs, body, **weights):
    """The program of a model whose result matches ONNX Runtime's."""
    program = il.load(model := model_of(inputs, body, **weights))
    assert_matches_reference(model, program, {name: x / 5 for name, x in random_feeds(program).items()})
    return program


def kernels(program):
    return int(program.explain().split()[0])


@pytest.mark.parametrize(
    "work",
    [
        "p = MatMul(u, v) w = Relu(p)",
        "p = MatMul(u, v) q = ReduceL2(p, last) w = Div(p, q)",
        "p = Conv(image, filters) w = Squeeze(p)",
        "p = MatMul(u, v) top = ReduceMax(p) w = Div(p, top)",
        "p = MatMul(u, v) w = CumSum(p, one)",
    ],
)
def test_work_on_a_models_constants_is_done_once(work):
    weights = {"u": normal(12, 3), "v": normal(3, 20), "one": np.array(1), "last": np.array([1])}
    weights |= {"image": normal(1, 9, 22), "filters": normal(12, 9, 3)}
    assert kernels(loaded("float[2, 12] x", f"{work} y = MatMul(x, w)", **weights)) == 1


def test_a_folded_product_adds_in_order_whatever_blas_would_do():
    u, v = np.ones((20, 900), "float32"), np.ones((900, 20), "float32")
    u[:, 0], u[:, 600] = 2.0**60, -(2.0**60)
    program = il.load(model_of("float[20, 20] x", "p = MatMul(u, v) y = Mul(x, p)", u=u, v=v))
    np.testing.assert_array_equal(program(v[:20]), np.full((20, 20), 299))


def test_a_folded_sum_ignores_numpys_settings():
    half = np.exp(normal(5000) * 9)
    w = np.random.default_rng(0).permutation(np.concatenate([half, -half]))
    model = model_of("float[1] x", "s = ReduceSum(w) y = Mul(x, s)", w=w)
    results = set()
    for size in (16, 1024, 8192):
        with np.errstate():
            np.setbufsize(size)
            results.add(il.load(model)(np.float32([1])).item())
    assert len(results) == 1


def test_elementary_functions_of_constants_have_the_kernels_bits():
    """NumPy's differ from one processor to the next."""
    body = "a = Sin(w) b = Sin(x) y = Sub(a, b)"
    assert not il.load(model_of("float[999] x", body, w=normal(999)))(normal(999)).any()


def test_a_product_far_larger_than_its_constants_is_not_kept():
    model = model_of(
        "float[1, 6000] x", "w = MatMul(u, v) y = MatMul(x, w)", u=normal(6000, 2), v=normal(2, 6000)
    )
    assert kernels(il.load(model)) == 2


@pytest.mark.parametrize("work", ["ReduceSum(w)", "Gather(w, one)"])
def test_a_number_folded_from_an_array_stays_out_of_the_code(monkeypatch, work):
    def texts(w):
        program = il.load(
            model_of("float[70] x", f"s = {work} r = Sqrt(s) y = Mul(x, r)", w=w, one=np.array(1))
        )
        return kernel_texts(monkeypatch, TARGETS["avx2"], lambda x: program(x), normal(70))

    assert texts(normal(50) + 3) == texts(normal(50) + 4)


def test_a_product_of_constants_that_overflows_is_blamed():
    w = np.full((4, 4), 1e30, "float32")
    program = il.load(model_of("float[4, 4] x", "p = MatMul(w, w) y = Min(x, p)", w=w), check_numerics=True)
    with pytest.raises(il.NumericsError, match="MatMul"):
        program(w)


def test_a_nan_among_ranked_constants_is_blamed():
    weights = {"w": np.float32([np.nan, 5, 2]), "k": np.int64([1])}
    model = model_of("float[4] x", "least, at = TopK<largest = 0>(w, k) y = Mul(x, least)", **weights)
    with pytest.raises(il.NumericsError):
        il.load(model, check_numerics=True)(normal(4))


def test_repeated_operators_run_once():
    def repeated(x, w):
        return il.softmax(x * 2 @ w, -1), il.softmax(x * 2 @ w, -1)[::-1] + 1, x * 3 @ w

    x, w = normal(5, 8), normal(8, 6)
    program = il.jit(repeated).compile(x, w)
    assert [program.explain().count(f" {name} (ends") for name in ("matmul", "softmax")] == [2, 1]
    powers = np.exp(x * 2 @ w)
    shares = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(program(x, w), [shares, shares[::-1] + 1, x * 3 @ w], 1e-4, 1e-6)


def test_a_shared_result_that_is_written_to_stays_apart():
    @il.jit
    def function(x):
        first, second, third = il.exp(x), il.exp(x), il.exp(x)
        first[0] = 0
        x[1] = 0
        return first, second, third, il.exp(x)

    x = normal(3, 4)
    expected = np.stack([np.exp(x)] * 4)
    expected[0, 0], expected[3, 1] = 0, 1
    results = function(x)
    np.testing.assert_allclose(results, expected, 1e-6)
    assert not np.shares_memory(results[1], results[2])


@pytest.mark.parametrize("exempt", [0, 1])
def test_a_repeat_is_checked_if_either_use_is(exempt):
    def logarithm(x, is_exempt):
        if is_exempt:
            with il.unchecked():
                return il.log(x)
        return il.log(x)

    function = il.jit(lambda x: [logarithm(x, use == exempt) for use in (0, 1)], check_numerics=True)
    with pytest.raises(il.NumericsError) as caught:
        function(np.float32([1, 2, -1]))
    assert (caught.value.operator, caught.value.index) == ("log", (2,))


def test_the_checks_of_what_leads_to_a_repeat_are_kept():
    def function(x):
        with il.unchecked():
            first = il.tanh(x * 1e30)
        return first + il.tanh(x * 1e30)

    with pytest.raises(il.NumericsError) as caught:
        il.jit(function, check_numerics=True)(np.float32([1, 1e30]))
    assert (caught.value.operator, caught.value.index) == ("multiply", (1,))


@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize(
    ("pads", "value", "count"),
    [([0, 0, 1, 0, 0, 3, 2, 0], 0, 1), ([0, 1, 1, 0, 0, 1, 1, 0], 1, 2), ([0, 1, 1, 1, 0, 1, 1, 0], 0, 2)],
)
def test_a_convolution_supplies_a_border_of_zeros(group, pads, value, count):
    body = f"""p = Pad(x, pads, value) q = Transpose<perm = [0, 3, 1, 2]>(p)
        r = Conv<group = {group}, strides = [2, 1], pads = [1, 0, 0, 1]>(q, w)
        y = Transpose<perm = [0, 2, 3, 1]>(r)"""
    weights = {
        "pads": np.int64(pads),
        "value": np.array(value, "float32"),
        "w": normal(16, 16 // group, 3, 3) / 4,
    }
    assert kernels(loaded(f"float[1, 7, 9, {16 - pads[3]}] x", body, **weights)) == count


def test_what_is_cropped_from_a_padded_image_stays_unseen():
    x, w = normal(1, 16, 6, 6), normal(16, 1, 3, 3)

    def function(x):
        return il.conv(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])[..., :5, :5], w, pads=1, group=16)

    np.testing.assert_allclose(il.jit(function).compile(x)(x), function(x), atol=1e-5)


def test_an_infinite_weight_still_meets_a_pads_zeros():
    w = np.ones((16, 1, 3, 3), "float32")
    w[:, :, 0, 0] = np.inf
    x = np.ones((1, 16, 5, 5), "float32")
    result = il.jit(lambda x: il.conv(il.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w, group=16)).compile(x)(x)
    assert np.isnan(result[..., 0, :]).all()
    assert np.isinf(result[..., 1:, 1:]).all()


@pytest.mark.parametrize(("width", "count"), [(32, 2), (33, 1)])
def test_planes_that_would_collide_in_the_cache_are_written_by_a_copy(width, count):
    body = "p = Transpose<perm = [0, 3, 1, 2]>(x) q = Conv(p, w) y = Relu(q)"
    assert kernels(loaded(f"float[1, 32, {width}, 128] x", body, w=normal(144, 128, 1, 1) / 8)) == count


def test_resized_rows_reach_a_convolution_with_their_channels_last():
    body = """p = Transpose<perm = [0, 2, 1]>(x) q = Reshape(p, shape)
        r = Resize<mode = "linear">(q, , twice) s = Conv(r, w) y = Transpose<perm = [0, 2, 3, 1]>(s)"""
    weights = {"shape": np.int64([1, 16, 5, 6]), "twice": np.float32([1, 1, 2, 2]), "w": normal(16, 16, 1, 1)}
    assert kernels(loaded("float[1, 30, 16] x", body, **weights)) == 3


@pytest.mark.parametrize(
    "image",
    [
        lambda x: il.max_pool(x, 3, 1, 1),
        lambda x: np.concatenate([il.resize(x, sizes=(20, 25), axes=(2, 3), mode="linear")] * 2, 1),
    ],
)
def test_pools_and_joined_resizes_are_stored_before_they_are_transposed(image):
    x = normal(1, 16, 17, 18)
    program = il.jit(lambda x: image(x).transpose(0, 2, 3, 1).copy()).compile(x)
    assert "its reader runs across its rows" in program.explain()
    np.testing.assert_array_equal(program(x), image(x).transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("mode", "transformation"),
    [("linear", "half_pixel"), ("linear", "align_corners"), ("cubic", "asymmetric")],
)
@pytest.mark.sweep
def test_a_resize_to_a_fixed_size_takes_any_number_of_rows(mode, transformation):
    """Up to as many as it has taps, it stores them all; beyond that, only those that it reads."""
    body = f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transformation}">(x, , , sizes)'
    program = il.load(model := model_of("float[1, 2, H, W] x", body, sizes=np.int64([1, 2, 5, 19])))
    for rows in (2, 5, 9, 10, 11, 19, 20, 21, 67):
        assert_matches_reference(model, program, {"x": normal(1, 2, rows, 13) / 5})
