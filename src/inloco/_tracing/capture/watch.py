"""Performs the operations of a traced function, following the user's code wherever it leads."""

from __future__ import annotations

import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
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

from inloco._tracing.capture import kinds, results, rewriting
from inloco._tracing.capture.attributes import Attributes
from inloco._tracing.capture.calling import Copies, Overloads
from inloco._tracing.capture.containers import Containers, settled
from inloco._tracing.capture.exposure import Exposure, refuse_if_older
from inloco._tracing.capture.external import External
from inloco._tracing.capture.iteration import ITERATING, Iteration
from inloco._tracing.capture.kinds import CONTAINERS, is_atom, is_followed
from inloco._tracing.capture.lost import Lost
from inloco._tracing.capture.made import MadeArrays
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reachable import Reachable
from inloco._tracing.capture.reads import FUNCTION, Read
from inloco._tracing.capture.real_types import RealTypes
from inloco._tracing.capture.records import Record
from inloco._tracing.loops import conditions, ranges
from inloco._tracing.loops.body import note_caught, refuse_open_body, refuse_raised
from inloco._tracing.number import check_finite
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace

# These look at their caller's frame, or at nothing that a result depends on, or only keep their arguments.
_UNWATCHED = {id(each) for each in (super, locals, globals, dir, sys._getframe, print, callable)}
_UNWATCHED |= {
    id(each)
    for each in (slice, itertools.repeat, partial, SimpleNamespace, property, staticmethod, classmethod)
}
_NUMBERS = frozenset((bool, int, float))
_ON_NUMBERS = {
    each for module in (math, operator) for each in vars(module).values() if type(each) is BuiltinMethodType
}
_DESCRIPTORS = (MethodDescriptorType, WrapperDescriptorType)


class Watch:
    def __init__(self, record: Record) -> None:
        self.outside = Outside(record)
        self._copies, self._types = Copies(self.outside), RealTypes()
        self._exposure = Exposure(self.outside, self._copies.of)
        self._external = External(self.outside, self._exposure)
        self._attributes = attributes = Attributes(self.outside, self._external, self._types, self.call)
        self._overloads = Overloads(attributes, self.call)
        self._iteration = Iteration(self.outside, self._exposure, attributes, self.call)
        self._containers = Containers(self.outside, self._external, self._iteration)
        # By the identity of a stand-in: the argument, and the read that gives it.
        self._arguments: dict[int, tuple[Any, Read]] = {}
        self._special: dict[Any, Callable[..., Any]] = {
            rewriting.callee: self._callee,
            rewriting.iterable: self._iteration.iterable,
            rewriting.looped: self._iteration.looped,
            rewriting.compared: rewriting.compared,
            rewriting.caught: note_caught,
            MadeArrays.make_traced: self._external.made.make_traced,
            Reachable.of: partial(Reachable.of, self.outside),
            **{each: each for each in (ranges.range, conditions.while_loop, conditions.cond)},
            rewriting.inspected: self._iteration.inspected,
            rewriting.formatted: self._formatted,
            rewriting.manager: self._overloads.manager,
            rewriting.pattern_class: self._pattern_class,
            rewriting.global_value: self._global_value,
            rewriting.store_item: self._store_item,
            rewriting.store_attribute: attributes.store,
            setattr: lambda owner, name, value: attributes.store(value, owner, name),
            object.__setattr__: lambda owner, name, value: attributes.store_plainly(value, owner, name),
            delattr: attributes.delete,
            sum: self._iteration.sum,
            getattr: attributes.get,
            hasattr: attributes.has,
            object.__getattribute__: attributes.get_plainly,
            isinstance: self._types.is_instance,
            np.isscalar: self._types.is_scalar,
            type: lambda *arguments: self._types.of(*arguments) if len(arguments) == 1 else type(*arguments),
            operator.call: self.call,
            operator.is_: self._is,
            operator.not_: lambda value: not self.call(bool, value),
            id: self._id,
            ContextVar.get: lambda *arguments: self._replayed(ContextVar.get, arguments, {}),
        }

    def argument(self, source: Read, value: Any, stand_in: Any) -> None:
        self._arguments[id(stand_in)] = value, source
        self._types.note(stand_in, type(value))
        if isinstance(value, np.generic):
            stand_in.is_scalar = True

    def run(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A watch runs only once."""
        if type(function) is FunctionType:
            self.outside.know(function, FUNCTION)
        else:
            self.outside.meet(function, FUNCTION)
        trace, token = current_trace(), rewriting.performer.set(self.call)
        unfollow, trace.unfollow = trace.unfollow, self.outside.record.unfollow
        around = trace.body
        try:
            result = self.call(function, *arguments, **keywords)
            refuse_open_body(around)
            return results.finish(result, self.outside, self._exposure, self._arguments)
        except BaseException as error:
            self.outside.writes.undo()
            refuse_raised(error, around)
            raise
        finally:
            trace.unfollow = unfollow
            rewriting.performer.reset(token)
            # Its parts refer to it in turn, and would keep the caller's objects until a collection.
            vars(self).clear()

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        kind = type(function)
        if Lost in map(type, arguments):
            list(map(Lost.refused, arguments))
        if (
            kind is BuiltinMethodType
            and function in _ON_NUMBERS
            and _NUMBERS.issuperset(map(type, arguments))
        ):
            return self._on_numbers(function, arguments, keywords)
        if (kind is FunctionType or kind is BuiltinMethodType) and function in self._special:
            return self._special[function](*arguments, **keywords)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *arguments, **keywords)
        if is_followed(function) or (
            kind is FunctionType and self._is_method_of_outsider(function, arguments)
        ):
            return self._copies.of(function)(*arguments, **keywords)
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
            return self._overloads.instance(function, arguments, keywords)
        if kind.__hash__ is None:
            return self._external.call(function, arguments, keywords)
        if function in self._special:
            return self._special[function](*arguments, **keywords)
        result = self._built_in(function, arguments, keywords)
        if isinstance(result, Tensor) or (function is operator.setitem and isinstance(arguments[0], Tensor)):
            current_trace().operators += 1
        return result

    def _on_numbers(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A shortcut for loops in plain Python."""
        result = function(*arguments, **keywords)
        check_finite(function, arguments, result)
        return result

    def _is_method_of_outsider(self, function: FunctionType, arguments: Sequence[Any]) -> bool:
        """The standard library is followed too where it reads an object from outside, such as a parser."""
        if (
            not arguments
            or kinds.package_of(function) not in sys.stdlib_module_names
            or _is_unwatched(function)
        ):
            return False
        is_method = getattr(type(arguments[0]), function.__name__, None) is function
        return (
            is_method and self.outside.source(arguments[0]) is not None and not kinds.is_fixed(arguments[0])
        )

    def _built_in(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first = arguments[0] if arguments else None
        if _is_unwatched(function):
            return function(*arguments, **keywords)
        if type(first) is GeneratorType and isinstance(function, _DESCRIPTORS):
            refuse_if_older(first)
            return function(*arguments, **keywords)
        if (result := self._overloads.result(function, arguments)) is not NotImplemented:
            return result
        if function in ITERATING:
            return self._iteration.call(function, arguments, keywords)
        if hasattr(type(function), "cache_info") or type(function) is weakref.ref:
            return self._replayed(function, arguments, keywords)
        if function in (operator.add, operator.mul, operator.iadd, operator.imul):
            self._containers.refuse_arithmetic(arguments)
        if isinstance(first, CONTAINERS) and (function in (bool, len) or _is_method(function)):
            return self._containers.call(function, arguments, keywords)
        if function is bool and not hasattr(type(first), "__bool__") and not hasattr(type(first), "__len__"):
            return bool(arguments)
        if function in (operator.eq, operator.ne) and all(map(kinds.compares_by_identity, arguments)):
            return self._is(*arguments) == (function is operator.eq)
        if function is operator.getitem and type(first) is np.ndarray:
            return self._external.index(*arguments)
        return self._external.call(function, arguments, keywords)

    def _callee(self, function: Any) -> Any:
        if function is eval or function is exec:
            return lambda *given, **named: self._copies.evaluate(function, sys._getframe(1), *given, **named)
        if function is vars:
            return lambda *owner: (
                self._attributes.get(*owner, "__dict__") if owner else sys._getframe(1).f_locals
            )
        if not callable(function) or _is_unwatched(function):
            return function
        return self._copies.of(function) if is_followed(function) else partial(self.call, function)

    def _global_value(self, value: Any, namespace: dict[str, Any], name: str) -> Any:
        if self.outside.source(namespace) is None or kinds.is_library(str(namespace.get("__name__"))):
            return value
        if name in namespace and namespace[name] is value:
            return self.outside.item(namespace, name)
        self.outside.has(namespace, name)
        return value

    def _store_item(self, value: Any, owner: Any, key: Any) -> None:
        is_plain = isinstance(owner, dict | list) and not self._attributes.method(owner, "setitem")
        if is_plain and "__builtins__" not in (owner if isinstance(owner, dict) else ()):
            owner = self.outside.written(owner)
        if (
            is_plain
            and self.outside.is_keyed(owner, key := settled(key))
            and (isinstance(owner, dict) or key >= 0)
        ):
            self.outside.writes.item(owner, self.outside.source_of_shared(owner), key, value)
        else:
            self.call(operator.setitem, owner, key, value)

    def _replayed(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """For a call that only looks something up, and so can be made again in each check."""
        given = [*map(settled, arguments), *map(settled, keywords.values())]
        operands = [each if is_atom(each) else self.outside.source(each) for each in given]
        if any(operand is None and each is not None for operand, each in zip(operands, given, strict=True)):
            return self._external.call(function, arguments, keywords)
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
        exposed = self._exposure.exposed(value)
        self.outside.record.unfollow(each for each in kinds.stand_ins_in(exposed) if isinstance(each, Tensor))
        return value

    def _pattern_class(self, subject: Any, kind: Any) -> Any:
        if isinstance(subject, kind) and kinds.parts_of(subject):
            self.outside.pin(subject)
        return self._types.pattern_class(subject, kind)


def _unbound(method: Any) -> Any:
    """That of the built-in class, also where a subclass has one of its own."""
    if isinstance(method.__self__, ModuleType | type | None):
        return None
    found = (vars(each).get(method.__name__) for each in type(method.__self__).__mro__)
    return next((each for each in found if isinstance(each, _DESCRIPTORS)), None)


def _is_method(function: Any) -> bool:
    return isinstance(function, _DESCRIPTORS) or kinds.package_of(function) == "_operator"


def _is_unwatched(function: Any) -> bool:
    if isinstance(function, type) and issubclass(function, BaseException):
        return not is_followed(function.__init__)
    is_output = kinds.package_of(function) in ("logging", "warnings", "_warnings") or (
        isinstance(function, (BuiltinMethodType, *_DESCRIPTORS)) and function.__name__ in ("write", "flush")
    )
    return is_output or id(function) in _UNWATCHED
