"""Where a node came from, and what a checked run forbids it to make."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from inloco._artifact.checks import Origin as Origin
from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._base.errors import InlocoError, locate

# Kinds of non-finite value, as bits.
INF, NAN = 1, 2


@dataclass(frozen=True)
class Checking:
    forbidden: int = 0
    # Names of nodes, inputs and operators.
    exempt: frozenset[str] = frozenset()


_current: ContextVar[Origin | None] = ContextVar("origin", default=None)
_checking: ContextVar[Checking | None] = ContextVar("checking", default=None)


def kinds_in(values: Array) -> int:
    if not dtypes.is_float(values.dtype) or np.isfinite(values).all():
        return 0
    return NAN * bool(np.isnan(values).any()) | INF * bool(np.isinf(values).any())


def current_origin() -> Origin | None:
    return _current.get()


def forbidden_now() -> int:
    return (_checking.get() or Checking()).forbidden


def stamped(origin: Origin) -> Origin:
    """`origin` under the checking that is in force."""
    checking = _checking.get() or Checking()
    is_exempt = not checking.exempt.isdisjoint((origin.operator, origin.name, origin.alias))
    return replace(origin, forbidden=0 if is_exempt else checking.forbidden)


def input_origin(name: str, role: str = "input") -> Origin:
    return stamped(Origin(role, f"{role} {name!r}", name))


@contextmanager
def checked_as(checking: Checking | None) -> Iterator[None]:
    """None keeps what is in force."""
    token = _checking.set(checking or _checking.get())
    try:
        yield
    finally:
        _checking.reset(token)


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
