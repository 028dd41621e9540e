"""Telling apart the objects that a watched function meets."""

from __future__ import annotations

import copy
import enum
import operator
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from types import BuiltinFunctionType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from inloco._base.dtypes import EXTENSION_NAMES
from inloco._runtime.arrays import is_array_like, is_dask_array, is_on_device
from inloco._tracing.arguments import PLAIN_TYPES
from inloco._tracing.composites import Composite
from inloco._tracing.number import Number
from inloco._tracing.tensor import Tensor
from inloco._tracing.variable import Variable

MAPPINGS = (dict, MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, set, frozenset, deque)
MUTABLE = (dict, list, set, deque)
STAND_INS = (Tensor, Number)
_ATOMS = frozenset(
    (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
)
# Packages whose results depend on their arguments alone, as far as a function can tell.
_TRUSTED = ("inloco", "numpy", "ml_dtypes", "dask")
# The parts of the standard library that keep or call what users give them.
_WRAPPERS = ("collections", "_collections_abc", "contextlib", "copy", "dataclasses", "functools", "os")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


class Wrapper:
    """Marks what hands its arguments on to its `_function` through the watch, under its `_settings`."""


def is_atom(value: Any) -> bool:
    """Whether it never changes, and nothing but its value matters."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_atom, value))
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    return kind in _ATOMS or isinstance(value, np.number | np.bool_ | np.dtype)


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


@cache
def is_library(name: str) -> bool:
    """A user's own `signal.py` is not the standard one."""
    package = name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _TRUSTED
    return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER).startswith(
        _STANDARD_FOLDER
    )


def is_followed(function: Any) -> bool:
    """Whether a copy of it runs under the watch."""
    if type(function) is not FunctionType:
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in _WRAPPERS or not is_library(package):
        return True
    # A library's decorator, such as `np.errstate`, around the user's function.
    return package != "inloco" and is_followed(vars(function).get("__wrapped__"))


def is_fixed(value: Any) -> bool:
    """Whether it is one of a kind, as a class, a module or a library's function is."""
    if isinstance(value, type | ModuleType | enum.Enum | np.ufunc):
        return True
    if type(value) is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | None)
    if type(value) is FunctionType:
        return not is_followed(value)
    package = package_of(type(value))
    return (
        package != "inloco"
        and is_library(package)
        and callable(value)
        and hasattr(value, "__qualname__")
        and (not hasattr(value, "__self__"))
    )


def is_ours(value: Any) -> bool:
    """Whether it is a variable, a sparse matrix, a program or the like, which operators take as they are."""
    return isinstance(value, Variable | Composite) or (
        package_of(type(value)) == "inloco" and not is_array(value)
    )


def has_own_arithmetic(value: Any) -> bool:
    """Whether it is an array whose operators mean something else, as those of a matrix or a table do."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        return any(
            getattr(kind, name) is not getattr(np.ndarray, name) for name in ("__mul__", "__array_ufunc__")
        )
    is_known = isinstance(value, Variable | Composite) or is_dask_array(value) or is_on_device(value)
    return getattr(kind, "__array_ufunc__", None) is not None and not is_known


def is_array(value: Any) -> bool:
    """Whether an operator could read it where it lies."""
    if isinstance(value, np.ndarray):
        return value.dtype in PLAIN_TYPES or value.dtype.name in EXTENSION_NAMES
    protocols = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
    if isinstance(value, (*CONTAINERS, *STAND_INS, Variable, Composite, np.generic, bytes, type)):
        return False
    if any(hasattr(type(value), name) for name in protocols):
        return True
    # Asking the object itself would run the `__getattr__` of a user's class.
    is_safe = not hasattr(type(value), "__getattr__")
    return is_safe and (is_array_like(value) if is_library(package_of(type(value))) else is_on_device(value))


def is_foreign_array(value: Any) -> bool:
    """Whether it is an array of NumPy's or another library's, whose own code we need not follow."""
    kind = type(value)
    if any(hasattr(kind, name) for name in ("__dlpack__", "__array_ufunc__", "__array_interface__")):
        return not isinstance(value, Variable | Composite)
    return not hasattr(kind, "__getattr__") and is_on_device(value)


def compares_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__


def is_number_list(value: Any) -> bool:
    return type(value) is list and all(
        type(each) in (bool, int, float, complex) or isinstance(each, np.number) or is_number_list(each)
        for each in value
    )


def is_iterator(value: Any) -> bool:
    """Files, and the classes of users and libraries, are more than that."""
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def is_generator(value: Any) -> bool:
    """Of random numbers."""
    return any(str(each.__module__).startswith(("numpy.random", "_random")) for each in type(value).__mro__)


def contents(container: Any) -> tuple[Any, ...]:
    """Its items; for a mapping, the keys and then the values."""
    return (*container, *container.values()) if isinstance(container, MAPPINGS) else tuple(container)


def own_attributes(owner: Any) -> dict[str, Any] | None:
    """Its `__dict__`; None for a class, and for what has none."""
    try:
        found = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def holder_of(classes: Iterable[type], name: str) -> type | None:
    for each in classes:
        if name in vars(each):
            return each
    return None


def parts_of(value: Any) -> tuple[Any, ...]:
    """The items of a container, or the attributes of a plain object."""
    if isinstance(value, CONTAINERS):
        return contents(value)
    if is_fixed(value) or is_ours(value) or isinstance(value, FunctionType):
        return ()
    return tuple((own_attributes(value) or {}).values())


def are_identical(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def stand_ins_in(value: Any, classes: Any = STAND_INS) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, classes):
            yield each
        elif isinstance(each, slice):
            pending += (each.start, each.stop, each.step)
        elif id(each) not in seen and not is_atom(each):
            seen.add(id(each))
            pending += parts_of(each)


def run_time_values_in(value: Any) -> list[Any]:
    """The stand-ins but for sizes, which Python may look at."""
    return [each for each in stand_ins_in(value) if isinstance(each, Tensor) or not each.is_size]


def refill(container: Any, items: Sequence[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        # The `update` of a subclass may mean something else, as a `Counter`'s does.
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def with_contents(container: Any, items: Sequence[Any]) -> Any:
    """The container if it holds these very items, and else a new one of its kind that does."""
    if are_identical(contents(container), items):
        return container
    if isinstance(container, tuple | frozenset):
        return getattr(type(container), "_make", type(container))(items)
    new = {} if type(container) is MappingProxyType else copy.copy(container)
    refill(new, items)
    return new


def split_keywords(
    values: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments and keywords of a call, from `values`, which end in one for each of the `keywords`."""
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))
