"""The image operators with random attributes and symbolic sizes, against ONNX Runtime or ONNX's reference."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import inloco as il
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import compiled, reference

SEEDS = seeds(4)


class Dice:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def ints(self, low, high, count):
        return self.generator.integers(low, high + 1, count).tolist()

    def normal(self, *shape):
        return self.generator.standard_normal(shape, "float32")

    def uniform(self, low, high, *shape):
        return self.generator.uniform(low, high, shape).astype("float32")


def one_node(operator, feeds, *constants, opset=22, outputs=("y",), **attributes):
    """A model whose inputs have symbolic sizes, but for axis 1. A constant of None is left out."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [size if axis == 1 else f"{name}{axis}" for axis, size in enumerate(array.shape)],
        )
        for name, array in feeds.items()
    ]
    names = ["" if each is None else f"constant{number}" for number, each in enumerate(constants)]
    weights = [
        numpy_helper.from_array(each, name) for each, name in zip(constants, names, strict=True) if name
    ]
    node = helper.make_node(operator, [*feeds, *names], outputs, **attributes)
    graph = helper.make_graph(
        [node], "test", inputs, map(helper.make_empty_tensor_value_info, outputs), weights
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def evaluated(model, feeds):
    evaluator = ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def check(operator, feeds, *constants, oracle=reference, tolerance=2e-5, **attributes):
    model = one_node(operator, feeds, *constants, **attributes)
    expected = oracle(model, feeds)
    note = f"{[each.shape for each in feeds.values()]} {[each for each in constants if np.size(each) < 9]}"
    for name, result in il.load(model).run(feeds).items():
        np.testing.assert_allclose(
            result, expected[name], tolerance, tolerance, strict=True, err_msg=f"{note} {attributes}"
        )


def random_windows(dice, rank):
    """Attributes, and a space that they fit."""
    window, dilations = np.array(dice.ints(1, 4, rank)), dice.pick([1] * rank, dice.ints(1, 3, rank))
    pads = [dice.ints(0, length - 1, 1)[0] for length in (*window, *window)]
    space = (window - 1) * dilations + dice.ints(1, 20 // rank, rank)
    attributes = {"kernel_shape": window.tolist(), "strides": dice.ints(1, 3, rank)}
    return {**attributes, "dilations": dilations, "pads": pads}, space.tolist()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.sweep
def test_pooling(operator, seed):
    dice = Dice([seed, len(operator)])
    attributes, space = random_windows(dice, dice.pick(1, 2, 2, 3))
    is_plain = max(attributes["dilations"]) == 1
    x = dice.normal(2, dice.pick(1, 3, 17), *space)
    if is_plain and min(np.subtract(attributes["kernel_shape"], attributes["strides"])) >= 0 and seed % 2:
        attributes |= {"pads": None, "auto_pad": dice.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
    else:
        attributes["ceil_mode"] = dice.pick(0, 1)
    if operator == "MaxPool":
        # Ties test the choice of index.
        x = np.rint(x * 2)
        attributes |= {"outputs": dice.pick(["y"], ["y", "indices"]), "storage_order": dice.pick(0, 1)}
    elif operator == "LpPool":
        attributes["p"] = dice.pick(1, 2, 3)
    elif is_plain or not attributes.get("ceil_mode"):
        attributes["count_include_pad"] = dice.pick(0, 1)
    check(operator, {"x": x}, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_transposed_convolution_to_a_shape(seed):
    dice = Dice(seed)
    strides, space = np.array(dice.ints(1, 3, 2)), dice.ints(3, 7, 2)
    window = strides + dice.ints(0, 3, 2)
    attributes = {"auto_pad": dice.pick("SAME_UPPER", "SAME_LOWER")}
    if seed % 2:
        shape = (np.array(space) - 1) * strides + window - dice.ints(0, 2, 2)
        attributes = {**dice.pick({}, attributes), "output_shape": shape.tolist()}
    x, w = dice.normal(1, 4, *space), dice.normal(4, 3, *window)
    check("ConvTranspose", {"x": x}, w, dice.normal(6), group=2, strides=strides.tolist(), **attributes)
    check("ConvTranspose", {"x": x, "w": w}, group=2, strides=strides.tolist(), **attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.sweep
def test_resize(mode, seed):
    dice = Dice([seed, len(mode)])
    transformation = dice.pick(
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    )
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": transformation,
        "axes": dice.pick([2, 3], [3, 1]),
    }
    if mode == "nearest":
        attributes["nearest_mode"] = dice.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= {"antialias": dice.pick(0, 1), "cubic_coeff_a": dice.pick(-0.5, -0.75)}
    roi = scales = sizes = None
    if transformation == "tf_crop_and_resize":
        roi, attributes["extrapolation_value"] = dice.uniform(-0.2, 1.2, 4), 7.0
    elif mode != "nearest":
        attributes["exclude_outside"] = dice.pick(0, 1)
    if dice.pick(0, 1):
        scales = np.float32([dice.pick(0.25, 0.5, 0.625, 1, 1.5, 2, 3, 4) for _ in range(2)])
    else:
        sizes = np.int64(dice.ints(2, 20, 2))
        attributes["keep_aspect_ratio_policy"] = dice.pick("stretch", "stretch", "not_larger", "not_smaller")
    # The reference rounds, which can tip an exact tie. Prime sizes leave none, but for a symmetric centre.
    oracle = evaluated
    if transformation == "half_pixel_symmetric":
        oracle, attributes = reference, attributes | {"axes": [2, 3], "exclude_outside": 0, "antialias": 0}
    x = dice.normal(2, 11, dice.pick(7, 13), dice.pick(13, 23))
    check("Resize", {"x": x}, roi, scales, sizes, oracle=oracle, opset=19, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("operator", "opset", "scales"),
    [("Upsample", 9, (2, 1.5)), ("Resize", 10, (3, 2.5)), ("Resize", 10, (0.75, 0.625))],
)
@pytest.mark.sweep
def test_older_resizes(operator, opset, scales, mode):
    check(operator, {"x": Dice(0).normal(1, 2, 9, 11)}, np.float32([1, 1, *scales]), opset=opset, mode=mode)


@pytest.mark.parametrize("scale", [0.7, 0.9, 1 / 3, 1.3, 2.1, 0.123456])
def test_resized_sizes_are_those_of_onnx_runtime(scale):
    model = one_node("Resize", {"x": np.ones(1, "float32")}, None, np.float32([scale]))
    program = il.load(model)
    for size in (9, 10, 11, 30, 90, 101):
        feeds = {"x": np.ones(size, "float32")}
        assert program.run(feeds)["y"].shape == reference(model, feeds)["y"].shape


@pytest.mark.parametrize("seed", SEEDS[::4])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.sweep(one_in=8)
def test_grid_sample(mode, padding_mode, seed):
    dice = Dice([seed, len(mode), len(padding_mode)])
    rank = 2 if mode == "cubic" else dice.pick(2, 3)
    x, grid = dice.normal(2, 3, *dice.ints(1, 7, rank)), dice.uniform(-3, 3, 2, *dice.ints(1, 9, rank), rank)
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": dice.pick(0, 1)}
    check("GridSample", {"x": x, "grid": grid}, **attributes)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 3, 5, 19), (2, 3, 4, 1, 6)])
def test_affine_grid(size, align_corners):
    theta = Dice(0).normal(2, len(size) - 2, len(size) - 1)
    check("AffineGrid", {"theta": theta}, np.int64(size), oracle=evaluated, align_corners=align_corners)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_roi_align(seed):
    dice = Dice(seed)
    starts = dice.uniform(-8, 20, 5, 2)
    rois = np.hstack([starts, starts + dice.uniform(0, 25, 5, 2)])
    # One region lies far around the image.
    rois[0] = -150, -90, 170, 110
    check(
        "RoiAlign",
        {"x": dice.normal(2, 3, 9, 12), "rois": rois, "images": np.int64(dice.ints(0, 1, 5))},
        opset=16,
        tolerance=1e-4,
        mode=dice.pick("avg", "max"),
        output_height=dice.pick(1, 3),
        output_width=dice.pick(2, 4),
        sampling_ratio=dice.pick(0, 0, 1, 3),
        spatial_scale=dice.pick(0.5, 1.0),
        coordinate_transformation_mode=dice.pick("half_pixel", "output_half_pixel"),
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.sweep
def test_max_roi_pool(seed):
    dice = Dice(seed)
    starts = dice.uniform(-8, 20, 6, 2)
    rois = np.column_stack([np.float32(dice.ints(0, 1, 6)), starts, starts + dice.uniform(-2, 25, 6, 2)])
    attributes = {"pooled_shape": dice.ints(1, 4, 2), "spatial_scale": dice.pick(0.5, 1.0)}
    check("MaxRoiPool", {"x": dice.normal(2, 3, 9, 12), "rois": rois}, opset=13, **attributes)


def window_counts(attributes, space):
    extents = (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"] + 1
    return (space + np.reshape(attributes["pads"], (2, -1)).sum(0) - extents) // attributes["strides"] + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_col2im(seed):
    dice = Dice(seed)
    attributes, space = random_windows(dice, dice.pick(2, 2, 3))
    count, window = window_counts(attributes, space).prod(), attributes.pop("kernel_shape")
    x = dice.normal(2, 3 * np.prod(window), count)
    # In three dimensions ONNX Runtime departs from the definition.
    oracle = reference if len(space) == 2 else evaluated
    check("Col2Im", {"x": x}, np.int64(space), np.int64(window), oracle=oracle, **attributes)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_deform_conv(seed):
    dice = Dice(seed)
    attributes, space = random_windows(dice, 2)
    window, counts = attributes["kernel_shape"], window_counts(attributes, space)
    group, offset_group = dice.pick(1, 2), dice.pick(1, 3)
    taps = offset_group * np.prod(window)
    check(
        "DeformConv",
        {"x": dice.normal(2, 6, *space)},
        dice.normal(4, 6 // group, *window),
        dice.normal(2, 2 * taps, *counts) * 2,
        dice.normal(4),
        dice.pick(None, dice.normal(2, taps, *counts)),
        group=group,
        offset_group=offset_group,
        **attributes,
    )


def test_max_unpool_puts_the_maxima_back():
    x, window = Dice(0).normal(2, 3, 8, 6), {"kernel_shape": [2, 2], "strides": [2, 2]}
    feeds = reference(one_node("MaxPool", {"x": x}, outputs=["peaks", "indices"], **window), {"x": x})
    check("MaxUnpool", feeds, **window)
    for wrong in (-1, x.size):
        feeds["indices"][1, 1, 1, 1] = wrong
        with pytest.raises(il.BoundsError, match=f"index {wrong} is out of range"):
            il.load(one_node("MaxUnpool", feeds, **window)).run(feeds)


@pytest.mark.parametrize(
    ("operator", "vectors", "attributes"),
    [
        ("BatchNormalization", 4, {"opset": 9}),
        ("BatchNormalization", 4, {"opset": 15, "training_mode": 1, "outputs": ["y", "mean", "var"]}),
        ("InstanceNormalization", 2, {"epsilon": 0.1}),
        ("LRN", 0, {"size": 3, "alpha": 0.5}),
        ("LRN", 0, {"size": 21, "alpha": 2.0, "beta": 0.4, "bias": 2.0}),
        ("LpNormalization", 0, {"axis": 1, "p": 1, "opset": 13}),
        ("LpNormalization", 0, {"opset": 13}),
        ("GlobalAveragePool", 0, {}),
        ("GlobalMaxPool", 0, {}),
        ("GlobalLpPool", 0, {"p": 3, "opset": 13}),
    ],
)
@pytest.mark.sweep
def test_norms_and_global_pools(operator, vectors, attributes):
    dice = Dice(0)
    check(operator, {"x": dice.normal(2, 6, 7, 19)}, *dice.uniform(0.5, 2, vectors, 6), **attributes)


@pytest.mark.parametrize(
    ("operator", "constants", "attributes"),
    [
        ("MaxPool", (), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        ("MaxPool", (), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", (), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Conv", (Dice(0).normal(4, 8, 3, 3),), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", (Dice(0).normal(8, 4, 3, 3),), {"strides": [2, 2], "pads": [1] * 4}),
        ("Resize", (None, np.float32([1, 1, 2, 0.5])), {}),
        ("Resize", (None, np.float32([1, 1, 1.5, 0.6])), {"mode": "linear"}),
        ("Resize", (None, None, np.int64([5, 6])), {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
    ],
)
@pytest.mark.sweep
def test_a_new_size_compiles_nothing(operator, constants, attributes):
    dice = Dice(0)
    model = one_node(operator, {"x": dice.normal(1, 8, 1, 1)}, *constants, **attributes)
    program, counts = il.load(model), set()
    for height, width in ((12, 17), (21, 10), (9, 33), (16, 16)):
        feeds = {"x": dice.normal(2, 8, height, width)}
        np.testing.assert_allclose(
            program.run(feeds)["y"], reference(model, feeds)["y"], atol=2e-5, strict=True
        )
        counts.add(compiled())
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("operator", "constants", "attributes", "text"),
    [
        ("Conv", (np.ones((1, 2, 3, 3), "float32"),), {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("MaxPool", (), {"kernel_shape": [2]}, "2 entries"),
        ("MaxPool", (), {"kernel_shape": [2, 2**40]}, "from 1 to"),
        ("MaxPool", (), {"kernel_shape": [2, 2], "storage_order": 2}, "storage_order"),
        ("MaxPool", (), {"kernel_shape": [2**20] * 2, "pads": [2**19] * 4}, "far larger"),
        ("LpPool", (), {"kernel_shape": [2, 2], "p": 0}, "p must"),
        (
            "AveragePool",
            (),
            {
                "kernel_shape": [2, 2],
                "strides": [2, 2],
                "dilations": [3, 3],
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
            "disagree",
        ),
        ("LRN", (), {"size": -1}, "size"),
        ("InstanceNormalization", np.ones((2, 3), "float32"), {}, "scale must have shape"),
        (
            "BatchNormalization",
            np.ones((4, 2), "float32"),
            {"opset": 9, "outputs": list("abcde")},
            "training",
        ),
        ("Resize", (), {}, "either scales or sizes"),
        ("Resize", (None, np.float32([1, 1, np.nan, 1])), {}, "a scale must"),
        ("Resize", (None, None, np.int64([1, 2, -3, 4])), {}, "cannot go from"),
        ("Resize", (None, None, np.int64([1, 2, 2**40, 2**40])), {}, "elements"),
        (
            "Resize",
            (None, np.float32([1] * 4)),
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
            "roi",
        ),
        ("GridSample", (np.ones((1, 2, 2, 3), "float32"),), {}, "does not fit"),
        ("GridSample", (np.ones((1, 2, 2, 2), "float32"),), {"mode": "bilinear"}, "mode"),
        ("RoiAlign", (np.ones((1, 4), "float32"), np.int64([-1])), {}, "out of range"),
        ("MaxRoiPool", (np.float32([[1, 0, 0, 1, 1]]),), {"pooled_shape": [1, 1]}, "out of range"),
    ],
)
def test_bad_models_are_refused(operator, constants, attributes, text):
    feeds = {"x": np.ones((1, 2, 5, 5), "float32")}
    with pytest.raises(il.InlocoError, match=text):
        il.load(one_node(operator, feeds, *constants, **attributes)).run(feeds)


@pytest.mark.parametrize(("mode", "scale"), [("linear", 0.4), ("linear", 0.75), ("cubic", 0.7)])
def test_an_infinity_reaches_no_further_than_the_filter_of_a_resize(mode, scale):
    x = np.where(np.eye(30), np.inf, 1).astype("float32")[None, None]
    options = {"mode": mode, "antialias": 1, "exclude_outside": 1}
    check("Resize", {"x": x}, None, np.float32([1, 1, 1, scale]), **options)


def test_a_resize_copies_the_pixels_that_it_meets_exactly():
    """ONNX Runtime multiplies the next pixel by 0, and gives NaN."""
    result = il.resize(
        np.float32([1, np.inf, 3]), [2], mode="linear", coordinate_transformation_mode="asymmetric"
    )
    assert result.tolist() == [1, np.inf, np.inf, np.inf, 3, 3]
