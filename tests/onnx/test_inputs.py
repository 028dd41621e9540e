"""Inputs of no declared rank, inputs that replace an initializer, and outputs that are not declared."""

import pickle

import dask.array as da
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco import onnx_backend
from inloco._cli import main
from tests.helpers.arrays import counting
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse, reference

UNRANKED = "(float[] x, float[] v) => (float[] y) { a = Add(x, v)  y = Softmax(a) }"


def with_defaults(ir=10):
    graph = """(float[n, 2] x, float[2, 2] w = {1, 2, 3, 4}, float[1] b = {1}) => (float[] y) {
        p = MatMul(x, w)  y = Add(p, b) }"""
    model = parse(graph, ir=ir)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "m"
    model.graph.input[2].type.tensor_type.ClearField("shape")
    return model


def bound(program, feeds, like):
    out = np.empty_like(like)
    program.bind(feeds, out={"y": out}).dispatch()
    return out


WAYS = {
    "run": lambda program, feeds, like: program.run(feeds)["y"],
    "out": lambda program, feeds, like: program.run(feeds, out={"y": np.empty_like(like)})["y"],
    "bind": bound,
    "pickle": lambda program, feeds, like: pickle.loads(pickle.dumps(program)).run(feeds)["y"],
    "jit": lambda program, feeds, like: il.jit(
        lambda *arrays: program.run(dict(zip(feeds, arrays, strict=True)))["y"]
    )(*feeds.values()),
    "dask": lambda program, feeds, like: program.run(feeds | {"x": da.from_array(feeds["x"], -1)})[
        "y"
    ].compute(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sweep
def test_an_input_of_no_declared_rank_takes_any(way):
    program = il.load(model := parse(UNRANKED))
    assert program.inputs["x"].shape == program.outputs["y"].shape == ("...",)
    for shapes in [((3,), ()), ((2, 3), (3,)), ((2, 1, 4), (5, 1)), ((4,), (4,))]:
        feeds = {"x": counting(*shapes[0]), "v": np.ones(shapes[1], np.float32)}
        expected = reference(model, feeds)["y"]
        assert_allclose(WAYS[way](program, feeds, expected), expected, rtol=1e-5, strict=True)


def test_an_unranked_input_compiles_nothing_for_a_new_size():
    program = il.load(parse(UNRANKED))
    program(counting(5, 40), counting(40))
    before = compiled()
    assert program(counting(7, 50), counting(50)).shape == (7, 50)
    assert compiled() == before


def test_an_unranked_input_still_has_a_type_and_must_suit_its_operators():
    program = il.load(parse(UNRANKED))
    with pytest.raises(il.DTypeError, match="input 'x' must be float32"):
        program(np.ones(2), counting(2))
    with pytest.raises(il.ShapeError, match="Add"):
        program(counting(3), counting(2))


@pytest.mark.parametrize("way", WAYS)
def test_an_input_replaces_its_initializer_for_one_call(way):
    program = il.load(model := with_defaults())
    assert (list(program.inputs), list(program.optional_inputs)) == (["x"], ["w", "b"])
    for given in (
        {},
        {"w": counting(2, 3)},
        {"b": counting(3, 2)},
        {"b": counting(1), "w": counting(2, 1)},
        {},
    ):
        feeds = {"x": counting(3, 2), **given}
        expected = reference(model, feeds)["y"]
        assert_array_equal(WAYS[way](program, feeds, expected), expected, strict=True)


def test_optional_inputs_follow_the_others_in_order():
    program, x, w = il.load(model := with_defaults()), counting(3, 2), counting(2, 2)
    assert_array_equal(program(x, w), x @ w + 1)
    assert_array_equal(onnx_backend.prepare(model).run([x, w])[0], x @ w + 1)
    assert_array_equal(program(x, w, x), x @ w + x)
    binding = program.bind(x, w, out=(y := np.empty_like(x)))
    w += 1
    binding.dispatch()
    assert_array_equal(y, x @ w + 1)
    with pytest.raises(il.ArgumentError, match="was given 4"):
        program(x, w, x, x)
    with pytest.raises(il.DTypeError, match="input 'w' must be float32"):
        program(x, w.astype(float))
    with pytest.raises(il.ShapeError, match="input 'w' must have shape"):
        program(x, x)


def test_an_initializer_that_is_not_replaced_stays_a_constant():
    graph = "(float[n, 2] x{}) => (float[] y) <{}> {{ t = Add(w, w)  u = MatMul(t, t)  y = MatMul(x, u) }}"
    weights, x = "float[2, 2] w = {1, 2, 3, 4}", counting(3, 2)
    listed, fixed = (
        il.load(parse(graph.format(f", {weights}", ""))),
        il.load(parse(graph.format("", weights))),
    )
    listed(x, counting(2, 2))
    kernels_when_fed = listed.kernel_count
    assert_array_equal(listed(x), fixed(x))
    assert listed.kernel_count == fixed.kernel_count < kernels_when_fed


def test_an_optional_input_may_decide_a_shape():
    model = parse("(float[6] x, int64[2] shape = {2, 3}) => (float[] y) { y = Reshape(x, shape) }")
    program = il.load(model)
    for given in ({}, {"shape": np.int64([6, 1])}, {"shape": np.int64([3, -1])}):
        assert_matches_reference(model, program, {"x": counting(6), **given})


def test_a_shape_may_have_an_open_length():
    program = il.load(parse("(float[6] x, int64[rank] shape) => (float[] y) { y = Reshape(x, shape) }"))
    x = np.arange(6, dtype=np.float32)
    for shape in [(2, 3), (6,), (3, 1, 2)]:
        np.testing.assert_array_equal(program(x, np.int64(shape)), x.reshape(shape), strict=True)


def test_before_ir_version_4_no_initializer_can_be_replaced():
    program = il.load(with_defaults(ir=3))
    assert not program.optional_inputs
    with pytest.raises(il.ArgumentError, match="there is no input 'w'"):
        program.run({"x": counting(3, 2), "w": counting(2, 2)})


def test_a_checked_run_looks_at_a_fed_initializer():
    program = il.load(with_defaults(), check_numerics=True)
    with pytest.raises(il.NumericsError, match="'b'"):
        program.run({"x": counting(3, 2), "b": np.float32([np.nan])})


def test_check_takes_the_inputs_that_load_does(tmp_path):
    feeds = {"x": counting(3, 2), "b": np.float32(1e6)[None, None]}
    result = il.check(
        model := with_defaults(), iter([feeds, feeds]), dtype="float16", fix=tmp_path / "mixed.onnx"
    )
    assert (result.faults[0].trouble, result.faults[0].name) == ("overflow", "b")
    for each in (feeds, {"x": feeds["x"]}):
        assert_allclose(reference(str(result.fix.path), each)["y"], reference(model, each)["y"], rtol=1e-3)
    (output,) = il.check(parse(UNRANKED), {"x": counting(2, 1), "v": counting(1)}).outputs
    assert output.statistics.maximum == 1


def test_every_tensor_can_be_an_output():
    # ONNX's inference rejects a signal of rank 2, and knows no operator that ONNX Runtime adds.
    model = parse("""(float[1, t] x) => (int64[] y) <int64 step = {2}, int64 length = {4}> {
        found = NonZero(x)
        frames = STFT(x, step, "", length)
        norm = SimplifiedLayerNormalization(frames, frames)
        above = Greater(norm, frames)
        numbers = Cast<to = 6>(above)
        peaks = ArgMax(numbers)
        count = Size(found)
        y = Add(peaks, count) }""")
    types = {"frames": "float32", "norm": "float32", "above": "bool", "numbers": "int32", "peaks": "int64"}
    for name, dtype in {**types, "x": "float32", "step": "int64"}.items():
        program = il.load(model, outputs=["found", name])
        assert program.outputs[name].dtype == program(counting(1, 8))[1].dtype == dtype
    spectra = il.load(model, outputs=["found", "frames"])(counting(1, 8))[1]
    assert_allclose(spectra[0] @ [1, 1j], np.fft.rfft([range(at, at + 4) for at in (0, 2, 4)]), atol=1e-5)


def test_the_command_gives_an_unranked_input_any_shape(tmp_path, monkeypatch, capsys):
    onnx.save(parse(UNRANKED), path := str(tmp_path / "model.onnx"))
    monkeypatch.setattr("sys.argv", ["inloco", "profile", path, "--shape", "x=2x1x3", "--shape", "v=3"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "(2, 1, 3)" in capsys.readouterr().out
