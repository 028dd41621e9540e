"""Convolutions whose lanes run along a row. The operands are small whole numbers, so every sum is exact."""

import numpy as np
import pytest

import inloco as il
from inloco._compiler import planar_convolutions
from tests.helpers.buffers import fenced
from tests.helpers.kernels import templates
from tests.helpers.onnx_models import compiled
from tests.operators.test_convolution import assert_same, expected_conv, whole

pytestmark = pytest.mark.cpu_only
LAYERS = [
    ((2, 3, 9, 37), (24, 3, 3, 2), {"strides": 2, "pads": (1, 0, 2, 3), "dilations": (1, 3)}),
    ((3, 6, 205), (10, 3, 10), {"strides": 5, "pads": 4, "group": 2}),
    ((1, 50, 3, 4, 32), (1, 50, 2, 3, 3), {"pads": 1}),
    ((2, 5, 30, 64), (7, 5, 1, 1), {}),
    ((1, 2, 6, 190), (3, 2, 2, 4), {"strides": (1, 7)}),
    ((5, 4, 3, 3), (2, 4, 3, 3), {}),
    ((2, 3, 7, 70), (6, 1, 3, 6), {"strides": (1, 3), "pads": 2, "group": 3}),
]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(planar_convolutions, "_pays", lambda *_: True)


def check_layer(shape, weights, options, dtype="float32"):
    generator = np.random.default_rng(shape)
    x, w, bias = (whole(generator, each, dtype) for each in (shape, weights, weights[:1]))
    function = il.jit(lambda x, w: il.conv(x, w, bias, **options))
    assert templates(lambda: function(fenced(x), fenced(w))) == ["planar"]
    assert_same(function(fenced(x), fenced(w)), expected_conv(x, w, bias, **options), dtype)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.sweep
def test_windows_strides_and_groups(always, layer):
    check_layer(*layer)


def test_every_instruction_set_in_float64(always, target):
    check_layer(*LAYERS[0], "float64")


def test_a_head_between_layers_whose_channels_are_innermost_serves_every_size():
    generator = np.random.default_rng(0)
    first, head, last = (whole(generator, each) for each in ((32, 32, 1, 1), (2, 32, 3, 3), (32, 2, 1, 1)))

    def network(x, conv=il.conv):
        x = conv(x.transpose(0, 3, 1, 2), first)
        return conv(conv(x, head, pads=1) + x[:, :2], last).transpose(0, 2, 3, 1)

    programs = []
    description = il.TensorDesc(("n", "h", "w", 32), "float32")
    kinds = templates(lambda: programs.append(il.jit(network).compile(description)))
    assert kinds == ["convolution", "planar", "convolution"]
    before = compiled()
    for shape in [(2, 5, 17), (3, 2, 2), (2, 40, 130), (1, 1, 1)]:
        x = fenced(whole(generator, (*shape, 32)))
        assert_same(programs[0](x), network(x, expected_conv))
    assert compiled() == before


def test_an_overflow_is_placed_and_an_idle_lane_is_not_blamed():
    x, w = np.ones((1, 1, 5, 21), "float32"), np.float32([[[[2, 0, 0]]], [[[3, 0, 1]]]])
    checked = il.jit(lambda x: il.conv(x, w), check_numerics=True)
    x[..., -1] = 2e38
    assert templates(lambda: checked(x)) == ["planar"]
    assert_same(checked(x), expected_conv(x, w))
    x[0, 0, 3, 17] = 1.5e38
    with pytest.raises(il.NumericsError) as error:
        checked(x)
    assert (error.value.operator, error.value.index) == ("conv", (0, 1, 3, 17))


@pytest.mark.parametrize(("side", "template"), [(100, "planar"), (14, "depthwise")])
def test_a_lone_depthwise_layer_keeps_long_rows(side, template):
    generator = np.random.default_rng(0)
    x, w = whole(generator, (1, 16, side, side)), whole(generator, (16, 1, 3, 3))
    function = il.jit(lambda x: il.conv(x, w, pads=1, group=16))
    assert templates(lambda: function.compile(x)) == [template]
    assert_same(function.compile(x)(x), expected_conv(x, w, pads=1, group=16))


def test_a_transposed_convolution_reports_the_index_in_its_result():
    x, w = np.ones((1, 8, 5, 32), "float32"), np.ones((8, 1, 2, 2), "float32")
    w[3, 0, 1, 0] = 4
    # After a mask's Inf, the sums are tested before they are moved.
    function = il.jit(
        lambda x: il.conv_transpose(il.where(x > 0, x, -np.inf), w, strides=2), check_numerics=True
    )
    assert templates(lambda: function.compile(x)) == ["planar"]
    checked = function.compile(x)
    assert_same(checked(x), np.tile(w.sum(0), (1, 1, 5, 32)))
    x[0, 3, 2, 20] = 1e38
    with pytest.raises(il.NumericsError) as error:
        checked(x)
    assert (error.value.operator, error.value.index) == ("conv_transpose", (0, 0, 5, 40))
