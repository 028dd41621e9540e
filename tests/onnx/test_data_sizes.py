"""Sizes that depend on data, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inloco as il
from inloco._graph.sequences import Suppression
from tests.helpers.buffers import fenced
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse, reference


def work():
    return compiled(), il.stats()["traces"]


def sparse(shape, seed, dtype=np.float32):
    generator = np.random.default_rng(seed)
    return np.asarray(generator.integers(-2, 3, shape) * (generator.random(shape) < 0.6), dtype)


def check_all(text, feeds, settled=1):
    """After the first `settled` feeds nothing is traced or compiled."""
    model = parse(text)
    program = il.load(model)
    for number, each in enumerate(feeds):
        before = work()
        assert_matches_reference(model, program, each)
        assert number < settled or work() == before
    return model, program


PICKING = """(float[A,B,3] x) => (int64[3,?] at, float[?] y) {
    a = Neg(x)
    at = NonZero(a)
    t = Transpose(at)
    v = GatherND(a, t)
    y = Exp(v)
}"""


def test_non_zero():
    shapes = [(4, 5, 3), (2, 7, 3), (1, 2, 3), (300, 50, 3)]
    _, program = check_all(PICKING, [{"x": sparse(shape, 1)} for shape in shapes[:3]])
    for x in (np.zeros((2, 2, 3)), np.zeros((0, 2, 3)), np.full((1, 1, 3), np.nan), sparse(shapes[3], 2)):
        at, y = program(np.float32(x))
        np.testing.assert_array_equal(at, np.nonzero(x))
        np.testing.assert_allclose(y, np.exp(-x[x != 0]), rtol=1e-6)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_model_with_sizes_from_data_is_a_program_like_any(is_cut):
    text = PICKING.replace("y = Exp(v)", "e = Exp(v) y = Squeeze(e)") if is_cut else PICKING
    program, x = il.load(parse(text)), sparse((4, 5, 3), 0)
    expected = program(x)
    assert program.outputs["at"].shape[0] == 3
    assert program.explain().startswith(f"{program.kernel_count} kernels in 2 segments") == is_cut
    outs = tuple(map(np.zeros_like, expected))
    assert program(x, out=outs) is outs
    np.testing.assert_array_equal(outs[1], expected[1])
    binding = program.bind(x, out=outs)
    x *= 2
    binding.dispatch()
    np.testing.assert_allclose(outs[1], expected[1] ** 2, rtol=1e-6)
    x[...], kept = 1, outs[1].copy()
    with pytest.raises(il.ShapeError, match="output 0 has shape"):
        binding.dispatch()
    np.testing.assert_array_equal(outs[1], kept)
    program.release()
    jitted, x = il.jit(lambda x: program(x)), sparse((9, 9, 3), 0)
    if is_cut:
        with pytest.raises(il.UnsupportedError, match=r"Squeeze at node 'y'.*depends on data"):
            jitted(x)
    else:
        np.testing.assert_array_equal(jitted(x)[0], np.nonzero(x))


def test_threads_may_share_it():
    program = il.load(parse(PICKING))

    def is_right(seed):
        x = sparse((2 + seed % 7, 30, 3), seed)
        return np.array_equal(program(x)[0], np.nonzero(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100)))


@pytest.mark.parametrize("cut", ["Identity", "Squeeze"])
def test_checked_runs_blame_the_maker_on_either_side_of_a_size(cut):
    text = """(float[N] x, float[N] late) => (float[?] y) <float edge = {-5}> {
        [before] a = Sqrt(x)
        keep = Greater(x, edge)
        b = Compress(a, keep)
        c = Compress(late, keep)
        d = CUT(c)
        [after] y = Div(b, d)
    }""".replace("CUT", cut)
    program = il.load(parse(text), check_numerics=True)
    for x, late, origin, index in [
        ([1, 1, -1], [1, 1, 1], "before", 2),
        ([1, -9, 1], [1, 1, 0], "after", 1),
        ([1, 1, 1], [1, np.nan, 1], "late", 1),
    ]:
        with pytest.raises(il.NumericsError) as caught:
            program(np.float32(x), np.float32(late))
        assert (caught.value.origin, caught.value.index) == (origin, (index,))
    exempt = il.load(parse(text), check_numerics=True, unchecked=["before"])
    assert exempt(np.float32([np.float32(4), -9]), np.float32([1, 1])).tolist() == [2]


@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=-1>"])
def test_compress(axis):
    text = (
        f"(float[A,B] x, bool[C] c) => (float{'[?,?]' if axis else '[?]'} y) {{ y = Compress{axis}(x, c) }}"
    )
    feeds = [{"x": sparse((6, 7), size), "c": sparse(size, size, bool)} for size in (5, 6, 3, 0)]
    check_all(text, [*feeds, {"x": sparse((6, 7), 0), "c": np.zeros(4, bool)}], settled=5)


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=-1, sorted=0"])
@pytest.mark.sweep
def test_unique(attributes):
    rank = "[?,?]" if "axis" in attributes else "[?]"
    text = f"""(float[A,B] x) => (float{rank} y, int64[?] first, int64[?] inverse, int64[?] counts) {{
        y, first, inverse, counts = Unique<{attributes}>(x)
    }}"""
    shapes = [(30, 2), (2, 30), (9, 3), (1, 1)]
    check_all(text, [{"x": sparse(shape, 3) + 0.0} for shape in shapes], settled=4)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    text = f"""(float[B,N,4] boxes, float[B,C,N] scores, int64[1] most, float[1] iou, float[1] least)
        => (int64[?,3] y) {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, least)
    }}"""
    generator = np.random.default_rng(centred)
    cases = [(2, 3, 50, 5, 0.3, 0.2), (1, 1, 200, 2**62, 0.5, 0.0), (3, 2, 9, 4, 0.0, 0.7)]
    cases += [(1, 2, 5, 0, 0.5, 0.0), (1, 2, 5, 3, 0.5, 2.0), (2, 2, 700, 300, 0.7, 0.1)]
    feeds = [
        {
            "boxes": generator.random((images, boxes, 4), np.float32),
            "scores": generator.random((images, classes, boxes), np.float32),
            "most": np.array([most]),
            "iou": np.float32([iou]),
            "least": np.float32([least]),
        }
        for images, classes, boxes, most, iou, least in cases
    ]
    check_all(text, feeds, settled=5)


CROWD = """(float[2,600,4] boxes, float[2,3,600] scores) => (int64[?,3] y)
    <int64[1] most = {90}, float[1] iou = {0.25}, float[1] least = {0.5}> {
    y = NonMaxSuppression(boxes, scores, most, iou, least)
}"""


def crowd():
    """On a grid, so that scores tie, boxes are flat, and overlaps equal the threshold. One class is empty."""
    generator = np.random.default_rng(0)
    scores = np.float32(generator.integers(0, 20, (2, 3, 600)) * [[1], [0], [0.03]])
    return {"boxes": fenced(np.float32(generator.integers(0, 9, (2, 600, 4)))), "scores": fenced(scores)}


def test_suppression_in_a_crowd(target):
    check_all(CROWD, [crowd()])


def test_suppression_in_a_crowd_on_a_gpu(device):
    assert_matches_reference(model := parse(CROWD), il.load(model, device=device), crowd())


def test_the_interpreter_suppresses_alike():
    boxes, scores = crowd().values()
    pairs = [boxes[..., axis::2] for axis in (0, 1)]
    edges = [edge for pair in pairs for edge in (pair.min(-1), pair.max(-1))]
    node = Suppression(np.dtype("int64"), (2, 3, 90), (), False)
    with np.errstate(all="ignore"):
        taken = node.meaning([scores, scores > 0.5, *edges, np.float32(0.25)], {})
    found = np.column_stack([*np.nonzero(taken >= 0)[:2], taken[taken >= 0]])
    np.testing.assert_array_equal(found, il.load(parse(CROWD))(boxes, scores))


# As in a text-to-speech model: each token is repeated for as many frames as is predicted for it.
DURATIONS = """(float[1,T,4] x) => (float[?,?,?] y, float[?] best, float[?,?] tiled)
    <int64 zero = {0}, int64 one = {1}, int64[1] last = {2}, int64[1] o = {0}, int64[1] single = {1},
     int64[1] four = {4}, int64[1] all = {-1}, float half = {0.5}> {
    score = ReduceMean<keepdims=0>(x, last)
    exact = Exp(score)
    rounded = Ceil(exact)
    durations = Cast<to=7>(rounded)
    ends = CumSum(durations, one)
    total = ReduceMax<keepdims=0>(ends)
    frames = Range(zero, total, one)
    column = Unsqueeze(frames, single)
    passed = GreaterOrEqual(column, ends)
    counted = Cast<to=7>(passed)
    tokens = ReduceSum<keepdims=0>(counted, single)
    spread = Gather<axis=1>(x, tokens)
    length = Unsqueeze(total, o)
    shape = Concat<axis=0>(single, length, four)
    halves = Expand(half, shape)
    scaled = Mul(spread, halves)
    flat = Reshape(scaled, all)
    y = Reshape(flat, shape)
    front = Slice(flat, o, length)
    best, places = TopK(flat, length)
    repeats = Concat<axis=0>(length, single)
    row = Unsqueeze(front, o)
    tiled = Tile(row, repeats)
}"""


def test_computed_sizes_compile_once():
    generator = np.random.default_rng(0)
    feeds = [{"x": generator.standard_normal((1, size, 4), np.float32)} for size in (7, 12, 7, 5, 20)]
    _, program = check_all(DURATIONS, feeds)
    assert "in 2 segments" in program.explain()


def test_sizes_from_an_input_are_symbols_of_one_plan():
    text = """(float[N] x, int64[2] shape, int64[1] start) => (float[?,?] y) <int64[1] end = {9999}> {
        a = Slice(x, start, end)
        b = Reshape(a, shape)
        y = Neg(b)
    }"""
    cases = [(14, [3, -1], 2), (31, [5, -1], 1), (20, [4, -1], 4)]
    feeds = [
        {"x": sparse(size, 0), "shape": np.array(shape), "start": np.array([start])}
        for size, shape, start in cases
    ]
    model, program = check_all(text, feeds)
    assert program.kernel_count == 1
    other = {"x": sparse(9, 0), "shape": np.array([2, 3]), "start": np.array([-6])}
    assert_matches_reference(model, program, other)
    with pytest.raises(il.ShapeError, match="Reshape at node 'b'"):
        program.run(other | {"shape": np.array([2, 4])})


@pytest.mark.parametrize("halving", ["Floor(a) a = Mul(f, half)", "Ceil(a) a = Div(f, three)"])
def test_sizes_that_pass_through_floats_stay_symbolic(halving):
    text = f"""(float[N] x) => (float[?] y) <float half = {{0.5}}, float three = {{3}}, int64[1] o = {{0}}> {{
        n = Shape(x) f = Cast<to=1>(n) b = {halving} end = Cast<to=7>(b) y = Slice(x, o, end)
    }}"""
    _, program = check_all(text, [{"x": sparse(size, 0)} for size in (9, 10, 11, 12, 100)])
    assert program.kernel_count == 1


def test_a_root_of_a_constant_leaves_its_neighbours_symbolic():
    text = """(float[N,9] x) => (float[?,?,?] y) <float[1] area = {9}, float half = {0.5}> {
        root = Pow(area, half) side = Cast<to=7>(root) n = Shape<end=1>(x)
        shape = Concat<axis=0>(n, side, side) y = Reshape(x, shape)
    }"""
    check_all(text, [{"x": sparse((size, 9), 0)} for size in (2, 3, 7)])


def test_a_huge_computed_size_is_refused():
    text = """(float[N] x) => (float[?] y) { s = ReduceSum(x) n = Cast<to=7>(s) y = ConstantOfShape(n) }"""
    program = il.load(parse(text))
    assert (
        program(np.float32([1, 2])).tolist()
        == reference(parse(text), {"x": np.float32([1, 2])})["y"].tolist()
    )
    for size in (1e15, 1e30, -4):
        with pytest.raises(il.ShapeError):
            program(np.float32([size, 1]))


def test_large_constants_are_left_to_kernels():
    text = """() => (int64[1,?] y) <int64[1] n = {SIZE}> {
        ones = ConstantOfShape<value=float[1] {1}>(n) y = NonZero(ones)
    }"""
    for size in (5, 100_000):
        np.testing.assert_array_equal(il.load(parse(text.replace("SIZE", str(size))))(), [np.arange(size)])
    with pytest.raises(il.ModelError, match="memory"):
        il.load(parse(text.replace("SIZE", str(2**50))))


def test_many_cuts_need_no_deep_stack():
    steps = " ".join(
        f"k{n} = Greater(v{n}, zero) c{n} = Compress(v{n}, k{n}) s{n} = Squeeze(c{n}) "
        f"v{n + 1} = Sub(s{n}, one)"
        for n in range(150)
    )
    text = f"(float[N] v0) => (float[?] v150) <float zero = {{0}}, float one = {{1}}> {{ {steps} }}"
    assert il.load(parse(text))(np.arange(153, dtype=np.float32)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("has_break", [False, True])
def test_a_checked_attention_reports_no_nan_for_a_row_that_is_all_masked(has_break):
    text = f"""(float[1,2,4,8] x, float[4,4] given, float[2] s)
        => (float[] c, float[1,2,4,8] y, float[1,2,4,4] p) {{
        q = Relu(x)
        mask = Neg(given)
        sizes = Cast<to=7>(s)
        c = {"ConstantOfShape(sizes)" if has_break else "Neg(s)"}
        y, , , p = Attention<qk_matmul_output_mode=3>(q, x, x, mask)
    }}"""
    program = il.load(parse(text, 23), check_numerics=True, unchecked=["given"])
    x, given = sparse((1, 2, 4, 8), 0), np.zeros((4, 4), np.float32)
    given[1] = given[2, :2] = np.inf
    weights = np.exp(np.maximum(x, 0) @ x.mT / np.sqrt(8) - given)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    _, y, p = program(x, given, np.float32([2, 3]))
    np.testing.assert_allclose(p, weights, atol=1e-6)
    np.testing.assert_allclose(y, weights @ x, atol=1e-5)
    given[3, 0] = -np.inf
    with pytest.raises(il.NumericsError, match=r"Attention.* made NaN at index \(0, 0, 3, 0\)"):
        program(x, given, np.float32([2, 3]))


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_attention_stores_no_scores_and_zeroes_the_rows_that_are_all_masked(kind, dtype):
    text = f"""({kind}[1,2,N,8] x, {kind}[1,2,N,8] v, bool[N,N] mask) => ({kind}[1,2,N,8] y) {{
        y = Attention<is_causal=1>(x, x, v, mask)
    }}"""
    program, x = il.load(parse(text, 23), check_numerics=True), sparse((1, 2, 20, 8), 0).astype(dtype)
    mask, wide = np.random.default_rng(0).random((20, 20)) < 0.5, x.astype(np.float64)
    mask[7, :8] = False
    weights = np.exp(wide @ wide.mT / np.sqrt(8)) * np.tril(mask)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    np.testing.assert_allclose(program(x, x, mask), weights @ wide, atol=20 * np.finfo(dtype).eps)
    x, mask = np.zeros((1, 2, 1000, 8), dtype), np.ones((1000, 1000), bool)
    # There is room for the mask as floats, but not for the scores of both heads.
    assert program.bind(x, x, mask, out=x.copy()).scratch_bytes < 5 * mask.size
