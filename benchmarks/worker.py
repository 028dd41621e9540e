"""A process that runs functions for its parent, which sends them over a pipe."""

import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class WorkerError(Exception):
    """A function failed in a worker, or the worker died."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


class Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            cwd=Path(__file__).parents[1],
        )

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns once the worker's threads have gone idle."""
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            result, failure = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        if failure:
            error = WorkerError(failure[0])
            error.add_note(failure[1])
            raise error
        return result

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self._process.communicate()


def wait_until_idle() -> None:
    """A pool spins for a while after its work, which would slow the next contestant."""
    pause = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return


def serve() -> None:
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*arguments), None
        except Exception as error:
            reply = None, (summary(error), traceback.format_exc())
        wait_until_idle()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
