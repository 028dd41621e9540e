"""Performs the operations of a traced function, following the user's code wherever it leads."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from inloco._tracing.capture import kinds, rewriting
from inloco._tracing.capture.attributes import Attributes
from inloco._tracing.capture.containers import Containers, settled
from inloco._tracing.capture.kinds import CONTAINERS, is_atom, is_followed
from inloco._tracing.capture.opaque import Opaque
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import FUNCTION, Read
from inloco._tracing.capture.real_types import RealTypes
from inloco._tracing.capture.records import Record
from inloco._tracing.operands import as_tensor

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
# The methods that Python tries for a function, each with the number of the argument that it is tried on.
_METHODS: dict[Any, list[tuple[str, int]]] = {
    **{getattr(operator, f"__{name}__"): [(name, 0), (f"r{name}", 1)] for name in _ARITHMETIC},
    **{
        getattr(operator, f"__i{name}__"): [(f"i{name}", 0), (name, 0), (f"r{name}", 1)]
        for name in _ARITHMETIC
    },
    **{getattr(operator, name): [(name, 0), (mirrored, 1)] for name, mirrored in _MIRRORED.items()},
    **{
        getattr(operator, name): [(name, 0)]
        for name in ("neg", "pos", "invert", "getitem", "setitem", "delitem", "contains")
    },
    **{each: [(each.__name__, 0)] for each in (abs, len, bool, int, float, iter, reversed, round, str, repr)},
}
# These look at their caller's frame, or at nothing that a result depends on.
_UNWATCHED = (super, locals, globals, dir, sys._getframe, print, callable, partial, slice, SimpleNamespace)
_UNWATCHED += (property, staticmethod, classmethod, itertools.repeat)  # type: ignore[assignment]
# These move items from their arguments, by position, without looking at them.
_ITERATING: dict[Any, slice] = {
    **dict.fromkeys((list, tuple, deque, enumerate, iter, next, itertools.islice, itertools.cycle), slice(1)),
    **dict.fromkeys((itertools.accumulate, itertools.pairwise, itertools.tee), slice(1)),
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest), slice(None)),
    **dict.fromkeys((map, filter), slice(1, None)),
    functools.reduce: slice(1, 2),
}
_CALLING = (map, filter, functools.reduce, itertools.accumulate)
_BUILT_IN = (BuiltinMethodType, MethodDescriptorType, WrapperDescriptorType)


class Watch:
    def __init__(self, record: Record) -> None:
        self.outside = Outside(record)
        self._opaque = Opaque(self.outside, self._copy)
        self._containers = Containers(self.outside, self._opaque, self._iterable)
        self._types = RealTypes()
        self._attributes = attributes = Attributes(self.outside, self._opaque, self._types, self.call)
        self._copies: dict[int, tuple[FunctionType, FunctionType]] = {}
        # By the identity of a stand-in: the argument, and the read that gives it.
        self._arguments: dict[int, tuple[Any, Read]] = {}
        self._special: dict[Any, Callable[..., Any]] = {
            rewriting.callee: self._callee,
            rewriting.iterable: self._iterable,
            rewriting.inspected: self._inspected,
            rewriting.formatted: self._formatted,
            rewriting.manager: self._manager,
            rewriting.pattern_class: self._types.pattern_class,
            rewriting.global_value: self._global_value,
            rewriting.store_item: self._store_item,
            rewriting.store_attribute: attributes.store,
            setattr: lambda owner, name, value: attributes.store(value, owner, name, False),
            object.__setattr__: lambda owner, name, value: attributes.store_plainly(
                value, owner, name, False
            ),
            getattr: attributes.get,
            hasattr: attributes.has,
            object.__getattribute__: attributes.get_plainly,
            isinstance: self._types.is_instance,
            np.isscalar: self._types.is_scalar,
            type: lambda *arguments: self._types.of(*arguments) if len(arguments) == 1 else type(*arguments),
            operator.call: self.call,
            operator.is_: self._is,
            operator.not_: lambda value: not self.call(bool, value),
            reversed: self._reversed,
            id: self._id,
            ContextVar.get: lambda *arguments: self._replayed(ContextVar.get, arguments, {}),
        }

    def argument(self, source: Read, value: Any, stand_in: Any) -> None:
        self._arguments[id(stand_in)] = value, source
        self._types.note(stand_in, type(value))
        if isinstance(value, np.generic):
            stand_in.is_scalar = True

    def run(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if type(function) is FunctionType:
            self.outside.know(function, FUNCTION)
        else:
            self.outside.meet(function, FUNCTION)
        token = rewriting.performer.set(self.call)
        try:
            return self._opaque.exposed(self.call(function, *arguments, **keywords), True)
        finally:
            rewriting.performer.reset(token)

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        kind = type(function)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *arguments, **keywords)
        if is_followed(function):
            return self._copy(function)(*arguments, **keywords)
        if kind in (BuiltinMethodType, MethodWrapperType) and (unbound := _unbound(function)):
            return self.call(unbound, function.__self__, *arguments, **keywords)
        if kind is partial:
            inner, first, named = (
                self.outside.opened(self._attributes.get(function, name))
                for name in ("func", "args", "keywords")
            )
            return self.call(inner, *first, *arguments, **(named | keywords))
        if issubclass(kind, kinds.Wrapper):
            self._attributes.get_plainly(function, "_settings")
            self._attributes.get_plainly(function, "_function")
            return function(*arguments, **keywords)
        if method := self._attributes.method(function, "call"):
            return self.call(method, *arguments, **keywords)
        if isinstance(function, type) and any(map(is_followed, (function.__new__, function.__init__))):  # type: ignore[misc]
            return self._instance(function, arguments, keywords)
        if kind.__hash__ is None:
            return self._opaque.call(function, arguments, keywords)
        if function in self._special:
            return self._special[function](*arguments, **keywords)
        return self._built_in(function, arguments, keywords)

    def _built_in(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first = arguments[0] if arguments else None
        if _is_unwatched(function) or (type(first) is GeneratorType and isinstance(function, _BUILT_IN[1:])):
            return function(*arguments, **keywords)
        if function in _METHODS and (result := self._overloaded(function, arguments)) is not NotImplemented:
            return result
        if function is next and (method := self._attributes.method(first, "next")) and len(arguments) == 1:
            return self.call(method)
        if function in _ITERATING:
            return self._iterating(function, list(arguments), keywords)
        if hasattr(type(function), "cache_info"):
            return self._replayed(function, arguments, keywords)
        if function in (operator.add, operator.mul, operator.iadd, operator.imul):
            self._containers.refuse_arithmetic(arguments)
        if isinstance(first, CONTAINERS) and (function in (bool, len) or _is_method(function)):
            return self._containers.call(function, arguments, keywords)
        if function is dict or getattr(function, "__self__", None) is tuple:
            return function(*map(self._inspected, arguments), **keywords)
        if function is bool and not hasattr(type(first), "__bool__") and not hasattr(type(first), "__len__"):
            return bool(arguments)
        if function in (operator.eq, operator.ne) and all(map(kinds.compares_by_identity, arguments)):
            return self._is(*arguments) == (function is operator.eq)
        if function is operator.getitem and type(first) is np.ndarray:
            return self._opaque.call(_index, arguments, keywords)
        return self._opaque.call(function, arguments, keywords)

    # Following the user's code

    def _copy(self, function: FunctionType) -> FunctionType:
        outside, code = self.outside, rewriting.rewritten(function.__code__)
        if code is function.__code__ and outside.source(function) is None:
            return function
        if id(function) not in self._copies:
            source = outside.source_of_shared(function)
            outside.attribute(function, "__code__")
            outside.know(function.__globals__, Read("{}.__globals__", (source,)))
            for number, (name, cell) in enumerate(
                zip(code.co_freevars, function.__closure__ or (), strict=True)
            ):
                outside.know(cell, Read("{}.__closure__[{}]", (source, number), name))
            defaults, named = (
                getattr(function, name) and outside.opened(outside.attribute(function, name))
                for name in ("__defaults__", "__kwdefaults__")
            )
            copy = FunctionType(code, function.__globals__, function.__name__, defaults, function.__closure__)
            copy.__kwdefaults__, copy.__dict__ = named, function.__dict__
            self._copies[id(function)] = function, copy
        return self._copies[id(function)][1]

    def _callee(self, function: Any) -> Any:
        if function is eval or function is exec:
            return lambda *given, **named: self._evaluate(function, sys._getframe(1), *given, **named)
        if function is vars:
            return lambda *owner: (
                self._attributes.get(*owner, "__dict__") if owner else sys._getframe(1).f_locals
            )
        if not callable(function) or _is_unwatched(function):
            return function
        return self._copy(function) if is_followed(function) else partial(self.call, function)

    def _evaluate(
        self, function: Any, caller: FrameType, source: Any, globals: Any = None, locals: Any = None
    ) -> Any:
        """For `eval` and `exec`."""
        if not isinstance(source, CodeType):
            source = compile(
                source.lstrip() if function is eval else source,
                "<string>",
                function.__name__,
                dont_inherit=True,
            )
        if globals is None:
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        return function(rewriting.rewritten(source), globals, self.outside.opened(locals))

    def _instance(self, kind: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        make = self._attributes.get(kind, "__new__")
        made = make(kind) if make is object.__new__ else self.call(make, kind, *arguments, **keywords)
        if isinstance(made, kind) and type(made).__init__ is not object.__init__:
            self.call(self._attributes.get(made, "__init__"), *arguments, **keywords)
        return made

    def _overloaded(self, function: Any, arguments: Sequence[Any]) -> Any:
        """The result of the user's own method for an operator; `NotImplemented` if there is none."""
        tries = [(name, side) for name, side in _METHODS[function] if side < len(arguments)]
        if function is bool and arguments and not hasattr(type(arguments[0]), "__bool__"):
            tries = [("len", 0)]
        methods = [self._attributes.method(arguments[side], name) for name, side in tries]
        if not any(methods):
            return NotImplemented
        attempts = list(zip(tries, methods, strict=True))
        if tries[-1][1] and type(arguments[0]) in type(arguments[1]).__mro__[1:]:
            # A subclass has the first say.
            attempts[-2:] = attempts[:-3:-1]
        for (name, side), method in attempts:
            method = method or getattr(arguments[side], f"__{name}__", None)
            others = [*arguments[:side], *arguments[side + 1 :]]
            if method and (result := self.call(method, *others)) is not NotImplemented:
                return bool(result) if function in (bool, operator.contains) else result
        return NotImplemented

    def _manager(self, value: Any) -> Any:
        if kinds.is_library(type(value).__module__) or not self._attributes.method(value, "enter"):
            return value
        methods = {
            name: staticmethod(partial(self.call, self._attributes.get(value, name)))
            for name in ("__enter__", "__exit__")
        }
        return type("Manager", (), methods)()

    # Iteration

    def _iterable(self, value: Any) -> Any:
        if method := self._attributes.method(value, "iter"):
            value = self.call(method)
            step = self._attributes.method(value, "next")
            return iter(partial(self.call, step), object()) if step else self._iterable(value)
        return self._inspected(value)

    def _inspected(self, value: Any) -> Any:
        if isinstance(value, CONTAINERS):
            return self.outside.opened(value)
        if kinds.is_iterator(value):
            return self._opaque.unconsumed(value)
        return value if self.outside.source(value) is None else self._opaque.exposed(value)

    def _reversed(self, value: Any) -> Iterator[Any]:
        method = self._attributes.method(value, "reversed")
        return self.call(method) if method else reversed(self._inspected(value))  # type: ignore[no-any-return]

    def _iterating(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        places = _ITERATING[function]
        arguments[places] = map(self._inspected if function is next else self._iterable, arguments[places])
        if function in _CALLING:
            arguments = [
                partial(self.call, each)
                if callable(each) and number == (function is itertools.accumulate)
                else each
                for number, each in enumerate(arguments)
            ]
        return function(*arguments, **keywords)

    # Reading and writing

    def _global_value(self, value: Any, namespace: dict[str, Any], name: str) -> Any:
        if self.outside.source(namespace) is None or kinds.is_library(str(namespace.get("__name__"))):
            return value
        if name in namespace and namespace[name] is value:
            return self.outside.item(namespace, name)
        self.outside.has(namespace, name)
        return value

    def _store_item(self, value: Any, owner: Any, key: Any, is_augmented: bool) -> None:
        is_plain = isinstance(owner, dict | list) and not self._attributes.method(owner, "setitem")
        if is_plain and self.outside.is_keyed(owner, settled(key)):
            self.outside.store_item(owner, settled(key), value, is_augmented)
        else:
            self.call(operator.setitem, owner, key, value)

    def _replayed(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """For a call that only looks something up, and so can be made again in each check."""
        given = [*map(settled, arguments), *map(settled, keywords.values())]
        operands = [each if is_atom(each) else self.outside.source(each) for each in given]
        if any(operand is None and each is not None for operand, each in zip(operands, given, strict=True)):
            return self._opaque.call(function, arguments, keywords)
        names = ["{}"] * len(arguments) + ["**{{{}: {}}}"] * len(keywords)
        named = [each for pair in zip(keywords, operands[len(arguments) :], strict=True) for each in pair]
        source = self.outside.source_of_shared(function)
        read = source.through(f"{{}}({', '.join(names)})", *operands[: len(arguments)], *named)
        values = dict(zip(keywords, given[len(arguments) :], strict=True))
        return self.outside.read(read, lambda: function(*given[: len(arguments)], **values), may_vary=True)

    def _is(self, left: Any, right: Any) -> bool:
        (left, first), (right, second) = (
            self._arguments.get(id(each)) or (each, self.outside.source(each)) for each in (left, right)
        )
        if first is None or second is None or first == second:
            return left is right
        return bool(self.outside.read(first.through("{} is {}", second), lambda: left is right))

    def _id(self, value: Any) -> int:
        self.outside.identify(value)
        return id(value)

    def _formatted(self, value: Any) -> Any:
        self.outside.record.unfollow(kinds.stand_ins_in(value))
        return self.outside.opened(value) if isinstance(value, CONTAINERS) else value


def _index(array: Any, key: Any) -> Any:
    """NumPy cannot pass on an index that is traced."""
    return (
        as_tensor(array)
        if any(not getattr(each, "is_size", False) for each in kinds.stand_ins_in(key))
        else array
    )[key]


def _unbound(method: Any) -> Any:
    """That of the built-in class, also where a subclass has one of its own."""
    if isinstance(method.__self__, ModuleType | type | None):
        return None
    found = (vars(each).get(method.__name__) for each in type(method.__self__).__mro__)
    return next((each for each in found if isinstance(each, _BUILT_IN[1:])), None)


def _is_method(function: Any) -> bool:
    return isinstance(function, _BUILT_IN[1:]) or kinds.package_of(function) == "_operator"


def _is_unwatched(function: Any) -> bool:
    if isinstance(function, type) and issubclass(function, BaseException):
        return not is_followed(function.__init__)
    is_output = kinds.package_of(function) in ("logging", "warnings", "_warnings") or (
        isinstance(function, _BUILT_IN) and function.__name__ in ("write", "flush")
    )
    return is_output or any(function is each for each in _UNWATCHED)
