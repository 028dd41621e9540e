"""The log of traces and compilations."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def is_on() -> bool:
    # Nobody can have turned it on without importing `logging`, which takes milliseconds.
    if "logging" not in sys.modules:
        return False
    import logging

    return logging.getLogger("inloco").isEnabledFor(logging.INFO)


def printable(text: str) -> str:
    """With control characters escaped: a name from a model can neither add a line nor steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def note(message: str) -> None:
    if is_on():
        import logging

        logging.getLogger("inloco").info("%s", printable(message))


@contextmanager
def timed(verb: str, title: str, cause: Callable[[], str]) -> Iterator[None]:
    """Logs the work inside, if it succeeds. `cause` is asked beforehand, and only if the log is on."""
    if not is_on():
        yield
        return
    import logging

    reason, start = printable(cause()), time.perf_counter()
    yield
    milliseconds = (time.perf_counter() - start) * 1000
    logging.getLogger("inloco").info("%s %s in %.1f ms: %s", verb, printable(title), milliseconds, reason)
