"""Python's rules for calls, instances and operators, so that all the user's code runs under the watch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from inloco._tracing.capture import kinds
from inloco._tracing.capture.attributes import Attributes
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import Read
from inloco._tracing.capture.rewriting import rewritten
from inloco._tracing.protocols import ARITHMETIC

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_ONE_SIDED = ("neg", "pos", "invert", "getitem", "setitem", "delitem", "contains")
# The methods that Python tries for a function, each with the number of the argument that it is tried on.
_METHODS: dict[Any, list[tuple[str, int]]] = {
    **{vars(operator)[f"__{name}__"]: [(name, 0), (f"r{name}", 1)] for name in ARITHMETIC.values()},
    **{
        vars(operator)[f"i{name}"]: [(f"i{name}", 0), (name, 0), (f"r{name}", 1)]
        for name in ARITHMETIC.values()
    },
    **{vars(operator)[name]: [(name, 0), (mirrored, 1)] for name, mirrored in _MIRRORED.items()},
    **{vars(operator)[name]: [(name, 0)] for name in _ONE_SIDED},
    **{each: [(each.__name__, 0)] for each in (abs, len, bool, int, float, iter, reversed, round, str, repr)},
}


class Copies:
    """The private copies of functions, which share their globals and cells with the originals."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._copies: dict[tuple[int, int], FunctionType] = {}

    def of(self, function: FunctionType) -> FunctionType:
        outside, code = self._outside, rewritten(function.__code__)
        if code is function.__code__ and outside.source(function) is None:
            return function
        if (key := (id(function), id(code))) not in self._copies:
            source, cells = outside.source_of_shared(function), function.__closure__ or ()
            outside.attribute(function, "__code__")
            outside.know(function.__globals__, Read("{}.__globals__", (source,)))
            for number, name in enumerate(code.co_freevars):
                outside.know(cells[number], Read("{}.__closure__[{}]", (source, number), name))
            defaults, named = (
                getattr(function, name) and outside.opened(outside.attribute(function, name))
                for name in ("__defaults__", "__kwdefaults__")
            )
            copy = FunctionType(code, function.__globals__, function.__name__, defaults, function.__closure__)
            copy.__kwdefaults__, copy.__dict__ = named, function.__dict__
            self._copies[key] = copy
        return self._copies[key]

    def evaluate(
        self, run: Any, caller: FrameType, source: Any, globals: Any = None, locals: Any = None
    ) -> Any:
        """`run` is `eval` or `exec`."""
        if not isinstance(source, CodeType):
            text = source.lstrip() if run is eval else source
            source = compile(text, "<string>", run.__name__, dont_inherit=True)
        if globals is None:
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        return run(rewritten(source), globals, self._outside.opened(locals))


class Overloads:
    """The special methods of the user's classes."""

    def __init__(self, attributes: Attributes, call: Callable[..., Any]) -> None:
        self._attributes, self._call = attributes, call

    def instance(self, kind: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        make = self._attributes.get(kind, "__new__")
        made = make(kind) if make is object.__new__ else self._call(make, kind, *arguments, **keywords)
        if isinstance(made, kind) and type(made).__init__ is not object.__init__:
            self._call(self._attributes.get(made, "__init__"), *arguments, **keywords)
        return made

    def result(self, function: Any, arguments: Sequence[Any]) -> Any:
        """Of an operator or a built-in like `len`; `NotImplemented` if no method of the user's has one."""
        tries = [(name, side) for name, side in _METHODS.get(function, ()) if side < len(arguments)]
        if function is bool and arguments and not hasattr(type(arguments[0]), "__bool__"):
            tries = [("len", 0)]
        if function is next and len(arguments) == 1:
            tries = [("next", 0)]
        methods = [self._attributes.method(arguments[side], name) for name, side in tries]
        if not any(methods):
            return NotImplemented
        attempts = list(zip(tries, methods, strict=True))
        if tries[-1][1] and type(arguments[0]) in type(arguments[1]).__mro__[1:]:
            # A subclass has the first say.
            attempts[-2:] = reversed(attempts[-2:])
        for (name, side), method in attempts:
            method = method or getattr(arguments[side], f"__{name}__", None)
            others = [*arguments[:side], *arguments[side + 1 :]]
            if method and (result := self._call(method, *others)) is not NotImplemented:
                return bool(result) if function in (bool, operator.contains) else result
        return NotImplemented

    def manager(self, value: Any) -> Any:
        if kinds.is_library(type(value).__module__) or not self._attributes.method(value, "enter"):
            return value
        methods = {
            name: staticmethod(partial(self._call, self._attributes.get(value, name)))
            for name in ("__enter__", "__exit__")
        }
        return type("Manager", (), methods)()
