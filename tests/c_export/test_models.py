"""Models give from C the bits that they give in Python."""

import numpy as np
import onnx
import pytest

import inloco as il
from inloco._compiler import bands
from tests.helpers.exported import Exported, Failure, assert_same_bits, needs_cc
from tests.helpers.onnx_models import parse, reference

pytestmark = [needs_cc, pytest.mark.cpu_only]

LOOP = """(float[N,64] x, float limit) => (float[?,64] y) <bool go = {1},
    int64[1] back = {-1}, int64[1] far = {-9223372036854775807}, int64[1] second = {1}> {
    [root] end = Sqrt(limit)
    z = Loop("", go, x) <body = g (int64 i, bool c, float[?,64] s) => (bool d, float[?,64] t) {
        p = MatMul(s, w) q = Add(p, x) t = Tanh(q) f = Cast<to=1>(i) d = Less(f, end) }>
    e = Exp(z) mirrored = Slice(e, back, far, second, back) y = Add(e, mirrored)
}"""


def test_a_loop_in_bands_on_any_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(bands.Chain, "saving", lambda _: 1)
    monkeypatch.setattr(bands.Chain, "_lowest", lambda _: 1)
    generator, model = np.random.default_rng(0), parse(LOOP)
    weights = generator.standard_normal((64, 64), np.float32) / 16
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    program = il.load(model, check_numerics=True)
    net = Exported(program, tmp_path, threads=3)
    for rows, limit in [(5, 4), (1, 30), (3000, 9), (77, 1)]:
        feeds = {"x": generator.random((rows, 64), np.float32), "limit": np.array(limit, np.float32)}
        assert_same_bits(results := net(*feeds.values()), program(*feeds.values()))
        np.testing.assert_allclose(results[0], reference(model, feeds)["y"], atol=1e-4)
    assert "band by band" in program.explain()
    with pytest.raises(Failure, match="NOT_FINITE: Sqrt at node 'root' made NaN at element 0"):
        net(feeds["x"], np.array(-1, np.float32))
    with pytest.raises(Failure, match=r"NOT_FINITE: input 'x' holds -Inf at element 70"):
        feeds["x"][1, 6] = -np.inf
        net(*feeds.values())


def test_the_values_of_inputs_steer(tmp_path):
    model = parse("""(float[6] x, int32[1] start, bool flag) => (float[?] y) <int32[1] end = {6}> {
        part = Slice(x, start, end)
        y = If(flag) <then_branch = a () => (float[?] t) { t = Concat<axis=0>(part, part) },
                      else_branch = b () => (float[?] e) { e = Neg(part) }>
    }""")
    net = Exported(il.load(model), tmp_path)
    for start in (0, 2, -2, 6, 70_000, -70_000, -(2**31)):
        for flag in (True, False):
            feeds = {"x": np.arange(6, dtype=np.float32), "start": np.int32([start]), "flag": np.array(flag)}
            assert_same_bits(net(*feeds.values()), reference(model, feeds)["y"])


def test_a_size_that_must_fit_64_bits(tmp_path):
    program = il.load(parse("(int32 n) => (float[?] y) { y = HannWindow(n) }"))
    net = Exported(program, tmp_path)
    for size in (np.array(2, np.int32), np.array(9, np.int32)):
        assert_same_bits(results := net(size), program(size))
        np.testing.assert_allclose(results[0], np.hanning(size + 1)[:-1], atol=1e-6)


def test_an_optional_input_is_taken_if_it_has_a_shape(tmp_path):
    model = parse(
        "(float[2] x, float[2] bias) => (float[2] y) <float[2] bias = {10, 20}> { y = Add(x, bias) }"
    )
    program, x = il.load(model), np.float32([1, 2])
    assert Exported(program, tmp_path / "default")(x)[0].tolist() == [11, 22]
    assert Exported(program, tmp_path / "given", {"bias": (2,)})(x, x)[0].tolist() == [2, 4]


def test_draws_go_on_from_pythons_if_they_have_a_seed(tmp_path):
    program = il.load(
        parse("""() => (float[8] seeded, float[8] free, float[8] other) {
        seeded = RandomUniform<shape=[8], seed=3.0>() free = RandomUniform<shape=[8]>()
        other = RandomUniform<shape=[8]>() }""")
    )
    program()
    net, unseeded = Exported(program, tmp_path), []
    for _ in range(3):
        seeded, *others = net()
        assert_same_bits([seeded], program()[0])
        unseeded += others
    unseeded += Exported(program, tmp_path / "again")()[1:]
    assert len({each.tobytes() for each in unseeded}) == len(unseeded)


def test_two_calls_of_a_model_draw_twice(tmp_path):
    model = il.load(
        parse("""(float[8] x) => (float[8] seeded, float[8] free) {
        seeded = RandomUniformLike<seed=3.0>(x) free = RandomUniform<shape=[8]>() }""")
    )
    x = np.zeros(8, np.float32)
    program = il.jit(lambda x: (*model(x), *model(x))).compile(x)
    net = Exported(program, tmp_path)
    for _ in range(2):
        results = net(x)
        assert_same_bits(results[::2], program(x)[::2])
        assert len({each.tobytes() for each in results}) == 4


def test_an_index_of_a_model_is_tested(tmp_path):
    model = parse(
        """(int64[N] i) => (float[N] y) <float[3] table = {1, 2, 3}> { [pick] y = Gather(table, i) }"""
    )
    model.graph.node[0].name = "100%s\n%n"
    net = Exported(il.load(model), tmp_path)
    assert net(np.array([-1, 0]))[0].tolist() == [3, 1]
    with pytest.raises(Failure) as raised:
        net(np.array([0, -4]))
    assert (
        str(raised.value)
        == r"BAD_DATA: Gather at node '100%s\n%n': index -4 is out of range for an axis of size 3"
    )


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("(float[3] x) => (seq(float[?]) y) { y = SplitToSequence(x) }", "'y' is a sequence"),
        (
            "(float[N] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }",
            "input 's', whose values decide",
        ),
        (
            """(float[N] x) => (float[?] y) { top = ReduceMax<keepdims=0>(x) n = Cast<to=7>(top)
            y = Loop(n, "", x) <body = g (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
                d = Identity(c) t = Concat<axis=0>(s, s) }> }""",
            "a size or a branch comes from data",
        ),
    ],
)
def test_what_needs_python_is_refused(tmp_path, graph, cause):
    with pytest.raises(il.UnsupportedError, match=cause):
        il.export(il.load(parse(graph)), tmp_path)
    assert not list(tmp_path.iterdir())
