"""Loop nests that are compiled into one kernel, against NumPy and against the launches that they replace."""

import _thread
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._artifact.instructions import WORK_PER_THREAD, Header, Opcode, decoded
from inloco._compiler import assembly, nests, profiling


def opcodes_of(artifact):
    table = np.frombuffer(artifact.table, np.int64)
    body = decoded(memoryview(artifact.instructions).cast("i"), table[Header.BODY], table[Header.END])
    return [each.opcode for each in body]


def mixed(a, x, flags):
    """Inlined steps and called ones, which hand each other scalars of several widths."""
    total, small, x = 0.0, flags[0], x.copy()
    for i in il.range(a.shape[0]):
        for j in il.range(i // 2, i):
            total += np.sin(a[i, j]) * a[j, i]
            small = small + flags[j]
        scale = a[i, :i] @ x[:i] + total
        x[i:] += np.tanh(scale) * a[i, i:]
        total *= 0.5
    return x, total, small


def test_a_nest_is_one_instruction_with_the_bits_of_its_launches(monkeypatch):
    random = np.random.default_rng(0)
    arguments = random.random((37, 37)), random.random(37), random.integers(0, 255, 37, np.uint8)
    for each in arguments:
        each.flags.writeable = False
    with profiling.keeping_plans() as plans:
        compiled = il.jit(mixed, device="cpu")(*arguments)
        monkeypatch.setattr(assembly, "nests_of", lambda *_: [])
        launched = il.jit(mixed, device="cpu")(*arguments)
    whole, interpreted = map(opcodes_of, plans)
    assert (whole.count(Opcode.NEST), whole.count(Opcode.LOOP), interpreted.count(Opcode.LOOP)) == (1, 0, 2)
    with np.errstate(over="ignore"):
        for ours, theirs, wanted in zip(compiled, launched, mixed(*arguments), strict=True):
            assert_array_equal(ours, theirs, strict=True)
            assert_allclose(ours, wanted, rtol=1e-12)


def test_a_large_step_has_the_same_bits_on_threads():
    def normalised(x, steps):
        x, peak = x.copy(), 0.0
        for i in il.range(steps):
            peak += x[i]
            x[i:] = (x[i:] + peak) / x[i:].sum()
        return x

    x = np.random.default_rng(1).random(300_000)
    alone, shared = (il.jit(normalised, threads=each)(x, 3) for each in (1, 3))
    assert_array_equal(alone, shared)
    assert_allclose(shared, normalised(x, 3), rtol=1e-12)


def test_a_loop_of_many_strips_takes_each_step_once_and_in_order():
    def shifted(x, back):
        for i in il.range(back, x.shape[0]):
            x[i] += x[i - back]

    jitted = il.jit(shifted, device="cpu")
    for back in (2, 100):
        x = np.arange(140_000) % 7
        wanted = x.reshape(-1, back).cumsum(0).ravel()
        jitted(x, back)
        assert_array_equal(x, wanted)


def test_a_nest_stops_at_the_first_bad_index():
    def tally(counts, places):
        for i in il.range(places.shape[0]):
            counts[places[i]] += 1

    jitted, counts = il.jit(tally), np.zeros(4, np.int64)
    jitted(counts, np.array([3, -1, 0, 3, 1]))
    assert counts.tolist() == [1, 1, 0, 3]
    with pytest.raises(il.BoundsError, match="index 9 "):
        jitted(counts, np.array([0, 1, 9, 5, 2]))
    assert counts[2] == 0


def endless(x):
    return il.while_loop(lambda x: x[0] < 2, lambda x: x * x, x)


def long(x):
    total = x[0]
    for _ in il.range(1 << 60):
        total = total * total
    return total


def endless_in_the_last_step(x):
    out = np.empty(x.shape)
    for i in il.range(x.shape[0]):
        out[i] = il.while_loop(lambda each: each > 0, lambda each: each * each, x[i])
    return out


@pytest.mark.parametrize("function", [endless, long, endless_in_the_last_step])
def test_ctrl_c_stops_a_nest(function):
    x = np.zeros(100_000)
    x[-1] = 1
    program = il.jit(function, device="cpu", threads=2).compile(x)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            program(x)
    finally:
        signal.signal(signal.SIGINT, earlier)


def sharings(monkeypatch):
    """Gathers the answer for each loop that threads might share."""
    found, find = [], nests.sharing_of
    monkeypatch.setattr(
        nests, "sharing_of", lambda *given, **named: found.append(find(*given, **named)) or found[-1]
    )
    return found


def by_rows(a, b):
    for _ in il.range(2):
        for i in il.range(1, a.shape[0]):
            for j in il.range(1, a.shape[1]):
                a[i, j] = a[i, j - 1] / 2 + b[i - 1, :j] @ b[i, :j]


def from_the_row_above(a, b):
    for i in il.range(1, a.shape[0]):
        for j in il.range(a.shape[1]):
            a[i, j] = a[i - 1, j] / 2 + b[i, j]


def from_the_first_column(a, b):
    for i in il.range(a.shape[0]):
        a[i] = a[:, 0].max() / 2 + b[i]


def with_a_running_total(a, b):
    total = 0.0
    for i in il.range(a.shape[0]):
        total += b[i].max()
        a[i] += total


def through_a_long_temporary(a, b):
    for i in il.range(a.shape[0]):
        a[i] = a[i, ::-1] + b[i]


@pytest.mark.parametrize(
    "function",
    [by_rows, from_the_row_above, from_the_first_column, with_a_running_total, through_a_long_temporary],
)
def test_threads_share_only_steps_that_are_independent(monkeypatch, function):
    found = sharings(monkeypatch)
    a, b = np.random.default_rng(2).random((2, 70, 90))
    wanted = a.copy()
    function(wanted, b)
    il.jit(function, device="cpu", threads=3)(a, b)
    assert_allclose(a, wanted, rtol=1e-12)
    assert list(map(bool, found)) == ([False, True] if function is by_rows else [False])


def test_the_sizes_of_each_call_decide_whether_steps_are_independent():
    def smeared(x, rows, width):
        for i in il.range(rows):
            for j in il.range(width):
                x[1000 * i + j] = 3 * x[1000 * i + j] + i

    jitted = il.jit(smeared, device="cpu", threads=3)
    for width in (1000, 200_000):
        x, wanted = np.ones((2, 400_000), np.int64)
        for i in range(100):
            wanted[1000 * i :][:width] = 3 * wanted[1000 * i :][:width] + i
        jitted(x, 100, width)
        assert_array_equal(x, wanted)


def test_a_bound_from_data_does_not_make_a_short_loop_seem_worth_threads(monkeypatch):
    def repeated(x, times):
        for i in il.range(x.shape[0]):
            for _ in il.range(times[i]):
                x[i] *= 2

    found, x = sharings(monkeypatch), np.ones(3)
    il.jit(repeated, device="cpu")(x, np.array([3, 0, 1]))
    assert x.tolist() == [8, 1, 2]
    assert found[0].work < WORK_PER_THREAD / 10


def test_threads_keep_to_their_own_elements_of_a_small_array():
    def sums(a):
        out = np.zeros(8)
        for i in il.range(8):
            for j in il.range(a.shape[1]):
                out[i] += a[i, j]
        return out + 1

    a = np.random.default_rng(3).integers(0, 9, (8, 200_000))
    assert_array_equal(il.jit(sums, device="cpu", threads=3)(a), a.sum(1) + 1)


def test_shared_steps_report_the_first_that_fails_even_if_a_later_one_is_endless():
    def settled(table, places):
        out = np.empty(places.shape)
        for i in il.range(places.shape[0]):
            out[i] = il.while_loop(lambda each: each > 0, lambda each: each * each, table[places[i]])
        return out

    jitted, table = il.jit(settled, device="cpu", threads=3), np.array([-1, 0.5, 1])
    places = np.arange(90_000) % 2
    assert_array_equal(jitted(table, places), places - 1)
    places[[29_999, 30_000, 60_000]] = 7, 5, 2
    with pytest.raises(il.BoundsError, match=r"index 7 .* 29999"):
        jitted(table, places)


def test_a_nest_that_is_cached_is_not_written_again(monkeypatch):
    def dot(x, y):
        total = 0.0
        for i in il.range(x.shape[0]):
            total += x[i] * y[i]
        return total

    x = np.arange(9.0)
    assert il.jit(dot, device="cpu")(x, x + 1) == x @ (x + 1)
    monkeypatch.delattr(nests, "render_nest")
    assert il.jit(dot, device="cpu")(x, x + 2) == x @ (x + 2)
