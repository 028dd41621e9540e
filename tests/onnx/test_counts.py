"""Sizes that come from data and stay within one artifact, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._dispatch import dispatcher
from tests.helpers.buffers import fenced, fenced_bytes
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import assert_matches_reference, compiled, parse, reference
from tests.helpers.random_selections import candidates, random_selection

SEEDS = seeds(9)
DETECTOR = """(float[N,4] boxes, float[N] scores) => (float[K,4] picked, float[K] ranks)
    <float half = {0.5}, int64[1] most = {100}, int64[1] few = {5}, int64 two = {2}, int64[1] first = {0},
     int64[2] front = {0, 1}> {
    keep = Greater(scores, half) found = NonZero(keep) at = Transpose(found)
    b = GatherND(boxes, at) s = GatherND(scores, at)
    image = Unsqueeze(b, first) classes = Unsqueeze(s, front)
    triples = NonMaxSuppression(image, classes, most, half) kept = Gather<axis=1>(triples, two)
    kept_boxes = Gather(b, kept) kept_scores = Gather(s, kept)
    length = Shape(kept) k = Min(length, few) ranks, order = TopK(kept_scores, k)
    picked = Gather(kept_boxes, order)
}"""
# The number of candidates, and their best score. With the least of these a filter leaves nothing.
CASES = [(60, 1), (60, 1 / 16), (50, 1 / 2), (41, 17 / 32)]


def work():
    return compiled(), il.stats()["traces"], il.stats()["plans"]


def is_whole(program):
    return "segments" not in program.explain()


@pytest.mark.parametrize("seed", dict.fromkeys([*SEEDS, 295]))
@pytest.mark.sweep
def test_random_selections(seed, monkeypatch):
    def spoilt_arena(_, size):
        arena = fenced_bytes(size, at_end=seed % 2)
        arena.fill(0xFE)
        return arena

    monkeypatch.setattr(dispatcher.Dispatcher, "_take_arena", spoilt_arena)
    needs_sizes = seed % 3 == 2
    model = parse(random_selection(seed, needs_sizes))
    program = il.load(model, check_numerics=seed % 4 == 1)
    for size, best in CASES:
        feeds = {name: fenced(each) for name, each in candidates(size, seed, best).items()}
        assert_matches_reference(model, program, feeds)
        assert needs_sizes or is_whole(program)


def test_a_prepared_detector_builds_nothing_more_and_is_stored_whole(tmp_path):
    onnx.save(model := parse(DETECTOR), path := tmp_path / "model.onnx")
    prepared = il.load(path).prepare({"boxes": (range(20, 90), 4)})
    before = work()
    for program in (prepared, il.load(path)):
        for seed, (size, best) in enumerate(CASES * 3):
            assert_matches_reference(model, program, candidates(size + seed, seed, best))
        assert is_whole(program) and program.outputs["picked"].shape == ("K", 4)
    assert work() == before


def test_a_detector_on_a_gpu(device):
    model = parse(DETECTOR)
    program = il.load(model, device=device)
    for seed, (size, best) in enumerate(CASES * 2):
        assert_matches_reference(model, program, candidates(size, seed, best))
    assert is_whole(program)


def test_bound_buffers_follow_the_counts():
    model, feeds = parse(DETECTOR), candidates(60, 0)
    outs = {name: il.TensorBuffer((0,), "float32", is_dynamic=True) for name in ("picked", "ranks")}
    binding = il.load(model).bind(feeds, out=outs)
    for seed, (_, best) in enumerate(CASES):
        feeds["scores"][...] = candidates(60, seed, best)["scores"]
        binding.dispatch()
        for name, expected in reference(model, feeds).items():
            assert_array_equal(outs[name], expected, strict=True)


def test_results_keep_no_large_block_and_a_large_limit_cuts():
    program = il.load(parse("(float[N] x) => (int64[1,?] y) { y = NonZero(x) }"))
    for size in (100_000, 3_000_000, 50_000):
        x = np.zeros(size, np.float32)
        x[::1000] = 1
        assert_array_equal(y := program(x), np.nonzero(x))
        assert y.base is None and is_whole(program) == (size < 1_000_000)


def test_errors_give_the_real_sizes():
    text = """(float[N] x, int64[65] at) => (float[?] y, float[?] best) <int64[1] k = {2}> {
        keep = Cast<to=9>(x) a = Compress(x, keep) y = Gather(a, at) best, places = TopK(a, k)
    }"""
    program, at = il.load(parse(text)), np.zeros(65, np.int64)
    for x, index, size in [([0, 0, 0], 0, 0), ([1, 0, 2], 2, 2), ([1, 0, 2], -3, 2)]:
        with pytest.raises(il.BoundsError, match=f"'y'.*index {index} .* of size {size}"):
            program(np.float32(x), at + index)
    for x in ([1, 0, 0], [1]):
        with pytest.raises(il.ShapeError, match=r"TopK.*k is 2.*\(1,\)"):
            program(np.float32(x), at)
    assert program(np.float32([1, 0, 2]), at)[1].tolist() == [2, 1]


@pytest.mark.parametrize(
    "last",
    [
        "y = ReduceMean<keepdims=0>(a)",
        "y = ReduceMax<keepdims=0>(a)",
        "b = Softmax(a) y = ReduceSum<keepdims=0>(b)",
        "n = Size(a) f = Cast<to=1>(n) y = Sqrt(f)",
        "y = MatMul(a, a)",
        """n = Size(a) y = Loop(n, "", zero) <body = g (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c) e = Gather(a, i) t = Add(s, e) }>""",
    ],
)
@pytest.mark.sweep
def test_what_is_made_of_nothing_is_as_for_an_empty_input(last):
    counted, given = (
        il.load(parse(f"(float[N] x) => (float y) <float zero = {{0}}> {{ {first} {last} }}"))
        for first in ("keep = Greater(x, zero) a = Compress(x, keep)", "a = Identity(x)")
    )
    for x in np.float32([[1, -1, 2], [-1, -1, -1], [-1, 3, -1]]):
        np.testing.assert_allclose(counted(x), given(x[x > 0]), rtol=1e-6)


def test_more_counts_than_one_plan_takes():
    parts = " ".join(f"k{n} = Greater(x, zero) c{n} = Compress(x, k{n})" for n in range(130))
    text = f"(float[3] x) => (float[?] c0, float[?] c129) <float zero = {{0}}> {{ {parts} }}"
    assert [each.tolist() for each in il.load(parse(text))(np.float32([1, -1, 2]))] == [[1, 2]] * 2
