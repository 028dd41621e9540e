"""Sequences and optionals, against ONNX Runtime. The loops are as PyTorch's exporter writes them."""

import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import inloco as il
from inloco import onnx_backend
from inloco.onnxruntime import InferenceSession
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import parse, reference
from tests.helpers.random_sequences import random_inputs, random_model

SEEDS = seeds(6)
CONSTANTS = """<bool true = {1}, int64 zero = {0}, int64 one = {1}, int64 back = {-1}, int64[1] first = {0},
    float half = {0.5}>"""
OPTIONAL = """(float[n] x, optional(float[n]) y, seq(float[?]) zs)
    => (seq(float[?]) a, optional(float[n]) b) {
    has = OptionalHasElement(y)
    t = If(has) <then_branch = g () => (float[n] p) { e = OptionalGetElement(y)  p = Div(x, e) },
        else_branch = g () => (float[n] q) { q = Identity(x) }>
    a = SequenceInsert(zs, t)
    b = Identity(y) }"""


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 3), np.float32)


def assert_same(result, expected):
    if isinstance(expected, list):
        assert type(result) is list
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert result is None
    else:
        assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


def assert_matches(model, program, feeds):
    assert_same(list(program.run(feeds).values()), list(reference(model, feeds).values()))


def looping(body, start="SequenceEmpty()", end="ConcatFromSequence<axis=0, new_axis=1>(built)"):
    """The `body` makes `new` of the sequence `old` and `row`, one of those of `x`."""
    return parse(f"""(float[n,3] x) => (float[?,?] y) {CONSTANTS} {{
        last = Constant<value = int64 {{-1}}>()
        unbound = SplitToSequence<axis=0, keepdims=0>(x, one)
        count = SequenceLength(unbound)
        top = SequenceAt(unbound, zero)
        start = {start}
        built = Loop(count, true, start) <body = g (int64 i, bool c, seq(float[]) old) => (bool d, new) {{
            d = Identity(true)  row = SequenceAt(unbound, i)  {body} }}>
        y = {end} }}""")


NATIVE = {
    "append": looping("t = Tanh(row)  new = SequenceInsert(old, t)"),
    "append to the last": looping(
        """end = Constant<value_int = -1>()
        f = SequenceAt(old, last)  g = SequenceAt(old, back)  h = SequenceAt(old, end)
        t = Mean(f, g, h, row)  new = SequenceInsert(old, t)""",
        "SequenceConstruct(top)",
    ),
    "nested": looping(
        """new = Loop(count, true, old) <body = g (int64 j, bool e, seq(float[]) s) => (bool f, u) {
            f = Identity(e)  other = SequenceAt(unbound, j)  t = Mul(row, other)
            u = SequenceInsert(s, t) }>"""
    ),
    "replace an element": looping(
        """h = SequenceAt(old, zero)  t = Add(h, row)
        rest = SequenceErase(old, zero)  new = SequenceInsert(rest, t)""",
        "SequenceConstruct(top, top)",
    ),
}
DRIVEN = {
    "filter": looping(
        """s = ReduceSum<keepdims=0>(row)  keep = Less(s, half)
        new = If(keep) <then_branch = g () => (p) { p = SequenceInsert(old, row) },
            else_branch = g () => (q) { q = Identity(old) }>""",
        "SequenceConstruct(top)",
    ),
    "ragged": looping(
        "stop = Unsqueeze(i, first)  t = Slice(x, first, stop)  new = SequenceInsert(old, t)",
        end="ConcatFromSequence<axis=0>(built)",
    ),
    "prepend": looping("new = SequenceInsert(old, row, zero)"),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_random_programs(seed):
    model = random_model(seed)
    program = il.load(model)
    for draw in range(2):
        assert_matches(model, program, random_inputs(model, 2 * seed + draw))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_random_splits_and_concatenations(seed):
    generator = np.random.default_rng(seed)
    axis, other, keepdims, new_axis = *generator.integers(-2, 2, 2), *generator.integers(2, size=2)
    kind = ["none", "size", "lengths"][seed % 3]
    split = "" if kind == "none" else ", split"
    model = parse(f"""(float[?,?,?] x, int64{"[?]" * (kind == "lengths")} split) => (float[] y, int64 n) {{
        s = SplitToSequence<axis={axis}, keepdims={keepdims if kind == "none" else 1}>(x{split})
        n = SequenceLength(s)
        y = ConcatFromSequence<axis={other}, new_axis={new_axis}>(s) }}""")
    program = il.load(model)
    for count in (3, 12, 70):
        lengths, shape = generator.integers(1, generator.choice([2, 4]), count), generator.integers(1, 4, 3)
        shape[axis] = lengths.sum()
        feeds = {
            "x": generator.standard_normal(shape, np.float32),
            "split": lengths if kind == "lengths" else np.array(generator.choice([1, 2, 3, 500])),
        }
        try:
            expected = reference(model, feeds)
        except Fail:
            with pytest.raises(il.ShapeError, match="differ"):
                program.run(feeds)
        else:
            assert_same(list(program.run(feeds).values()), list(expected.values()))


@pytest.mark.parametrize("name", [*NATIVE, *DRIVEN])
def test_a_new_length_traces_nothing(name):
    model = (NATIVE | DRIVEN)[name]
    program = il.load(model)
    assert_matches(model, program, {"x": rows(9)})
    before = il.stats()["traces"]
    assert_matches(model, program, {"x": rows(40)})
    assert il.stats()["traces"] == before
    assert ("segment" in program.explain()) == (name in DRIVEN)


def test_a_new_number_of_images_traces_nothing():
    model = parse("""(seq(float[?,?]) xs) => (seq(float[?,?]) ys) {
        ys = SequenceMap<body = g (float[?,?] a) => (float[?,?] b) { b = Transpose(a) }>(xs) }""")
    program, images = il.load(model), [rows(9, at)[at % 7 :, at % 2 :] for at in range(100)]
    assert_matches(model, program, {"xs": images[:30]})
    before = il.stats()["traces"]
    assert_matches(model, program, {"xs": images})
    assert il.stats()["traces"] == before


def test_a_list_is_concatenated_once_its_odd_tensor_is_erased():
    model = parse("""(seq(float[?,?]) xs) => (float[?,?] y) {
        rest = SequenceErase(xs)  y = ConcatFromSequence<axis=0>(rest) }""")
    program, xs = il.load(model), [*map(rows, range(4)), rows(5).T]
    assert_matches(model, program, {"xs": xs})
    with pytest.raises(il.ShapeError, match="differ along several axes"):
        program(xs[::-1])


def test_a_position_that_a_call_can_replace_is_no_constant():
    model = looping(
        "h = SequenceAt(old, back)  t = Add(h, row)  new = SequenceInsert(old, t)", "Identity(unbound)"
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("back", onnx.TensorProto.INT64, ()))
    assert_matches(model, il.load(model), {"x": rows(3), "back": np.array(-3)})


def test_a_loop_without_iterations_needs_no_element_of_an_optional():
    model = parse("""(optional(float[2]) x, int64 n) => (float[?,2] y) {
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float[2] e) {
            d = Identity(c)  e = OptionalGetElement(x) }> }""")
    assert_same(il.load(model)(None, 0), np.zeros((0, 2), np.float32))


def test_a_list_of_another_type_than_declared_is_refused():
    program = il.load(parse("(float[2] x) => (seq(int64[2]) y) { y = SequenceConstruct(x) }"))
    with pytest.raises(il.ModelError, match="output 'y' is not what the model declares"):
        program(np.float32([1, 2]))


def test_a_native_loop_runs_inside_jit():
    program = il.load(NATIVE["append"])
    assert_allclose(il.jit(lambda x: program(x * 2))(rows(5)), np.tanh(rows(5) * 2), rtol=1e-5)


def test_a_fixed_sequence_fuses():
    program = il.load(
        parse("""(float[n,3] x) => (float[?,3] y) {
            t = Neg(x)  a = SequenceConstruct(x, t)
            b = SequenceMap<body = g (p) => (q) { q = Exp(p) }>(a)
            y = ConcatFromSequence<axis=0>(b) }""")
    )
    assert_allclose(program(rows(4)), np.exp(np.concatenate([rows(4), -rows(4)])), rtol=1e-5)
    assert program.kernel_count == 1


def test_a_function_gives_a_sequence_in_an_opset_whose_identity_takes_none():
    pair = '<domain: "local", opset_import: ["": 11]> Pair(a) => (b) { b = SequenceConstruct(a, a) }'
    model = parse("(float[n,3] x) => (seq(float[n,3]) y) { y = local.Pair(x) }", 11, pair)
    assert_same(il.load(model)(rows(2)), [rows(2)] * 2)


@pytest.mark.parametrize(
    ("body", "operator", "name"),
    [
        ("t = Log(row)  new = SequenceInsert(old, t)", "Log", "t"),
        ("t = Sqrt(row)  new = SequenceInsert(old, t, zero)", "Sqrt", "t"),
        ("new = SequenceInsert(old, row)", "Sqrt", "y"),
    ],
)
def test_a_checked_run_blames_the_cause(body, operator, name):
    end = "ConcatFromSequence<axis=0, new_axis=1>(built)"
    model = looping(body, end=end if name != "y" else f"Sqrt(z)  z = {end}")
    program, x = il.load(model, check_numerics=True), abs(rows(5)) + 1
    assert np.isfinite(program(x)).all()
    x[3, 1] = -1
    with pytest.raises(il.NumericsError, match=f"{operator} at node '{name}'"):
        program(x)
    x[3, 1] = np.nan
    with pytest.raises(il.NumericsError, match="input 'x'"):
        program(x)


def test_lists_and_none_go_in_and_out(tmp_path):
    onnx.save(model := parse(OPTIONAL), path := tmp_path / "model.onnx")
    x, ragged = np.float32([1, 2]), [np.arange(size, dtype="f") for size in range(12)]
    first = il.load(path)
    for program in (first, il.load(path), pickle.loads(pickle.dumps(first))):
        assert repr(program.inputs["zs"]) == "sequence(TensorDesc(('zs[0]',), 'float32'))"
        assert pickle.loads(pickle.dumps(program.outputs["b"])) == program.outputs["b"]
        assert_matches(model, program, {"x": x, "y": x + 1, "zs": ragged[:2]})
        assert_matches(model, program, {"x": x, "zs": ragged})
        assert_same(list(program(x, None, [])), [[x], None])
    before = il.stats()["traces"]
    assert_same(first(x, None, ragged * 3)[0], [*ragged * 3, x])
    assert il.stats()["traces"] == before


def test_a_list_comes_from_the_cache_without_a_trace(tmp_path):
    onnx.save(
        parse("(float[n,3] x) => (seq(float[3]) y) { y = SplitToSequence<keepdims=0>(x) }"),
        path := tmp_path / "m",
    )
    il.load(path).prepare({"x": (range(1, 9), 3)})
    before = il.stats()["traces"]
    assert_same(il.load(path)(rows(4)), list(rows(4)))
    assert il.stats()["traces"] == before


def test_a_checked_run_names_an_element_unless_the_input_is_exempt():
    x, zs = np.float32([1, 2]), [np.float32([1]), np.float32([np.nan])]
    with pytest.raises(il.NumericsError, match=r"input 'zs\[1\]'"):
        il.load(parse(OPTIONAL), check_numerics=True)(x, None, zs)
    assert_same(il.load(parse(OPTIONAL), check_numerics=True, unchecked=["zs"])(x, None, zs)[0], [*zs, x])


def test_the_backend_runs_a_node_on_lists():
    node = onnx.helper.make_node("SequenceErase", ["xs"], ["ys"])
    assert_same(onnx_backend.run_node(node, [[rows(1), rows(2)]])[0], [rows(1)])
    assert_array_equal(
        onnx_backend.run_node(onnx.helper.make_node("OptionalHasElement", ["x"], ["y"]), [None]), [False]
    )


def test_a_session_takes_and_gives_lists_and_none():
    model, feeds = parse(OPTIONAL), {"x": np.float32([1, 2]), "zs": [np.float32([3])]}
    session = InferenceSession(model.SerializeToString())
    assert_same(session.run(None, feeds), list(reference(model, feeds).values()))


def test_what_takes_only_arrays_says_so():
    array = pytest.importorskip("dask.array")
    program, x = il.load(parse(OPTIONAL)), np.float32([1, 2])
    for attempt in (
        lambda: program.bind(x, x, [x], out=x),
        lambda: program(x, x, [x], out=x),
        lambda: program(array.ones(2, dtype="f"), x, []),
        lambda: program(x, x, [array.ones(2, dtype="f")]),
        lambda: il.jit(lambda x: program(x, None, [x]))(x),
        program.prepare,
        lambda: il.check(parse(OPTIONAL), {"x": x}),
        lambda: il.check(NATIVE["append"], {"x": rows(2)}),
    ):
        with pytest.raises(il.UnsupportedError, match="optional"):
            attempt()
    with pytest.raises(il.ArgumentError, match="input 'zs' is a sequence, and needs a list"):
        program(x, x, x)
    with pytest.raises(il.DTypeError, match="element 1 of input 'zs' must be float32, not float64"):
        program(x, x, [x, np.ones(2)])
    with pytest.raises(il.ArgumentError, match="it takes 3 inputs"):
        program(x, x)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("e = SequenceEmpty()  y = SequenceAt(e, zero)", "SequenceAt.*index 0"),
        ("e = SequenceEmpty()  y = ConcatFromSequence<axis=0>(e)", "empty sequence"),
        ("t = SequenceInsert(s, one)  y = SequenceAt(t, zero)", "float32 cannot hold a tensor of int64"),
        ("t = SplitToSequence(x, zero)  y = SequenceAt(t, zero)", "must be positive"),
        ("t = SplitToSequence(x, first)  y = SequenceAt(t, zero)", "is not 1 parts of 0"),
        ("e = Optional<type = float[2]>()  y = OptionalGetElement(e)", "has no element"),
        ("e = Optional<type = float[2]>()  y = Clip(x, e)", "min cannot be an empty optional"),
        ("y = Relu(s)", "cannot be a sequence"),
        ("y = SequenceAt(x, zero)", "cannot be float32"),
        ("y = Identity(s)", "must be a tensor"),
        (
            "t0 = Identity(s) "
            + " ".join(f"t{n + 1} = SequenceInsert(t{n}, x)" for n in range(1024))
            + " y = SequenceAt(t1024, zero)",
            "more than 1024 tensors",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_model_is_refused(nodes, message):
    with pytest.raises(il.InlocoError, match=message):
        il.load(parse(f"(float[2] x) => (float[2] y) {CONSTANTS} {{ s = SequenceConstruct(x)  {nodes} }}"))
