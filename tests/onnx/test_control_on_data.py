"""Branches and loops whose course data decides, and which still run as one artifact."""

import _thread
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._base import guards
from inloco._graph.interpreter import interpret
from tests.helpers import random_control_flow
from tests.helpers.devices import absence
from tests.helpers.onnx_models import assert_matches_reference, parse, reference


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def place(request):
    if request.param != "cpu" and (reason := absence(request.param)):
        pytest.skip(reason)
    return request.param


def check_random_model(seed, **options):
    model = parse(random_control_flow.model_text(seed))
    program = il.load(model, **options)
    for feeds in random_control_flow.feeds(seed, 12):
        assert_matches_reference(model, program, feeds)
        assert "segments" not in program.explain()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_random_control_flow_matches_onnx_runtime(seed):
    check_random_model(seed)


def test_random_control_flow_on_a_device(device):
    check_random_model(1, device=device)


DOUBLING = """(float[N] x, float limit) => (float[?] y) <bool go = {1}> {
    z = Loop("", go, x) <body = g (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
        [double] t = Add(s, s) m = ReduceMin<keepdims=0>(t) d = Less(m, limit) }>
    y = Neg(z)
}"""


def test_a_while_loop_runs_inside_jit_and_in_a_binding(place):
    model, x, limit = parse(DOUBLING), np.linspace(1, 2, 100, dtype=np.float32), np.zeros((), np.float32)
    program, y = il.load(model, device=place), np.empty_like(x)
    jitted, binding = (
        il.jit(lambda x, limit: program(x, limit) + 1, device=place),
        program.bind(x, limit, out=y),
    )
    jitted(x, limit)
    before = il.stats()["traces"]
    for limit[()] in (0, 3, 5, 1e6, 2e6):
        expected = reference(model, {"x": x, "limit": limit})["y"]
        binding.dispatch()
        assert_array_equal(y, expected)
        assert_array_equal(jitted(x, limit), expected + 1)
    assert il.stats()["traces"] == before
    assert "loop that data ends" in program.explain()


def test_a_failed_check_ends_a_loop_that_would_go_on_for_ever(place):
    program = il.load(parse(DOUBLING), check_numerics=True, device=place)
    with pytest.raises(il.NumericsError) as caught:
        program(np.float32([0, 1, 3]), 1.0)
    assert (caught.value.origin, caught.value.index, caught.value.kind) == ("double", (2,), "inf")
    assert program(np.float32([1, 3]), 5.0).tolist() == [-8, -24]


def test_ctrl_c_stops_a_while_loop(place):
    program = il.load(parse(DOUBLING), device=place)
    assert program(np.float32([1]), 5.0).tolist() == [-8]
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            program(np.float32([0]), 5.0)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert program(np.float32([1]), 9.0).tolist() == [-16]


GUARDED = """(float[N] x) => (float[?] y) <float zero = {0}, int64 far = {9}, float[2] pair = {1,2}> {
    m = ReduceMin<keepdims=0>(x)
    c = Less(m, zero)
    y = If(c) <then_branch = g () => (float[?] t) { THEN }, else_branch = g () => (float[?] t) { t = Neg(x) }>
}"""


@pytest.mark.parametrize(
    ("faulty", "error"),
    [
        ("n = Abs(x) p = Neg(n) [bad] t = Sqrt(p)", il.NumericsError),
        ("p = Sub(zero, zero) [bad] q = Div(p, p) t = Add(x, q)", il.NumericsError),
        ("[bad] p = Gather(x, far) t = Add(x, p)", il.BoundsError),
        ("k = Add(far, far) [bad] p = Gather(pair, k) t = Add(x, p)", il.BoundsError),
        ("[bad] t = Add(x, pair)", il.ShapeError),
        ("[bad] t = Softmax<axis=5>(x)", il.ModelError),
    ],
)
def test_a_branch_fails_only_when_data_takes_it(faulty, error):
    program = il.load(parse(GUARDED.replace("THEN", faulty)), check_numerics=True)
    for _ in range(2):
        assert program(np.float32([1, 2, 3])).tolist() == [-1, -2, -3]
        with pytest.raises(error, match="'bad'"):
            program(np.float32([1, -2, 3]))


def test_a_branch_on_data_runs_inside_jit():
    model = parse(GUARDED.replace("THEN", "t = Mul(x, m)"))
    program = il.load(model)
    jitted = il.jit(lambda x: program(x) * 2)
    for shift in (0, -5, 3, -7):
        x = np.arange(100, dtype=np.float32) + shift
        assert_array_equal(jitted(x), reference(model, {"x": x})["y"] * 2)


def test_the_body_of_a_loop_that_data_skips_cannot_fail():
    text = """(float[N] x) => (float[?] y) <int64 far = {9}> {
        m = ReduceMin<keepdims=0>(x) n = Cast<to=7>(m)
        y = Loop(n, "", x) <body = g (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
            d = Identity(c) [pick] p = Gather(x, far) t = Add(s, p) }>
    }"""
    model = parse(text)
    program = il.load(model)
    for x in (np.arange(3.0), np.arange(-2.0, 1), np.arange(4.0, 20), np.arange(1.0, 20)):
        assert_matches_reference(model, program, {"x": x.astype(np.float32)})
    assert "segments" not in program.explain()
    with pytest.raises(il.BoundsError, match=r"'pick'.*index 9"):
        program(np.float32([2, 3]))


def test_scan_outputs_within_a_bound_need_no_cut():
    text = """(float[2] x, int64 n, float limit) => (float[2] y, float[?,2] rows) <bool go = {1}> {
        y, rows = Loop(n, go, x) <body = g (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] r) {
            t = Add(s, x) m = ReduceMax<keepdims=0>(t) d = Less(m, limit) r = Neg(s) }>
    }"""
    model = parse(text)
    program = il.load(model)
    for count, limit in [(50, 9), (50, 0), (50, 1000), (7, 16), (10**15, 30), (40, 33)]:
        feeds = {"x": np.float32([1, 2]), "n": np.array(count), "limit": np.array(limit, np.float32)}
        assert_matches_reference(model, program, feeds)
        assert ("segments" in program.explain()) == (count > 100)


UNBOUNDED = """(float[N] x, int64 n, float limit) => (float[?] y, float[?,?] rows, int64[?] numbers)
    <bool go = {1}, float one = {1}, float pole = {600}> {
    y, rows, numbers = Loop(n, go, x) <
    body = g (int64 i, bool c, float[?] s) => (bool d, float[?] t, float[?] r, int64 k) {
        t = Add(s, one) m = ReduceMax<keepdims=0>(t) d = Less(m, limit) k = Neg(i)
        gap = Sub(pole, t) [ratio] r = Div(s, gap) }>
}"""


def test_scan_outputs_without_a_bound_run_in_stretches(place):
    model = parse(UNBOUNDED)
    program = il.load(model, device=place)
    for count, limit in [(10**15, 1), (10**15, 256), (10**15, 257), (2**63 - 1, 513), (10**6, 3)]:
        feeds = {"x": np.float32([0, -1]), "n": np.array(count), "limit": np.array(limit, np.float32)}
        assert_matches_reference(model, program, feeds)
        assert "loop that data ends" in program.explain()


@pytest.mark.parametrize(("count", "width"), [(512, 4000), (515, 4000), (515, 5000)])
def test_a_trip_count_ends_a_loop_with_long_rows(count, width):
    model = parse(UNBOUNDED)
    feeds = {"x": np.zeros(width, np.float32), "n": np.array(count), "limit": np.array(590, np.float32)}
    assert_matches_reference(model, program := il.load(model), feeds)
    assert ("loop that data ends" in program.explain()) == (width == 4000)


def test_a_later_stretch_is_checked():
    program = il.load(parse(UNBOUNDED), check_numerics=True)
    with pytest.raises(il.NumericsError) as caught:
        program(np.float32([-0.5, 0]), np.array(10**15), np.array(700, np.float32))
    assert (caught.value.origin, caught.value.index) == ("ratio", (1,))


def test_a_state_that_is_handed_on_unchanged_is_not_copied():
    text = """(float[2] x, float[N] big) => (float[2] y, float[?] same) <bool go = {1}, float end = {20}> {
        y, same = Loop("", go, x, big) <
        body = g (int64 i, bool c, float[2] s, float[?] b) => (bool d, float[2] t, float[?] k) {
            p = Gather(b, i) t = Add(s, p) m = ReduceMax<keepdims=0>(t) d = Less(m, end) k = Identity(b) }>
    }"""
    model, feeds = parse(text), {"x": np.float32([1, 2]), "big": np.arange(10_000, dtype=np.float32)}
    program = il.load(model)
    assert_matches_reference(model, program, feeds)
    assert program.bind(feeds, out=program.run(feeds)).scratch_bytes < feeds["big"].nbytes


def test_a_branch_with_large_results_is_cut_so_that_they_fuse():
    model = parse(GUARDED.replace("THEN", "t = Mul(x, m)"))
    program = il.load(model)
    for size in (100, 100_000):
        assert_matches_reference(model, program, {"x": np.linspace(-1, 1, size, dtype=np.float32)})
        assert ("segments" in program.explain()) == (size > 100)


@pytest.mark.parametrize("last", ["Identity(b)", "Add(b, extra)"])
def test_an_input_is_tested_only_if_something_reads_it(last):
    text = """(float[N] x, float[N] extra) => (float[?] y) <float zero = {0}> {
        m = ReduceMin<keepdims=0>(x) c = Less(m, zero)
        b = If(c) <then_branch = g () => (float[?] t) { t = Add(x, extra) },
                   else_branch = g () => (float[?] t) { t = Neg(x) }>
        y = LAST
    }"""
    program, extra = il.load(parse(text.replace("LAST", last)), check_numerics=True), np.float32([1, np.nan])
    for x in (np.float32([1, 2]), np.float32([1, -2])):
        if x.min() < 0 or "extra" in last:
            with pytest.raises(il.NumericsError, match=r"input 'extra' holds NaN at index \(1,\)"):
                program(x, extra)
        else:
            assert_array_equal(program(x, extra), -x)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_the_interpreter_gives_branches_and_loops_the_same_meaning(seed):
    model = parse(random_control_flow.model_text(seed))
    program, (feeds,) = il.load(model), random_control_flow.feeds(seed, 1)
    found = []

    def interpreted(x, n):
        results = [each.node for each in program(x, n)]
        found.extend(interpret(results, list(feeds.values()), guards.examples()))
        return x

    il.jit(interpreted)(*feeds.values())
    for result, expected in zip(found, reference(model, feeds).values(), strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("depth", [1, 2])
def test_an_input_that_only_a_branch_in_a_loop_reads_is_tested_there(depth):
    body = """m = ReduceMin<keepdims=0>(s0) c = Less(m, zero)
        t0 = If(c) <then_branch = g () => (float[?] t) { t = Add(s0, extra) },
                    else_branch = g () => (float[?] t) { t = Add(s0, s0) }>"""
    for at in range(depth):
        body = f"""t{at + 1} = Loop(three, "", s{at + 1}) <body = g (int64 i{at}, bool c{at}, float[?] s{at})
            => (bool d{at}, float[?] t{at}) {{ d{at} = Identity(c{at}) {body} }}>"""
    head = f"""(float[N] s{depth}, float[N] extra) => (float[?] t{depth})
        <float zero = {{0}}, int64 three = {{3}}>"""
    program, extra = il.load(parse(f"{head} {{ {body} }}"), check_numerics=True), np.float32([1, np.nan])
    assert_array_equal(program(np.float32([1, 2]), extra), np.float32([1, 2]) * 2**3**depth)
    with pytest.raises(il.NumericsError, match=r"input 'extra' holds NaN at index \(1,\)"):
        program(np.float32([1, -2]), extra)
    assert "segments" not in program.explain()


SQUARE = "a = Unsqueeze(x, last) b = Mul(a, x) e = CumSum(b, first) RESULT = ReduceMax<keepdims=0>(e)"
TWICE = """RESULT = Loop(COUNT, "", m) <body = g (int64 i, bool on, float s) => (bool d, float u) {
    d = Identity(on) BODY }>"""
SQUARE_IF = f"""RESULT = If(c) <then_branch = g () => (float t) {{ {SQUARE.replace("RESULT", "t")} }},
    else_branch = g () => (float t) {{ t = Neg(m) }}>"""


@pytest.mark.parametrize(
    "text",
    [
        SQUARE_IF,
        TWICE.replace("COUNT", "two").replace("BODY", SQUARE_IF.replace("RESULT", "v") + " u = Add(s, v)"),
        TWICE.replace("COUNT", "n").replace("BODY", SQUARE.replace("RESULT", "v") + " u = Add(s, v)"),
    ],
    ids=["branch", "branch in a loop", "loop"],
)
def test_what_data_skips_needs_no_memory(text):
    head = """(float[N] x) => (float y)
        <float zero = {0}, int64 first = {0}, int64 two = {2}, int64[1] last = {1}>"""
    start = "m = ReduceMin<keepdims=0>(x) c = Less(m, zero) k = Neg(m) n = Cast<to=7>(k)"
    model = parse(f"{head} {{ {start} {text.replace('RESULT', 'y')} }}")
    program = il.load(model)
    assert_matches_reference(model, program, {"x": np.float32([1, -2, 3])})
    assert "segments" not in program.explain()
    assert_matches_reference(model, program, {"x": np.ones(2_000_000, np.float32)})


def test_empty_scan_outputs_need_no_room_for_the_trip_count():
    text = """(float[N] x, int64 n, float limit) => (float[?,?] rows) <bool go = {1}> {
        rows = Loop(n, go) <body = g (int64 i, bool c) => (bool d, float[?] r) {
            r = Neg(x) k = Cast<to=1>(i) d = Less(k, limit) }>
    }"""
    model = parse(text)
    for count in (9, 2**63 - 1):
        feeds = {"x": np.float32([]), "n": np.array(count), "limit": np.array(5, np.float32)}
        assert_matches_reference(model, il.load(model), feeds)


@pytest.mark.parametrize("then", ["Add(x, other)", "Neg(other)"])
def test_the_sizes_that_one_branch_needs_do_not_describe_the_outputs(then):
    text = """(float[N] x, float[M] other) => (float[?] y, float[M] z) <float zero = {0}> {
        m = ReduceMin<keepdims=0>(x) c = Less(m, zero) z = Abs(other)
        y = If(c) <then_branch = g () => (float[?] t) { t = THEN },
                   else_branch = g () => (float[?] t) { t = Neg(x) }>
    }"""
    model = parse(text.replace("THEN", then))
    program = il.load(model)
    assert program.outputs["z"].shape == ("M",)
    for size in (3, 2):
        assert_matches_reference(
            model, program, {"x": np.float32([1, 2]), "other": np.ones(size, np.float32)}
        )
