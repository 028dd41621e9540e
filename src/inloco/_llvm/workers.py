"""Threads for one batch of compilations.

`ThreadPoolExecutor` refuses work once the main thread has ended, and holds a lock of its own across a fork.
A Ctrl-C can leave a `Condition` locked for good, and `Thread.start` waits on one. A plain lock is safe.
"""

import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

_Result = TypeVar("_Result")


class _Task:
    def __init__(self, job: Callable[[], Any]) -> None:
        self.job, self.results = job, list[Any]()
        self._lock, self._is_due = threading.Lock(), True

    def settle(self, runs: bool = True) -> None:
        """Runs or cancels the job, unless another thread has begun it. Then this waits for its end."""
        with self._lock:
            is_due, self._is_due = self._is_due, False
            if is_due and runs:
                self.results.append(self.job())


class Workers:
    """Runs jobs in order on `count` threads, the caller's among them. None runs after the block ends."""

    def __init__(self, count: int) -> None:
        # An entry for each thread that may yet start.
        self._vacancies = [None] * (count - 1)
        self._waiting: deque[_Task] = deque()
        self._open: set[_Task] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        for task in self._open:
            task.settle(runs=False)

    def start(self, job: Callable[[], _Result]) -> Callable[[], _Result]:
        """Gives the function, to be called once, that waits for the job's result."""
        self._open.add(task := _Task(job))
        self._waiting.append(task)
        if self._vacancies:
            self._vacancies.pop()
            # This fails if the system has no thread to spare, or the interpreter is shutting down.
            with suppress(RuntimeError):
                start_new_thread(self._work, ())

        def result() -> _Result:
            while not task.results and (other := self._next()):
                other.settle()
            task.settle()
            self._open.remove(task)
            # If the job failed on another thread, it fails again here, where the caller sees why.
            return task.results[0] if task.results else job()

        return result

    def _work(self) -> None:
        """Ends once nothing waits, since each thread that is alive gets a heap of its own from malloc."""
        while task := self._next():
            with suppress(Exception):
                task.settle()
        self._vacancies.append(None)

    def _next(self) -> _Task | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None
