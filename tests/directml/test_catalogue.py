"""DirectML's reductions, products, pools, norms, gathers, layouts, resamplers and generators.

A case is a description with arrays for its tensors; those of the outputs are the expected values. They come
from NumPy, or from the worked examples on DirectML's reference pages.
"""

import math

import numpy as np
import pytest
from scipy import special

import inloco as il
from inloco import TensorDesc
from inloco.directml import compile_operator

CASES = []
RANDOM = np.random.default_rng(7)


def case(name, expected, **fields):
    outputs = expected if isinstance(expected, dict) else {"OutputTensor": expected}
    CASES.append((name, fields | outputs))


def noise(*shape):
    """Eighths, which float16 holds exactly."""
    return (RANDOM.integers(-16, 17, shape) / 8).astype("float32")


def f32(values, *shape):
    return np.array(values, "float32").reshape(shape or np.shape(values))


def u32(values, *shape):
    return np.array(values, "uint32").reshape(shape or np.shape(values))


def add_reductions():
    x, axes = noise(3, 4, 5), (0, 2)
    wide = x.astype("float64")
    for function, values in {
        "AVERAGE": wide.mean(axes),
        "L1": abs(wide).sum(axes),
        "L2": np.sqrt((wide**2).sum(axes)),
        "LOG_SUM_EXP": special.logsumexp(wide, axes),
        "MAX": wide.max(axes),
        "MIN": wide.min(axes),
        "SUM_SQUARE": (wide**2).sum(axes),
    }.items():
        case("REDUCE", f32(values, 1, 4, 1), InputTensor=x, Function=function, Axes=axes)
    x = f32([[1, 2, 3], [3, 0, 4], [2, 4, 2]])
    case("REDUCE", f32([[6, 6, 9]]), InputTensor=x, Function="SUM", Axes=[0])
    case("REDUCE", np.log(f32([[21]])), InputTensor=x, Function="LOG_SUM", Axes=[0, 1])
    case("REDUCE", u32([[6], [0], [16]]), InputTensor=u32(x), Function="MULTIPLY", Axes=[1])
    case("REDUCE", u32([[4]]), InputTensor=x, Function="ARGMIN", Axes=[1, 0])
    case("REDUCE", u32([[5]]), InputTensor=x, Function="ARGMAX", Axes=[0, 1])
    x = f32([[1, 2, 3], [3, 0, 4], [2, 5, 2]])
    case("ARGMAX", u32([[1, 2, 1]]), InputTensor=x, Axes=[0], AxisDirection="INCREASING")
    case("ARGMAX", np.int64([4]), InputTensor=f32([3, 2, 1, 2, 3]), Axes=[0], AxisDirection="DECREASING")
    case("ARGMIN", np.int32([[0], [1], [2]]), InputTensor=x, Axes=[1], AxisDirection="DECREASING")

    x = f32([[2, 1, 3, 5], [3, 8, 7, 3], [9, 6, 2, 4]])
    for axis, direction, excludes, sums in [
        (1, "INCREASING", True, [0, 2, 3, 6, 0, 3, 11, 18, 0, 9, 15, 17]),
        (1, "DECREASING", False, [11, 9, 8, 5, 21, 18, 10, 3, 21, 12, 6, 4]),
        (0, "INCREASING", False, [2, 1, 3, 5, 5, 9, 10, 8, 14, 15, 12, 12]),
    ]:
        case(
            "CUMULATIVE_SUMMATION",
            f32(sums, 3, 4),
            InputTensor=x,
            Axis=axis,
            AxisDirection=direction,
            HasExclusiveSum=excludes,
        )
    for direction, excludes, products in [
        ("INCREASING", False, x.cumprod(0)),
        ("DECREASING", True, [x[1] * x[2], x[2], [1] * 4]),
    ]:
        case(
            "CUMULATIVE_PRODUCT",
            f32(products),
            InputTensor=x,
            Axis=0,
            AxisDirection=direction,
            HasExclusiveProduct=excludes,
        )

    def top(values, indices):
        return {"OutputValueTensor": f32(values, 3, 3), "OutputIndexTensor": u32(indices, 3, 3)}

    x = f32([[1, 2, 2, 3], [3, 4, 5, 5], [6, 6, 6, 6]])
    case("TOP_K", top([3, 2, 2, 5, 5, 4, 6, 6, 6], [3, 1, 2, 2, 3, 1, 0, 1, 2]), InputTensor=x, Axis=1, K=3)
    case("TOP_K1", top(x[:, :3], [0, 1, 2] * 3), InputTensor=x, Axis=1, K=3, AxisDirection="INCREASING")


def window_slices(window, counts, fields):
    """For each tap of a window, where it lies in the padded space for all windows."""
    steps = list(zip(counts, fields["Strides"], fields.get("Dilations", [1] * len(window)), strict=True))
    for tap in np.ndindex(*window):
        yield (
            tap,
            (
                ...,
                *(
                    slice(at * gap, at * gap + (count - 1) * stride + 1, stride)
                    for at, (count, stride, gap) in zip(tap, steps, strict=True)
                ),
            ),
        )


def taps_of(x, window, fields, border=0):
    """(taps, batch, channels, *windows)"""
    pads = [(0, 0), (0, 0), *zip(fields["StartPadding"], fields["EndPadding"], strict=True)]
    padded = np.pad(x.astype("float64"), pads, constant_values=border)
    steps = zip(
        padded.shape[2:], window, fields["Strides"], fields.get("Dilations", [1] * len(window)), strict=True
    )
    counts = [(size - (length - 1) * gap - 1) // stride + 1 for size, length, stride, gap in steps]
    return np.stack([padded[where] for _, where in window_slices(window, counts, fields)])


def add_products():
    a, b, c = noise(2, 3, 5, 4), noise(2, 3, 6, 5), noise(2, 3, 4, 6)
    turned = {"TransA": "TRANSPOSE", "TransB": "TRANSPOSE", "Alpha": 0.5, "Beta": -2}
    product = np.einsum("bckm,bcnk->bcmn", a, b)
    case("GEMM", 0.5 * product - 2 * c, ATensor=a, BTensor=b, CTensor=c, **turned)
    a, b = noise(3, 5), noise(5, 4)
    for activation, values in [
        ("ACTIVATION_SOFTMAX", special.softmax(a @ b, 1)),
        (("ACTIVATION_SOFTMAX1", {"Axes": [0]}), special.softmax(a @ b, 0)),
        (("ELEMENT_WISE_CLIP", {"Min": -1, "Max": 0.5}), np.clip(a @ b, -1, 0.5)),
    ]:
        case(
            "GEMM",
            values,
            ATensor=a,
            BTensor=b,
            CTensor=None,
            TransA="NONE",
            TransB="NONE",
            Alpha=1,
            Beta=3,
            FusedActivation=activation,
        )

    for rank, mode, direction in [
        (2, "CROSS_CORRELATION", "FORWARD"),
        (1, "CONVOLUTION", "FORWARD"),
        (3, "CROSS_CORRELATION", "FORWARD"),
        (2, "CROSS_CORRELATION", "BACKWARD"),
        (1, "CONVOLUTION", "BACKWARD"),
    ]:
        fields = {
            "Strides": [2, 1, 1],
            "Dilations": [1, 2, 1],
            "StartPadding": [1, 0, 1],
            "EndPadding": [0, 2, 0],
            "OutputPadding": [int(direction == "BACKWARD"), 0, 0],
        }
        fields = {name: entries[:rank] for name, entries in fields.items()}
        x, window, bias = noise(2, 4, *[5, 6, 3][:rank]), [3, 2, 2][:rank], noise(1, 6, *[1] * rank)
        weights = noise(6, 2, *window) if direction == "FORWARD" else noise(4, 3, *window)
        used = np.flip(weights, range(2, 2 + rank)) if mode == "CONVOLUTION" else weights
        groups = list(zip(np.split(x, 2, 1), np.split(used, 2), strict=True))
        if direction == "FORWARD":
            parts = [
                np.einsum("tnc...,oct->no...", taps_of(part, window, fields), w.reshape(3, 2, -1))
                for part, w in groups
            ]
            sums = np.concatenate(parts, 1)
        else:
            steps = zip(
                x.shape[2:],
                window,
                fields["Strides"],
                fields["Dilations"],
                fields["OutputPadding"],
                strict=True,
            )
            sums = np.zeros(
                (
                    2,
                    6,
                    *(
                        (size - 1) * stride + (length - 1) * gap + 1 + more
                        for size, length, stride, gap, more in steps
                    ),
                )
            )
            for tap, where in window_slices(window, x.shape[2:], fields):
                sums[where] += np.concatenate(
                    [np.einsum("nc...,co->no...", part, w[(..., *tap)]) for part, w in groups], 1
                )
            sums = sums[
                (
                    ...,
                    *(
                        slice(start, -end or None)
                        for start, end in zip(fields["StartPadding"], fields["EndPadding"], strict=True)
                    ),
                )
            ]
        case(
            "CONVOLUTION",
            f32(np.clip(sums + bias, -3, 4)),
            InputTensor=x,
            FilterTensor=weights,
            BiasTensor=bias,
            Mode=mode,
            Direction=direction,
            GroupCount=2,
            FusedActivation=("ELEMENT_WISE_CLIP", {"Min": -3, "Max": 4}),
            **fields,
        )


def add_pools():
    plain = {"WindowSize": [3, 2], "Strides": [2, 1], "StartPadding": [1, 0], "EndPadding": [2, 1]}
    dilated = {
        "WindowSize": [2, 2, 3],
        "Strides": [1, 2, 1],
        "StartPadding": [0, 1, 2],
        "EndPadding": [1, 0, 0],
        "Dilations": [2, 1, 2],
    }
    for fields, x, suffix in [(plain, noise(2, 3, 6, 5), ""), (dilated, noise(1, 2, 4, 4, 5), "1")]:
        window = fields["WindowSize"]
        zeros, holes = taps_of(x, window, fields), taps_of(x, window, fields, np.nan)
        for includes, means in [(True, zeros.mean(0)), (False, np.nanmean(holes, 0))]:
            case(f"AVERAGE_POOLING{suffix}", f32(means), InputTensor=x, IncludePadding=includes, **fields)
        p = 3 if suffix else 2
        case(f"LP_POOLING{suffix}", f32((abs(zeros) ** p).sum(0) ** (1 / p)), InputTensor=x, P=p, **fields)
        positions = taps_of(np.arange(x.size).reshape(x.shape), window, fields)
        peaks, indices = (
            f32(np.nanmax(holes, 0)),
            u32(np.take_along_axis(positions, np.nanargmax(holes, 0)[None], 0)[0]),
        )
        name = "MAX_POOLING2" if suffix else "MAX_POOLING1"
        case(name, {"OutputTensor": peaks, "OutputIndicesTensor": indices}, InputTensor=x, **fields)
        case(name if suffix else "MAX_POOLING", np.int8(peaks * 8), InputTensor=np.int8(x * 8), **fields)
    # An index that is out of range writes nothing.
    case(
        "MAX_UNPOOLING",
        f32([0, 6, 0, 0, 0, 5], 1, 1, 2, 3),
        InputTensor=f32([5, 6, 7], 1, 1, 1, 3),
        IndicesTensor=u32([5, 1, 6], 1, 1, 1, 3),
    )

    fields = {"Strides": [1, 1], "Dilations": [1, 1], "StartPadding": [1, 0], "EndPadding": [1, 0]}
    image = f32([26, 70, 102, 60, 78, 183, 231, 129, 84, 195, 243, 135, 82, 182, 214, 116], 1, 1, 4, 4)
    for shape in [(1, 9, 8), (1, 1, 9, 8)]:
        case("FOLD", image, InputTensor=f32(range(72), *shape), WindowSizes=[3, 3], **fields)
    x, fields = noise(2, 3, 5, 6), fields | {"Strides": [2, 1], "Dilations": [1, 2]}
    columns = np.moveaxis(taps_of(x, [3, 2], fields), 0, 2)
    case("UNFOLD", f32(columns, 2, 18, -1), InputTensor=x, WindowSizes=[3, 2], **fields)


def add_norms():
    x, scale, bias = noise(2, 3, 4, 5), noise(1, 3, 1, 1), noise(2, 1, 1, 5)
    mean, variance = noise(1, 3, 4, 1), abs(noise(1, 3, 1, 1))
    case(
        "BATCH_NORMALIZATION",
        np.tanh(scale * (x - mean) / np.sqrt(variance + 0.25) + bias),
        InputTensor=x,
        MeanTensor=mean,
        VarianceTensor=variance,
        ScaleTensor=scale,
        BiasTensor=bias,
        Spatial=True,
        Epsilon=0.25,
        FusedActivation="ACTIVATION_TANH",
    )

    def centred(*axes):
        return x - x.mean(axes, keepdims=True)

    def standard(*axes):
        return centred(*axes) / np.sqrt(x.var(axes, keepdims=True) + 0.25)

    for suffix, values, fields in [
        (
            "",
            standard(2, 3) * scale + bias,
            {"CrossChannel": False, "NormalizeVariance": True, "ScaleTensor": scale, "BiasTensor": bias},
        ),
        ("", centred(1, 2, 3), {"CrossChannel": True, "NormalizeVariance": False}),
        (
            "1",
            np.maximum(standard(0, 3) + bias, 0),
            {
                "Axes": [0, 3],
                "NormalizeVariance": True,
                "BiasTensor": bias,
                "FusedActivation": "ACTIVATION_RELU",
            },
        ),
        (
            "2",
            x / np.sqrt((x * x).mean(3, keepdims=True) + 0.25) * scale,
            {"Axes": [3], "UseMean": False, "UseVariance": True, "ScaleTensor": scale},
        ),
        ("2", centred(1), {"Axes": [1], "UseMean": True, "UseVariance": False}),
    ]:
        case(f"MEAN_VARIANCE_NORMALIZATION{suffix}", values, InputTensor=x, Epsilon=0.25, **fields)
    for across, axes in [(True, (1,)), (False, (2, 3))]:
        padded = np.pad(x * x, [(1, 2) if axis in axes else (0, 0) for axis in range(4)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, [4] * len(axes), axes)
        means = windows.reshape(*x.shape, -1).mean(-1)
        case(
            "LOCAL_RESPONSE_NORMALIZATION",
            x / (2 + 0.5 * means) ** 0.625,
            InputTensor=x,
            CrossChannel=across,
            LocalSize=4,
            Alpha=0.5,
            Beta=0.625,
            Bias=2,
        )
    x = f32([[3, -4], [0, 0], [0.125, 0]])
    case("LP_NORMALIZATION", f32([[0.6, -0.8], [0, 0], [0.5, 0]]), InputTensor=x, Axis=1, Epsilon=0.25, P=2)
    case("LP_NORMALIZATION", x / abs(x).sum(0), InputTensor=x, Axis=0, Epsilon=1e-5, P=1)


def add_gathers():
    x = f32(range(1, 7), 3, 2)
    case(
        "GATHER", x[[0, 1, 1, 2]], InputTensor=x, IndicesTensor=u32([[0, 1, 1, 2]]), Axis=0, IndexDimensions=1
    )
    case("GATHER", x[1:2], InputTensor=x, IndicesTensor=u32([[1]]), Axis=0, IndexDimensions=0)
    case(
        "GATHER",
        f32([1, 3, 4, 6, 7, 9], 3, 1, 2),
        InputTensor=f32(range(1, 10), 1, 3, 3),
        IndicesTensor=u32([[[0, 2]]]),
        Axis=2,
        IndexDimensions=2,
    )
    # Indices that are out of range are clamped.
    case(
        "GATHER",
        f32([14, 11, 14, 13]),
        InputTensor=f32([11, 12, 13, 14]),
        IndicesTensor=np.int64([9, -9, -1, 2]),
        Axis=0,
        IndexDimensions=1,
    )
    indices = np.int32([[2, -3], [-1, 1]])
    case("GATHER_ELEMENTS", np.take_along_axis(x, indices, 0), InputTensor=x, IndicesTensor=indices, Axis=0)
    case(
        "GATHER_ND",
        f32([[2, 3], [0, 1]]),
        InputTensor=f32(range(4), 2, 2),
        IndicesTensor=np.uint64([[2**64 - 1], [0]]),
        InputDimensionCount=2,
        IndicesDimensionCount=2,
    )
    case(
        "GATHER_ND1",
        f32([0, 3, 7, 4, 9, 10], 1, 1, 3, 2),
        InputTensor=f32(range(12), 1, 3, 2, 2),
        IndicesTensor=u32([0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 1, 0], 1, 3, 2, 2),
        InputDimensionCount=3,
        IndicesDimensionCount=3,
        BatchDimensionCount=1,
    )
    updates, scattered = noise(2, 2), x.copy()
    indices = np.int32([[2, -3], [0, 1]])
    np.put_along_axis(scattered, indices, updates, 0)
    case("SCATTER_ELEMENTS", scattered, InputTensor=x, IndicesTensor=indices, UpdatesTensor=updates, Axis=0)
    case(
        "SCATTER_ND",
        f32([1, 11, 3, 10, 9, 6, 7, 12]),
        InputTensor=f32(range(1, 9)),
        IndicesTensor=u32([[4], [3], [1], [7]]),
        UpdatesTensor=f32([9, 10, 11, 12]),
        InputDimensionCount=1,
        IndicesDimensionCount=2,
    )
    case(
        "SCATTER_ND",
        f32([[updates[1], x[1], updates[0]]]),
        InputTensor=x[None],
        IndicesTensor=np.int32([[[-1], [0]]]),
        UpdatesTensor=updates[None],
        InputDimensionCount=2,
        IndicesDimensionCount=2,
    )
    case(
        "ONE_HOT",
        f32([[4, 2, 4, 4], [4] * 4, [4, 4, 4, 2]]),
        IndicesTensor=np.int32([[-3], [100], [3]]),
        ValuesTensor=f32([[4], [2], [9]]),
        Axis=1,
    )
    case(
        "ONE_HOT",
        f32([[1, 0, 0, 1], [0, 0, 1, 0], [0, 1, 0, 0]]),
        IndicesTensor=u32([[0, 2, 1, 0]]),
        ValuesTensor=f32([[0, 1]]),
        Axis=0,
    )
    coordinates = u32([0, 0, 0, 0, 0, 3, 0, 1, 1, 0, 1, 3, *[0] * 12], 1, 1, 8, 3)
    case(
        "NONZERO_COORDINATES",
        {"OutputCountTensor": u32(4, 1, 1, 1, 1), "OutputCoordinatesTensor": coordinates},
        InputTensor=f32([1, 0, 0, 2, -0.0, 3.5, 0, -5.25], 1, 1, 2, 4),
    )


def add_layouts():
    case("CAST", np.int16([-2, 0, 3]), InputTensor=f32([-2.75, 0.5, 3]))
    case("CAST", np.float64([2**32 - 1]), InputTensor=u32([2**32 - 1]))
    x = f32(range(1, 17), 4, 4)
    case("SLICE", f32([[5, 8], [13, 16]]), InputTensor=x, Offsets=[1, 0], Sizes=[2, 2], Strides=[2, 3])
    window = {"InputTensor": x, "InputWindowOffsets": [0, 1], "InputWindowSizes": [4, 3]}
    case("SLICE1", f32([[14, 16], [6, 8]]), InputWindowStrides=[-2, 2], **window)
    case("SLICE1", x[:1, 3:1:-1], InputWindowStrides=[2**31 - 1, -1], **window)
    parts = np.split(x, [1, 3], 1)
    case("SPLIT", {"OutputTensors": parts}, InputTensor=x, Axis=1)
    case("SPLIT", {"OutputTensors": [x]}, InputTensor=x, Axis=0)
    case("JOIN", x, InputTensors=parts, Axis=1)
    case("TILE", np.tile(x, (2, 3)), InputTensor=x, Repeats=[2, 3])
    depth = (np.arange(8)[:, None] * 9 + np.arange(6)).astype("uint32").reshape(1, 8, 2, 3)
    by_depth = u32(
        [[0, 18, 1, 19, 2, 20], [36, 54, 37, 55, 38, 56], [3, 21, 4, 22, 5, 23], [39, 57, 40, 58, 41, 59]]
    )
    by_column = u32(
        [[0, 9, 1, 10, 2, 11], [18, 27, 19, 28, 20, 29], [3, 12, 4, 13, 5, 14], [21, 30, 22, 31, 23, 32]]
    )
    for suffix, planes, order in [
        ("", [by_depth, by_depth + 9], {}),
        ("1", [by_depth, by_depth + 9], {"Order": "DEPTH_COLUMN_ROW"}),
        ("1", [by_column, by_column + 36], {"Order": "COLUMN_ROW_DEPTH"}),
    ]:
        case(f"SPACE_TO_DEPTH{suffix}", depth, InputTensor=u32([planes]), BlockSize=2, **order)
        case(f"DEPTH_TO_SPACE{suffix}", u32([planes]), InputTensor=depth, BlockSize=2, **order)
    case(
        "REVERSE_SUBSEQUENCES",
        f32([[2, 1, 3, 4], [8, 7, 6, 5], [11, 10, 9, 12], x[3]]),
        InputTensor=x,
        SequenceLengthsTensor=u32([[2], [99], [3], [0]]),
        Axis=1,
    )


def interpolated(x, shape, scales, before, after, antialiased=False):
    for axis, (size, scale) in enumerate(zip(shape, scales, strict=True)):
        sources, old = (np.arange(size) - after[axis]) / scale - before[axis], x.shape[axis]
        if antialiased and scale < 0.5:
            places = np.arange(-20, old + 20)
            weights = np.maximum(0, 1 - abs(places - sources[:, None]) * scale)
            matrix = weights / weights.sum(1, keepdims=True) @ np.eye(old)[places.clip(0, old - 1)]
        else:
            matrix = np.stack([np.interp(sources, range(old), row) for row in np.eye(old)], 1)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return f32(x)


def add_resamplers():
    nearest, linear = {"InterpolationMode": "NEAREST_NEIGHBOR"}, {"InterpolationMode": "LINEAR"}
    case("RESAMPLE", f32([[3, 4, 4]]), InputTensor=f32([[1, 2], [3, 4]]), Scales=[0.5, 1.5], **nearest)
    x, shape, scales = noise(2, 3, 4, 9), (2, 5, 11, 3), [1, 1.5, 2.5, 0.375]
    centres = [0.5] * 4, [-0.5] * 4
    case("RESAMPLE", interpolated(x, shape, scales, *centres), InputTensor=x, Scales=scales, **linear)
    before, after = [0, 0.25, 0, 0.5], [0, 0, -1, -0.5]
    fields = {
        "InputTensor": x,
        "Scales": scales,
        "InputPixelOffsets": before,
        "OutputPixelOffsets": after,
        **linear,
    }
    case("RESAMPLE1", interpolated(x, shape, scales, before, after), **fields)
    for antialiased in (False, True):
        case(
            "RESAMPLE3",
            interpolated(x, shape, scales, before, after, antialiased),
            RoundingDirection="INCREASING",
            Antialiased=antialiased,
            **fields,
        )
    corners = {"InputPixelOffsets": [0], "OutputPixelOffsets": [0]}
    for direction, picks in [("INCREASING", [0, 1, 2, 2, 2]), ("DECREASING", [0, 0, 1, 2, 2])]:
        case(
            "RESAMPLE2",
            f32(picks),
            InputTensor=f32(range(3)),
            Scales=[1.5],
            RoundingDirection=direction,
            **corners,
            **nearest,
        )
    case(
        "RESAMPLE2",
        f32([0, 3, 6]),
        InputTensor=f32(range(9)),
        Scales=[1 / 3],
        RoundingDirection="DECREASING",
        **corners,
        **nearest,
    )
    case(
        "RESAMPLE2",
        np.uint8([0, 85, 170, 255]),
        InputTensor=np.uint8([0, 255]),
        Scales=[3],
        RoundingDirection="DECREASING",
        **corners,
        **linear,
    )
    case("UPSAMPLE_2D", x.repeat(3, 2).repeat(2, 3), InputTensor=x, ScaleSize=(2, 3), **nearest)
    case(
        "UPSAMPLE_2D",
        interpolated(x, (2, 3, 12, 18), [1, 1, 3, 2], *centres),
        InputTensor=x,
        ScaleSize=(2, 3),
        **linear,
    )
    case("VALUE_SCALE_2D", x * 0.5 + f32([1, 2, -3], 3, 1, 1), InputTensor=x, Scale=0.5, Bias=[1, 2, -3])


def philox_block(counter, key):
    words, key = [counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)], list(key)
    for _ in range(10):
        first, second = divmod(words[0] * 0xD2511F53, 2**32), divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [second[0] ^ words[1] ^ key[0], second[1], first[0] ^ words[3] ^ key[1], first[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def add_generators():
    case("FILL_VALUE_CONSTANT", np.full((2, 3), 2**64 - 1, "uint64"), ValueDataType="UINT64", Value=2**64 - 1)
    case("FILL_VALUE_SEQUENCE", f32([[3, 5, 7]]), ValueDataType="FLOAT32", ValueStart=3, ValueDelta=2)
    case(
        "FILL_VALUE_SEQUENCE",
        np.uint8([[10, 8], [6, 4]]),
        ValueDataType="UINT8",
        ValueStart=10,
        ValueDelta=-2,
    )
    case(
        "FILL_VALUE_SEQUENCE",
        np.int64([-(2**62) - 1, 0, 2**62 + 1]),
        ValueDataType="INT64",
        ValueStart=-(2**62) - 1,
        ValueDelta=2**62 + 1,
    )
    case("DIAGONAL_MATRIX", f32([0, 0, 1, 0, 0, 1], 1, 1, 3, 2), Offset=-1, Value=1)
    case("DIAGONAL_MATRIX", np.int8([10 * np.eye(3, k=1)] * 2), Offset=1, Value=10.6)
    x = f32([[4, 7, 3, 7, 9], [1, 2, 8, 6, 9], [9, 4, 1, 8, 7], [4, 3, 4, 2, 4]])
    for values, given, value, begin, end in [
        (f32(np.triu(np.tril(np.full((4, 5), 7), 2))), None, 7, 0, 3),
        (np.triu(x, 1), x, 0, -(2**31), 1),
        (np.triu(np.tril(x)), x, 0, 1, 0),
    ]:
        case(
            "DIAGONAL_MATRIX1",
            values,
            InputTensor=given,
            ValueDataType="FLOAT32",
            Value=value,
            DiagonalFillBegin=begin,
            DiagonalFillEnd=end,
        )
    # The counter carries through three words, and the last block is not used up.
    counter, key = 2**96 - 2, [0xA4093822, 0x299F31D0]
    bits = [word for block in range(9) for word in philox_block(counter + block, key)]
    outputs = {"OutputTensor": u32(bits[:35], 5, 7), "OutputStateTensor": u32([7, 0, 0, 1, *key], 1, 1, 1, 6)}
    case(
        "RANDOM_GENERATOR",
        outputs,
        InputStateTensor=u32([2**32 - 2, 2**32 - 1, 2**32 - 1, 0, *key], 1, 1, 1, 6),
        Type="PHILOX_4X32_10",
    )


for add in (
    add_reductions,
    add_products,
    add_pools,
    add_norms,
    add_gathers,
    add_layouts,
    add_resamplers,
    add_generators,
):
    add()

TESTED = {name for name, _ in CASES}
FIRST = dict(reversed(CASES))


def arrays_of(fields):
    arrays = {}
    for name, value in fields.items():
        if name.endswith("Tensors"):
            arrays |= {f"{name}[{number}]": each for number, each in enumerate(value)}
        elif name.endswith("Tensor") and value is not None:
            arrays[name] = value
    return arrays


def with_tensors(fields, change):
    def changed(value):
        return change(value) if isinstance(value, np.ndarray) else value

    return {
        name: [*map(changed, value)] if isinstance(value, list) else changed(value)
        for name, value in fields.items()
    }


def program_for(name, fields):
    return compile_operator(name, **with_tensors(fields, lambda each: TensorDesc(each.shape, each.dtype)))


def assert_matches(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype in ("float16", "float32"):
        np.testing.assert_allclose(actual, expected, rtol=1e-3 if actual.itemsize == 2 else 2e-6, atol=1e-6)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("name", "fields"), CASES, ids=[name for name, _ in CASES])
@pytest.mark.sweep
def test_values(name, fields):
    program, arrays = program_for(name, fields), arrays_of(fields)
    assert {*program.inputs, *program.outputs} == set(arrays)
    for output, values in program.run({each: arrays[each] for each in program.inputs}).items():
        assert_matches(values, arrays[output])


def spread_strides(shape):
    """The first axis fastest, with a gap after each element."""
    return [2 * math.prod(shape[:axis]) for axis in range(len(shape))]


@pytest.mark.parametrize("name", sorted(TESTED))
@pytest.mark.sweep
def test_float16_with_strides_on_every_tensor(name):
    fields = with_tensors(
        FIRST[name], lambda each: each.astype("float16") if each.dtype == "float32" else each
    )
    if fields.get("ValueDataType") == "FLOAT32":
        fields["ValueDataType"] = "FLOAT16"
    program = compile_operator(
        name,
        **with_tensors(fields, lambda each: TensorDesc(each.shape, each.dtype, spread_strides(each.shape))),
    )
    arrays = arrays_of(fields)
    buffers = {each: np.full(2 * array.size, 77, array.dtype) for each, array in arrays.items()}
    for each in program.inputs:
        buffers[each][::2] = arrays[each].ravel("F")
    program.bind(
        {each: buffers[each] for each in program.inputs},
        out={each: buffers[each] for each in program.outputs},
    ).dispatch()
    for each in program.outputs:
        assert_matches(buffers[each][::2], arrays[each].ravel("F"))
        assert (buffers[each][1::2] == 77).all()


IN_PLACE = [each for each in CASES if each[0].startswith(("CUMULATIVE_", "FILL_VALUE_", "SCATTER_"))]


@pytest.mark.parametrize(("name", "fields"), IN_PLACE, ids=[name for name, _ in IN_PLACE])
def test_bound_in_place(name, fields):
    program = program_for(name, fields)
    inputs = [fields[each].copy() for each in program.inputs]
    # A fill has no input, so it overwrites whatever its buffer holds.
    out = inputs[0] if inputs else np.ones_like(fields["OutputTensor"])
    program.bind(*inputs, out=out).dispatch()
    assert_matches(out, fields["OutputTensor"])


STATE = TensorDesc((1, 1, 1, 6), "uint32")


def generator(shape, **fields):
    return compile_operator(
        "RANDOM_GENERATOR",
        InputStateTensor=STATE,
        OutputTensor=TensorDesc(shape, "uint32"),
        Type="PHILOX_4X32_10",
        **fields,
    )


def test_philox_gives_the_known_answers_of_random123():
    program = generator((4,))
    for state, bits in [
        ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ]:
        assert program(u32(state, *STATE.shape)).tolist() == bits


def test_the_generator_advances_its_state_in_place():
    state, bits = u32([0, 0, 0, 0, 5, 6], *STATE.shape), np.empty(8, "uint32")
    binding = generator((8,), OutputStateTensor=STATE).bind(state, out=(bits, state))
    for counter in (0, 2):
        binding.dispatch()
        assert bits.tolist() == philox_block(counter, [5, 6]) + philox_block(counter + 1, [5, 6])
    assert state.ravel().tolist() == [4, 0, 0, 0, 5, 6]


def test_a_scatter_refuses_an_index_out_of_range():
    fields = FIRST["SCATTER_ELEMENTS"]
    with pytest.raises(il.BoundsError):
        program_for("SCATTER_ELEMENTS", fields)(
            fields["InputTensor"], fields["IndicesTensor"] + 9, fields["UpdatesTensor"]
        )


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("REDUCE", "OutputTensor", noise(1, 4, 2)),
        ("REDUCE", "OutputTensor", u32([0] * 4, 1, 4, 1)),
        ("REDUCE", "Function", "MEAN"),
        ("CUMULATIVE_SUMMATION", "Axis", 2),
        ("CUMULATIVE_SUMMATION", "HasExclusiveSum", "no"),
        ("TOP_K", "K", 5),
        ("TOP_K", "OutputIndexTensor", u32([[0]])),
        ("GEMM", "BTensor", noise(2, 3, 6, 4)),
        ("GEMM", "CTensor", noise(1, 1, 1, 6)),
        ("GEMM", "FusedActivation", "ACTIVATION_LOG_SOFTMAX"),
        ("CONVOLUTION", "FusedActivation", "ACTIVATION_SOFTMAX"),
        ("CONVOLUTION", "GroupCount", 3),
        ("CONVOLUTION", "Direction", "BIDIRECTIONAL"),
        ("CONVOLUTION", "BiasTensor", noise(1, 1, 1, 6)),
        ("CONVOLUTION", "FilterTensor", noise(6, 2, 9, 2)),
        ("CONVOLUTION", "OutputPadding", [1, 0]),
        ("CONVOLUTION", "Dilations", [1]),
        ("MAX_POOLING", "WindowSize", [30, 2]),
        ("MAX_POOLING", "Strides", [0, 1]),
        ("MAX_POOLING", "StartPadding", [2**32 - 1, 0]),
        ("MAX_POOLING1", "OutputIndicesTensor", u32(0, 1, 1, 1, 1)),
        ("LP_POOLING", "P", 2**20),
        ("FOLD", "InputTensor", noise(1, 9, 7)),
        ("UNFOLD", "OutputTensor", noise(2, 18, 1)),
        ("BATCH_NORMALIZATION", "MeanTensor", noise(1, 2, 1, 1)),
        ("BATCH_NORMALIZATION", "FusedActivation", ("ELEMENT_WISE_CLIP", {"Min": 0, "Max": 1})),
        ("LP_NORMALIZATION", "P", 3),
        ("GATHER", "IndexDimensions", 0),
        ("GATHER", "IndexDimensions", 3),
        ("GATHER_ND", "InputDimensionCount", 1),
        ("GATHER_ND", "IndicesTensor", u32([[0, 0, 0]])),
        ("GATHER_ND1", "BatchDimensionCount", 3),
        ("SCATTER_ELEMENTS", "UpdatesTensor", noise(1, 2)),
        ("SCATTER_ND", "UpdatesTensor", noise(3)),
        ("ONE_HOT", "ValuesTensor", noise(1, 1)),
        ("NONZERO_COORDINATES", "OutputCoordinatesTensor", u32([0] * 8, 8, 1)),
        ("SLICE", "Offsets", [2, 0]),
        ("SLICE1", "InputWindowStrides", [0, 1]),
        ("SLICE1", "InputWindowSizes", [4, 4]),
        ("SLICE1", "OutputTensor", noise(3, 2)),
        ("SPLIT", "OutputTensors", [noise(4, 3)]),
        ("SPLIT", "OutputTensors", []),
        ("JOIN", "InputTensors", []),
        ("JOIN", "InputTensors", [noise(4, 3), noise(3, 1)]),
        ("JOIN", "InputTensors", noise(4, 4)),
        ("TILE", "Repeats", [2]),
        ("DEPTH_TO_SPACE", "BlockSize", 3),
        ("SPACE_TO_DEPTH", "BlockSize", 4),
        ("RESAMPLE", "Scales", [0, 1]),
        ("RESAMPLE1", "InputPixelOffsets", [0, 0, 0, math.nan]),
        ("UPSAMPLE_2D", "ScaleSize", 2),
        ("VALUE_SCALE_2D", "Bias", [1]),
        ("FILL_VALUE_CONSTANT", "Value", -1),
        ("DIAGONAL_MATRIX", "OutputTensor", noise(3)),
        ("RANDOM_GENERATOR", "InputStateTensor", u32([0] * 4, 1, 1, 1, 4)),
    ],
)
def test_refusals_name_the_field(name, field, value):
    with pytest.raises(il.InlocoError, match=rf"^{name} at test_catalogue.py:\d+: .*{field}"):
        program_for(name, FIRST[name] | {field: value})
