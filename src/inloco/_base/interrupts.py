"""Making Ctrl-C wait."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """A Ctrl-C that comes inside the block takes effect at its end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    received: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
