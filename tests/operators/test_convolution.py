"""`conv` and `conv_transpose` against their definitions in NumPy.

The operands are small whole numbers, so every sum is exact in any order, and results must be equal.
"""

import ml_dtypes
import numpy as np
import pytest

import inloco as il
from inloco import conv, conv_transpose
from inloco._graph.interpreter import interpret
from tests.helpers.buffers import fenced
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import compiled

SEEDS = seeds(24)


def whole(generator, shape, dtype="float32"):
    return generator.integers(-4, 5, shape).astype(dtype)


def attributes(x, strides, pads, dilations):
    rank = x.ndim - 2
    pads = np.broadcast_to(pads, 2 * rank)
    return np.broadcast_to(strides, rank), pads[:rank], pads[rank:], np.broadcast_to(dilations, rank)


def tap_slices(tap, counts, strides, dilations):
    return tuple(
        slice(k * d, k * d + (n - 1) * s + 1, s)
        for k, n, s, d in zip(tap, counts, strides, dilations, strict=True)
    )


def plus_bias(sums, bias):
    return sums if bias is None else sums + bias.astype(float).reshape(-1, *[1] * (sums.ndim - 2))


def expected_conv(x, w, bias=None, strides=1, pads=0, dilations=1, group=1):
    strides, before, after, dilations = attributes(x, strides, pads, dilations)
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(before, after, strict=True)])
    counts = (x.shape[2:] - (np.array(w.shape[2:]) - 1) * dilations - 1) // strides + 1
    sums = 0
    for tap in np.ndindex(w.shape[2:]):
        seen = x[..., *tap_slices(tap, counts, strides, dilations)].reshape(len(x), group, w.shape[1], -1)
        sums = sums + w[..., *tap].astype(float).reshape(group, -1, w.shape[1]) @ seen
    return plus_bias(sums.reshape(len(x), len(w), *counts), bias)


def expected_transpose(x, w, bias=None, strides=1, pads=0, dilations=1, group=1, output_padding=0):
    strides, before, after, dilations = attributes(x, strides, pads, dilations)
    space = np.array(x.shape[2:])
    sizes = (space - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1 + output_padding
    sums = np.zeros((len(x), w.shape[1] * group, *sizes))
    source = x.astype(float).reshape(len(x), group, len(w) // group, -1)
    for tap in np.ndindex(w.shape[2:]):
        part = w[..., *tap].astype(float).reshape(group, -1, w.shape[1]).mT @ source
        sums[..., *tap_slices(tap, space, strides, dilations)] += part.reshape(len(x), -1, *space)
    return plus_bias(sums[..., *map(slice, before, sizes - after)], bias)


def assert_same(result, expected, dtype="float32", note=""):
    np.testing.assert_array_equal(result, expected.astype(dtype), strict=True, err_msg=str(note))


def random_layer(generator):
    """The number of groups, the channels and outputs of each, the window, and the options."""

    def pick(choices, count=None):
        return np.asarray(generator.choice(choices, count)).tolist()

    rank, channels, outputs = pick([1, 2, 2, 2, 3]), *generator.integers(1, 71, 2).tolist()
    group, depth, outputs = [
        (1, channels, outputs),
        (1, channels, outputs),
        (1, pick([1, 2, 3]), outputs),
        (1, channels, pick([1, 2])),
        (pick([2, 3, 4]), channels // 4 + 1, outputs // 4 + 1),
        (channels, 1, 1),
        (channels // 3 + 1, 1, pick([2, 3])),
    ][pick(7)]
    window = pick([[1, 2, 3, 5, 7, 16, 70], [1, 1, 2, 3, 3, 3, 5, 9], [1, 2, 3]][rank - 1], rank)
    options = {
        "strides": tuple(pick([1, 1, 1, 2, 2, 3, 4], rank)),
        "dilations": tuple(pick([1, 1, 1, 1, 2, 3], rank)),
        "pads": tuple(pick([0, 0, 1, 1, 2, 4], 2 * rank)),
        "group": group,
    }
    return group, depth, outputs, window, options


def laid_out(generator, x):
    """The same values in memory of some other order, next to a page that may not be read."""
    at_end = generator.random() < 0.6
    match generator.integers(5):
        case 0 | 1:
            return np.moveaxis(fenced(np.moveaxis(x, 1, -1), at_end), -1, 1)
        case 2:
            return fenced(np.repeat(x[:, ::-1], 2, -1), at_end)[:, ::-1, ..., 1::2]
    return fenced(x, at_end)


def spoil(generator, values, *kinds):
    values.flat[generator.integers(values.size, size=len(kinds))] = kinds


def check_random_case(seed, is_transposed, is_spoilt=False):
    generator = np.random.default_rng([seed, is_transposed])
    group, depth, outputs, window, options = random_layer(generator)
    rank, dtype = len(window), generator.choice(["float32"] * 4 + ["float64", "float16"])
    extents = (np.array(window) - 1) * options["dilations"] + 1
    padding = np.reshape(options["pads"], (2, rank)).sum(0)
    if is_transposed:
        options["output_padding"] = tuple(generator.integers(0, options["strides"]).tolist())
        shape, least = (group * depth, outputs), (padding - extents) // options["strides"] + 2
    else:
        shape, least = (group * outputs, depth), extents - padding
    operator, oracle = (conv_transpose, expected_transpose) if is_transposed else (conv, expected_conv)
    w = fenced(whole(generator, (*shape, *window), dtype))
    bias = whole(generator, group * outputs, dtype) if generator.random() < 0.6 else None
    is_constant, is_checked = generator.random() < 0.6, bool(generator.random() < 0.2)
    if is_spoilt:
        spoil(generator, w, np.inf, -np.inf, np.nan)
    function = il.jit(
        lambda x, given: operator(x, w if is_constant else given, bias, **options),
        check_numerics=is_checked and not is_spoilt,
    )
    layout = generator.integers(1 << 30)
    for _ in range(2):
        space = np.maximum(least, 1) + generator.integers(0, [70, 20, 6][rank - 1], rank)
        x = whole(generator, (generator.integers(1, 3), group * depth, *space), dtype)
        x = laid_out(np.random.default_rng(layout), x)
        note = (x.shape, x.strides, w.shape, options, is_constant, is_checked)
        assert_same(function(x, w), oracle(x, w, bias, **options), dtype, note)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(one_in=8)
def test_random_convolutions(seed):
    check_random_case(seed, is_transposed=False)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.sweep
def test_random_transposed_convolutions(seed):
    check_random_case(seed, is_transposed=True)


@pytest.mark.parametrize("seed", SEEDS[1::2])
@pytest.mark.sweep
def test_random_transposed_convolutions_whose_weights_are_not_finite(seed):
    with np.errstate(invalid="ignore"):
        check_random_case(seed, is_transposed=True, is_spoilt=True)


@pytest.mark.parametrize(
    ("weights", "options", "is_constant"),
    [
        ((9, 21, 4, 3), {"strides": (2, 1), "pads": 1}, True),
        ((3, 2, 3, 3), {"dilations": (1, 2)}, False),
        ((8, 3, 9, 8), {"group": 2}, False),
        ((5, 2, 3, 4), {"strides": 2, "output_padding": 1, "group": 5}, False),
    ],
)
@pytest.mark.sweep
def test_a_transposed_weight_reaches_only_its_own_positions_on_a_gpu(device, weights, options, is_constant):
    generator = np.random.default_rng(0)
    w = whole(generator, weights)
    w[0, 0, 0, 0], w[1, 1, -1, -1], w[2, 1, 1, 0] = np.inf, -np.inf, np.nan
    function = il.jit(
        lambda x, given: conv_transpose(x, w if is_constant else given, **options), device=device
    )
    program = function.compile(il.TensorDesc(("n", len(w), "height", "width"), "float32"), w)
    for batch, *space in ((2, 6, 7), (1, 1, 1)):
        x = whole(generator, (batch, len(w), *space))
        with np.errstate(invalid="ignore"):
            assert_same(program(x, w), expected_transpose(x, w, **options))


def test_a_checked_run_finds_no_nan_where_an_infinite_weight_makes_none():
    x, w = np.ones((1, 8, 5), "float32"), np.ones((8, 2, 3), "float32")
    w[0, 0, 0] = np.inf
    assert_same(il.jit(conv_transpose, check_numerics="nan")(x, w), expected_transpose(x, w))


@pytest.mark.parametrize("seed", SEEDS[:4])
@pytest.mark.sweep
def test_an_overflow_is_placed_in_the_result_though_the_weights_may_hold_a_mask(seed):
    generator = np.random.default_rng(seed)
    group, depth, outputs, window, options = random_layer(generator)
    w = whole(generator, (group * depth, outputs, *window))
    x = np.zeros((2, group * depth, *[10] * len(window)), "float32")
    x[1, -1, *generator.integers(4, 6, len(window))] = 1e38
    w[-1, -1] = 4
    with pytest.raises(il.NumericsError) as caught:
        il.jit(lambda x, w: conv_transpose(x, w, **options), check_numerics=True, unchecked=["w"])(x, w)
    assert caught.value.index == tuple(np.argwhere(abs(expected_transpose(x, w, **options)) > 3.5e38)[0])


def test_an_overflow_that_is_cropped_is_not_reported():
    x, w = np.float32([[[1e38, 1, 1]]]), np.float32([[[9, 1, 1, 1]]])
    function = il.jit(lambda x: conv_transpose(x, w, strides=2, pads=1), check_numerics=True)
    assert_same(function(x), expected_transpose(x, w, strides=2, pads=1))


def test_the_interpreter_leaves_the_same_taps_out():
    x, w = np.ones((1, 2, 4, 3), "float32"), np.ones((2, 2, 3, 3), "float32")
    w[0, 0, 0, 1] = np.inf
    graph = il.jit(lambda x, w: conv_transpose(x, w, strides=(2, 1))).compile(x, w)._first.graph
    assert_same(interpret(graph.outputs, [x, w], {})[0], expected_transpose(x, w, strides=(2, 1)))


@pytest.mark.parametrize(
    ("channels", "weights", "options"),
    [
        (19, (70, 19, 3, 3), {"pads": 1}),
        (3, (17, 3, 7, 7), {"pads": 3, "strides": 2}),
        (33, (5, 33, 1, 1), {}),
        (37, (37, 1, 3, 5), {"pads": (1, 2, 0, 3), "strides": (2, 1), "group": 37}),
    ],
)
@pytest.mark.sweep
def test_every_instruction_set(target, channels, weights, options):
    generator = np.random.default_rng(0)
    x, w, bias = (whole(generator, shape) for shape in ((2, channels, 9, 15), weights, weights[0]))
    result = il.jit(lambda x: il.maximum(conv(x, w, bias, **options), 0))(x)
    assert_same(result, np.maximum(expected_conv(x, w, bias, **options), 0))


@pytest.mark.parametrize(("window", "strides", "dilations"), [((3, 3), 2, 1), ((5, 4), (3, 6), (2, 4))])
def test_a_transposed_window_carries_a_nan_no_further_than_it_reaches(window, strides, dilations):
    generator = np.random.default_rng(0)
    x, w = whole(generator, (1, 3, 6, 7)), whole(generator, (3, 2, *window))
    x[0, 1, 2, 3] = np.nan
    options = {"strides": strides, "dilations": dilations, "pads": 1}
    assert_same(conv_transpose(x, w, **options), expected_transpose(x, w, **options))


def test_dask_splits_the_batch_of_a_transposed_convolution():
    chunked, generator = pytest.importorskip("dask.array"), np.random.default_rng(0)
    x, w = whole(generator, (4, 8, 5, 5)), whole(generator, (8, 2, 3, 3))
    result = il.jit(lambda x: conv_transpose(x, w, strides=2, pads=1))(chunked.from_array(x, (3, 8, 5, 5)))
    assert_same(result.compute(), expected_transpose(x, w, strides=2, pads=1))


def test_groups_with_one_output_each():
    generator = np.random.default_rng(7)
    x, w = whole(generator, (2, 32, 20)), whole(generator, (4, 8, 2))
    assert_same(conv(x, w, group=4), expected_conv(x, w, group=4))


def test_a_block_fuses_its_epilogues_and_serves_every_size():
    generator = np.random.default_rng(1)
    shapes = (24, 10, 3, 3), (40, 24, 1, 1), (40, 1, 3, 3), (24, 40, 1, 1), (24, 6, 2, 2)
    stem, widen, spread, narrow, enlarge = (np.sign(whole(generator, shape)) for shape in shapes)
    bias = whole(generator, 40)

    def block(x, conv, transpose):
        x = np.clip(conv(x, stem, pads=1, strides=2), -3, 3)
        y = np.clip(conv(x, widen, bias), 0, 6)
        y = np.maximum(conv(y, spread, bias, pads=1, group=40) * 0.5, 0)
        return transpose(np.maximum(conv(y, narrow) + x, 0), enlarge, strides=2)

    program = il.jit(lambda x: block(x, conv, conv_transpose)).compile(
        il.TensorDesc(("batch", 10, "height", "width"), "float32")
    )
    # Five convolutions, and a change of layout at either end.
    assert program.kernel_count <= 7, program.explain()
    before = compiled()
    for batch, height, width in ((2, 17, 30), (1, 32, 19), (3, 5, 64), (1, 1, 1)):
        x = whole(generator, (batch, 10, height, width))
        assert_same(program(x), block(x, expected_conv, expected_transpose))
    assert compiled() == before


@pytest.mark.parametrize("group", [1, 16])
def test_the_output_may_be_the_input_or_strided(group):
    generator = np.random.default_rng(2)
    x, w = whole(generator, (1, 16, 12, 13)), whole(generator, (16, 16 // group, 3, 3))
    expected = expected_conv(x, w, pads=1, group=group)
    memory = np.zeros((1, 12, 26, 16), "float32")
    assert_same(conv(x, w, pads=1, group=group, out=memory[:, :, ::2].transpose(0, 3, 1, 2)), expected)
    assert not memory[:, :, 1::2].any()
    assert_same(conv(x, w, pads=1, group=group, out=x), expected)


def test_the_thread_count_changes_no_bit():
    generator = np.random.default_rng(3)
    x, w = (generator.standard_normal(shape, "float32") for shape in ((1, 32, 40, 41), (48, 32, 3, 3)))
    one, three = (il.jit(lambda x: conv(x, w, pads=1), threads=count)(x) for count in (1, 3))
    assert_same(one, three)
    np.testing.assert_allclose(one, expected_conv(x, w, pads=1), atol=1e-4)


@pytest.mark.parametrize(
    ("source", "weights", "result"),
    [(ml_dtypes.bfloat16,) * 3, ("float32", "float16", "float32"), ("uint8", "float32", "float32")],
)
def test_types(source, weights, result):
    generator = np.random.default_rng(4)
    x, w = abs(whole(generator, (1, 9, 20))).astype(source), whole(generator, (11, 9, 3), weights)
    assert_same(conv(x, w), expected_conv(x, w), result)


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", (1, 0, 2, 1)), ("SAME_LOWER", (2, 1, 1, 0))])
def test_automatic_pads(auto_pad, pads):
    generator = np.random.default_rng(5)
    x, w = whole(generator, (1, 8, 7, 10)), whole(generator, (8, 8, 4, 3))
    assert_same(conv(x, w, strides=2, auto_pad=auto_pad), expected_conv(x, w, strides=2, pads=pads))


def test_empty_operands():
    ones = np.ones
    assert conv(ones((0, 2, 5)), ones((3, 2, 2))).shape == (0, 3, 4)
    assert conv_transpose(ones((0, 2, 5)), ones((2, 3, 2)), strides=2).shape == (0, 3, 10)
    assert_same(conv(ones((1, 0, 5)), ones((3, 0, 2)), ones(3)), ones((1, 3, 4)), "float64")


@pytest.mark.parametrize(
    ("operator", "oracle", "weights", "options"),
    [
        (conv, expected_conv, (20, 12, 3, 3), {"pads": 1}),
        (conv, expected_conv, (20, 12, 1, 1), {}),
        (conv, expected_conv, (12, 1, 3, 3), {"pads": 1, "strides": 2, "group": 12}),
        (conv_transpose, expected_transpose, (12, 9, 2, 2), {"strides": 2}),
        (conv_transpose, expected_transpose, (12, 9, 4, 4), {"strides": 2, "pads": 1}),
        (conv_transpose, expected_transpose, (12, 9, 3, 3), {"strides": 2, "pads": 1}),
    ],
)
@pytest.mark.sweep
def test_a_checked_run_names_the_operator_and_the_place(operator, oracle, weights, options):
    generator = np.random.default_rng(6)
    x, w = whole(generator, (2, 12, 8, 11)), np.sign(whole(generator, weights))
    w[generator.random(weights) < 0.4] *= 4
    function = il.jit(lambda x: il.tanh(operator(x, w, **options)), check_numerics=True)
    np.testing.assert_allclose(function(x), np.tanh(oracle(x, w, **options)), rtol=1e-6)
    x[1, 7, 5, 3] = 1e38
    with pytest.raises(il.NumericsError) as caught:
        function(x)
    first = tuple(np.argwhere(abs(oracle(x, w, **options)) > 3.5e38)[0])
    assert (caught.value.operator, caught.value.index) == (operator.__name__, first)
    x[1, 7, 5, 3] = np.nan
    with pytest.raises(il.NumericsError) as caught:
        function(x)
    assert (caught.value.operator, caught.value.index) == ("input", (1, 7, 5, 3))


@pytest.mark.parametrize("operator", [conv, conv_transpose])
@pytest.mark.parametrize(
    ("weights", "options", "error", "text"),
    [
        ((4, 4, 3), {}, il.ShapeError, "rank"),
        ((3, 3, 3, 3), {}, il.ShapeError, "do not fit"),
        ((4, 4, 3, 3), {"group": 3}, il.ShapeError, "group=3"),
        ((4, 4, 3, 3), {"group": 0}, il.ArgumentError, "group"),
        ((4, 4, 0, 3), {}, il.ArgumentError, "kernel"),
        ((4, 4, 3, 3), {"strides": (1, 0)}, il.ArgumentError, "strides"),
        ((4, 4, 3, 3), {"strides": 1.5}, il.ArgumentError, "whole number"),
        ((4, 4, 3, 3), {"dilations": 2**62}, il.ArgumentError, "dilations"),
        ((4, 4, 3, 3), {"pads": (1, 1)}, il.ArgumentError, "4 entries"),
        ((4, 4, 3, 3), {"pads": -1}, il.ArgumentError, "pads"),
        ((4, 4, 3, 3), {"auto_pad": "SAME"}, il.ArgumentError, "auto_pad"),
        ((4, 4, 3, 3), {"auto_pad": "VALID", "pads": 1}, il.ArgumentError, "combined"),
        ((4, 4, 3, 3), {"bias": np.ones(3)}, il.ShapeError, "bias"),
    ],
)
def test_bad_arguments(operator, weights, options, error, text):
    with pytest.raises(error, match=text):
        operator(np.ones((1, 4, 5, 5)), np.ones(weights), **options)


def test_results_of_no_size_are_refused():
    with pytest.raises(il.ShapeError, match="does not fit"):
        conv(np.ones((1, 1, 4)), np.ones((1, 1, 3)), dilations=2)
    with pytest.raises(il.ShapeError, match="size -2"):
        conv_transpose(np.ones((1, 1, 4)), np.ones((1, 1, 3)), pads=4)
