"""Indexing a variable. Outside `jit` each form of index is a small program, with its ints as arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from inloco._runtime.arrays import is_array_like
from inloco._tracing.dispatcher import Dispatcher
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.trace import active_trace
from inloco._tracing.traced import Static
from inloco._tracing.variable import Variable

# Marks, in the form of an index, where an argument goes.
_GAP = object()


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


def _on_variable(name: str) -> Callable[..., Any]:
    def run(variable: Variable, key: Any, *operands: Any) -> Any:
        if active_trace.get() is not None:
            return OPERATORS[name](as_tensor(variable), key, *operands)
        form, values = _split(key)
        return _dispatcher(name, len(operands), len(values))((form, variable, *operands, *values))

    return run


OPERATORS.update(index_variable=_on_variable("index"), assign_variable=_on_variable("assign"))
