"""Loop nests that are compiled into one kernel, against NumPy and against the launches that they replace."""

import _thread
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._artifact.instructions import Header, Opcode, decoded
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


@pytest.mark.parametrize("function", [endless, long])
def test_ctrl_c_stops_a_nest(function):
    program = il.jit(function, device="cpu").compile(x := np.ones(3))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            program(x)
    finally:
        signal.signal(signal.SIGINT, earlier)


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
