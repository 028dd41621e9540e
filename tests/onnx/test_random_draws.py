"""Random nodes advance from run to run, however they are run, and a seed fixes the sequence."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask.array
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from tests.helpers.draws import sequence
from tests.helpers.onnx_models import parse

X = np.zeros(64, np.float32)
NODES = [
    "RandomUniformLike{}(x)",
    "RandomNormalLike{}(x)",
    "Bernoulli{}(half)",
    "Dropout{}(half, ratio, training)",
]


def model(node="RandomUniformLike<seed=7.0>(x)", **options):
    text = f"""(float[n] x) => (float[n] y) <float ratio = {{0.5}}, bool training = {{1}}> {{
        half = Add(x, ratio) y = {node} }}"""
    return il.load(parse(text), **options)


def dispatched(binding, y):
    binding.dispatch()
    return y.copy()


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("is_seeded", [False, True])
def test_each_run_draws_anew_and_only_a_seed_repeats_the_sequence(node, is_seeded):
    node = node.format(("<seed=7>" if "Dropout" in node else "<seed=7.0>") * is_seeded)
    program, y = model(node), np.empty_like(X)
    binding = model(node, threads=1).bind(X, out=y)
    called, bound = [program(X) for _ in range(3)], [dispatched(binding, y) for _ in range(3)]
    assert len(np.unique(bound, axis=0)) == 3
    assert len(np.unique(called + bound, axis=0)) == (3 if is_seeded else 6)
    assert np.array_equal(called, bound) == is_seeded


def test_a_binding_on_a_device_draws_the_same_sequence(device):
    program, y = model(device=device), np.empty_like(X)
    binding = program.bind(X, out=y)
    assert_array_equal([dispatched(binding, y), program(X), dispatched(binding, y)], sequence(3))


def test_all_ways_of_running_share_one_sequence():
    program, y, same = model(), np.empty_like(X), X.copy()
    binding, twice = program.bind(X, out=y), il.jit(lambda x: (program(x), program(x)))
    program.explain()
    draws = [program(X), dispatched(binding, y), *twice(X), *twice(X), program(np.zeros(99, "f"))[:64]]
    # The second call finds that its arrays overlap otherwise than those of the first, and starts over.
    draws += [program(X, out=y).copy(), program(same, out=same)]
    draws.append(np.asarray(program(X, out=il.TensorBuffer.create_dynamic("float32"))))
    assert_array_equal(draws, sequence(10))
    program.variables["draws_0"].fill(2)
    assert_array_equal(program(X), draws[2])


def test_a_call_that_fails_uses_up_no_draw():
    program = model()
    checked = il.jit(lambda x: program(x) + il.log(x), check_numerics=True)
    with pytest.raises(il.NumericsError):
        checked(X)
    assert_array_equal(checked(X + 1), sequence(1)[0])


def test_each_iteration_and_each_segment_takes_the_next_draw():
    text = """(int64 n) => (float[?,?] y) {
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float[64] r) {
            d = Identity(c) r = RandomUniform<shape=[64], seed=7.0>() }>
    }"""
    program, out, steps = il.load(parse(text)), il.TensorBuffer.create_dynamic("float32"), np.array(3)
    draws = [*program(steps), *np.array(program(steps, out=out))]
    binding = program.bind(steps, out=out)
    for steps[...] in (2, 4):
        binding.dispatch()
        draws += list(np.array(out))
    assert_array_equal(draws, sequence(12))


@pytest.mark.parametrize("way", ["call", "out", "bind"])
def test_a_call_that_fails_in_a_later_segment_uses_up_no_draw(way):
    text = """(int64 n, int64 at) => (float[64] first, float[64] y) {
        first = RandomUniform<shape=[64], seed=7.0>()
        rows = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float[64] r) {
            d = Identity(c) r = RandomUniform<shape=[64], seed=7.0>() }>
        y = Gather(rows, at)
    }"""
    program, steps, at, out = il.load(parse(text)), np.array(3), np.array(2), (X.copy(), X.copy())
    binding = program.bind(steps, at, out=out)
    run = {
        "call": lambda: program(steps, at),
        "out": lambda: program(steps, at, out=out),
        "bind": lambda: binding.dispatch() or out,
    }[way]
    assert_array_equal(run(), sequence(3)[[0, 2]])
    at[...] = 3
    with pytest.raises(il.BoundsError):
        run()
    at[...] = 2
    with pytest.raises(il.ShapeError):
        program(steps, at, out=(X.copy(), X[1:].copy()))
    assert_array_equal(run(), sequence(6)[[1, 5]])


def test_threads_never_get_the_same_draw():
    program = model()
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(program, [X] * 100))
    assert_array_equal(np.unique(draws, axis=0), np.unique(sequence(100), axis=0))


def test_each_copy_goes_on_from_where_it_was_pickled():

    program = model()
    program(X)
    contents = [pickle.dumps(program), cloudpickle.dumps(il.jit(lambda x: program(x)))]
    for copy in [program, *map(pickle.loads, contents * 2)]:
        assert_array_equal([copy(X), copy(X)], sequence(3)[1:])


def test_each_call_on_dask_arrays_takes_one_draw_for_all_its_chunks():
    text = "(float[n,64] x) => (float[n,64] y) { r = RandomUniform<shape=[64], seed=7.0>() y = Add(x, r) }"
    program, x = il.load(parse(text)), dask.array.zeros((4, 64), dtype="float32", chunks=(2, 64))
    for result, expected in zip(dask.compute(program(x), program(x)), sequence(2), strict=True):
        assert_array_equal(result, [expected] * 4)
