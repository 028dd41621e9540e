"""Indexing a variable. Outside `jit` each form of index is a small program, with its ints as arguments."""

from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._dispatch.dispatcher import Dispatcher
from inloco._runtime.aliasing import Overlap, overlap
from inloco._runtime.arrays import is_array_like
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.trace import active_trace
from inloco._tracing.traced import Static
from inloco._tracing.variable import Variable

# Marks, in the form of an index, where an argument goes.
_GAP = object()
_BASIC = (int, slice, type(None), type(Ellipsis))


def _split(key: Any) -> tuple[Static, list[Any]]:
    """The form of an index, and the values that it leaves open."""
    values: list[Any] = []

    def form(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(form(entry.start), form(entry.stop), entry.step)
        if type(entry) is int or is_array_like(entry):
            values.append(int(entry) if isinstance(entry, np.integer) else entry)
            return _GAP
        return entry

    return Static(tuple(map(form, key if isinstance(key, tuple) else (key,)))), values


@cache
def _dispatcher(name: str, operands: int, gaps: int) -> Dispatcher:
    def function(form: tuple[Any, ...], target: Any, *rest: Any) -> Any:
        values = iter(rest[operands:])

        def filled(entry: Any) -> Any:
            if isinstance(entry, slice):
                return slice(filled(entry.start), filled(entry.stop), entry.step)
            return next(values) if entry is _GAP else entry

        return OPERATORS[name](target, tuple(map(filled, form)), *rest[:operands])

    names = ["the index", "the variable", *["the value"] * operands, *["the index"] * gaps]
    return Dispatcher(function, name, names, is_direct=True)


def _run(name: str, variable: Variable, key: Any, *operands: Any) -> Any:
    if active_trace.get() is not None:
        return OPERATORS[name](as_tensor(variable), key, *operands)
    return _run_at_once(name, variable, key, *operands)


def _run_at_once(name: str, variable: Any, key: Any, *operands: Any) -> Any:
    form, values = _split(key)
    return _dispatcher(name, len(operands), len(values))((form, variable, *operands, *values))


def _view(variable: Variable, key: Any) -> Array | None:
    """What NumPy shows at `key`, if that is a view. None also for a bad key, which `_run` will name."""
    entries = key if isinstance(key, tuple) else (key,)
    if active_trace.get() is None and all(
        type(entry) in _BASIC or isinstance(entry, np.integer) for entry in entries
    ):
        with suppress(IndexError, TypeError, ValueError):
            view = variable._array[key]
            return view if isinstance(view, np.ndarray) else None
    return None


def _index(variable: Variable, key: Any) -> Any:
    # As a view, it lets `v[0][1] = x` reach the variable, and makes `v[0] += x` one update.
    view = _view(variable, key)
    return _run("index", variable, key) if view is None else variable._showing(view)


def _assign(variable: Variable, key: Any, value: Any) -> None:
    # `v[0] += x` ends by assigning a view to itself.
    view = _view(variable, key) if isinstance(value, Variable) else None
    if view is None or overlap(view, value._array) is not Overlap.EXACT:
        _run("assign", variable, key, value)


OPERATORS.update(index_variable=_index, assign_variable=_assign)
# For the undoing of a scatter on a device.
OPERATORS.update(gather_array=partial(_run_at_once, "index"), scatter_array=partial(_run_at_once, "assign"))
