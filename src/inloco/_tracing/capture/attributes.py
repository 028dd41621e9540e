"""Python's rules for attributes, so that properties and the like run under the watch too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from inloco._tracing.capture import kinds
from inloco._tracing.capture.kinds import STAND_INS, is_atom, is_followed
from inloco._tracing.capture.opaque import Opaque
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import stored
from inloco._tracing.capture.real_types import RealTypes

_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)


def _holder(classes: Iterable[type], name: str) -> type | None:
    for each in classes:
        if name in vars(each):
            return each
    return None


def _is_own(owner: Any, name: str) -> bool:
    try:
        return name in object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return False


class Attributes:
    def __init__(self, outside: Outside, opaque: Opaque, types: RealTypes, call: Callable[..., Any]) -> None:
        self._outside, self._opaque, self._types, self._call = outside, opaque, types, call

    def method(self, owner: Any, name: str) -> MethodType | None:
        """The special method of that name, without its underscores, if it is one that we follow."""
        if isinstance(owner, STAND_INS) or type(owner).__module__ in ("builtins", "numpy"):
            return None
        name = f"__{name}__"
        holder = _holder(type(owner).__mro__, name)
        if holder is None or not (
            is_followed(found := vars(holder)[name]) or isinstance(found, kinds.Wrapper)
        ):
            return None
        return (
            None if kinds.is_foreign_array(owner) else MethodType(self._outside.member(holder, name), owner)
        )

    def has(self, owner: Any, name: str) -> bool:
        if isinstance(owner, (*STAND_INS, np.ndarray)):
            return hasattr(self._types.of(owner), name)
        return self.get(owner, name, self) is not self

    def get(self, owner: Any, name: str, *default: Any) -> Any:
        if name == "__class__":
            return self._types.of(owner)
        if isinstance(owner, STAND_INS) or (self._outside.source(owner) and kinds.is_foreign_array(owner)):
            if default and not hasattr(self._types.of(owner), name):
                return default[0]
            return self._opaque.call(getattr, (owner, name), {})
        try:
            try:
                method = self.method(owner, "getattribute")
                return self._call(method, name) if method else self.get_plainly(owner, name)
            except AttributeError:
                if method := self.method(owner, "getattr"):
                    return self._call(method, name)
                if not hasattr(type(owner), "__getattr__"):
                    raise
                return getattr(owner, name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    def get_plainly(self, owner: Any, name: str) -> Any:
        outside = self._outside
        if type(owner) is super:
            return self._inherited(owner, name)
        if is_atom(owner) or (kinds.is_ours(owner) and not isinstance(owner, kinds.Wrapper)):
            return getattr(owner, name)
        if isinstance(owner, ModuleType | type):
            value = getattr(owner, name, self)
            is_library = kinds.is_library(
                owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
            )
            if (
                is_library
                and value is not self
                and (callable(value) or is_atom(value) or isinstance(value, ModuleType))
            ):
                return value
            outside.source_of_shared(owner)
        holder = _holder(type(owner).__mro__, name)
        found = None if holder is None else vars(holder)[name]
        if holder is not None and (hasattr(type(found), "__set__") or not _is_own(owner, name)):
            if is_followed(
                getattr(found, "fget", None)
                if type(found) is property
                else getattr(type(found), "__get__", None)
            ):
                return self._bound(outside.member(holder, name), owner)
            if isinstance(found, _METHODS) and not is_followed(found):
                return getattr(owner, name)
            if outside.source(owner) is None and not kinds.is_library(holder.__module__):
                return self._bound(outside.member(holder, name), owner)
        if outside.source(owner) is None:
            return stored(owner, name)
        return outside.attribute(owner, name, may_vary=True)

    def _inherited(self, parent: Any, name: str) -> Any:
        classes = parent.__self_class__.__mro__
        holder = _holder(classes[classes.index(parent.__thisclass__) + 1 :], name)
        if holder is None or kinds.is_library(holder.__module__) or parent.__self__ is parent.__self_class__:
            return getattr(parent, name)
        return self._bound(self._outside.member(holder, name), parent.__self__)

    def _bound(self, member: Any, owner: Any) -> Any:
        if type(member) is property and member.fget is not None:
            return self._call(self._outside.attribute(member, "fget"), owner)
        if method := self.method(member, "get"):
            return self._call(method, owner, type(owner))
        return member.__get__(owner, type(owner)) if hasattr(type(member), "__get__") else member

    def store(self, value: Any, owner: Any, name: str, is_augmented: bool) -> None:
        if method := self.method(owner, "setattr"):
            self._call(method, name, value)
        else:
            self.store_plainly(value, owner, name, is_augmented)

    def store_plainly(self, value: Any, owner: Any, name: str, is_augmented: bool) -> None:
        holder = _holder(type(owner).__mro__, name)
        found = None if holder is None else vars(holder)[name]
        if type(found) is property and is_followed(found.fset):
            self._call(found.fset, owner, value)
        elif method := self.method(found, "set"):
            self._call(method, owner, value)
        else:
            if isinstance(owner, ModuleType | type):
                self._outside.source_of_shared(owner)
            self._outside.store_attribute(owner, name, value, is_augmented)
