"""Checks of an operator's arguments, with errors that name them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import BOOL, Array
from inloco._base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer
from inloco._graph import build
from inloco._graph.interpreter import interpret
from inloco._graph.known import is_foldable
from inloco._graph.origin import current_origin
from inloco._tracing.counts import refuse_where, require_at_most
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_sequence, as_tensor
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace

# Keeps every position that a window can reach far inside 64 bits.
_LIMIT = 1 << 24


def has_shape(x: Tensor, shape: Sequence[Integer]) -> bool:
    """For a caller that will fail on False, as with `guards.must_equal`."""
    return x.ndim == len(shape) and all(map(guards.must_equal, x.sizes, shape))


def check_shape(name: str, x: Tensor | None, shape: Sequence[Integer]) -> None:
    """An operand that is left out passes."""
    if x is not None and not has_shape(x, shape):
        raise ShapeError(f"{name} must have shape {guards.spell(shape)}, not {guards.spell(x.sizes)}")


def check_rank(name: str, x: Tensor, low: int, high: int | None) -> None:
    if x.ndim < low or (high is not None and x.ndim > high):
        ranks = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
        raise ShapeError(f"{name} must have rank {ranks}, not shape {guards.spell(x.sizes)}")


def check_not_empty(size: Integer, refusal: str) -> None:
    """If data decides the size, it is the run that fails."""
    if size == 0:
        raise ShapeError(refusal)
    require_at_most(1, size, refusal)


def fixed_values(x: Tensor) -> Array | None:
    """Its elements, if a little work on constants gives them."""
    with np.errstate(all="ignore"):
        return interpret([x.node], (), {})[0] if is_foldable(x.node, briefly=True) else None


def require(holds: Tensor, refusal: str) -> None:
    """Fails the run with an `ArgumentError` unless all of these bools are true."""
    origin = current_origin()
    assert origin is not None
    known = fixed_values(holds)
    if (known is None or not known.all()) and not build.is_empty(holds.sizes):
        refuse_where((~holds).node, replace(origin, refusal=refusal))


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def refuse_keywords(names: Iterable[str]) -> None:
    """For parameters of NumPy's that we lack."""
    for name in names:
        raise UnsupportedError(f"{name}= is not supported on traced tensors")


def as_flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (False, True):
        raise ArgumentError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def require_trace() -> None:
    """Outside `jit`, NumPy calls us only to write to a Variable."""
    if active_trace.get() is None:
        raise UnsupportedError("such a call can write to a Variable only inside a jitted function")


def as_mask(value: Any) -> Tensor:
    """NumPy's `where=`. Python's numbers and lists are converted, but an array must hold bools."""
    if getattr(value, "dtype", BOOL) != BOOL:
        raise DTypeError(f"where= takes bools, not {value.dtype}")
    return as_tensor(value, BOOL)


def as_count(name: str, value: Any, low: int = 1, high: int = _LIMIT) -> int:
    number = as_int(value)
    if not low <= number <= high:
        raise ArgumentError(f"{name} must be from {low} to {high}, not {number}")
    return number


def per_axis(name: str, value: Any, count: int, low: int = 1) -> list[int]:
    """An attribute of `count` entries. A bare number serves for all, and None stands for `low`."""
    if not isinstance(value, list | tuple | range) and not getattr(value, "ndim", 0):
        return [as_count(name, low if value is None else value, low)] * count
    entries = [as_count(name, entry, low) for entry in as_sequence(value)]
    if len(entries) != count:
        raise ArgumentError(f"{name} must have {count} entries, not {len(entries)}: {tuple(entries)}")
    return entries
