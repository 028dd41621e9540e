"""Threads for one batch of compilations.

`ThreadPoolExecutor` refuses work once the main thread has ended, and holds a lock of its own across a fork.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

_Result = TypeVar("_Result")
_Job = Callable[[], Any]


class Workers:
    """Runs up to `count` jobs at once, in order. When the block ends none is running, and none will start."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._threads = 0
        self._waiting: deque[_Job] = deque()
        self._running: set[_Job] = set()
        self._results: dict[_Job, Any] = {}
        self._changed = threading.Condition(threading.Lock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.wait_for(lambda: not self._running)

    def start(self, job: Callable[[], _Result]) -> Callable[[], _Result]:
        """Gives the function, to be called once, that waits for the job's result."""
        if self._count == 1:
            return job
        with self._changed:
            # This fails if the system has no thread to spare, or the interpreter is shutting down.
            with suppress(RuntimeError):
                if self._threads < self._count:
                    threading.Thread(target=self._work, name="inloco compiler").start()
                    self._threads += 1
            if not self._threads:
                return job
            self._waiting.append(job)

        def result() -> _Result:
            with self._changed:
                self._changed.wait_for(lambda: job not in self._waiting and job not in self._running)
            # If the job failed, it fails again here, where the caller sees why.
            return self._results.pop(job) if job in self._results else job()

        return result

    def _work(self) -> None:
        """Ends once nothing waits, since each thread that is alive gets a heap of its own from malloc."""
        job = None
        while job := self._next(job):
            with suppress(Exception):
                self._results[job] = job()

    def _next(self, finished: _Job | None) -> _Job | None:
        with self._changed:
            self._running.discard(finished)
            self._changed.notify()
            if not self._waiting:
                self._threads -= 1
                return None
            self._running.add(job := self._waiting.popleft())
            return job
