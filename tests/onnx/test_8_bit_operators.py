"""The 8-bit operators of `com.microsoft`, beyond the random nodes of `test_microsoft.py`."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import inloco as il
from benchmarks.published.fetching import from_hub
from tests.helpers.environment import needs_models
from tests.helpers.microsoft_cases import case_of
from tests.helpers.microsoft_cases.case import Case, Weight
from tests.helpers.microsoft_cases.quantised import DRAWS
from tests.helpers.onnx_models import parse, reference

ONE, ZERO = np.float32(1), np.uint8(0)


def stored(*shape):
    return np.ones(shape, np.uint8)


def rounded(steps, dtype="uint8"):
    """Whole steps from a zero point of 99, as far as the type holds them."""
    return np.clip(np.rint(steps) + 99, np.iinfo(dtype).min, np.iinfo(dtype).max) - 99


# A maximum of bytes has no float that could go wrong.
@pytest.mark.parametrize("operator", [each for each in DRAWS if each != "NhwcMaxPool"])
@pytest.mark.sweep
def test_a_checked_run_on_open_sizes_is_right_and_blames_the_node(operator):
    case = case_of(operator, 3)
    name, expected = next(iter(reference(*case.build()).items()))
    case.operands = [getattr(each, "values", each) for each in case.operands]
    model, feeds = case.build()
    for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        size.dim_param = f"size{axis}"
    program = il.load(model, check_numerics=True)
    allowed = case.tolerance * abs(expected).max() if expected.dtype.kind == "f" else case.steps
    np.testing.assert_allclose(program.run(feeds)[name], expected, 0, allowed)
    # Finite scales overflow a real result, and make 0 / 0 on the way to a quantised one.
    scale = 3e38 if expected.dtype.kind == "f" else 0
    feeds |= {key: np.full_like(x, scale) for key, x in feeds.items() if x.dtype.kind == "f"}
    if operator in ("QLinearSigmoid", "QLinearSoftmax"):
        feeds["x1"] = np.float32(3e38)
    with pytest.raises(il.NumericsError, match=rf"com\.microsoft\.{operator} at node 'culprit' made"):
        program.run(feeds)


def test_a_checked_quantisation_lets_an_overflow_saturate():
    model = parse("(float[2] x, float s) => (uint8[2] y) { y = QuantizeLinear(x, s) }")
    assert il.load(model, check_numerics=True)(np.float32([3e38, -3e38]), 0.1).tolist() == [255, 0]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("QLinearAdd", [stored(2), np.ones(2, "f"), ZERO, stored(2), ONE, ZERO, ONE]), "a single value"),
        (Case("QLinearConcat", [ONE, ZERO, stored(2), ONE], {"axis": 0}), "must come in threes"),
        (Case("QLinearGlobalAveragePool", [stored(2), ONE, ZERO, ONE, ZERO]), "space"),
        (Case("QGemm", [stored(2, 2), ONE, ZERO, stored(2, 2), ONE, ZERO, None, ONE]), "y_zero_point"),
        (Case("QGemm", [stored(2, 2), ONE, ZERO, stored(2, 2), ONE, ZERO], {"transA": 2}), "transA"),
        (Case("MatMulIntegerToFloat", [stored(2, 2), stored(2, 3), ONE, np.ones(2, "f")]), "broadcast"),
        (Case("DynamicQuantizeMatMul", [np.ones(2, "f"), stored(2, 3), ONE, None, ONE]), "bias must have"),
        (
            Case(
                "DynamicQuantizeLSTM",
                [np.ones((1, 1, 1), "f"), *[stored(1, 1, 4)] * 2, *[None] * 5, *[ONE, ZERO] * 2],
            ),
            r"W_scale must have shape \(1,\) or \(1, 4\)",
        ),
    ],
    ids=lambda each: getattr(each, "operator", ""),
)
def test_refusals(case, message):
    model, feeds = case.build()
    with pytest.raises(il.ModelError, match=message):
        il.load(model).run(feeds)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_run_of_operators_on_one_byte_is_one_table(dtype, target):
    model = parse(
        f"""({dtype}[N,37] x) => ({dtype}[N,37] y)
        <float s = {{0.03125}}, float t = {{0.0078125}}, {dtype} z = {{99}}, {dtype} c = {{111}}> {{
            a = com.microsoft.QLinearAdd(x, s, z, c, s, z, s, z)
            b = com.microsoft.QLinearSigmoid(a, s, z, t, z)
            y = com.microsoft.QLinearMul(a, s, z, b, t, z, s, z) }}"""
    )
    x = np.arange(41 * 37).astype(dtype).reshape(41, 37)
    a = rounded(x - 99.0 + 12, dtype)
    expected = rounded(a * rounded(128 / (1 + np.exp(-a / 32)), dtype) / 128, dtype) + 99
    program = il.load(model)
    np.testing.assert_array_equal(program(x), expected)
    # The table, and the look-up.
    assert program.kernel_count == 2


@pytest.mark.cpu_only
def test_a_table_between_convolutions_keeps_their_layout():
    model = parse(
        """(uint8[1,8,12,12] x) => (uint8[1,8,12,12] y)
        <float s = {0.125}, float t = {0.0078125}, uint8 z = {99}, int8 n = {0}> {
            a = QLinearConv(x, s, z, w, t, n, s, z)
            b = com.microsoft.QLinearLeakyRelu<alpha = 0.25>(a, s, z, s, z)
            c = QLinearConv(b, s, z, w, t, n, s, z)
            d = com.microsoft.QLinearMul(b, s, z, c, t, z, s, z)
            y = QLinearConv(d, s, z, w, t, n, s, z) }"""
    )
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (1, 8, 12, 12), np.uint8), rng.integers(-60, 60, (8, 8, 1, 1), np.int8)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))

    def conv(steps):
        return rounded(np.einsum("nchw,ocij->nohw", steps, w) / 128)

    a = conv(x - 99.0)
    b, program = rounded(np.maximum(a, a / 4)), il.load(model)
    np.testing.assert_array_equal(program(x), conv(rounded(b * conv(b) / 128)) + 99)
    # One kernel turns the input, and none the others.
    assert program.kernel_count == 4


def test_a_table_is_read_at_the_bytes_from_before_an_update():
    def function(x):
        real = il.sqrt(x * np.float32(3))
        x[...] = 0
        return il.cast(real * 5 + 1, "uint8")

    x = np.arange(2000).astype(np.uint8)
    expected = np.uint8(np.sqrt(x * np.float32(3)) * 5 + 1)
    np.testing.assert_array_equal(il.jit(function)(x), expected)
    assert not x.any()


def test_a_checked_run_ignores_the_bytes_that_do_not_occur():
    model = parse(
        """(uint8[2000] x) => (uint8[2000] y) <float s = {0.1}, uint8 z = {9}> {
            a = DequantizeLinear(x, s, z) b = Log(a) y = QuantizeLinear(b, s, z) }"""
    )
    program, x = il.load(model, check_numerics=True), np.full(2000, 109, np.uint8)
    assert (program(x) == 9 + 23).all()
    x[7] = 3
    with pytest.raises(il.NumericsError, match=r"Log.*\(7,\)"):
        program(x)


def test_a_quantised_lstm_of_one_sequence():
    """Its rows take the kernel for a vector, and its zero point leaves weights that no int8 holds."""
    rng, case = np.random.default_rng(100), Case("DynamicQuantizeLSTM", [], {"hidden_size": 32})
    w, r = (Weight(rng.normal(128, 25, (1, depth, 128)).clip(0, 255).astype("u1")) for depth in (8, 32))
    r.values[0, 0, :2] = 0, 255
    parameters = [Weight(np.float32([0.003])), Weight(np.uint8([100]))] * 2
    case.operands = [rng.standard_normal((3, 1, 8), np.float32), w, r, *[None] * 5, *parameters]
    model, feeds = case.build()
    np.testing.assert_allclose(il.load(model).run(feeds)["y"], reference(model, feeds)["y"], atol=1e-5)


@pytest.mark.slow
@needs_models
def test_kokoro_speaks_as_in_onnx_runtime():
    """One byte that rounds the other way changes all later ones, and in the end the timing and the phases.
    So the sound is only roughly the same, until each layer is given the bytes that ONNX Runtime's had."""
    path = from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    model = onnx.load(path)
    graph, feeds = (
        model.graph,
        {
            "input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 3, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
            "style": np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10,
            "speed": np.float32([1]),
        },
    )
    roundings = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    reals = {node.input[0] for node in roundings} - feeds.keys()
    rounded = [name for node in roundings for name in node.output]
    graph.output.extend(map(helper.make_empty_tensor_value_info, [*reals, *rounded]))
    expected, sound = reference(model, feeds), il.load(path).run(feeds)["waveform"]
    assert sound.size == pytest.approx(expected["waveform"].size, 0.1)
    assert np.median(abs(sound)) == pytest.approx(np.median(abs(expected["waveform"])), 0.5)

    del graph.output[-len(rounded) :]
    for node in roundings:
        graph.node.remove(node)
    for name in rounded:
        values = feeds[name] = expected[name]
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, values.shape))
    for name, result in il.load(model).run(feeds).items():
        # This one has magnitudes, then phases, which are noise where those are zero.
        part = np.s_[:, :11] if name.endswith("generator/Concat_3_output_0") else ...
        error = np.linalg.norm((result - expected[name])[part]) / np.linalg.norm(expected[name][part])
        # An LSTM still rounds its own state.
        assert error < (1e-4 if name == "waveform" else 0.03), name


@pytest.mark.parametrize(
    ("operator", "parameters", "attributes"),
    [("NhwcMaxPool", [], {}), ("QLinearAveragePool", [ONE, ZERO] * 2, {"channels_last": 1})],
)
def test_pools_round_up_with_valid_padding(operator, parameters, attributes):
    x = np.arange(30, dtype=np.uint8).reshape(1, 6, 5, 1) * 6
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}
    model, feeds = Case(operator, [x, *parameters], window | attributes).build()
    result = il.load(model).run(feeds)["y"]
    assert result.shape == (1, 3, 3, 1)
    np.testing.assert_array_equal(result, reference(model, feeds)["y"])
