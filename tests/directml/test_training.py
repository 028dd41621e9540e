"""DirectML's operators for training, against documented examples and finite differences."""

import numpy as np
import pytest

import inloco as il
from inloco import TensorDesc
from tests.helpers.directml_calls import (
    assert_near,
    average_of_windows,
    call,
    compiled,
    differences,
    floats,
    like,
    normal,
    windows_of,
)

CLIPS = ["ELEMENT_WISE_CLIP_GRAD", "ELEMENT_WISE_CLIP_GRAD1"]
BATCH_GRADIENTS = ["BATCH_NORMALIZATION_GRAD", "BATCH_NORMALIZATION_TRAINING_GRAD"]
RESAMPLES = {"RESAMPLE_GRAD": "RESAMPLE1", "RESAMPLE_GRAD1": "RESAMPLE2"}
TESTED = [*CLIPS, *BATCH_GRADIENTS, *RESAMPLES, "ACTIVATION_RELU_GRAD", "ADAM_OPTIMIZER", "SLICE_GRAD"]
TESTED += ["AVERAGE_POOLING_GRAD", "MAX_POOLING_GRAD", "LOCAL_RESPONSE_NORMALIZATION_GRAD"]
TESTED += ["BATCH_NORMALIZATION_TRAINING"]

SQUARE = {"Strides": [1, 1], "WindowSize": [2, 2], "StartPadding": [0, 0], "EndPadding": [0, 0]}
UNEVEN = {"Strides": [2, 3], "WindowSize": [3, 2], "StartPadding": [1, 0], "EndPadding": [2, 1]}
SOLID = {"Strides": [1, 2, 2], "WindowSize": [2, 3, 1], "StartPadding": [1, 1, 0], "EndPadding": [0, 0, 0]}


def image(rows):
    return np.array([[rows]], "float32")


def backward(name, incoming, shape, **fields):
    output = TensorDesc(shape, incoming.dtype)
    return call(name, InputGradientTensor=incoming, OutputGradientTensor=output, **fields)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_relu(dtype):
    x, incoming = np.array([-2, 0, 3], dtype), np.array([4, 5, -6], dtype)
    assert backward("ACTIVATION_RELU_GRAD", incoming, x.shape, InputTensor=x).tolist() == [0, 0, -6]


@pytest.mark.parametrize("dtype", ["float32", "uint64"])
@pytest.mark.parametrize("name", CLIPS)
def test_clip_in_place(name, dtype):
    x, incoming = np.arange(7, dtype=dtype), np.arange(10, 17, dtype=dtype)
    bounds = {"Min": 2, "Max": 5} | ({"MinMaxDataType": dtype.upper()} if name.endswith("1") else {})
    program, _ = compiled(
        name, InputTensor=x, InputGradientTensor=incoming, OutputGradientTensor=like(x), **bounds
    )
    binding = program.bind(x, incoming, out=x)
    binding.dispatch()
    assert (binding.scratch_bytes, x.tolist()) == (0, [0, 0, 0, 13, 14, 0, 0])


def test_documented_examples():
    result = backward(
        "AVERAGE_POOLING_GRAD", image([[1, 2], [3, 4]]), (1, 1, 3, 3), IncludePadding=False, **SQUARE
    )
    assert_near(result, image([[0.25, 0.75, 0.5], [1, 2.5, 1.5], [0.75, 1.75, 1]]), 0)
    x = image([[1, 2, 3], [2, 4, 2], [5, 6, 7]])
    result = backward(
        "MAX_POOLING_GRAD", image([[1, 2], [4, 5]]), x.shape, InputTensor=x, Dilations=[1, 1], **SQUARE
    )
    assert_near(result, image([[0, 0, 0], [0, 3, 0], [0, 4, 5]]), 0)


def test_nearest_ties_round_up():
    """The one row and the middle column lie half way between two sources."""
    result = backward(
        "RESAMPLE_GRAD",
        image([[4, 5, 6]]),
        (1, 1, 2, 2),
        InterpolationMode="NEAREST_NEIGHBOR",
        Scales=[1, 1, 0.5, 1.5],
        InputPixelOffsets=[0.5] * 4,
        OutputPixelOffsets=[-0.5] * 4,
    )
    assert_near(result, image([[0, 0], [4, 11]]), 0)


@pytest.mark.parametrize(
    ("shape", "window", "includes"),
    [
        ((2, 2, 6, 7), UNEVEN, False),
        ((1, 2, 6, 7), UNEVEN, True),
        ((1, 2, 3, 5, 4), SOLID, False),
        ((1, 1, 6, 7), SQUARE | {"WindowSize": [6, 5]}, False),
    ],
)
def test_average_pooling(shape, window, includes):
    random, fields = normal(0), window | {"IncludePadding": includes}
    x = random(*shape)
    incoming = random(*average_of_windows(x, fields).shape)
    expected = differences(lambda x: average_of_windows(x, fields), x, incoming)
    assert_near(backward("AVERAGE_POOLING_GRAD", incoming, shape, **fields), expected)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [((2, 2, 6, 7), UNEVEN | {"Dilations": [1, 2]}), ((1, 2, 3, 5, 4), SOLID | {"Dilations": [1, 1, 1]})],
)
def test_max_pooling(shape, fields):
    random = normal(1)
    x = random(*shape)
    incoming = random(*windows_of(x, fields, 0).shape[:-1])
    expected = differences(lambda x: windows_of(x, fields, -99).max(-1), x, incoming)
    assert_near(backward("MAX_POOLING_GRAD", incoming, shape, InputTensor=x, **fields), expected)


def test_first_maximum_takes_all_and_padding_nothing():
    x, fields = (
        image([[1, 1], [1, 1]]),
        SQUARE | {"StartPadding": [0, 2], "Strides": [2, 2], "Dilations": [1, 1]},
    )
    result = backward("MAX_POOLING_GRAD", image([[5, 7]]), x.shape, InputTensor=x, **fields)
    assert_near(result, image([[7, 0], [0, 0]]), 0)


@pytest.mark.parametrize(
    ("name", "mode", "rounding"),
    [
        ("RESAMPLE_GRAD", "LINEAR", {}),
        ("RESAMPLE_GRAD", "NEAREST_NEIGHBOR", {}),
        ("RESAMPLE_GRAD1", "NEAREST_NEIGHBOR", {"RoundingDirection": "INCREASING"}),
        ("RESAMPLE_GRAD1", "NEAREST_NEIGHBOR", {"RoundingDirection": "DECREASING"}),
        ("RESAMPLE_GRAD1", "LINEAR", {"RoundingDirection": "DECREASING"}),
    ],
)
def test_resample_is_the_transpose(name, mode, rounding):
    fields = rounding | {"InterpolationMode": mode, "Scales": [1, 2, 0.5, 1.5]}
    fields |= {"InputPixelOffsets": [0.5, 0, 0.5, 0.25], "OutputPixelOffsets": [-0.5, 0, -0.5, -0.5]}
    x, incoming = np.zeros((1, 2, 4, 3), "float32"), normal(2)(1, 4, 2, 6)
    forward, _ = compiled(RESAMPLES[name], InputTensor=x, OutputTensor=like(incoming), **fields)
    units = np.eye(x.size, dtype="float32").reshape(-1, *x.shape)
    expected = np.reshape([np.sum(forward(unit) * incoming) for unit in units], x.shape)
    assert_near(backward(name, incoming, x.shape, **fields), expected)


def test_a_resample_and_its_gradient_carry_an_infinity_no_further_than_its_weight():
    fields = {"InterpolationMode": "LINEAR", "Scales": [1, 1, 1, 2]}
    fields |= dict.fromkeys(["InputPixelOffsets", "OutputPixelOffsets"], (0,) * 4)
    result = call("RESAMPLE1", InputTensor=image([[1, np.inf, 3]]), OutputTensor=floats(1, 1, 1, 6), **fields)
    assert result.ravel().tolist() == [1, np.inf, np.inf, np.inf, 3, 3]
    gradient = backward("RESAMPLE_GRAD", image([[np.inf, 2, 2, 2, 2, 2]]), (1, 1, 1, 3), **fields)
    assert gradient.ravel().tolist() == [np.inf, 4, 5]


@pytest.mark.parametrize(
    ("offsets", "sizes", "strides", "key"),
    [
        ([0, 0], [4, 4], [2, 2], np.s_[0:4:2, 0:4:2]),
        ([1, 2], [4, 5], [-1, -3], np.s_[4:0:-1, 6:1:-3]),
        ([1, 0], [4, 7], [-2, 1], np.s_[4:3:-2, 0:3]),
    ],
)
def test_slice(offsets, sizes, strides, key):
    expected = np.zeros((6, 7), "int16")
    expected[key] = np.arange(1, 43).reshape(6, 7)[key]
    fields = {"InputWindowOffsets": offsets, "InputWindowSizes": sizes, "InputWindowStrides": strides}
    assert_near(backward("SLICE_GRAD", expected[key].copy(), expected.shape, **fields), expected, 0)


@pytest.mark.parametrize(("across", "size"), [(True, 3), (True, 4), (False, 2), (False, 9)])
@pytest.mark.sweep
def test_local_response_normalization(across, size):
    def forward(x):
        sums = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            near = [slice(max(at - (size - 1) // 2, 0), at + size // 2 + 1) for at in index]
            key = (index[0], near[1], *index[2:]) if across else (*index[:2], *near[2:])
            sums[index] = np.sum(x[key] ** 2)
        return x / (1.5 + 2 * sums / (size if across else size**2)) ** 0.625

    random = normal(3)
    x, incoming = random(1, 4, 2, 3), random(1, 4, 2, 3)
    fields = {
        "CrossChannel": across,
        "LocalSize": size,
        "Alpha": 2,
        "Beta": 0.625,
        "Bias": 1.5,
        "InputTensor": x,
    }
    assert_near(call("LOCAL_RESPONSE_NORMALIZATION", OutputTensor=like(x), **fields), forward(x))
    result = backward("LOCAL_RESPONSE_NORMALIZATION_GRAD", incoming, x.shape, **fields)
    assert_near(result, differences(forward, x, incoming))


def normalised(x, scale, bias, statistics=None):
    axes = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    mean, variance = statistics or (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
    return scale * (x - mean) / np.sqrt(variance + 0.125) + bias, mean, variance


@pytest.mark.parametrize(
    ("sizes", "is_fused"), [((1, 3, 1, 1), False), ((2, 1, 1, 5), True), ((2, 3, 4, 5), False)]
)
def test_batch_normalization(sizes, is_fused):
    random = normal(4)
    x, scale, bias, added = random(2, 3, 4, 5), random(*sizes), random(*sizes), random(2, 3, 4, 5)
    result, *statistics = normalised(x.astype("float64"), scale, bias)
    results = call(
        "BATCH_NORMALIZATION_TRAINING",
        InputTensor=x,
        ScaleTensor=scale,
        BiasTensor=bias,
        OutputTensor=like(x),
        OutputMeanTensor=like(scale),
        OutputVarianceTensor=like(scale),
        Epsilon=0.125,
        **({"FusedAddTensor": added, "FusedActivation": "ACTIVATION_RELU"} if is_fused else {}),
    )
    expected = np.maximum(result + added, 0) if is_fused else result
    for actual, wanted in zip(results, (expected, *statistics), strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("sizes", [(1, 3, 1), (2, 1, 4)])
@pytest.mark.parametrize("name", BATCH_GRADIENTS)
def test_batch_normalization_gradients(name, sizes):
    random = normal(5)
    x, incoming, scale, bias = random(2, 3, 4), random(2, 3, 4), random(*sizes), random(*sizes)
    fixed = None if "TRAINING" in name else (random(*sizes), random(*sizes) ** 2)
    _, mean, variance = normalised(x, scale, bias, fixed)
    results = backward(
        name,
        incoming,
        x.shape,
        InputTensor=x,
        MeanTensor=mean,
        VarianceTensor=variance,
        ScaleTensor=scale,
        OutputScaleGradientTensor=like(scale),
        OutputBiasGradientTensor=like(scale),
        Epsilon=0.125,
    )
    assert_near(results[0], differences(lambda x: normalised(x, scale, bias, fixed)[0], x, incoming))
    assert_near(results[1], differences(lambda scale: normalised(x, scale, bias, fixed)[0], scale, incoming))
    assert_near(results[2], differences(lambda bias: normalised(x, scale, bias, fixed)[0], bias, incoming))


def adam(arrays, step):
    names = ("ParametersTensor", "FirstMomentTensor", "SecondMomentTensor")
    fields = {f"Input{name}": each for name, each in zip(names, arrays, strict=False)}
    fields |= {f"Output{name}": like(arrays[0]) for name in names}
    fields |= {"LearningRate": 0.5, "Beta1": 0.875, "Beta2": 1 - 2**-10, "Epsilon": 2**-7}
    return compiled("ADAM_OPTIMIZER", GradientTensor=arrays[3], TrainingStepTensor=step, **fields)[0]


@pytest.mark.parametrize(("targets", "dtype"), [((0, 1, 2), "uint32"), ((3, 0, 1), "float32")])
def test_adam_in_place(targets, dtype):
    arrays, step = list(normal(6)(4, 1, 2, 5, 37)), np.full((1, 1, 1, 1), 3, dtype)
    arrays[2] **= 2
    x, m, v, g = (each.astype("float64") for each in arrays)
    m, v = 0.875 * m + 0.125 * g, (1 - 2**-10) * v + 2**-10 * g * g
    x = x - 0.5 * np.sqrt(1 - (1 - 2**-10) ** 3) / (1 - 0.875**3) * m / (np.sqrt(v) + 2**-7)
    program = adam(arrays, step)
    results = program(*arrays, step)
    outputs = tuple(arrays[each] for each in targets)
    program.bind(*arrays, step, out=outputs).dispatch()
    for result, output, expected in zip(results, outputs, (x, m, v), strict=True):
        assert_near(result, expected)
        assert_near(output, expected)


WINDOW = {"InputWindowOffsets": [0] * 4, "InputWindowSizes": [1, 1, 3, 3], "InputWindowStrides": [1] * 4}
STATISTICS = dict.fromkeys(["MeanTensor", "VarianceTensor", "ScaleTensor"], floats(1, 1, 1, 1))
STATISTICS |= dict.fromkeys(["OutputScaleGradientTensor", "OutputBiasGradientTensor"], floats(1, 1, 1, 1))
VALID = {
    "AVERAGE_POOLING_GRAD": SQUARE | {"IncludePadding": True},
    "MAX_POOLING_GRAD": SQUARE | {"Dilations": [1, 1], "InputTensor": floats(1, 1, 3, 3)},
    "SLICE_GRAD": WINDOW,
    "RESAMPLE_GRAD": {"InterpolationMode": "LINEAR", "Scales": [1] * 4}
    | dict.fromkeys(["InputPixelOffsets", "OutputPixelOffsets"], (0,) * 4),
    "BATCH_NORMALIZATION_GRAD": STATISTICS
    | {"Epsilon": 1}
    | dict.fromkeys(["InputTensor", "OutputGradientTensor"], floats(1, 1, 2, 2)),
}


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("AVERAGE_POOLING_GRAD", "InputGradientTensor", floats(1, 2, 2, 2)),
        ("AVERAGE_POOLING_GRAD", "WindowSize", [2, 4]),
        ("AVERAGE_POOLING_GRAD", "Strides", [1]),
        ("MAX_POOLING_GRAD", "InputTensor", floats(1, 1, 3, 4)),
        ("SLICE_GRAD", "InputWindowStrides", [1, 1, 0, 1]),
        ("SLICE_GRAD", "InputWindowOffsets", [0, 0, 1, 0]),
        ("SLICE_GRAD", "InputGradientTensor", floats(1, 1, 4, 2)),
        ("RESAMPLE_GRAD", "Scales", [1, 1, 0, 1]),
        ("RESAMPLE_GRAD", "InputPixelOffsets", [0]),
        ("BATCH_NORMALIZATION_GRAD", "ScaleTensor", floats(1, 1, 3, 1)),
        ("BATCH_NORMALIZATION_GRAD", "MeanTensor", floats(1, 1, 2, 1)),
        ("BATCH_NORMALIZATION_GRAD", "OutputBiasGradientTensor", floats(1, 1, 2, 1)),
    ],
)
def test_errors_name_the_field(name, field, value):
    fields = {"InputGradientTensor": floats(1, 1, 2, 2), "OutputGradientTensor": floats(1, 1, 3, 3)}
    with pytest.raises(il.InlocoError, match=field):
        compiled(name, **fields | VALID[name] | {field: value})
