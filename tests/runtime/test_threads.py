"""The thread pool."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._base.threads import thread_count, usable_cores
from tests.helpers.processes import run_fresh


def mixed_work(x):
    weights = np.sin(np.arange(300 * 70, dtype=np.float32)).reshape(300, 70)
    return il.sum(x), il.sum(x, 0), il.softmax(x @ weights), x.T @ x, il.exp(x)


def test_no_result_depends_on_the_thread_count():
    x = np.random.default_rng(0).standard_normal((2111, 300)).astype(np.float32)
    alone = il.jit(mixed_work, threads=1)(x)
    for threads in (2, 3, 7):
        for one, other in zip(il.jit(mixed_work, threads=threads)(x), alone, strict=True):
            assert_array_equal(one, other)


def test_concurrent_callers_each_get_their_own_answer():
    function = il.jit(mixed_work, threads=3)
    inputs = [np.full((500 + number, 300), number / 100, np.float32) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(function, inputs * 20))
    expected = [function(x) for x in inputs]
    for result, wanted in zip(results, expected * 20, strict=True):
        for one, other in zip(result, wanted, strict=True):
            assert_array_equal(one, other)


def test_many_short_launches_lose_no_task():
    x = np.zeros(200_000, np.int32)
    binding = il.jit(lambda x: x + 1, threads=4).compile(x).bind(x, out=x)
    for _ in range(5000):
        binding.dispatch()
    assert_array_equal(x, 5000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_start_on_first_use_within_the_limit_and_then_sleep():
    script = """
        print(threads())
        il.exp(x[:100])
        print(threads())
        il.jit(lambda x: il.exp(x), threads=8)(x)
        print(threads())
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before < 0.05)
    """
    assert run_fresh(script, INLOCO_NUM_THREADS="3") == ["1", "1", "3", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_callers_that_race_to_start_the_pool_start_each_worker_once():
    """Only without a GIL can they race. Each child has a pool to start."""
    script = """
        program, outs = il.jit(lambda x: x + 1, threads=8).compile(x), np.zeros((4, x.size), x.dtype)
        bindings, barrier = [program.bind(x, out=each) for each in outs], threading.Barrier(4)

        def work(binding):
            barrier.wait()
            binding.dispatch()
            barrier.wait()
            done.set()
            threading.Event().wait()

        for turn in range(TURNS):
            if not (child := os.fork()):
                done = threading.Event()
                [threading.Thread(target=work, args=[each]).start() for each in bindings]
                done.wait()
                os._exit(threads() if (outs == x + 1).all() else 0)
            print(os.waitpid(child, 0)[1] >> 8)
    """
    turns = 2 if getattr(sys, "_is_gil_enabled", lambda: True)() else 100
    assert run_fresh(script.replace("TURNS", str(turns)), INLOCO_NUM_THREADS="8") == ["12"] * turns


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_child_forked_amid_runs_and_compiles_has_a_pool_of_its_own():
    script = """
        function = il.jit(lambda x: il.exp(x), threads=2)
        expected, stop = function(x), False

        def keep_running():
            while not stop:
                function(x)

        def keep_compiling():
            for count in range(10**6):
                il.jit(lambda x: x * count)(x[:9])
                if stop:
                    break

        others = [threading.Thread(target=target) for target in (keep_running, keep_compiling)]
        [each.start() for each in others]
        for turn in range(5):
            time.sleep(0.02)
            child = os.fork()
            if child == 0:
                is_right = np.array_equal(function(x), expected) and il.jit(lambda x: x - turn)(x)[0] == -turn
                os._exit(0 if is_right and threads() == 2 else 1)
            print(os.waitpid(child, 0)[1])
        stop = True
    """
    assert run_fresh(script) == ["0"] * 5


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 6),
        (
            "3:cpu,cpuacct:/box\n2:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
    ],
)
def test_the_pool_follows_cores_and_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {
        "proc/self/cgroup": membership
    }
    for number in range(12):
        contents[f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"] = (
            f"{number % 6},{number % 6 + 6}"
        )
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "9999"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("INLOCO_NUM_THREADS", text)
    with pytest.raises(il.ArgumentError, match="INLOCO_NUM_THREADS"):
        thread_count(None)
    with pytest.raises(il.ArgumentError, match="threads"):
        il.jit(abs, threads=0)
