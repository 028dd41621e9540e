"""Winograd convolutions in models, against direct sums in float64."""

import pickle

import numpy as np
import onnx
import pytest

import inloco as il
from inloco._base.target import AVX2, AVX512
from inloco._compiler import planar_convolutions
from inloco._compiler.opaque import convolution
from inloco._schedule.panels import tile_for
from inloco._schedule.winograd import Winograd, fastest_winograd
from tests.helpers.buffers import fenced
from tests.helpers.kernels import templates
from tests.helpers.onnx_models import compiled, parse

pytestmark = pytest.mark.cpu_only
CONV = "y = Conv<pads=[1,1,1,1]>(x, w)"


@pytest.fixture(params=[2, 4])
def side(request, monkeypatch):
    """Tiles of this side, also for images that are too small to gain by them."""

    def forced(shape, channels, tile):
        return Winograd(request.param, tile, min(-(-shape[1] // tile.columns), 2))

    monkeypatch.setattr(convolution, "fastest_winograd", forced)
    monkeypatch.setattr(planar_convolutions, "_pays", lambda *_: False)
    return request.param


def model_of(nodes, shape, **weights):
    model = parse(f"(float[{','.join(map(str, shape))}] x) => (float[] y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def direct(x, w, pads=(1, 1, 1, 1)):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        return np.einsum(
            "ncyxij,ocij->noyx", patches, w.astype(np.float64), optimize=bool(np.isfinite(x).all())
        )


def assert_close(result, expected):
    """A twentieth of what a model may differ by."""
    assert result.shape == expected.shape
    assert np.abs(result - expected).max() <= 5e-6 * np.ptp(expected)


def test_any_size_takes_one_kernel_and_stays_inside_its_input(target, side):
    w, scale, shift = normal(150, 67, 3, 3), normal(150, 1, 1), normal(150, 1, 1) + 1
    nodes = """t = Transpose<perm=[0,3,1,2]>(x) c = Conv<pads=[1,0,2,3]>(t, w)
        s = Mul(c, scale) a = Add(s, shift) y = Relu(a)"""
    program = il.load(model_of(nodes, ("n", "h", "w", 67), w=w, scale=scale, shift=shift))
    assert templates(lambda: program(normal(2, 5, 6, 67))) == ["winograd"]
    before = compiled()
    for number, shape in enumerate([(2, 2, 2), (3, 9, 14), (2, 3, 90), (5, 17, 4)]):
        x = fenced(normal(*shape, 67), at_end=number % 2)
        expected = direct(x.transpose(0, 3, 1, 2), w, (1, 0, 2, 3)) * scale + shift
        assert_close(program(x), np.maximum(expected, 0))
    assert compiled() == before


@pytest.mark.parametrize(
    ("shape", "outputs", "order"),
    [((1, 16, 1, 9), 1, "0,1,2,3"), ((2, 24, 7, 1), 24, "0,2,3,1"), ((2, 16, 6, 5), 16, "3,0,2,1")],
)
def test_axes_of_one_element_and_results_in_other_orders(side, shape, outputs, order):
    x, w = normal(*shape), normal(outputs, shape[1], 3, 3)
    nodes = f"c = Conv<pads=[1,1,1,1]>(x, w) y = Transpose<perm=[{order}]>(c)"
    assert_close(il.load(model_of(nodes, shape, w=w))(x), direct(x, w).transpose(eval(order)))


def test_offsets_and_wide_ranges_keep_their_accuracy(side):
    x, w = normal(1, 80, 18, 18), normal(32, 80, 3, 3)
    program = il.load(model_of(CONV, x.shape, w=w))
    for values in (x + 1e4, x * np.exp(4 * x[::-1, ::-1]), x * 1e-30):
        assert_close(program(values), direct(values, w))


@pytest.mark.parametrize("outputs", [23, 90])
@pytest.mark.sweep
def test_inf_and_nan_spread_as_in_the_direct_sum(target, side, outputs):
    x, w, scale = normal(2, 70, 9, 11), normal(outputs, 70, 3, 3), normal(outputs, 1, 1)
    w[3, 5] = 0
    nodes = "c = Conv<pads=[1,1,1,1]>(x, w) y = Mul(c, scale)"
    program = il.load(model_of(nodes, x.shape, w=w, scale=scale))
    clean = program(x)
    x[0, 5, 0, 0], x[0, 69, 5, 6], x[1, 0, 8, 10], x[1, 66, 4, 3] = np.inf, np.nan, -np.inf, np.inf
    result, expected = program(x), direct(x, w) * scale
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    assert_close(result[is_finite], expected[is_finite])
    np.testing.assert_array_equal(result[1, :, :4, 8:], clean[1, :, :4, 8:])


def test_checks_blame_only_what_the_direct_sum_would(side):
    x, w = normal(1, 16, 10, 10), normal(16, 16, 3, 3) / 100
    w[7, 2, 0, 1] = 2
    model = model_of(CONV, x.shape, w=w)
    plain, checked = il.load(model), il.load(model, check_numerics=True)
    # These overflow at the points alone.
    x[0, 0, 3:6, 3:6] = 3e38
    assert_close(checked(x), direct(x, w))
    np.testing.assert_array_equal(checked(x), plain(x))
    x[0, 2, 6, 5] = 3e38
    with pytest.raises(il.NumericsError) as error:
        checked(x)
    assert (error.value.operator, error.value.index) == ("conv", (0, 7, 7, 5))


def test_threads_pickles_and_the_cache_keep_the_bits(tmp_path):
    x, w = normal(1, 32, 30, 30), normal(80, 32, 3, 3)
    onnx.save(model_of(CONV, x.shape, w=w), path := tmp_path / "model.onnx")
    program = il.load(path, threads=1)
    result = program(x)
    assert_close(result, direct(x, w))
    for other in (pickle.loads(pickle.dumps(program)), il.load(path, threads=1), il.load(path, threads=3)):
        np.testing.assert_array_equal(other(x), result)


def test_only_models_with_finite_weights_take_it():
    x, w = normal(1, 32, 30, 30), normal(80, 32, 3, 3)
    assert templates(lambda: il.load(model_of(CONV, x.shape, w=w))(x)) == ["winograd"]
    assert templates(lambda: il.jit(lambda x: il.conv(x, w, pads=1)).compile(x)(x)) == ["convolution"]
    w[0, 0, 0, 0] = np.inf
    assert templates(lambda: il.load(model_of(CONV, x.shape, w=w))(x)) == ["convolution"]


@pytest.mark.parametrize("machine", [AVX512, AVX2])
def test_fewer_pixels_get_smaller_tiles(machine):
    tile = tile_for(machine, np.dtype("float32"), 256, is_packed=True)
    ways = [fastest_winograd((1, 256, size, size), 256, tile) for size in (56, 10, 2)]
    assert [way and way.side for way in ways] == [4, 2, None]


@pytest.mark.parametrize("make", [np.ones_like, np.abs, np.sign])
def test_weights_that_count_or_have_one_sign_keep_exact_zeros(make):
    """A partial convolution divides by the sums of its mask, and a binarised layer takes their signs."""
    x, w = np.float32(normal(1, 32, 30, 30) > 0), make(normal(80, 32, 3, 3))
    x[..., 13:] = 0
    program = il.load(model_of("c = Conv<pads=[1,1,1,1]>(x, w) y = Sign(c)", x.shape, w=w))
    np.testing.assert_array_equal(program(x), np.sign(direct(x, w)))
