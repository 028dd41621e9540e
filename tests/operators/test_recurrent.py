"""RNN, GRU and LSTM, as operators and as ONNX nodes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import inloco as il
from inloco._operators.recurrent import gru, lstm, rnn
from tests.helpers.onnx_models import compiled, reference

LAYERS = {"RNN": (rnn, 1), "GRU": (gru, 3), "LSTM": (lstm, 4)}


def operands(kind, steps=5, batch=3, features=4, hidden=6, directions=1, seed=0):
    generator, width = np.random.default_rng(seed), LAYERS[kind][1] * hidden
    shapes = {
        "x": (steps, batch, features),
        "w": (directions, width, features),
        "r": (directions, width, hidden),
        "b": (directions, 2 * width),
        "sequence_lens": (batch,),
        "initial_h": (directions, batch, hidden),
    }
    if kind == "LSTM":
        shapes |= {"initial_c": (directions, batch, hidden), "p": (directions, 3 * hidden)}
    arrays = {name: generator.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    arrays["sequence_lens"] = np.int32([steps, 0, *generator.integers(0, steps + 1, batch)][:batch])
    return arrays


def model_of(kind, arrays, feeds, **attributes):
    """Those of `arrays` that are not among the `feeds` are weights."""
    names = [name if name in arrays else "" for name in operands(kind)]
    outputs = ["y", "y_h", "y_c"][: 2 + (kind == "LSTM")]
    hidden = arrays["r"].shape[2]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, names, outputs, "layer", hidden_size=hidden, **attributes)],
        "test",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(arrays[name].dtype), [None] * arrays[name].ndim
            )
            for name in feeds
        ],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5, strict=True)


def without(arrays, names):
    return {name: array for name, array in arrays.items() if name not in names.split()}


CASES = [
    ("RNN", "b sequence_lens initial_h", {}),
    ("RNN", "", {"direction": "bidirectional", "activations": ["Relu", "Softsign"], "clip": 0.7}),
    ("GRU", "sequence_lens", {"direction": "reverse"}),
    ("GRU", "initial_h", {"direction": "bidirectional", "linear_before_reset": 1}),
    ("GRU", "b sequence_lens", {"linear_before_reset": 1, "clip": 0.5}),
    ("LSTM", "b sequence_lens initial_h initial_c p", {}),
    ("LSTM", "", {"direction": "bidirectional"}),
    ("LSTM", "sequence_lens", {"input_forget": 1, "clip": 0.4}),
    (
        "LSTM",
        "p sequence_lens",
        {
            "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
            "activation_alpha": [0.3, 0.1, 1.5],
            "activation_beta": [0.4, 0.6],
        },
    ),
]


@pytest.mark.parametrize(("kind", "absent", "attributes"), CASES)
@pytest.mark.sweep
def test_matches_onnx_runtime(kind, absent, attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    arrays = without(operands(kind, directions=directions), absent)
    names = [name for name in arrays if name not in ["w", "r", "b", "p"]]
    model = model_of(kind, arrays, names, **attributes)
    program = il.load(model)
    for steps in (5, 1, 2):
        given = operands(kind, steps, directions=directions, seed=steps)
        feeds = {name: given[name] for name in names}
        assert_close(program.run(feeds).values(), reference(model, feeds).values())


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.sweep
def test_operators_take_weights_as_arguments_and_the_batch_first(kind):
    arrays = without(operands(kind), "sequence_lens")
    y, *last = reference(model_of(kind, arrays, ["x"]), {"x": arrays["x"]}).values()
    swapped = {name: each.swapaxes(0, 1) for name, each in arrays.items() if name[0] in "xi"}
    results = LAYERS[kind][0](**arrays | swapped, layout=1)
    assert_close(results, [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in last)])


def test_a_new_length_compiles_nothing_inside_jit():
    arrays = without(operands("LSTM"), "sequence_lens initial_h initial_c p")
    model, weights = model_of("LSTM", arrays, ["x"]), without(arrays, "x")
    function = il.jit(lambda x: lstm(x * 2, **weights)[0][:, 0] + 1)
    function(arrays["x"])
    before = compiled(), il.stats()["traces"]
    for steps, batch in [(2, 2), (1, 3), (300, 5)]:
        x = operands("LSTM", steps, batch)["x"]
        assert_close([function(x)], [reference(model, {"x": x * 2})["y"][:, 0] + 1])
    assert (compiled(), il.stats()["traces"]) == before


def test_one_step_is_inlined_and_many_are_one_loop():
    weights = without(operands("LSTM"), "x sequence_lens initial_h initial_c p")
    function = il.jit(lambda x: lstm(x, **weights))
    assert "loop" not in function.compile(il.TensorDesc((1, "batch", 4), "float32")).explain()
    assert "loop of T steps" in function.compile(il.TensorDesc(("T", "batch", 4), "float32")).explain()


@pytest.mark.cpu_only
def test_two_directions_run_side_by_side_with_the_same_bits():
    arrays = without(operands("LSTM", steps=200, hidden=12, directions=2), "sequence_lens p")
    model, feeds = model_of("LSTM", arrays, ["x"], direction="bidirectional"), {"x": arrays["x"]}
    alone, shared = (il.load(model, threads=count) for count in (1, 2))
    results = list(shared.run(feeds).values())
    assert shared.explain().count("beside the next") == 1
    assert_close(results, reference(model, feeds).values())
    for result, expected in zip(results, alone.run(feeds).values(), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_states_may_be_updated_in_place():
    arrays = without(operands("LSTM"), "sequence_lens")
    expected = ReferenceEvaluator(model_of("LSTM", arrays, ["x"])).run(None, {"x": arrays["x"]})
    x, h, c = (arrays.pop(name) for name in ("x", "initial_h", "initial_c"))
    y = np.empty_like(expected[0])
    il.jit(lambda x, h, c: lstm(x, initial_h=h, initial_c=c, **arrays))(x, h, c, out=(y, h, c))
    assert_close([y, h, c], expected)


def test_no_steps_leave_the_states():
    arrays = without(operands("GRU", steps=0), "sequence_lens")
    y, h = gru(**arrays)
    assert y.shape == (0, 1, 3, 6)
    np.testing.assert_array_equal(h, arrays["initial_h"])


def test_half_floats_are_computed_in_float32():
    arrays = {name: np.float16(each) for name, each in without(operands("RNN"), "sequence_lens").items()}
    for result, wide in zip(
        rnn(**arrays),
        rnn(*map(np.float32, list(arrays.values())[:4]), None, np.float32(arrays["initial_h"])),
        strict=True,
    ):
        np.testing.assert_array_equal(result, np.float16(wide), strict=True)


def test_checked_runs_name_the_node_or_the_input():
    arrays = without(operands("RNN", steps=40), "sequence_lens initial_h")
    arrays["r"] = np.abs(arrays["r"]) * 100
    model, x = model_of("RNN", arrays, ["x"], activations=["Relu"]), arrays["x"]
    program = il.load(model, check_numerics=True)
    np.testing.assert_array_equal(program(x[:4])[0], il.load(model)(x[:4])[0])
    with pytest.raises(il.NumericsError) as caught:
        program(x)
    assert (caught.value.origin, caught.value.kind) == ("layer", "inf")
    x[2, 1, 3] = np.nan
    with pytest.raises(il.NumericsError) as caught:
        program(x[:4])
    assert (caught.value.operator, caught.value.index) == ("input", (2, 1, 3))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"direction": "sideways"}, il.ArgumentError),
        ({"direction": "bidirectional"}, il.ShapeError),
        ({"layout": 2}, il.ArgumentError),
        ({"clip": -1.0}, il.ArgumentError),
        ({"activations": ["Tanh"]}, il.ArgumentError),
        ({"activations": ["Tanh", "Cosine"]}, il.ArgumentError),
        ({"activation_alpha": 1.0}, il.ArgumentError),
        ({"x": np.ones((5, 4), np.float32)}, il.ShapeError),
        ({"b": np.ones((1, 18), np.float32)}, il.ShapeError),
        ({"sequence_lens": np.int32([1, 6, 1])}, il.BoundsError),
        ({"sequence_lens": np.int32([1, -1, 1])}, il.BoundsError),
        ({"sequence_lens": np.float32([1, 1, 1])}, il.DTypeError),
    ],
)
def test_bad_arguments_are_refused(change, error):
    with pytest.raises(error, match="gru at"):
        gru(**operands("GRU") | change)
