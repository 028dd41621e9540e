"""`check`: statistics, causes and carriers, control flow and refusals."""

import json
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import inloco as il
from tests.helpers.check_models import BRANCH, LOOP, NORM, floats, rows
from tests.helpers.check_oracles import assert_describes, by_tensor, error_of, evaluated, exposed, faults
from tests.helpers.onnx_models import parse, reference
from tests.helpers.tflite_models import new_graph


def verdicts(result):
    return {each.name: each.verdict for each in result.nodes}


def test_statistics_cover_every_output_of_every_node_over_all_sets():
    model = parse("""(float[n, 6] x) => (float[n, 3] y, int64[2, m] where) <float[3] bias = {0, -1, 2}> {
        k = Constant<value_float = 3.0>()
        folded = Mul(k, bias)
        [halves] a, b = Split<axis = 1, num_outputs = 2>(x)
        c = Relu(a)
        where = NonZero(c)
        size = Shape(b)
        fill = ConstantOfShape(size)
        y = Sum(c, b, folded, fill)
        dead = Neg(x)
    }""")
    sets = [{"x": np.random.default_rng(n).integers(-9, 9, (n, 6)).astype(np.float32)} for n in (5, 0, 9000)]
    result = il.check(model, sets)
    assert [each.name for each in result.nodes] == [
        "folded",
        "halves",
        "halves",
        "c",
        "where",
        "size",
        "fill",
        "y",
        "dead",
    ]
    assert [each.name for each in result.constants] == ["bias", "k"]
    runs, records = [reference(exposed(model), each) for each in sets], by_tensor(result)
    for record in result.nodes[:-1]:
        assert_describes(record.statistics, [each[record.tensor] for each in runs], name=record.tensor)
    assert (records["dead"].verdict, records["dead"].statistics) == ("unobserved", None)
    assert records["folded"].headroom == pytest.approx(np.finfo(np.float32).max / 6)
    assert (result.input_sets, result.faults, records["size"].headroom) == (3, (), None)


def test_a_nan_or_inf_is_the_fault_of_the_node_that_makes_it():
    model = parse("""(float[4] x) => (float[4] y, float[4] z) <float[4] mask = {0, 0, 0, -inf}> {
        masked = Add(x, mask)
        z = Softmax(masked)
        root = Sqrt(x)
        passed = Neg(root)
        second = Log(passed)
        y = Tanh(second)
    }""")
    result = il.check(model, {"x": floats(-1, 0, 4, 9)})
    assert faults(result) == [("nan", "root"), ("nan", "second"), ("inf", "second")]
    assert "2 of its 4 values" in result.faults[1].message
    assert list(verdicts(result).values()) == ["clean", "clean", "cause", "carrier", "cause", "carrier"]
    assert faults(il.check(model, {"x": floats(0, np.nan, 0, 0)}))[0] == ("nan", "x")


def test_a_mask_times_zero_is_a_fault():
    model = parse("(float[2] x) => (float[2] y) <float mask = {-inf}> { y = Mul(x, mask) }")
    assert faults(il.check(model, {"x": floats(1, 1)})) == []
    result = il.check(model, [{"x": floats(1, each)} for each in (1, 0, 0)])
    assert faults(result) == [("nan", "y")] and result.faults[0].input_set == 1


def test_an_overflow_has_one_cause_and_its_carriers():
    result = il.check(parse(NORM, 13), rows(300), dtype="float16")
    assert faults(result) == [("overflow", "square"), ("tolerance", "y")]
    assert list(verdicts(result).values()) == ["cause", *["carrier"] * 4]
    assert [(each.trouble, each.name) for each in result.remarks] == [("underflow", "epsilon")]
    square = result.nodes[0]
    assert square.overflows == square.converted.inf == 24 and square.headroom < 1
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["nodes"][0]["error"] == "inf"
    assert il.check(parse(NORM, 13), rows(300), dtype="bfloat16").faults == ()
    assert il.check(parse(NORM, 13), rows(3), dtype="float16").faults == ()


def test_an_underflow_is_a_fault_only_where_it_does_harm():
    feeds = rows(3)
    feeds["x"][1] = 0
    result = il.check(parse(NORM, 13), feeds, dtype="float16")
    assert faults(result) == [("underflow", "epsilon"), ("tolerance", "y")]
    assert "'scale'" in result.faults[0].message
    assert ("underflow", "square") in faults(il.check(parse(NORM, 13), rows(1e-4), dtype="float16"))


def test_a_second_cause_shows_behind_the_first():
    model = parse("""(float[2] x) => (float[2] y) <float big = {1e6}, float small = {1e-3}> {
        a = Mul(x, big)
        b = Mul(a, small)
        c = Mul(b, b)
        y = Sqrt(c)
    }""")
    result = il.check(model, {"x": floats(0.5, 1)}, dtype="float16")
    assert faults(result) == [("overflow", "big"), ("overflow", "c"), ("tolerance", "y")]
    assert verdicts(result) == {"a": "carrier", "b": "carrier", "c": "cause", "y": "carrier"}


def test_cancellation_is_a_loss_with_the_error_of_a_converted_model():
    text = "(TYPE[n] x, TYPE[n] z) => (TYPE[n] y) { d = Sub(x, z) y = Abs(d) }"
    x = np.linspace(100, 120, 50, dtype=np.float32)
    feeds = {"x": x, "z": x + np.float32(0.1)}
    result = il.check(parse(text.replace("TYPE", "float")), feeds, dtype="float16")
    assert faults(result) == [("loss", "d"), ("tolerance", "y")]
    halves = {name: each.astype(np.float16) for name, each in feeds.items()}
    converted = evaluated(parse(text.replace("TYPE", "float16")), halves)["y"]
    assert result.outputs[0].error == pytest.approx(error_of(converted, feeds["z"] - x), rel=1e-5)
    assert result.outputs[0].largest_difference == np.abs(converted - (feeds["z"] - x)).max()
    lenient = il.check(parse(text.replace("TYPE", "float")), feeds, dtype="float16", tolerance=1)
    assert (lenient.faults, lenient.remarks[0].trouble) == ((), "loss")


def test_cast_targets_and_attribute_tensors_are_converted_but_scales_are_not():
    model = parse("""(int64[2] i, float[1, 1, 2] x) => (float[2] y, float[2] z, float[1, 1, 2001] w)
        <int64[1] size = {2}, float[3] scales = {1, 1, 1000.7}> {
        y = Cast<to = 1>(i)
        z = ConstantOfShape<value = float[1] {-1e9}>(size)
        w = Resize(x, , scales)
    }""")
    result = il.check(model, {"i": np.array([1, 70000]), "x": floats([[1, 2]])}, dtype="float16")
    assert faults(result) == [("overflow", "y"), ("overflow", "z"), ("tolerance", "y"), ("tolerance", "z")]
    assert by_tensor(result)["scales"].converted is None


def test_a_set_whose_output_is_all_but_zero_does_not_rule_the_error():
    model = parse("(float[2] x) => (float[2] y) { y = Sigmoid(x) }")
    quiet, loud = {"x": floats(-20, -21)}, {"x": floats(1, 2)}
    assert faults(il.check(model, quiet, dtype="float16")) == [("underflow", "y"), ("tolerance", "y")]
    assert faults(il.check(model, [quiet, loud], dtype="float16")) == []


def test_a_float16_model_is_judged_in_its_own_type():
    model = parse("(float16[2] x) => (float16[2] y) { s = Mul(x, x) y = Sqrt(s) }")
    for dtype in (None, "float16"):
        result = il.check(model, {"x": np.float16([2, 300])}, dtype=dtype)
        assert faults(result) == [("inf", "s")] and result.nodes[0].headroom == 65504 / 4


def test_nodes_in_a_loop_are_observed_in_every_iteration():
    model, x = parse(LOOP), floats(1, 2, 3, 4)
    result = il.check(model, [{"x": x, "n": np.array(n)} for n in (5, 0)], dtype="float16")
    grow = by_tensor(result)["new"]
    assert_describes(grow.statistics, [x * 10**n for n in range(1, 6)])
    assert (grow.scope, faults(result)[0]) == ("loop/body", ("overflow", "grow"))
    assert by_tensor(result)["y"].verdict == "carrier"
    assert_describes(result.outputs[1].statistics, [reference(model, {"x": x, "n": np.array(5)})["rows"]])


def test_a_scan_follows_its_axes_and_directions():
    model = parse("""(float[2] s, float[2, 3] x, float[2, 3] weights) => (float[2, 3] y) {
        last, sums = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1],
            body = body (float[2] old, float[2] each) => (float[2] new, float[2] row) {
            new = Add(old, each)
            row = Identity(new)
        }>
        y = Mul(sums, weights)
    }""")
    feeds = {"s": floats(1, 2), "x": floats([1, 2, 4], [8, 16, 32]), "weights": floats([1, 0, 0], [0, 3, 0])}
    result = il.check(model, feeds, dtype="float16")
    assert_describes(result.outputs[0].converted, [reference(model, feeds)["y"]])


def test_a_branch_not_taken_is_unobserved_and_its_constants_still_count():
    result = il.check(parse(BRANCH), {"x": floats(1, 2, 3, 4), "which": np.array(True)}, dtype="float16")
    assert verdicts(result) == {"choice": "clean", "a": "clean", "b": "unobserved"}
    assert faults(result) == [("overflow", "huge")] and result.faults[0].scope == "choice/else_branch"


def test_a_loop_that_would_never_end_in_float16_is_a_fault():
    model = parse("""(float x, bool start) => (float y) <float one = {1}, float end = {2060}> {
        y = Loop(, start, x) <body = body (int64 i, bool go, float old) => (bool again, float new) {
            new = Add(old, one)
            again = Less(new, end)
        }>
    }""")
    result = il.check(model, {"x": np.float32(2040), "start": np.array(True)}, dtype="float16")
    assert ("divergence", "y") in faults(result) and result.outputs[0].error == np.inf


def test_a_size_that_changes_in_float16_is_followed_to_the_outputs():
    model = parse("""(float[n] x) => (float y) {
        small = Mul(x, x)
        is_still_set = Cast<to = 9>(small)
        kept = Compress(x, is_still_set)
        y = ReduceSum<keepdims = 0>(kept)
    }""")
    result = il.check(model, {"x": floats(1, 1e-4, 2)}, dtype="float16")
    assert result.faults == () and ("divergence", "kept") in [(e.trouble, e.name) for e in result.remarks]
    assert result.outputs[0].converted.maximum == 3


def test_an_operator_with_a_function_body_is_one_node():
    header = "(float[2, 2, 3] x, float[2] s) => (float[2, 2, 3] y)"
    model = parse(header + "{ y = GroupNormalization<num_groups = 2>(x, s, s) }", 21)
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(2, 2, 3), "s": floats(1, 2)}
    (record,) = il.check(model, feeds).nodes
    assert_describes(record.statistics, [reference(model, feeds)["y"]], 1e-5)


def test_both_runs_share_their_random_draws():
    model = parse("(float[500] x) => (float[500] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    assert il.check(model, {"x": np.ones(500, np.float32)}, dtype="float16").outputs[0].error < 1e-3


def test_tensors_and_input_sets_are_let_go():
    chain = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(40))
    model, size, earlier, steps = parse(f"(float[n] t0) => (float[n] t40) {{ {chain} }}"), 1 << 18, [], []

    def sets():
        for _ in range(3):
            assert not any(each() is not None for each in earlier)
            feeds = {"t0": np.ones(size, np.float32)}
            earlier.append(weakref.ref(feeds["t0"]))
            yield feeds
            del feeds

    il.check(model, next(sets()))
    tracemalloc.start()
    il.check(model, sets(), progress=lambda *step: steps.append(step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 4 * size and steps == [("checking", n, None) for n in range(4)]


def test_an_error_names_its_own_node_among_like_ones():
    model = parse("""(float[2] x, float[n] z) => (float[2] y) { [first] a = Add(x, x) [second] b = Add(a, x)
        [third] y = Add(b, z) }""")
    with pytest.raises(il.ShapeError, match="'third'"):
        il.check(model, {"x": floats(1, 2), "z": floats(1, 2, 3)})


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        ([], {}, il.ArgumentError, "no input sets"),
        (3, {}, il.ArgumentError, "dict by name"),
        (np.ones((2, 8)), {}, il.ArgumentError, "dict by name"),
        ({}, {}, il.ArgumentError, "'x' is missing"),
        ({"x": np.ones((2, 8))}, {}, il.DTypeError, "must be float32"),
        ({"x": floats(1, 2)}, {}, il.ShapeError, "must have shape"),
        (rows(1), {"dtype": "int8"}, il.DTypeError, "float16 or bfloat16"),
        (rows(1), {"tolerance": float("nan")}, il.ArgumentError, "tolerance"),
        (rows(1), {"fix": "out.onnx"}, il.ArgumentError, "needs a dtype"),
        (rows(1), {"fix": 3, "dtype": "float16"}, il.ArgumentError, "must be a path"),
        (rows(1), {"signature": "serve"}, il.ArgumentError, "TFLite"),
    ],
)
def test_bad_arguments_are_refused(inputs, options, error, words):
    with pytest.raises(error, match=words):
        il.check(parse(NORM, 13), inputs, **options)


def test_importing_inloco_does_not_import_the_check():
    code = "import sys, inloco; assert not {'inloco._check', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tflite_model_is_followed_into_its_loop(tmp_path):
    graph = new_graph()
    test, body = graph.another(), graph.another()
    left, _ = test.input("int32"), test.input(shape=(2,))
    test.gives(test.add("GREATER", [left, np.array(0, np.int32)], "bool"))
    left, x = body.input("int32"), body.input(shape=(2,))
    square = body.add("MUL", [x, x], body.tensor(shape=(2,), name="square"), "Mul")
    body.gives(body.add("SUB", [left, np.array(1, np.int32)], "int32", "Sub"), square)
    results = [graph.tensor("int32"), graph.tensor(shape=(2,), name="y")]
    operands = [graph.input("int32", name="n"), graph.input(shape=(2,), name="x")]
    graph.add(
        "WHILE", operands, results, "While", condSubgraphIndex=test.number, bodySubgraphIndex=body.number
    )
    graph.gives(results[1])
    feeds = {"n": np.array(4, np.int32), "x": floats(1, 3)}
    result = il.check(graph.serialised(), feeds, dtype="float16")
    assert faults(result) == [("overflow", "square"), ("tolerance", "y")]
    assert_describes(by_tensor(result)["square"].statistics, [floats(1, 3) ** n for n in (2, 4, 8, 16)])
    assert [each.statistics.count for each in result.nodes if each.operator == "GREATER"] == [5]
    with pytest.raises(il.UnsupportedError, match="only an ONNX model"):
        il.check(graph.serialised(), feeds, dtype="float16", fix=tmp_path / "out.onnx")
