"""Pooling, resizing, sampling and the norms of channels as public operators.

`tests/onnx/test_vision.py` varies their attributes.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import inloco as il
from tests.helpers.onnx_models import compiled

IMAGES = il.TensorDesc(("batch", 5, "height", "width"), "float32")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def windows(x, border):
    """Those of size 3, stride 2 and pads 1."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=border)
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]


def test_pooling_on_every_instruction_set(target):
    x = normal(2, 5, 9, 70)
    np.testing.assert_array_equal(il.max_pool(x, 3, 2, 1), windows(x, -np.inf).max((4, 5)))
    np.testing.assert_allclose(il.average_pool(x, 3, 2, 1), np.nanmean(windows(x, np.nan), (4, 5)), atol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "float64"])
def test_max_pool_keeps_the_type(dtype):
    x = (normal(1, 2, 6, 7) * 20 - 60).astype(int).astype(dtype)
    expected = windows(x, -np.inf).max((4, 5)).astype(dtype)
    np.testing.assert_array_equal(il.max_pool(x, 3, 2, 1), expected, strict=True)


def test_max_pool_passes_on_nan_and_ignores_its_pads():
    x = np.float32([[[-np.inf, -np.inf, -np.inf, np.nan, 1]]])
    np.testing.assert_array_equal(il.max_pool(x, 2, pads=1)[0, 0], [*x[0, 0, :3], np.nan, np.nan, 1])
    np.testing.assert_array_equal(
        il.max_pool(x, 2, pads=1, dilations=2)[0, 0], [-np.inf, -np.inf, np.nan, 1, np.nan]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: il.max_pool(il.relu(x), 3, 2, 1) + 1,
        lambda x: il.max_pool(x, 3, 2, 1, dilations=2, ceil_mode=True),
        lambda x: il.average_pool(x, 3, 2, 1, count_include_pad=True),
        lambda x: il.resize(x, (2, 3), axes=(2, 3)) + 1,
        lambda x: il.resize(x, sizes=(2 * x.shape[2], 2 * x.shape[3]), axes=(2, 3)) + 1,
        lambda x: il.batch_norm(x, *np.ones((4, 5), "float32")),
    ],
)
def test_one_kernel_and_no_scratch(function):
    assert il.jit(function).compile(IMAGES).explain().startswith("1 kernel, no scratch")


def test_resizing_to_the_size_of_another_array_serves_every_size():
    function = il.jit(
        lambda x, like: il.resize(
            x, sizes=like.shape, axes=(2, 3), mode="linear", coordinate_transformation_mode="align_corners"
        )
    )
    counts = set()
    for old, new in (((5, 7), (11, 20)), ((9, 6), (18, 9)), ((12, 30), (5, 8))):
        x = normal(2, 3, *old)
        expected = ndimage.zoom(x, (1, 1, *np.divide(new, old)), order=1, mode="nearest")
        np.testing.assert_allclose(function(x, np.empty(new)), expected, atol=1e-6, strict=True)
        counts.add(compiled())
    assert len(counts) == 1


def test_resized_integers_round_and_saturate():
    x = np.uint8([0, 0, 255, 255, 0, 91])
    exact = il.resize(x.astype(float), 3, mode="cubic")
    assert exact.min() < 0 < 255 < exact.max()
    expected = np.rint(exact).clip(0, 255).astype("uint8")
    np.testing.assert_array_equal(il.resize(x, 3, mode="cubic"), expected, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.sweep
def test_any_coordinate_is_safe(mode, padding_mode):
    x, grid = np.float32([[[3, 4, 5]]]), np.float32([0, -np.inf, 1e30, np.nan]).reshape(1, 4, 1)
    result = il.grid_sample(x, grid, mode, padding_mode)[0, 0]
    expected = {"zeros": [4, 0, 0], "border": [4, 3, 5], "reflection": [4]}[padding_mode]
    np.testing.assert_allclose(result[: len(expected)], expected)
    assert mode == "nearest" or np.isnan(result[3])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.sweep
def test_norms(dtype, tolerance):
    x, (scale, bias, mean, var) = normal(2, 6, 5, 7, dtype=dtype), abs(normal(4, 6, dtype=dtype)) + 0.5
    wide, (factor, shift, centre, spread) = (
        x.astype(float),
        np.float64([scale, bias, mean, var])[..., None, None],
    )

    def grouped(count):
        rows = wide.reshape(2, count, -1)
        return ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(
            x.shape
        )

    for result, normalised in (
        (il.batch_norm(x, scale, bias, mean, var), (wide - centre) / np.sqrt(spread + 1e-5)),
        (il.instance_norm(x, scale, bias), grouped(6)),
        (il.group_norm(x, 2, scale, bias), grouped(2)),
    ):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, normalised * factor + shift, tolerance, tolerance)


@pytest.mark.parametrize(
    ("name", "function", "index"),
    [
        ("average_pool", lambda x: il.average_pool(il.max_pool(x, 1), 2, 2), (1, 3, 1, 2)),
        ("batch_norm", lambda x: il.batch_norm(x, *np.full((4, 5), 4, "float32")), (1, 3, 2, 4)),
        ("resize", lambda x: il.resize(x, 2, axes=3, mode="cubic"), (1, 3, 2, 9)),
    ],
)
def test_a_checked_run_names_the_operator_and_the_place(name, function, index):
    x, checked = normal(2, 5, 6, 8), il.jit(lambda x: il.tanh(function(x)), check_numerics=True)
    np.testing.assert_array_equal(checked(x), il.tanh(function(x)))
    x[1, 3, 2, 4:6] = 3.3e38
    with pytest.raises(il.NumericsError) as caught:
        checked(x)
    assert (caught.value.operator, caught.value.index) == (name, index)


def test_empty_batches():
    x = np.ones((0, 2, 4, 4), "float32")
    assert il.max_pool(x, 2).shape == il.average_pool(x, 2).shape == (0, 2, 3, 3)
    assert il.resize(x, (1, 1, 2, 0.5), mode="linear").shape == (0, 2, 8, 2)
    assert il.grid_sample(x, np.ones((0, 3, 5, 2))).shape == (0, 2, 3, 5)
    assert il.instance_norm(x).shape == il.group_norm(x, 2).shape == x.shape


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: il.max_pool(x[0, 0], 2), il.ShapeError, "batch, channels"),
        (lambda x: il.max_pool(x, 5), il.ShapeError, "does not fit"),
        (lambda x: il.max_pool(x, 2, ceil_mode="yes"), il.ArgumentError, "ceil_mode"),
        (lambda x: il.group_norm(x, 4), il.ShapeError, "6 channels"),
        (lambda x: il.resize(x, 2), il.ArgumentError, "4 entries"),
        (lambda x: il.resize(x, 0, axes=1), il.ArgumentError, "a scale"),
        (lambda x: il.resize(x, 2, 2, axes=1), il.ArgumentError, "not both"),
        (lambda x: il.resize(x, 2, axes=1, mode="area"), il.ArgumentError, "mode"),
        (lambda x: il.resize(x > 0, 2, axes=1, mode="linear"), il.DTypeError, "bool"),
        (lambda x: il.grid_sample(x, np.ones((1, 2, 2, 2), int)), il.DTypeError, "floats"),
    ],
)
def test_bad_arguments(function, error, text):
    with pytest.raises(error, match=text):
        function(np.ones((1, 6, 4, 4), "float32"))
