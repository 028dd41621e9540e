"""Compiling on several threads, and finding kernels on disk by their signatures."""

import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import inloco as il
from inloco._artifact.checks import Check
from inloco._base.target import GPU_TARGET, TARGETS
from inloco._compiler import kernels
from inloco._llvm.workers import Workers
from inloco._schedule.stage import Storage, Template, rewrite, term, walk
from inloco._source.render import render
from inloco.sparse import CSRMatrix
from tests.helpers.kernels import kernel_texts
from tests.helpers.processes import run_fresh

# Each result has a shape, and so a kernel, of its own.
SLICES = """
        def slices(start):
            function = il.jit(lambda x: [x[: 20 + step] * (start + step) for step in range(4)])
            for step, result in enumerate(function(x[:30])):
                assert (result == x[: 20 + step] * (start + step)).all()
            return True
"""


def test_a_warm_cache_needs_no_schedule_and_threads_do_not_change_the_code(tmp_path):
    script = """
        import sys, zlib
        weights = np.linspace(-1, 1, 400, dtype=np.float32).reshape(20, 20)
        def function(x, positions):
            return il.softmax(x @ weights), il.take(x, positions, axis=0), x.T * 2
        results = il.jit(function, check_numerics=True)(x[:140].reshape(7, 20), np.arange(3))
        print(zlib.crc32(b"".join(each.tobytes() for each in results)))
        print(il.stats()["kernels_compiled"], il.stats()["kernels_from_disk"])
        print("llvmlite" in sys.modules, "inloco._schedule.cpu" in sys.modules)
    """

    def run(folder, threads, seed):
        folder = str(tmp_path / folder)
        return run_fresh(script, INLOCO_CACHE_DIR=folder, INLOCO_NUM_THREADS=threads, PYTHONHASHSEED=seed)

    digest, total, *rest = run("one", "1", "1")
    assert int(total) >= 3 and rest == ["0", "True", "True"]
    assert run("many", "4", "2") == [digest, total, *rest]
    one, many = (
        {each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("one", "many")
    )
    assert one == many
    assert run("one", "4", "3") == [digest, "0", total, "False", "False"]


def test_a_signature_whose_code_has_left_the_cache_is_compiled_again(tmp_path):
    script = "print(il.jit(lambda x: x * 3)(np.int32(2)), il.stats()['kernels_compiled'])"
    assert run_fresh(script, INLOCO_CACHE_DIR=str(tmp_path)) == ["6", "1"]
    (image,) = (each for each in tmp_path.iterdir() if b'["kernel",0]' in each.read_bytes())
    image.unlink()
    assert run_fresh(script, INLOCO_CACHE_DIR=str(tmp_path)) == ["6", "1"]


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_compiling_from_threads_across_forks_and_at_exit(tmp_path):
    script = f"""{SLICES}
        import atexit
        team = [threading.Thread(target=slices, args=(10 * (number // 2),)) for number in range(4)]
        for each in team:
            each.start()
        for number in range(3):
            time.sleep(0.03)
            if not (child := os.fork()):
                os._exit(not slices(100 + 10 * number))
            print(os.waitpid(child, 0)[1])
        for each in team:
            each.join()
        print(il.stats()["kernels_compiled"])
        atexit.register(lambda: print(slices(200)))
    """
    printed = run_fresh(script, INLOCO_CACHE_DIR=str(tmp_path), INLOCO_NUM_THREADS="3")
    assert printed == ["0", "0", "0", "8", "True"]


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.parametrize("inside", ["a cached property", "platformdirs", "ml_dtypes"])
def test_a_child_inherits_no_lock_from_a_first_call(tmp_path, inside):
    script = f"""
        import signal, sys
        is_inside = threading.Event()
        def linger(frame, *_):
            caller = frame.f_back.f_code
            is_property = caller.co_name == "__get__" and "functools" in caller.co_filename
            place = "a cached property" if is_property else frame.f_globals.get("__name__")
            if place == {inside!r} and not is_inside.is_set():
                is_inside.set()
                time.sleep(0.2)
        def call():
            return il.jit(lambda values: il.cast(values * np.pi, "bfloat16"))(x[:3])
        threading.Thread(target=lambda: (sys.settrace(linger), call())).start()
        assert is_inside.wait(20)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(int(call()[0]))
        print(os.waitpid(child, 0)[1])
    """
    assert run_fresh(script, INLOCO_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path)) == ["0"]


def test_ctrl_c_leaves_no_compile_running_and_the_next_call_works(monkeypatch):
    monkeypatch.setenv("INLOCO_NUM_THREADS", "2")
    function = il.jit(lambda x: [il.sin(x[: 20 + step]) + 0.731 * step for step in range(6)])
    x, schedule, calls = np.arange(30.0), kernels.schedule_of, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return schedule(*arguments)

    monkeypatch.setattr(kernels, "schedule_of", interrupted)
    with pytest.raises(KeyboardInterrupt):
        function(x)
    assert not any(
        frame.f_code.co_name in ("_generate", "optimise") for frame in sys._current_frames().values()
    )
    for step, result in enumerate(function(x)):
        np.testing.assert_allclose(result, np.sin(x[: 20 + step]) + 0.731 * step, atol=1e-14)


def test_workers_keep_to_their_count_and_pass_on_failures():
    running, most, together = set(), [], threading.Barrier(3, timeout=60)

    def job():
        running.add(threading.get_ident())
        together.wait()
        most.append(len(running))
        running.discard(threading.get_ident())
        return os.getpid()

    with Workers(3) as workers:
        started = [workers.start(lambda: job()) for _ in range(9)]
        assert [result() for result in started] == [os.getpid()] * 9
        with pytest.raises(ZeroDivisionError):
            workers.start(lambda: 1 // 0)()
    assert max(most) == 3


def test_ctrl_c_at_any_point_leaves_the_workers_able_to_stop():
    def is_interrupted(point):
        events = count()

        def interrupt(frame, event, _):
            # Python runs a signal's handler when a function starts, and after a built-in.
            if event in ("call", "c_return") and next(events) == point:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), Workers(3) as workers:
            sys.setprofile(interrupt)
            for result in [workers.start(lambda: time.sleep(0.001)) for _ in range(4)]:
                result()
            sys.setprofile(None)
            return False
        return True

    thread = threading.Thread(target=lambda: all(map(is_interrupted, count())), daemon=True)
    thread.start()
    thread.join(20)
    assert not thread.is_alive()


def test_the_caller_compiles_where_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("inloco._llvm.workers.start_new_thread", refuse)
    with Workers(4) as workers:
        assert workers.start(threading.get_ident)() == threading.get_ident()


def bare(stage):
    """The stage with nothing but what its signature holds."""
    stand_ins = {}
    for each in stage.signature()[1]:
        stand_ins[each] = object.__new__(type(each))
        vars(stand_ins[each]).update({name: value for name, value in vars(each).items() if name in KEPT})
        if isinstance(each, Storage):
            vars(stand_ins[each]).update({field.name: Unreadable() for field in fields(each)})

    def rule(old, operands):
        detail = stand_ins[old.detail] if isinstance(old.detail, Storage | Check) else old.detail
        return term(old.kind, old.dtype, operands, detail, old.integers, old.bound)

    return replace(stage, stores=tuple(rewrite(stage.stores, rule)), origins=Unreadable())


KEPT = ("kinds", "operand_types")


class Unreadable:
    __bool__ = __eq__ = __iter__ = None


def is_told_by_its_repr(value):
    if isinstance(value, tuple):
        return all(map(is_told_by_its_repr, value))
    if is_dataclass(value):
        return all(each.repr and is_told_by_its_repr(getattr(value, each.name)) for each in fields(value))
    return value is None or isinstance(value, int | str | np.dtype | np.integer)


@pytest.mark.parametrize("target", [TARGETS["avx2"], GPU_TARGET], ids=["cpu", "gpu"])
def test_a_schedule_reads_only_what_the_signature_holds(monkeypatch, target):
    weights = np.linspace(-1, 1, 40 * 40 * 3, dtype=np.float32).reshape(40, 40, 3)
    sparse = CSRMatrix.from_dense(np.triu(weights[..., 0]))

    def function(x, positions):
        image = il.conv(il.conv(x.T[None], weights, pads=(1, 1)), weights[:, :1], pads=(1, 1), group=40)[0].T
        attended = il.softmax(image @ image.T) @ image
        return il.take(attended @ weights[..., 1], positions, axis=0), np.cumsum(np.sort(x), 0), sparse @ x.T

    stages, schedule = [], kernels.schedule_of
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "schedule_of", lambda stage, on: stages.append(stage) or schedule(stage, on))
        descriptions = il.TensorDesc(("n", 40), "float32"), il.TensorDesc((5,), "int64")
        if target.machine.is_gpu:
            patch.setattr("inloco._dispatch.plans.Executable", lambda each: SimpleNamespace(artifact=each))
        kernel_texts(patch, target, function, *descriptions, check_numerics=True)
    text_of = render if target.machine.is_gpu else kernels.llvm_text
    details = {each.detail for stage in stages for each in walk(stage.stores)}
    assert len({each.name for each in details if isinstance(each, Template)}) >= 6
    for stage in stages:
        assert is_told_by_its_repr(stage.signature()[0])
        assert text_of(schedule(bare(stage), target).kernel) == text_of(schedule(stage, target).kernel)
