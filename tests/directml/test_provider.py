"""Descriptions as ONNX Runtime's DirectML provider makes them, against its CPU provider."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.directml_calls import assert_near, by_onnx_runtime, call, compiled, floats, like, normal


def drawn_window(seed):
    """An image, ONNX's attributes and DirectML's fields. A pad is smaller than its window, as ONNX wants."""
    random = np.random.default_rng(seed)
    window, strides, dilations = (random.integers(1, most, 2).tolist() for most in (4, 4, 3))
    pads = random.integers(0, window * 2).tolist()
    attributes = {"kernel_shape": window, "strides": strides, "dilations": dilations, "pads": pads}
    fields = {"Strides": strides, "Dilations": dilations, "StartPadding": pads[:2], "EndPadding": pads[2:]}
    return normal(seed)(1, 2, *random.integers(5, 9, 2)), attributes, fields


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep
def test_pools_in_ceil_mode(seed):
    x, attributes, fields = drawn_window(seed)
    fields["WindowSize"], attributes["ceil_mode"] = attributes["kernel_shape"], 1
    for operator, own, name, others in [
        ("AveragePool", {"count_include_pad": seed % 2}, "AVERAGE_POOLING1", {"IncludePadding": seed % 2}),
        ("LpPool", {"p": 2}, "LP_POOLING1", {"P": 2}),
    ]:
        (expected,) = by_onnx_runtime(operator, [x], **attributes, **own)
        assert_near(call(name, InputTensor=x, OutputTensor=like(expected), **fields, **others), expected)
    expected = by_onnx_runtime("MaxPool", [x], 2, **attributes)
    outputs = {"OutputTensor": like(expected[0]), "OutputIndicesTensor": like(expected[1], "uint64")}
    np.testing.assert_array_equal(call("MAX_POOLING2", InputTensor=x, **outputs, **fields), expected)


ROW = {"WindowSize": [1, 2], "Strides": [1, 3], "StartPadding": [0, 0], "EndPadding": [0, 0]}


def test_a_rounded_up_window_may_lie_past_the_input():
    x, output = np.float32([[[[1, 2, 3]]]]), floats(1, 1, 1, 2)
    assert call("MAX_POOLING", InputTensor=x, OutputTensor=output, **ROW).ravel().tolist() == [2, -np.inf]
    result = call("AVERAGE_POOLING", InputTensor=x, OutputTensor=output, IncludePadding=False, **ROW)
    assert result.ravel().tolist() == [1.5, 0]


def test_gradients_of_pools_in_ceil_mode():
    x, incoming = np.float32([[[[1, 2, 3, 4]]]]), np.float32([[[[6, 8]]]])
    fields = ROW | {"InputGradientTensor": incoming, "OutputGradientTensor": like(x)}
    assert call("AVERAGE_POOLING_GRAD", IncludePadding=True, **fields).ravel().tolist() == [3, 3, 0, 8]
    assert call("MAX_POOLING_GRAD", InputTensor=x, Dilations=[1, 1], **fields).ravel().tolist() == [
        0,
        6,
        0,
        8,
    ]


@pytest.mark.parametrize(("width", "count"), [(5, 3), (6, 4), (6, 1)])
def test_a_pool_takes_no_other_size(width, count):
    with pytest.raises(il.ShapeError, match=r"OutputTensor must have shape \(1, 1, 1, 2\)"):
        compiled(
            "MAX_POOLING", InputTensor=floats(1, 1, 1, width), OutputTensor=floats(1, 1, 1, count), **ROW
        )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep
def test_output_padding_is_implied_by_the_output(seed):
    x, attributes, fields = drawn_window(seed)
    weights, bias = normal(1)(2, 3, *attributes["kernel_shape"]), normal(2)(3)
    extra = [stride - 1 for stride in fields["Strides"]]
    (expected,) = by_onnx_runtime("ConvTranspose", [x, weights, bias], output_padding=extra, **attributes)
    fields |= {"InputTensor": x, "FilterTensor": weights, "BiasTensor": bias.reshape(1, 3, 1, 1)}
    fields |= {"Mode": "CROSS_CORRELATION", "Direction": "BACKWARD", "GroupCount": 1, "OutputPadding": [0, 0]}
    assert_near(call("CONVOLUTION", OutputTensor=like(expected), **fields), expected)
    with pytest.raises(il.ShapeError, match="OutputTensor must have shape"):
        compiled("CONVOLUTION", OutputTensor=floats(*expected.shape[:3], expected.shape[3] + 2), **fields)


def resized(x, sizes, **attributes):
    return by_onnx_runtime("Resize", [x, None, None, np.int64(sizes)], **attributes)[0]


@pytest.mark.parametrize(("mode", "shift"), [("round_prefer_ceil", 0), ("floor", 0.5)])
def test_nearest_ties_round_up(mode, shift):
    x = normal(0)(3, 8)
    expected = resized(x, (12, 4), coordinate_transformation_mode="asymmetric", nearest_mode=mode)
    fields = {"Scales": [4, 0.5], "InputPixelOffsets": [shift] * 2, "OutputPixelOffsets": [0, 0]}
    fields |= {"InputTensor": x, "OutputTensor": like(expected), "InterpolationMode": "NEAREST_NEIGHBOR"}
    assert_near(call("RESAMPLE1", **fields), expected, 0)


def test_the_largest_scale_stands_for_an_axis_of_one_element():
    x, largest = normal(0)(1, 4, 3), float(np.finfo(np.float32).max)
    expected = resized(x, (1, 1, 5), mode="linear", coordinate_transformation_mode="align_corners")
    result = call(
        "RESAMPLE2",
        InputTensor=x,
        OutputTensor=like(expected),
        InterpolationMode="LINEAR",
        RoundingDirection="DECREASING",
        Scales=[largest, largest, 2],
        InputPixelOffsets=[0] * 3,
        OutputPixelOffsets=[0] * 3,
    )
    assert_near(result, expected)
