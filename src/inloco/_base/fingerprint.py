"""A digest of what an object holds, and of what a function could read.

A pickle will not do: it has a module's function by name alone, and depends on which equal objects are one.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

# An object may be made of new objects without end.
_OBJECT_LIMIT = 1_000_000
_ATOMS = (type(None), type(...), bool, int, float, complex, str)
_BOOKKEEPING = frozenset(
    ("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__dataclass_fields__", "__annotations__")
)


def fingerprint(value: Any) -> str | None:
    """The same in every process. None if something in `value` cannot be looked into."""
    digest = hashlib.sha256()
    # Holds the objects, so that no identity is used twice.
    seen: dict[int, tuple[int, Any]] = {}
    pending = [value]
    try:
        for _ in range(_OBJECT_LIMIT):
            if not pending:
                return digest.hexdigest()[:32]
            each = pending.pop()
            if type(each) in _ATOMS:
                digest.update(f"{each!a},".encode())
            elif type(each) is bytes or (type(each) is np.ndarray and not each.dtype.hasobject):
                array: Any = np.frombuffer(each, np.uint8) if type(each) is bytes else each
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            elif id(each) in seen:
                digest.update(f"#{seen[id(each)][0]},".encode())
            else:
                if not isinstance(each, tuple | frozenset | CodeType | ModuleType | np.dtype):
                    seen[id(each)] = len(seen), each
                parts = _parts(each)
                kind = "" if hasattr(type(each), "_likeness") else type(each).__name__
                digest.update(f"{kind}({len(parts)})".encode())
                pending += parts
    except Exception:
        # An object's own `__reduce__` may raise anything.
        return None
    return None


def _parts(value: Any) -> list[Any]:
    if type(value) in (tuple, list):
        return list(value)
    if type(value) in (dict, MappingProxyType):
        return list(value.items())
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        names = (value.co_names, value.co_varnames, value.co_freevars)
        counts = (value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_firstlineno)
        return [value.co_code, value.co_consts, value.co_linetable, value.co_exceptiontable, names, counts]
    if isinstance(value, FunctionType | type) and _is_installed(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, FunctionType):
        names_read = list(dict.fromkeys(names_in(value.__code__)))
        reached = [
            *(cell.cell_contents for cell in value.__closure__ or ()),
            *_named(value.__globals__, names_read),
        ]
        modules = [each for each in reached if isinstance(each, ModuleType) and not _is_library(each)]
        reached += [each for module in modules for each in _named(vars(module), names_read)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *reached]
    if isinstance(value, type):
        return [value.__bases__, *sorted(each for each in vars(value).items() if each[0] not in _BOOKKEEPING)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, np.ufunc):
        return [value.__name__]
    if hasattr(type(value), "_likeness"):
        return list(value._likeness())
    reduction = value.__reduce_ex__(4)
    if isinstance(reduction, str):
        return [getattr(value, "__module__", None), reduction]
    return [list(each) if isinstance(each, Iterator) else each for each in reduction]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from names_in(each)


def _named(scope: Mapping[str, Any], names: list[str]) -> list[Any]:
    return [each for name in names if name in scope for each in (name, scope[name])]


def _is_installed(value: FunctionType | type) -> bool:
    """Whether its name says all, as for a function at the top of a library's module."""
    found: Any = sys.modules.get(value.__module__)
    if found is None or not _is_library(found):
        return False
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"


def _is_library(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    return module.__name__ != "__main__" and (path is None or path.startswith(_library_folders()))


@cache
def _library_folders() -> tuple[str, ...]:
    folders = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return tuple(each + os.sep for each in (*folders, os.path.dirname(os.path.dirname(__file__))))
