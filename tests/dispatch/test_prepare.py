"""`prepare`, after which no call within its ranges builds anything."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest

import inloco as il
from benchmarks.published.decoder import Decoder
from inloco._dispatch import dispatcher
from tests.helpers.onnx_models import assert_matches_reference, building_nothing, parse
from tests.helpers.tflite_models import new_graph


def numbers(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_decoder_runs_any_shape_in_its_ranges_with_the_same_bits_however_it_started(tmp_path):
    decoder, random = Decoder(layers=1), np.random.default_rng(0)
    onnx.save(model := decoder.model(), path := tmp_path / "decoder.onnx")
    batch = range(1, 5)
    shapes = {"input_ids": (batch, range(1, 33)), "past_key0": (batch, 2, range(90), 16)}
    sizes = [
        *itertools.product((1, 4), (1, 2, 32), (0, 1, 89)),
        *random.integers((1, 1, 0), (5, 33, 90), (40, 3)),
    ]
    calls = [decoder.feeds(*each) for each in sizes]
    prepared = il.load(path).prepare(shapes)
    with building_nothing():
        warm = il.load(path).prepare(shapes)
        results = [[each.run(feeds) for feeds in calls] for each in (prepared, warm)]
        for feeds in calls[::4]:
            assert_matches_reference(model, warm, feeds)
    cold, reordered = il.load(model), il.load(model)
    results.append([cold.run(feeds) for feeds in calls])
    results.append([reordered.run(feeds) for feeds in calls[::-1]][::-1])
    bits = [[array.tobytes() for each in result for array in each.values()] for result in results]
    assert bits == bits[:1] * 4


def branching(x):
    """It has variants for regions that a sample would miss."""
    rows, columns = x.shape
    if rows == 777 and columns == 2 * rows + 5:
        return x + 1
    if rows % 7 == 3:
        return x + 2
    if rows > 900:
        raise il.ShapeError("too many rows")
    return x + (3 if columns < 3 else 4)


@pytest.mark.parametrize(
    "shapes", [None, {"x": (range(1000), range(1, 2000))}, {"x": (range(900), range(3))}]
)
def test_every_branch_on_sizes_is_found(shapes):
    program = il.jit(branching).compile(il.TensorDesc(("rows", "columns"), "float32")).prepare(shapes)
    with building_nothing():
        for shape in [(777, 1559), (777, 1558), (10, 5), (997, 1), (1, 1), (899, 2), (0, 2), (5, 0)]:
            if all(
                size in each
                for size, each in zip(shape, (shapes or {"x": [range(1, 9999)] * 2})["x"], strict=True)
            ):
                np.testing.assert_array_equal(program(x := numbers(*shape)), branching(x))


@pytest.mark.parametrize("is_declared", [False, True])
def test_new_shapes_take_the_short_way_to_the_same_bits(is_declared):
    def function(x, y):
        return il.softmax(x[::2] + y, -1), branching(x).sum(0)

    def made():
        shapes = il.TensorDesc(("rows", "columns"), "float32"), il.TensorDesc(("columns",), "float32")
        return il.jit(function).compile(*shapes) if is_declared else il.jit(function)

    shapes = np.random.default_rng(0).integers((0, 1), (30, 40), (80, 2)).tolist()
    calls = [(numbers(rows, columns), numbers(columns)) for rows, columns in shapes]
    short, long = made(), made()
    with mock.patch.object(dispatcher, "prepare", wraps=dispatcher.prepare) as prepare:
        results = [short(*each) for each in calls]
    assert prepare.call_count < len(calls) / 3
    with mock.patch.object(dispatcher.Pattern, "suits", return_value=False):
        for arguments, result in zip(calls[::-1], results[::-1], strict=True):
            for ours, expected in zip(result, long(*arguments), strict=True):
                np.testing.assert_array_equal(ours, expected, strict=True)
    with pytest.raises(il.ShapeError):
        short(numbers(8, 20), numbers(21))


def test_strided_inputs_of_a_model_compile_nothing_and_give_the_bits_of_packed_ones():
    model = parse("(float[N,M] x) => (float[N,M] y) { y = Softmax(x) }")
    program, whole = il.load(model).prepare({"x": (range(1, 50), range(1, 50))}), numbers(40, 40)
    with building_nothing():
        for x in (whole.T, whole[::2, ::-3], whole[3:9, 5:], np.broadcast_to(whole[0], (7, 40))):
            np.testing.assert_array_equal(program(x), program(x.copy()))
        binding = program.bind(whole[:, ::2], out=(out := np.empty((40, 20), "f4")))
        whole += whole
        binding.dispatch()
        np.testing.assert_array_equal(out, program(whole[:, ::2].copy()))
        expected = program(whole.T)
        np.testing.assert_array_equal(program(whole.T, out=whole), expected)


def test_single_values_that_steer_a_model_are_covered():
    model = parse(
        """(float[N] x, int64 rate, bool flag) => (float[N] y) {
            usual = Constant<value_int=16000>() is_usual = Equal(rate, usual)
            a = If(is_usual) <then_branch = t () => (float[?] r) { r = Concat<axis=0>(x, x) },
                              else_branch = e () => (float[?] r) { r = Neg(x) }>
            y = If(flag) <then_branch = t () => (float[?] s) { s = Concat<axis=0>(a, x) },
                          else_branch = e () => (float[?] s) { s = Abs(a) }>
        }"""
    )
    program = il.load(model).prepare({"x": (range(1, 9),)})
    with building_nothing():
        for rate, flag in itertools.product((16000, 8000, 0, -5), (False, True)):
            feeds = {"x": numbers(3), "rate": np.array(rate), "flag": np.array(flag)}
            assert_matches_reference(model, program, feeds)


def test_a_tflite_model_is_prepared_for_resized_inputs():
    graph = new_graph()
    graph.gives(graph.add("NEG", [graph.input(shape=(2, 3), name="x")]))
    program = il.load(graph.serialised()).prepare({"x": (range(1, 5), range(2, 5))})
    with building_nothing():
        for shape in itertools.product(range(1, 5), range(2, 5)):
            np.testing.assert_array_equal(program(x := numbers(*shape)), -x)


def test_variables_numbers_and_optional_inputs_are_prepared():
    total = il.Variable(np.float32(0))

    def add(x, scale):
        total[...] += x.sum() * scale

    program = il.jit(add).compile(il.TensorDesc(("n",), "float32"), 2).prepare({"x": (range(9),)})
    model = parse("(float[N] x, float[N] b) => (float[N] y) <float[1] b = {1}> { y = Add(x, b) }")
    loaded = il.load(model).prepare({"x": (range(1, 9),), "b": (range(1, 9),)})
    with building_nothing():
        for size in (0, 1, 5):
            program(np.ones(size, "f4"), 3)
        assert_matches_reference(model, loaded, {"x": numbers(4), "b": numbers(4)})
    assert float(total) == 18


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            "(float[N] x) => (int64[?] y) { a = NonZero(x) y = Squeeze(a) }",
            "follows Squeeze.*comes from data",
        ),
        ("(float[N] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }", "input 's', whose values"),
        ("(float[N,2] x, int64 a) => (float[N,2] y) { y = CumSum(x, a) }", "value of input 'a'"),
    ],
)
def test_what_cannot_be_covered_is_named(graph, message):
    with pytest.raises(il.UnsupportedError, match=message):
        il.load(parse(graph)).prepare()


def test_a_number_that_python_needs_is_named():
    program = il.jit(lambda x: x + 1 if len(x) ** 0.3 > 4.5 else x - 1).compile(
        il.TensorDesc(("n",), "float32")
    )
    with pytest.raises(il.UnsupportedError, match="cannot cover"):
        program.prepare({"x": (range(1, 500),)})


def test_a_size_that_is_always_specialised_is_named_early():
    program = il.jit(lambda x: x * len(range(len(x)))).compile(il.TensorDesc(("n",), "float32"))
    before = il.stats()["traces"]
    with pytest.raises(il.UnsupportedError, match=r"x.shape\[0\], as each needs a variant"):
        program.prepare({"x": (range(1, 500),)})
    assert il.stats()["traces"] - before < 10


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(1, 3)], il.ArgumentError, "dict by name"),
        ({"z": (1, 3)}, il.ArgumentError, "no input 'z'"),
        ({"x": 3}, il.ArgumentError, "tuple of ints and ranges"),
        *(
            ({"x": (bad, 3)}, il.ArgumentError, "is no size")
            for bad in (-1, range(0), 1.5, "N", range(2**70))
        ),
        ({"x": (2,)}, il.ShapeError, r"must have shape \('N', 3\)"),
        ({"x": (2, range(3, 5))}, il.ShapeError, r"must have shape \('N', 3\)"),
        ({"x": (range(5, 9), 3), "b": (range(2, 4), 3)}, il.ShapeError, "Add"),
    ],
)
def test_bad_shapes_are_refused(shapes, error, message):
    program = il.load(parse("(float[N,3] x, float[M,3] b) => (float[N,3] y) { y = Add(x, b) }"))
    with pytest.raises(error, match=message):
        program.prepare(shapes)


def assert_is_prepared(model, shapes, calls):
    program = il.load(model).prepare(shapes)
    with building_nothing():
        for call in calls:
            feeds = {name: numbers(*shape) for name, shape in zip(program.inputs, call, strict=True)}
            assert_matches_reference(model, program, feeds)


def test_sizes_that_broadcast_are_covered_where_they_are_given():
    model = parse("(float[N] x, float[M] b) => (float[?] y) { y = Add(x, b) }")
    calls = [((n,), (m,)) for n in range(1, 9) for m in range(1, 30) if n == m or 1 in (n, m)]
    assert_is_prepared(model, {"x": (range(1, 9),), "b": (range(1, 30),)}, calls)
    before = il.stats()["plans"]
    assert_is_prepared(model, {"x": (range(1, 9),)}, [((n,), (n,)) for n in range(1, 9)])
    assert il.stats()["plans"] == before + 1


@pytest.mark.parametrize("sizes", [range(100, 200), range(150, 151)])
def test_a_size_that_is_left_open_follows_however_large_it_is(sizes):
    model = parse("""(float[N,K] x, float[M] b) => (float[?] y) {
        shape = Constant<value_ints=[-1]>() flat = Reshape(x, shape) y = Add(flat, b)
    }""")
    assert_is_prepared(model, {"x": (sizes, sizes)}, [((150, 150), (22500,))])


def test_many_inputs_follow_from_one():
    names = [f"x{number}" for number in range(24)]
    inputs = ", ".join(f"float[?,?] {name}" for name in names)
    model = parse(f"({inputs}) => (float[?,?] y) {{ y = Concat<axis=0>({', '.join(names)}) }}")
    assert_is_prepared(model, {"x0": (range(1, 99), range(1, 99))}, [[(n + 1, 7) for n in range(24)]])


def test_more_variants_than_a_program_keeps_are_refused(monkeypatch):
    monkeypatch.setattr("inloco._dispatch.variants.VARIANT_LIMIT", 3)
    program = il.jit(lambda x: x * len(range(len(x)))).compile(il.TensorDesc(("n",), "float32"))
    with pytest.raises(il.UnsupportedError, match="more variants than"):
        program.prepare({"x": (range(1, 5),)})


def test_ranges_whose_middle_is_too_large_for_memory_are_not_passed_over():
    model = parse("""(float[N] x, int64[1] count) => (float[?] y) {
        start = Constant<value_ints=[0]>() some = Slice(x, start, count) size = Shape(x) y = Tile(some, size)
    }""")
    with pytest.raises(il.ShapeError, match="not enough memory for a result"):
        il.load(model).prepare({"x": (range(10**10),)})


def test_preparing_a_model_again_in_another_process_reads_no_model(tmp_path):
    model = parse("""(float[N] x, float[M] b, bool flag) => (float[?] y) {
        y = If(flag) <then_branch = t () => (float[?] s) { s = Concat<axis=0>(b, x) },
                      else_branch = e () => (float[?] s) { s = Add(b, x) }>
    }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    il.load(path).prepare({"x": (range(1, 9),)})
    with mock.patch("inloco._load._reopened", side_effect=AssertionError):
        il.load(path).prepare({"x": (range(1, 9),)})


def test_a_binding_of_a_strided_input_allocates_nothing():
    program = il.load(parse("(float[N,M] x) => (float[N,M] y) { y = Neg(x) }"))
    binding = program.bind(x := numbers(300, 200).T, out=(out := np.empty((200, 300), "f4")))
    tracemalloc.start()
    try:
        binding.dispatch()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(out, -x)


def test_guards_on_numbers_beyond_64_bits_are_followed():
    def function(x):
        return x[len(x) // 2 : 2**70] + (1 if len(x) * 2**62 > 25 * 2**62 else 2)

    program = il.jit(function).compile(il.TensorDesc(("n",), "float32")).prepare({"x": (range(40),)})
    with building_nothing():
        for size in range(40):
            np.testing.assert_array_equal(program(x := numbers(size)), function(x))


def test_a_program_with_strides_is_prepared():
    program = il.jit(lambda x: x + 1).compile(il.TensorDesc((3, 4), "float32", (11, 2))).prepare()
    with building_nothing():
        np.testing.assert_array_equal(program(x := numbers(33)), x.reshape(3, 11)[:, :8:2] + 1)
