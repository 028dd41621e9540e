"""Where a node came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from inloco._base.errors import InlocoError, locate


@dataclass(frozen=True, eq=False)
class Origin:
    """One use of an operator, at a source line ("net.py:12") or a model's node."""

    operator: str
    place: str

    def __str__(self) -> str:
        return f"{self.operator} at {self.place}"


_current: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin | None:
    return _current.get()


@contextmanager
def originating_from(origin: Origin | None) -> Iterator[None]:
    """Nodes made and errors raised inside carry `origin`."""
    token = _current.set(origin)
    try:
        yield
    except InlocoError as error:
        if origin is not None:
            locate(error, str(origin))
        raise
    finally:
        _current.reset(token)
