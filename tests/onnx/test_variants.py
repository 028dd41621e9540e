"""Models whose sizes change from call to call within one trace and one plan."""

from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
from onnx import numpy_helper

import inloco as il
from benchmarks.published.decoder import Decoder
from tests.helpers.onnx_models import assert_matches_reference, parse, random_feeds, session_for


@contextmanager
def building(traces, plans):
    before = il.stats()
    yield
    assert [il.stats()[name] - before[name] for name in ("traces", "plans")] == [traces, plans]


@pytest.mark.cpu_only
@pytest.mark.parametrize("mask", ["sliced", "filled"])
def test_a_decoder_has_one_trace_and_one_plan(mask):
    decoder = Decoder(layers=1, mask=mask)
    model = decoder.model()
    with building(1, 1):
        program = il.load(model)
        for sizes in [(1, 7, 0), (1, 1, 7), (2, 5, 3), (1, 1, 0), (3, 1, 127), (2, 128, 0), (2, 1, 1)]:
            assert_matches_reference(model, program, decoder.feeds(*sizes))


PAST = """(float[b,2,p,4] past, float[b,2,n,4] new) => (float[b,2,t,4] present, float[b,2,4] sums)
    <int64[1] axes = {2}> {
        twice = Add(new, new) present = Concat<axis=-2>(past, twice)
        sums = ReduceSum<keepdims=0>(present, axes)
    }"""


def assert_serves_any_past(model, program, lengths=(0, 3, 0, 1, 2000)):
    for length in lengths:
        feeds = {name: np.rint(each) for name, each in random_feeds(program, b=2, p=length, n=3).items()}
        assert_matches_reference(model, program, feeds)


@pytest.mark.parametrize("options", [{}, {"check_numerics": True}])
def test_an_empty_past_is_no_variant(options):
    model = parse(PAST)
    with building(1, 1):
        assert_serves_any_past(model, il.load(model, **options))


def test_an_empty_past_is_no_variant_on_a_gpu(device):
    model = parse(PAST)
    with building(1, 1):
        assert_serves_any_past(model, il.load(model, device=device))


@pytest.mark.parametrize("lengths", [(0, 2), (2, 0)])
@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float[b,2,p,4] y", "y = Neg(past)"),
        ("float[p] y", "s = Shape<start=2, end=3>(past) y = ConstantOfShape(s)"),
        ("bool[1] y", "s = Shape<start=2, end=3>(past) y = Equal(s, zero)"),
        (
            "float[k] y",
            "s = Shape<start=2, end=3>(past) e = Equal(s, zero) k = Where(e, axes, s) y = ConstantOfShape(k)",
        ),
        ("int64[4,k] y", "y = NonZero(new)"),
    ],
)
@pytest.mark.sweep
def test_an_empty_past_may_have_other_uses(output, nodes, lengths):
    model = parse(f"""(float[b,2,p,4] past, float[b,2,n,4] new) => ({output}, float[b,2,t,4] present)
        <int64[1] axes = {{2}}, int64[1] zero = {{0}}> {{ {nodes} present = Concat<axis=2>(past, new) }}""")
    assert_serves_any_past(model, il.load(model), lengths)


def test_two_pasts_may_both_be_empty():
    model = parse("(float[p,3] a, float[n,3] b) => (float[t,3] y) { y = Concat<axis=0>(a, b) }")
    program = il.load(model)
    for first, second in [(0, 0), (0, 2), (2, 0), (0, 0), (3, 4)]:
        assert_matches_reference(model, program, random_feeds(program, p=first, n=second))


def test_the_trace_at_load_finds_a_height_that_the_model_takes():
    model = parse("""(float[b,1,h,w] x) => (float[b,1,v] y) <int64[1] axes = {2}> {
        pooled = MaxPool<kernel_shape=[30,2], strides=[30,2]>(x) y = Squeeze(pooled, axes)
    }""")
    with building(1, 0):
        program = il.load(model)
    with building(0, 1):
        assert_matches_reference(model, program, random_feeds(program, b=2, h=48, w=10))


def sized_by(nodes, constant, kind="float"):
    """`y` has the length that the nodes make of `f`, which is the length of `x` as a float."""
    code = {"float": 1, "double": 11}[kind]
    return parse(f"""(bool[n] x) => (bool[k] y) <{kind} c = {{{constant}}}, {kind} half = {{0.5}}> {{
        s = Shape(x) f = Cast<to={code}>(s) {nodes} k = Cast<to=7>(r)
        y = ConstantOfShape<value=bool[1] {{1}}>(k)
    }}""")


@pytest.mark.parametrize(
    ("nodes", "constant", "kind"),
    [
        ("p = Mul(f, c) r = Floor(p)", 0.7, "float"),
        ("p = Mul(f, c) r = Floor(p)", 0.7, "double"),
        ("r = Mul(c, f)", 0.70710678, "float"),
        ("p = Mul(f, c) r = Ceil(p)", 0.3, "float"),
        ("p = Mul(f, c) r = Round(p)", 0.3, "float"),
        ("p = Mul(f, c) r = Add(p, half)", 0.35, "double"),
        ("p = Div(f, c) r = Ceil(p)", 3, "float"),
        ("d = Sub(f, half) p = Div(d, c) q = Floor(p) r = Mul(q, c)", 1.5, "float"),
        ("m = Neg(f) p = Div(m, c) q = Floor(p) r = Abs(q)", 1.3, "float"),
        ("q = Mul(f, c) p = Add(f, c) d = Div(q, p) r = Ceil(d)", 7, "float"),
        ("m = Neg(s) d = Cast<to=7>(c) q = Div(m, d) r = Neg(q)", 3, "float"),
        ("d = Cast<to=7>(c) m = Mod(s, d) e = Sub(d, m) p = Mod(e, d) r = Add(s, p)", 7, "float"),
        ("i = Div(half, c) p = Mul(f, i) r = Floor(p)", 0.9, "float"),
    ],
)
@pytest.mark.sweep
def test_a_size_may_pass_through_floats(nodes, constant, kind):
    model = sized_by(nodes, constant, kind)
    session = session_for(model)
    with building(1, 1):
        program = il.load(model)
        for length in [*range(4, 200), *np.random.default_rng(0).integers(20, 100_000, 60) * 10]:
            x = np.zeros(length, bool)
            assert program(x).shape == session.run(None, {"x": x})[0].shape, length


@pytest.mark.parametrize("nodes", ["r = Sqrt(f)", "q = Mul(f, f) p = Add(f, c) r = Div(q, p)"])
def test_kernels_compute_a_size_that_has_no_exact_expression(nodes):
    model = sized_by(nodes, 0.7)
    program = il.load(model)
    program(np.zeros(9, bool))
    with building(0, 0):
        for length in (3, 15, 16, 17, 1000, 4095, 4096):
            assert_matches_reference(model, program, {"x": np.zeros(length, bool)})


@pytest.mark.parametrize(("nodes", "scale"), [("p = Div(f, c)", 0.5), ("p = Mul(f, c)", 2)])
def test_a_size_may_pass_through_float16(nodes, scale):
    model = parse(f"""(bool[n] x) => (bool[k] y) <float two = {{2}}> {{
        s = Shape(x) f = Cast<to=10>(s) c = Cast<to=10>(two) {nodes} r = Floor(p) k = Cast<to=7>(r)
        y = ConstantOfShape<value=bool[1] {{1}}>(k)
    }}""")
    program = il.load(model).prepare({"x": (range(2, 1000),)})
    for length in (2, 101, 2047, 2051, 4099, 20_001):
        assert len(program(np.zeros(length, bool))) == np.floor(np.float16(length) * np.float16(scale))


def test_a_size_past_the_last_limit_leaves_the_others_their_plan():
    program = il.load(sized_by("r = Mul(f, c)", 1e-5))
    program(np.zeros(300_000, bool))
    plan = program.explain()
    assert len(program(np.zeros((1 << 24) + 10, bool))) == 167
    assert len(program(np.zeros(400_000, bool))) == 4
    assert program.explain() == plan


ROOT = "s = Shape<end=1>({0}) f = Cast<to=1>(s) q = Sqrt(f) k = Cast<to=7>(q) h = Slice({0}, z, k, z)"


def test_a_root_of_a_size_keeps_a_loop_in_the_native_call():
    model = parse(f"""(float[n,8] x) => (float[n,8] y) <int64[1] z = {{0}}, int64 count = {{40}}> {{
        y = Loop(count, "", x) <body = step (int64 i, bool go, float[n,8] v) => (bool on, float[n,8] w) {{
            on = Identity(go) {ROOT.format("v")} m = ReduceMax(h, z) w = Sub(v, m)
        }}>
    }}""")
    program = il.load(model).prepare({"x": (range(15, 17), 8)})
    with building(0, 0):
        for length in (15, 16):
            assert_matches_reference(model, program, random_feeds(program, n=length))


def test_a_root_of_a_size_is_fixed_where_a_model_cannot_be_cut():
    model = parse(f"(float[n,m] x) => (float[k,m] h) <int64[1] z = {{0}}> {{ {ROOT.format('x')} }}")
    program = il.load(model)
    jitted = il.jit(lambda x: -program(x))
    for length, root in [(15, 3), (16, 4)]:
        x = np.arange(length * 4, dtype="f4").reshape(length, 4)
        np.testing.assert_array_equal(jitted(x), -x[:root])
        np.testing.assert_array_equal(program(da.from_array(x, (-1, 2))).compute(scheduler="sync"), x[:root])


@pytest.mark.parametrize("scale", [0.7, 0.82, 0.70710678, 1.3])
@pytest.mark.sweep
def test_resize_takes_any_fractional_scale(scale):
    model = parse(f"""(float[1,1,2,w] x) => (float[1,1,2,v] y) <float[4] scales = {{1, 1, 1, {scale}}}> {{
        y = Resize<mode="linear">(x, "", scales)
    }}""")
    session = session_for(model)
    with building(1, 1):
        program = il.load(model)
        for width in [*range(5, 160), 1450, 5000, 29_400, 80_782]:
            x = np.linspace(0, 1, 2 * width, dtype="f4").reshape(1, 1, 2, width)
            np.testing.assert_allclose(program(x), session.run(None, {"x": x})[0], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = InstanceNormalization(x, gain, gain)",
        "c = Conv(x, weights) y = InstanceNormalization(c, gain, gain)",
        "c = Conv(x, weights) p = GlobalAveragePool(c) y = Mul(c, p)",
        "s = Shape(x) g = Reshape(x, planes) n = InstanceNormalization(g, gain, gain) y = Reshape(n, s)",
    ],
)
@pytest.mark.cpu_only
def test_growing_images_keep_their_plan(nodes):
    model = parse(
        f"(float[b,16,h,w] x) => (float[b,16,h,w] y) <int64[3] planes = {{0, 16, -1}}> {{ {nodes} }}"
    )
    for name, shape in (("gain", 16), ("weights", (16, 16, 1, 1))):
        values = np.random.default_rng(1).uniform(-0.3, 0.3, shape).astype("f4")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    with building(1, 1):
        program = il.load(model)
        for batch, height, width in [(2, 9, 7), (1, 1, 3), (1, 200, 190), (1, 70, 600), (1, 2500, 17)]:
            assert_matches_reference(model, program, random_feeds(program, b=batch, h=height, w=width))


def test_padding_to_a_multiple_may_add_nothing():
    model = parse("""(float[h,w] x) => (float[p,q] y) <int64[1] window = {7}, int64[2] zeros = {0, 0}> {
        s = Shape(x) over = Mod(s, window) lack = Sub(window, over) ends = Mod(lack, window)
        pads = Concat<axis=0>(zeros, ends) y = Pad(x, pads)
    }""")
    with building(1, 1):
        program = il.load(model)
        for height, width in [(7, 14), (8, 14), (21, 1), (13, 30)]:
            assert_matches_reference(model, program, random_feeds(program, h=height, w=width))
