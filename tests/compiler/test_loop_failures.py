"""Errors and Ctrl-C in compiled loops."""

import _thread
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il

SIZE = 12


def roots(a, x, scale, picks):
    shift = np.log(scale)
    for i in il.range(3, a.shape[0], 2):
        for j in il.range(i, 0, -1):
            a[j:, :i] = np.sqrt(a[j:, :i] - x[j] + shift) + 2
        a[0, i] = x[:i][picks[i]]


def failure(function, *arguments):
    with pytest.raises(il.InlocoError) as caught:
        function(*arguments)
    return caught.value


def test_an_error_names_its_iteration_and_an_index_into_that_iterations_shape():
    checked, first = il.jit(roots, check_numerics=True), roots.__code__.co_firstlineno
    outer, inner = (f"the loop at test_loop_failures.py:{first + each}" for each in (2, 3))

    def spoilt(name, index, value):
        arrays = {"a": np.full((SIZE, SIZE), 4.0), "x": np.ones(SIZE), "scale": np.ones(1)}
        arrays["picks"] = np.zeros(SIZE, np.int64)
        arrays[name][index] = value
        return arrays.values()

    # Column 5 is first met when i is 7, and row 2 when j is 2. So are all later rows by then.
    error = pickle.loads(pickle.dumps(failure(checked, *spoilt("a", (2, 5), -1))))
    assert (error.operator, error.index, error.iterations, error.operands) == ("sqrt", (0, 5), (7, 2), (-2,))
    assert str(error).endswith(f"in the iteration where {outer} is at 7 and {inner} is at 2")
    error = failure(checked, *spoilt("a", (10, 3), -1))
    assert (error.index, error.iterations) == ((5, 3), (5, 5))

    error = failure(checked, *spoilt("picks", 9, 9))
    assert isinstance(error, il.BoundsError)
    assert str(error).endswith(
        f"9 is out of range for an axis of size 9, in the iteration where {outer} is at 9"
    )

    for name, index in (("a", (4, 6)), ("x", (8,))):
        error = failure(checked, *spoilt(name, index, np.nan))
        assert (error.operator, error.origin, error.index, error.iterations) == ("input", name, index, ())
    error = failure(checked, *spoilt("scale", 0, -1))
    assert (error.operator, error.iterations) == ("log", ())
    # Nothing reads this one, and nothing scans the array.
    checked(*spoilt("a", (0, 0), np.nan))


def test_what_does_not_run_raises_nothing():
    @il.jit(check_numerics=True)
    def idle(total, x, steps):
        for i in il.range(steps[0]):
            total += np.log(x) * i
        il.cond(steps[1] > 0, lambda: total.__iadd__(np.sqrt(x)), lambda: total)

    total, x = np.ones(SIZE), -np.ones(SIZE)
    idle(total, x * np.nan, np.array([-5, 0]))
    assert_array_equal(total, 1)
    error = failure(idle, total.copy(), x, np.array([2, 0]))
    assert (error.operator, error.iterations) == ("log", (0,))
    error = failure(idle, total.copy(), x, np.array([0, 1]))
    assert (error.operator, error.iterations) == ("sqrt", ())


def test_a_mask_that_a_step_writes_is_not_blamed_on_the_input_later():
    @il.jit(check_numerics=True)
    def strike_out(x):
        for i in il.range(1, x.shape[0]):
            x[i] = x[i - 1] * 2
            x[i] = np.where(x[i] > 9, -np.inf, x[i])
        return x[1:] + 1, x[0] + 1

    assert strike_out(np.ones(SIZE))[0].tolist() == [3, 5, 9, *[-np.inf] * 8]
    assert failure(strike_out, np.full(SIZE, np.nan)).operator == "input"


@pytest.mark.cpu_only
def test_a_failed_loop_restores_a_variable_and_saves_only_what_it_may_write():
    values = np.random.default_rng(0).random((2000, 100)) + 1
    table = il.Variable(values)

    @il.jit(check_numerics=True)
    def lower(first, amounts):
        for i in il.range(amounts.shape[0]):
            table[first + i, i:] = np.sqrt(table[first + i, i:] - amounts[i])

    amounts = np.arange(SIZE) / 4
    failure(lower, 700, amounts)
    tracemalloc.start()
    error, peak = failure(lower, 700, amounts), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error.iterations > (0,) and peak < values.nbytes / 8
    assert_array_equal(table.read(), values)


@pytest.mark.cpu_only
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["while_loop", "range"])
def test_another_thread_runs_and_ctrl_c_ends_an_endless_loop(kind):
    state = il.Variable(np.zeros(200))
    live = np.asarray(state)

    def step(x):
        state[:2] += x[0]
        return x[::-1] + 0

    @il.jit
    def spin(x):
        if kind == "while_loop":
            return il.while_loop(lambda x: x[0] > 0, step, x)
        for _ in il.range(1 << 40):
            for _ in il.range(1 << 40):
                x = step(x)
        return x

    def interrupt_once_written():
        while not live.any():
            threading.Event().wait(0.01)
        _thread.interrupt_main()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_once_written, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            spin(np.ones(200))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_array_equal(state.read(), 0)
