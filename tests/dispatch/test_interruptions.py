"""Ctrl-C, forks and other threads never see, or leave, a variable half updated."""

import _thread
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._runtime.device_run import DeviceRun
from tests.helpers.onnx_models import parse
from tests.helpers.processes import run_fresh

COUNTING = """(float[4] x) => (float[4] y) <int64 n = {%d}, float one = {1}> {
    y = Loop(n, "", x) <body = step (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
        d = Identity(c) t = Add(s, one) }>
}"""
ONES = np.ones(4, np.float32)


@pytest.fixture
def ctrl_c():
    """A process may have inherited the signal as ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield _thread.interrupt_main
    signal.signal(signal.SIGINT, previous)


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_bound", [False, True])
def test_ctrl_c_in_a_loop_leaves_variables_as_they_were(ctrl_c, is_bound):
    state, result = il.Variable(np.zeros(4, np.float32)), il.Variable(ONES)
    loop, live = il.load(parse(COUNTING % 10**12)), np.asarray(state)

    def advance(x):
        state[...] += x
        return loop(state[...])

    def interrupt_once_written():
        while not live.any():
            threading.Event().wait(0.01)
        ctrl_c()

    program = il.jit(advance).compile(ONES)
    binding = program.bind(ONES, out=result)
    threading.Thread(target=interrupt_once_written, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        binding.dispatch() if is_bound else program(ONES, out=result)
    assert_array_equal([state.read(), result.read()], [ONES * 0, ONES])


def interrupted_at(place, work):
    """Whether `work` was interrupted: at the call or return of this number, as a signal's handler can."""
    events = count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and next(events) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.cpu_only
@pytest.mark.parametrize("check_numerics", [False, True])
@pytest.mark.parametrize("is_one", [False, True])
def test_ctrl_c_at_any_moment_leaves_variables_whole_and_unlocked(check_numerics, is_one):
    a = il.Variable(ONES)
    b = a if is_one else il.Variable(ONES)

    @il.jit(check_numerics=check_numerics)
    def advance():
        a[...] += 1
        b[...] += 1

    def is_free(variable):
        lock = variable._residence.lock
        return lock.acquire(blocking=False) and not lock.release()

    with ThreadPoolExecutor(1) as other:
        for work in (advance, advance.compile().bind().dispatch):
            work()
            for place in count():
                if not copy_context().run(interrupted_at, place, work):
                    break
                assert all(other.map(is_free, (a, b))), place
                assert len({*a.read().tolist(), *b.read().tolist()}) == 1
            assert place > 5


@pytest.mark.parametrize("steps", [0, 3])
def test_ctrl_c_between_launches_on_a_device(ctrl_c, device, monkeypatch, steps):
    state, total = il.Variable(ONES), il.Variable(np.zeros(1, np.float32))
    loop, batches = il.load(parse(COUNTING % steps)), DeviceRun._batches

    @il.jit(device=device)
    def advance():
        state[...] = loop(state[...] + 1)
        total[...] += state.sum()

    def interrupted(self, *arguments):
        (commands,) = batches(self, *arguments)
        if len(commands) > 1:
            monkeypatch.undo()
            self.device.launch([commands.pop(0)])
            signal.raise_signal(signal.SIGINT)
        yield commands

    monkeypatch.setattr(DeviceRun, "_batches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        advance()
    assert (state.read().tolist(), total.read().tolist()) == (([1] * 4, [0]) if steps else ([2] * 4, [8]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_during_another_threads_updates_gets_whole_variables():
    script = """
        a, b = (il.Variable(np.zeros(1_000_000, np.int32)) for _ in range(2))

        def advance(x):
            a[...] += 1
            b[...] += 1
            return il.log(x)

        def keep_running(function):
            while not stop:
                function(x[1:9])

        for check_numerics in (False, True):
            function, stop = il.jit(advance, check_numerics=check_numerics), False
            function(x[1:9])
            (other := threading.Thread(target=keep_running, args=[function])).start()
            for turn in range(10):
                time.sleep(0.003)
                if not (child := os.fork()):
                    function(x[1:9])
                    os._exit(int(np.ptp([a.read(), b.read()]) > 0))
                print(os.waitpid(child, 0)[1])
            stop = True
            other.join()
    """
    assert run_fresh(script) == ["0"] * 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_does_not_wait_for_a_loop_and_gets_the_values_from_before():
    script = f"""
        import onnx.parser
        loop = il.load(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 18]>
            main {COUNTING % 10**12}'''))
        state = il.Variable(np.zeros(4, np.float32))

        @il.jit
        def advance():
            state[...] += 1
            return loop(state[...])

        threading.Thread(target=advance, daemon=True).start()
        while not np.asarray(state).any():
            time.sleep(0.01)
        if not (child := os.fork()):
            os._exit(int(state.read().any()))
        print(os.waitpid(child, 0)[1], np.asarray(state).sum(), flush=True)
        os._exit(0)
    """
    assert run_fresh(script.replace("\n    y", " y").replace("\n}", "}")) == ["0", "4.0"]


@pytest.mark.parametrize("key", [3, (3,), [1, 3], np.array(3)])
def test_an_augmented_assignment_loses_no_update_of_another_thread(key):
    v = il.Variable(np.zeros(4, np.int64))

    def work(_):
        v[key] += 2
        v[key] -= 1

    def after_another_update():
        pool.submit(work, 0).result()
        return 10

    with ThreadPoolExecutor(4) as pool:
        v[key] += after_another_update()
        list(pool.map(work, range(300)))
    assert v.read()[3] == 311


@pytest.mark.parametrize("symbol", ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"])
def test_an_augmented_element_follows_numpy_and_a_named_one_is_a_copy(symbol):
    expected = np.array([5, 6, 7], float if symbol == "/" else int)
    v = il.Variable(expected)
    for each in (v, expected):
        exec(f"v[1] {symbol}= 2; v[[0, 2]] {symbol}= v[0]; x = v[2]; x {symbol}= 3", {"v": each})
    assert_array_equal(v.read(), expected)
    with pytest.raises(il.BoundsError):
        v[3] += 1
    assert_array_equal(v.read(), expected)
