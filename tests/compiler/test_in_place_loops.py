"""In-place loops, built from the graph's own parts, against plain Python."""

import numpy as np

import inloco as il
from inloco._graph.in_place_loop import LoopTracing, State
from inloco._graph.scan_loop import placeholder
from inloco._tracing.number import as_position, size_number
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace


def plain(steps, step, *arrays, is_flagged=False):
    """Calls `step(number, *arrays)`, which writes to them. If `is_flagged`, the first can end the loop."""
    for number in range(steps):
        if is_flagged and not arrays[0]:
            break
        step(number, *arrays)


def native(steps, step, *arrays, is_flagged=False):
    firsts = [each.node for each in arrays]
    loop = LoopTracing(as_position(steps), current_trace().effects)
    placeholders = [placeholder(each.dtype, each.sizes) for each in arrays]
    inner = list(map(Tensor, placeholders))
    step(size_number(loop.counter), *inner)
    states = list(map(State, placeholders, firsts, [each.node for each in inner]))
    for each, last in zip(arrays, loop.finish(states, placeholders[0] if is_flagged else None), strict=True):
        each.assign(Tensor(last))


def assert_as_plain(function, *arrays):
    ours, theirs = ([each.copy() for each in arrays] for _ in range(2))
    results = il.jit(function)(native, *ours), function(plain, *theirs)
    for got, wanted in zip([results[0], *ours], [results[1], *theirs], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_a_triangular_nest_updates_an_argument():
    def sweep(repeat, a):
        def row(i, a):
            def element(j, a):
                a[i, j + 1] += a[i, j] * a[j, i]

            repeat(i, element, a)
            a[i, :i] *= 0.5

        repeat(a.shape[0], row, a)
        return a.sum(0)

    for size in (5, 9):
        assert_as_plain(sweep, np.random.default_rng(size).random((size, size)))


def test_states_may_swap_and_be_read_afterwards_as_they_were():
    def swapping(repeat, a, steps):
        def step(_, old, new):
            old[...], new[...] = new.copy(), old + new[::-1]

        first, second = a.copy(), a * 2
        repeat(steps, step, first, second)
        return first - second + a

    jitted, a = il.jit(swapping), np.arange(7.0)
    for steps in (1, 2, 5):
        np.testing.assert_array_equal(jitted(native, a, steps), swapping(plain, a, steps))


def test_a_flag_ends_a_loop_before_a_step():
    def halving(repeat, x):
        def step(_, flag, x):
            x *= 0.5
            flag[...] = x.max() > 1

        flag = np.where(x.max() > 1, 1, 0)
        repeat(2**62, step, flag, x, is_flagged=True)
        return x + 1

    for peak in (0.5, 100.0):
        assert_as_plain(halving, np.array([0.1, peak]))
