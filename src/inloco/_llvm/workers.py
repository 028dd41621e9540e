"""Threads for one batch of compilations.

`ThreadPoolExecutor` refuses work once the main thread has ended, and holds a lock of its own across a fork.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

_Result = TypeVar("_Result")


class Workers:
    """Runs up to `count` jobs at once. When the block ends none is running, and none will start."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._running = 0
        self._is_open = True
        self._changed = threading.Condition(threading.Lock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)

    def start(self, job: Callable[[], _Result]) -> Callable[[], _Result]:
        """Gives the function, to be called once, that waits for the job's result."""
        if self._count == 1:
            return job
        results: list[_Result] = []
        thread = threading.Thread(target=self._run, args=(job, results), name="inloco compiler")
        try:
            thread.start()
        except RuntimeError:
            # The system has no thread to spare, or the interpreter is shutting down.
            return job

        def result() -> _Result:
            thread.join()
            # If the job failed, it fails again here, where the caller sees why.
            return results[0] if results else job()

        return result

    def _run(self, job: Callable[[], _Result], results: list[_Result]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._running < self._count or not self._is_open)
            if not self._is_open:
                return
            self._running += 1
        try:
            with suppress(Exception):
                results.append(job())
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()
