"""Variables: NumPy's assignment in place, whole after a failure, and safe between threads."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from tests.helpers.random_programs import random_program


def address(variable):
    return np.asarray(variable).ctypes.data


def test_it_owns_a_copy_and_gives_snapshots_and_a_live_view():
    initial = np.zeros(3, np.float32)
    v = il.Variable(initial)
    view, snapshot, place = np.asarray(v), v.read(), address(v)
    v.assign([1, 2, 3])
    v *= 2
    assert isinstance(v, il.Variable)
    assert (view.tolist(), address(v), v.shape, v.dtype) == ([2, 4, 6], place, (3,), np.float32)
    assert not initial.any() and not snapshot.any() and not view.flags.writeable
    assert (v + 1).tolist() == [3, 5, 7]
    assert (np.cumsum(v).tolist(), np.sqrt(v * v).tolist(), v[1:].tolist()) == ([2, 6, 12], [2, 4, 6], [4, 6])
    assert pickle.loads(pickle.dumps(v)).read().tolist() == [2, 4, 6]


STATEMENTS = [
    "v[:, 3:0:-2] = [1, 2]",
    "v[1:] = v[:-1]",
    "v += v[::-1]",
    "v[...] = v.T",
    "v[2] = 7",
    "v[2][3] = v[4, 5]",
    "v[0, 0], v[1, 1] = v[1, 1], v[0, 0]",
    "v[-1, 1::2] *= v[0, ::2]",
    "v[None, 1, ..., -3:] = v[3, :3]",
    "v[5:2] = 1",
    "v //= 3",
    "v[v > 100] = 0",
    "v[[3, -1, 3]] = v[:3] + 1",
    "v[None][[0, 0, -1]] += 1",
    "v[:, :, None][..., [0] * 13] = np.arange(13)",
    "v[::-2, np.array([[5, 6], [6, 5]])] = [[1, 2], [3, 4]]",
    "v[v[0] % 40, v[1] % 7] += np.arange(40)",
    "np.subtract(1, v, out=v)",
]


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("how", ["directly", "as an argument", "captured"])
@pytest.mark.sweep
def test_assignment_follows_numpy(statement, how):
    expected = np.arange(1600).reshape(40, 40)
    v = il.Variable(expected)

    def run(v):
        exec(statement, {"np": np, "v": v})

    compiled = {"directly": run, "as an argument": il.jit(run), "captured": lambda _: captured()}[how]
    captured = il.jit(lambda: run(v))
    for _ in range(2):
        run(expected)
        compiled(v)
        assert_array_equal(v.read(), expected)


def test_reads_and_writes_keep_program_order_and_fuse():
    v = il.Variable(np.arange(8.0).reshape(2, 4))

    def step(x):
        before = v[0] + 0
        v[0] = il.exp(x) * 2
        return before, v[0] + v[1]

    before, after = il.jit(step)(np.zeros(4))
    assert (before.tolist(), after.tolist()) == ([0, 1, 2, 3], [6, 7, 8, 9])

    def store(x):
        v[1, ::2] = il.exp(x) * 2

    program = il.jit(store).compile(np.zeros(2))
    binding = program.bind(np.zeros(2))
    binding.dispatch()
    assert (program.kernel_count, binding.scratch_bytes, v[1].tolist()) == (1, 0, [2, 5, 2, 7])


def test_a_variable_is_an_output_and_may_be_passed_and_captured_at_once():
    v = il.Variable(np.ones(3, np.float32))
    assert il.jit(lambda x: x + v)(np.asarray(v), out=v) is v
    assert il.add(np.asarray(v), 1, out=v) is v

    @il.jit
    def both(same):
        same += 1
        return v * 1

    assert both(v).tolist() == [4, 4, 4]
    il.jit(lambda x: -x).compile(v).bind(v, out=v).dispatch()
    assert v.read().tolist() == [-4, -4, -4]


@pytest.mark.parametrize("check_numerics", [False, True])
@pytest.mark.cpu_only
def test_a_run_time_position_compiles_once_and_costs_by_the_slice(check_numerics):
    cache = il.Variable(np.zeros((2, 8, 2048, 64), np.float32))

    @il.jit(check_numerics=check_numerics)
    def store(position, keys):
        cache[:, :, position] = keys * 2

    keys = np.ones((2, 8, 64), np.float32)
    store(0, keys)
    cache[:, :, 1] = keys
    before = il.stats()
    tracemalloc.start()
    for position in range(2, 2048, 2):
        store(position, keys * position)
        cache[:, :, position + 1] = keys
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert il.stats() == before
    # Python's own free lists fill up meanwhile, by about as much as 40 slices of the 2048.
    assert peak < 100 * keys.nbytes
    assert_array_equal(cache[1, 7, 2:, 63], [1 if each % 2 else 2 * each for each in range(2, 2048)])
    with pytest.raises(il.BoundsError, match="index 2048"):
        store(2048, keys)


@pytest.mark.cpu_only
def test_a_bound_position_can_vary_and_a_bad_one_is_undone_by_the_slice():
    cache, position, keys = (
        il.Variable(np.zeros((4, 4096, 64), np.float32)),
        np.array(0),
        np.ones((4, 64), np.float32),
    )

    def store(position, keys):
        cache[:, position] = keys

    binding = il.jit(store).compile(position, keys).bind(position, keys)
    tracemalloc.start()
    for position[...] in (5, -1):
        binding.dispatch()
    position[...] = 4096
    with pytest.raises(il.BoundsError, match="index 4096 is out of range"):
        binding.dispatch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.asarray(cache).nbytes / 50
    assert np.flatnonzero(cache.read().any((0, 2))).tolist() == [5, 4095]


def test_a_call_that_fails_leaves_every_variable_as_it_was():
    rows, total, result = (il.Variable(np.ones(shape, np.float32)) for shape in [(6, 50), (50,), (50,)])

    def step(x, ids, total):
        rows[1] = x
        rows.reshape(-1)[::7] += 1
        total += x
        return il.take(il.log(rows[1] + total), ids)

    function, x, ids = il.jit(step, check_numerics=True), np.full(50, 3, np.float32), np.arange(50)
    binding = function.compile(x, ids, total).bind(x, ids, total, out=result)
    for run in (lambda: function(x, ids, total, out=result), binding.dispatch):
        for array, value, error in ((x, -9, il.NumericsError), (ids, 50, il.BoundsError)):
            good, array[-1] = array[-1], value
            with pytest.raises(error):
                run()
            array[-1] = good
            assert all((each.read() == 1).all() for each in (rows, total, result))
    for refused in (
        lambda: rows.assign(np.zeros(7)),
        lambda: il.add(rows, 1, out=total),
        lambda: rows.__setitem__(6, 0),
    ):
        with pytest.raises(il.InlocoError):
            refused()
    assert (rows.read() == 1).all()
    binding.dispatch()
    assert (total.read() == 4).all()


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sweep
def test_random_writes_are_undone_when_a_later_check_fails(seed):
    function, source, _, _, inputs = random_program(Random(seed), writes=True)
    variables = [il.Variable(each) for each in inputs]

    @il.jit
    def checked(first, second, fault):
        results = function(first, second)
        il.check_numerics(fault, "planted")
        return results

    with pytest.raises(il.NumericsError):
        checked(*variables, np.float32("nan"))
    for variable, values in zip(variables, inputs, strict=True):
        assert_array_equal(variable.read(), values, source)
    checked(*variables, np.float32(0))
    function(*inputs)
    for variable, values in zip(variables, inputs, strict=True):
        assert_array_equal(variable.read(), values, source)


def test_concurrent_calls_lose_no_update_and_do_not_deadlock():
    a, b = (il.Variable(np.zeros(100_000, np.int64)) for _ in range(2))

    @il.jit
    def move(source, target):
        source -= 1
        target += 2

    def work(number):
        move(*((a, b) if number % 2 else (b, a)))
        a[:50_000] += 1
        a[50_000:] += 1
        assert len(set(a.read()[:50_000:499].tolist())) == 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(600)))
    assert_array_equal(a.read(), 900)
    assert_array_equal(b.read(), 300)


def test_what_would_silently_freeze_a_variable_is_refused():
    v = il.Variable([1.0, 2.0])
    with pytest.raises(il.ArgumentError, match="use the variable itself"):
        il.jit(lambda x: x + np.asarray(v))(np.ones(2))
    with pytest.raises(il.ArgumentError, match="outside the jitted function"):
        il.jit(lambda x: x + il.Variable([1.0, 2.0]))(np.ones(2))


@pytest.mark.cpu_only
def test_a_checked_assignment_saves_nothing_unless_its_values_are_bad():
    variable, values = il.Variable(np.zeros((64, 4096), np.float32)), np.ones((32, 2048), np.float32)

    @il.jit(check_numerics=True)
    def assign(values):
        variable[::2, 1::2] = values

    expected = variable.read()
    for run in (lambda: assign(values), assign.compile(values).bind(values).dispatch):
        run()
        values[:] += 1
        expected[::2, 1::2] = values
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < values.nbytes / 4
        values[:] += 1
        values[-1, -2] = np.inf
        with pytest.raises(il.NumericsError) as failure:
            run()
        assert (failure.value.origin, failure.value.index) == ("values", (31, 2046))
        assert_array_equal(variable.read(), expected)
        values[-1, -2] = 0
