"""If, Loop and Scan, against ONNX Runtime."""

import _thread
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import pytest

import inloco as il
from tests.helpers.arrays import floats
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse, reference


def check(text, *feeds, functions="", **options):
    model = parse(text, 18, functions)
    program = il.load(model, **options)
    for each in feeds:
        assert_matches_reference(model, program, {name: np.asarray(value) for name, value in each.items()})
    return program


BY_RATE = """(float[N,4] x, int64 rate) => (float[?,?] y) <int64 high = {16}, float two = {2}> {
    a = Neg(x)
    c = Equal(rate, high)
    b = If(c) <
        then_branch = g () => (float[?,?] t) <float w = {3}> { t = Mul(a, w) },
        else_branch = g () => (float[?,?] t) <float w = {5}> { u = Add(x, w) t = Mul(u, two) }>
    y = Relu(b)
}"""


def test_a_branch_on_a_small_input_stays_one_kernel():
    x = floats(3, 4)
    program = check(BY_RATE, {"x": x, "rate": 16}, {"x": x, "rate": 8})
    before = il.stats()["traces"]
    for rate in (16, 9, 10, 11, 12, 13, 16):
        assert_matches_reference(parse(BY_RATE), program, {"x": floats(5, 4), "rate": np.array(rate)})
    assert (program.kernel_count, il.stats()["traces"]) == (1, before)
    np.testing.assert_array_equal(il.jit(lambda x, r: program(x, r))(x, np.array(8)), program(x, 8))


def test_a_binding_notices_a_new_branch():
    x, rate, y = floats(3, 4), np.array(16), np.empty((3, 4), np.float32)
    binding = il.load(parse(BY_RATE)).bind(x, rate, out=y)
    binding.dispatch()
    np.testing.assert_array_equal(y, np.maximum(-3 * x, 0))
    rate[()] = 8
    with pytest.raises(il.ArgumentError, match="bind again"):
        binding.dispatch()


def test_an_invalid_branch_fails_only_when_taken():
    text = """(float[N] x) => (float[?] y) <int64 limit = {4}> {
        n = Size(x)
        c = Less(n, limit)
        y = If(c) <
            then_branch = g () => (float[?] t) { t = Neg(x) },
            else_branch = g () => (float[?] t) { [bad] t = Softmax<axis=5>(x) }>
    }"""
    program = il.load(parse(text))
    assert program(np.float32([1, 2])).tolist() == [-1, -2]
    with pytest.raises(il.ModelError, match="Softmax at node 'bad'"):
        program(floats(9))


ON_DATA = """(float[N] x) => (float[?] y, float[?] z) <float zero = {0}> {
    a = Tanh(x)
    s = ReduceSum<keepdims=0>(a)
    c = Greater(s, zero)
    b = If(c) <
        then_branch = g () => (float[?] t) {
            m = ReduceMin<keepdims=0>(x)
            d = Greater(m, zero)
            t = If(d) <
                then_branch = g () => (float[?] v) { v = Concat<axis=0>(a, x) },
                else_branch = g () => (float[?] v) { [root] v = Sqrt(a) }>
        },
        else_branch = g () => (float[?] t) { t = Identity(x) }>
    y = Add(b, s)
    z = Neg(a)
}"""


def test_branches_on_data_nest_and_may_differ_in_shape():
    program = check(ON_DATA, *({"x": np.float32(x)} for x in ([1, 2], [-1, -2, 0], [3, 0, 2], [4], [])))
    program(np.float32([1, 2]))
    assert "3 segments" in program.explain()
    with pytest.raises(il.UnsupportedError, match=r"If at node 'b'.*depends on data"):
        il.jit(lambda x: program(x))(floats(100))


def test_a_checked_run_names_the_node_in_a_branch():
    x = np.float32([3, -1, 2])
    with pytest.raises(il.NumericsError) as caught:
        il.load(parse(ON_DATA), check_numerics=True)(x)
    assert (caught.value.origin, caught.value.index) == ("root", (1,))
    for name in ("root", "b"):
        assert np.isnan(il.load(parse(ON_DATA), check_numerics=True, unchecked=[name])(x)[0][1])


def test_a_branch_may_give_an_outer_tensor_and_shadow_a_name():
    text = """(float[2] x, bool c) => (float[2] y) {
        a = Neg(x)
        b = If(c) <
            then_branch = g () => (float[2] a) {},
            else_branch = g () => (float[2] a) { a = Abs(x) }>
        y = Add(a, b)
    }"""
    program, x = il.load(parse(text)), np.float32([1, -2])
    assert [program(x, c).tolist() for c in (True, False)] == [[-2, 4], [0, 4]]


def loop(body, count="n", state="float[?,?]", row="float[?,?]"):
    """A Loop over one state, `s` to `t`, with one scan output, `r`. The body also sets the condition `d`."""
    return f"""(float[A,3] x, int64 n, bool go) => ({state} y, float[?,?,?] rows)
        <float[3,3] w = {{0.5,0,0.1,0,0.5,0.2,-0.3,0,0.5}}, int64 three = {{3}}, int64[1] o = {{0}},
         int64[1] one = {{1}}, float limit = {{40}}> {{
        e = Abs(x)
        y, rows = Loop({count}, go, x) <
            body = g (int64 i, bool c, {state} s) => (bool d, {state} t, {row} r) {{ {body} }}>
    }}"""


STEADY = "d = Identity(c) p = MatMul(s, w) f = Cast<to=1>(i) q = Add(p, e) t = Tanh(q) r = Add(t, f)"
GROWING = "d = Identity(c) h = Slice(s, o, one) g = Add(h, limit) t = Concat<axis=0>(g, s) r = Neg(h)"
WHILE = "t = Add(s, e) m = ReduceMax<keepdims=0>(t) d = Less(m, limit) r = Neg(t)"
SLICING = """d = Identity(c) k = Mod(i, three) a = Unsqueeze(k, o) b = Add(a, one) r = Slice(w, a, b)
    t = Add(s, r)"""
BRANCHING = """d = Identity(c) m = ReduceMax<keepdims=0>(s) big = Greater(m, limit) r = Identity(s)
    t = If(big) <then_branch = g () => (float[?,?] v) { v = MatMul(s, w) },
                 else_branch = g () => (float[?,?] v) { u = Add(s, e) v = Add(u, u) }>"""
NESTED = """v, us = Loop(COUNT, "", s) <
    body = g (int64 j, bool c2, float[?,?] s2) => (bool d2, float[?,?] t2, float[?,?] u) {
        d2 = Identity(c2) p = MatMul(s2, w) t2 = Add(p, s) u = Mul(t2, e) }>
    d = Identity(c) t = Tanh(v) r = ReduceSum<keepdims=0>(us, o)"""
SCATTERING = """d = Identity(c) k = Mod(i, three) shape = Shape(s) at = Expand(k, shape) f = Cast<to=1>(i)
    u = Add(e, f) t = ScatterElements<axis=1>(s, at, u) r = CumSum(t, k1)"""
BODIES = {
    "scattering": "k1 = Div(three, three) " + SCATTERING,
    "steady": STEADY,
    "growing": GROWING,
    "while": WHILE,
    "slicing": SLICING,
    "branching": BRANCHING,
    "nested": NESTED.replace("COUNT", "n"),
    "triangular": "j1 = Add(i, three) " + NESTED.replace("COUNT", "j1"),
}


def loop_feeds(rows, count, go=True):
    return {"x": floats(rows, 3, seed=count), "n": np.array(count), "go": np.array(go)}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sweep
def test_loops_match_and_compile_once(name):
    model = parse(loop(BODIES[name]))
    program = il.load(model)
    for count in (12, 1):
        assert_matches_reference(model, program, loop_feeds(2, count))
    before = compiled(), il.stats()["traces"]
    for rows, count in [(4, 2), (3, 7), (5, 30)]:
        assert_matches_reference(model, program, loop_feeds(rows, count))
    assert (compiled(), il.stats()["traces"]) == before
    assert ("segments" not in program.explain()) == (name not in ("growing", "slicing", "triangular"))
    for feeds in (loop_feeds(2, 0), loop_feeds(2, 5, go=False)):
        y, rows = program.run(feeds).values()
        np.testing.assert_array_equal(y, feeds["x"])
        assert (len(rows), rows.ndim) == (0, 3)


@pytest.mark.parametrize("body", [GROWING, SLICING, STEADY])
def test_a_short_fixed_loop_is_one_plan_also_inside_jit(body):
    text, feeds = loop(body, "three"), loop_feeds(2, 1)
    program = check(text, feeds)
    results = il.jit(lambda *arrays: program(*arrays))(*feeds.values())
    np.testing.assert_allclose(results[0], reference(parse(text), feeds)["y"], atol=1e-5)


def test_a_loop_without_a_trip_count():
    program = check(loop(WHILE, '""'), loop_feeds(2, 1))
    with pytest.raises(il.UnsupportedError, match=r"Loop at node 'y'.*jitted"):
        il.jit(lambda *arrays: program(*arrays))(*loop_feeds(2, 1).values())


COUNTING = """(float[4] x, int64 n) => (float[4] y) <float one = {1}, bool go = {1}> {
    y = Loop(n, go, x) <body = g (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
        d = CONDITION t = Add(s, one) }>
}"""
CONDITIONS = ["Identity(c)", "GreaterOrEqual(i, i)"]


@pytest.mark.parametrize(("condition", "count"), [(CONDITIONS[0], 1_000_000), (CONDITIONS[1], 3000)])
@pytest.mark.cpu_only
def test_a_long_loop_needs_no_memory_for_its_iterations(condition, count):
    program, x = il.load(parse(COUNTING.replace("CONDITION", condition))), np.zeros(4, np.float32)
    program(x, 5)
    tracemalloc.start()
    try:
        assert program(x, count).tolist() == [count] * 4
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


INTERRUPTED = """
import _thread, signal, sys, threading, numpy as np, inloco as il
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
program, x = il.load(sys.stdin.buffer.read()), np.zeros(4, np.float32)
program(x, 2)
threading.Timer(0.5, _thread.interrupt_main).start()
try:
    program(x, 2**55)
except KeyboardInterrupt:
    print(program(x, 3)[0])
"""


@pytest.mark.parametrize("condition", CONDITIONS)
def test_ctrl_c_stops_an_endless_loop(condition):
    model = parse(COUNTING.replace("CONDITION", condition)).SerializeToString()
    assert subprocess.check_output([sys.executable, "-c", INTERRUPTED], input=model, timeout=120).split() == [
        b"3.0"
    ]


@pytest.mark.cpu_only
def test_ctrl_c_stops_two_loops_of_many_tiny_steps(request):
    """Side by side, they would go on to the end and write the result."""
    body = "<body = g (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Add(s, one) }>"
    model = parse(
        f"""(float x, float w, int64 n) => (float y) <float one = {{1}}, bool go = {{1}}> {{
            a = Loop(n, go, x) {body} b = Loop(n, go, w) {body} y = Add(a, b) }}"""
    )
    program, y = il.load(model, threads=2), np.zeros((), np.float32)
    program(1.0, 2.0, 4, out=y)
    assert "beside the next" in program.explain()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    timer = threading.Timer(0.1, _thread.interrupt_main)
    request.addfinalizer(timer.cancel)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        program(1.0, 2.0, 2**30, out=y)
    assert y == 11


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_checked_loop_blames_the_first_fault(condition):
    text = f"""(float[2] x, int64 n) => (float[2] y) {{
        go = Constant<value = bool {{1}}>()
        z = Loop(n, go, x) <body = g (int64 i, bool c, float[2] s) => (bool d, float[2] t) {{
            d = {condition} [difference] u = Sub(s, s) v = Add(s, u) [square] t = Mul(v, v) }}>
        y = Tanh(z)
    }}"""
    program, x = il.load(parse(text), check_numerics=True), np.float32([1, 10])
    assert program(x, 3).tolist() == il.load(parse(text))(x, 3).tolist()
    with pytest.raises(il.NumericsError) as caught:
        program(x, 50)
    assert (caught.value.origin, caught.value.index, caught.value.kind) == ("square", (1,), "inf")
    with pytest.raises(il.NumericsError, match="input 'x'"):
        program(np.float32([np.nan, 1]), 50)


def test_an_index_out_of_range_in_a_loop_names_the_node():
    text = """(float[N] x, int64 n) => (float[?] y) {
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float r) {
            d = Identity(c) [pick] r = Gather(x, i) }>
    }"""
    program = check(text, {"x": floats(40), "n": 40})
    with pytest.raises(il.BoundsError, match=r"'pick'.*index 40"):
        program(floats(40), 50)
    with pytest.raises(il.ShapeError, match="memory"):
        program(floats(40), 2**50)


def test_each_iteration_draws_anew():
    text = """(int64 n) => (float[?,?] y) {
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float[4] r) {
            d = Identity(c) r = RandomUniform<shape=[4]>() }>
    }"""
    assert len(np.unique(il.load(parse(text))(20))) > 70


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("d = Identity(c) t = Cast<to=6>(s) r = Neg(s)", il.ModelError, "float32 into int32"),
        ("d = Neg(limit) t = Neg(s) r = Neg(s)", il.ModelError, "single bool"),
        ("d = Identity(c) t = Concat<axis=0>(s, s) r = Neg(s)", il.ShapeError, "iteration 1"),
        ("d = Identity(c) t = Neg(absent) r = Neg(s)", il.ModelError, "nothing defines"),
        ("d = Identity(c) t = Neg(y) r = Neg(s)", il.ModelError, "cycle"),
    ],
)
def test_faulty_loops_are_refused(body, error, message):
    with pytest.raises(error, match=message):
        il.load(parse(loop(body))).run(loop_feeds(2, 3))


SCAN = """(float[3] h, float[T,3] a, float[3,T] b) => (float[?] y, float[?,?] p, float[?,?] q)
    <float zero = {0}> {
    y, p, q = Scan(h, a, b) <num_scan_inputs = 2, scan_input_axes = [0,-1], scan_input_directions = [0,1],
        scan_output_axes = [1,0], scan_output_directions = [0,1],
        body = g (float[3] s, float[3] u, float[3] v) => (float[3] t, float[3] m, float[3] k) {
            m = Mul(s, u) k = Sub(v, h) STEP }>
}"""


@pytest.mark.parametrize(
    "step",
    [
        "t = Add(m, v)",
        """e = ReduceSum<keepdims=0>(m) c = Less(e, zero) t = If(c) <
            then_branch = g () => (float[3] o) { o = Neg(v) },
            else_branch = g () => (float[3] o) { o = Tanh(m) }>""",
    ],
)
def test_scans_in_every_direction(step):
    feeds = [
        {"h": floats(3), "a": floats(size, 3, seed=1), "b": floats(3, size, seed=2)} for size in (6, 1, 9)
    ]
    program = check(SCAN.replace("STEP", step), *feeds)
    assert [each.shape for each in program(floats(3), floats(0, 3), floats(3, 0))] == [(3,), (3, 0), (0, 3)]
    with pytest.raises(il.ShapeError, match="differ in length"):
        program(floats(3), floats(2, 3), floats(3, 4))


def test_local_functions_hold_subgraphs_and_are_called_in_them():
    functions = """
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Pick <slope> (v, c) => (r) {
            w = Neg(v)
            r = If(c) <then_branch = g () => (float[?] o) { o = local.Leak<slope: float = @slope>(w) },
                       else_branch = g () => (float[?] o) { o = Mul(v, w) }>
        }
    """
    text = """(float[N] x, bool c) => (float[?] y) {
        a = local.Pick<slope=0.25>(x, c)
        y = If(c) <then_branch = g () => (float[?] t) { t = local.Pick<slope=2.0>(a, c) },
                   else_branch = g () => (float[?] t) { t = local.Leak<slope=0.5>(a) }>
    }"""
    check(text, {"x": floats(5), "c": True}, {"x": floats(5), "c": False}, functions=functions)


def nested(depth, operator):
    model = parse("(float[2] x, bool c, int64 n) => (float[2] y) { y = Neg(x) }")
    leaf = parse("() => (float[2] y) { y = Neg(x) }").graph
    body = parse("(int64 i, bool go, float[2] x) => (bool go, float[2] y) { y = Neg(x) }").graph
    graph = model.graph
    for _ in range(depth):
        if operator == "If":
            node = onnx.helper.make_node("If", ["c"], ["y"], else_branch=leaf, then_branch=leaf)
        else:
            node = onnx.helper.make_node("Loop", ["n", "", "x"], ["y"], body=body)
        graph.node[0].CopyFrom(node)
        graph = graph.node[0].attribute[-1].g
    return model


@pytest.mark.parametrize("operator", ["If", "Loop"])
def test_nesting_has_a_limit(operator):
    assert il.load(nested(24, operator))(np.float32([1, 2]), True, 1).tolist() == [-1, -2]
    for depth in (25, 2000):
        with pytest.raises(il.ModelError, match="more than 24 deep"):
            il.load(nested(depth, operator))
