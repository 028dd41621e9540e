"""Convolutions whose weights are an argument, and so are packed in each call from where they lie."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import inloco as il


def correlated(x, w, pad, stride, group):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    patches = sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    pairs = zip(np.split(patches, group, 1), np.split(w.astype(np.float64), group), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("channels", "window", "pad", "stride", "group", "dtype", "is_channels_last"),
    [
        (128, (3, 3), 1, 1, 1, "float32", False),
        (96, (3, 3), 0, 2, 1, "float32", False),
        (160, (3, 3), 1, 1, 2, "float16", False),
        (3, (7, 7), 3, 2, 1, "float32", False),
        (21, (2, 3), 0, 1, 1, "float64", False),
        (67, (3, 3), 1, 1, 1, "float32", False),
        (400, (1, 3), 0, 1, 1, "float32", False),
        (400, (1, 1), 0, 2, 1, "float32", False),
        (48, (3, 3), 1, 1, 1, "float32", True),
    ],
)
def test_whole_numbers_sum_exactly(target, channels, window, pad, stride, group, dtype, is_channels_last):
    random = np.random.default_rng(channels)
    x = random.integers(-3, 4, (2, channels, 10, 9)).astype(np.promote_types(dtype, "float32"))
    w = random.integers(-3, 4, (134, channels // group, *window)).astype(dtype)
    if is_channels_last:
        w = np.moveaxis(np.moveaxis(w, 1, 3).copy(), 3, 1)
    result = il.jit(lambda x, w: il.conv(x, w, strides=stride, pads=pad, group=group))(x, w)
    np.testing.assert_array_equal(result, correlated(x, w, pad, stride, group))


def test_weights_are_not_copied_first():
    def layer(x, w):
        return il.conv(x.transpose(0, 3, 1, 2), w, pads=1).transpose(0, 2, 3, 1)

    shapes = (1, 7, 7, 128), (128, 128, 3, 3)
    explanation = il.jit(layer).compile(*(il.TensorDesc(each, "float32") for each in shapes)).explain()
    assert "kernel 1" in explanation
    assert "kernel 2" not in explanation
