"""Python's rules for attributes, so that properties and the like run under the watch too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from inloco._tracing.capture import kinds
from inloco._tracing.capture.external import External
from inloco._tracing.capture.kinds import STAND_INS, holder_of, is_atom, is_followed
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.reads import stored
from inloco._tracing.capture.real_types import RealTypes
from inloco._tracing.capture.writes import ABSENT, set_attribute

_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)


class Attributes:
    def __init__(
        self, outside: Outside, external: External, types: RealTypes, call: Callable[..., Any]
    ) -> None:
        self._outside, self._external, self._types, self._call = outside, external, types, call

    def method(self, owner: Any, name: str) -> MethodType | None:
        """The special method of that name, without its underscores, if it is one that we follow."""
        if isinstance(owner, STAND_INS) or type(owner).__module__ in ("builtins", "numpy"):
            return None
        name = f"__{name}__"
        holder = holder_of(type(owner).__mro__, name)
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
            if name in ("shape", "ndim", "size", "dtype") and self._external.exposure.is_pinned(owner):
                return self._outside.attribute(owner, name)
            return self._external.call(getattr, (owner, name), {})
        try:
            try:
                method = self.method(owner, "getattribute")
                return self._call(method, name) if method else self.get_plainly(owner, name)
            except AttributeError:
                if (holder := holder_of(type(owner).__mro__, "__getattr__")) is None or kinds.is_ours(owner):
                    raise
                return self._call(self._outside.member(holder, "__getattr__"), owner, name)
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
        holder = holder_of(type(owner).__mro__, name)
        found = None if holder is None else vars(holder)[name]
        is_data = hasattr(type(found), "__set__") and hasattr(type(found), "__get__")
        if holder is not None and (is_data or name not in (kinds.own_attributes(owner) or ())):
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
        holder = holder_of(classes[classes.index(parent.__thisclass__) + 1 :], name)
        if holder is None or kinds.is_library(holder.__module__) or parent.__self__ is parent.__self_class__:
            return getattr(parent, name)
        return self._bound(self._outside.member(holder, name), parent.__self__)

    def _bound(self, member: Any, owner: Any) -> Any:
        if type(member) is property and member.fget is not None:
            return self._call(self._outside.attribute(member, "fget"), owner)
        if method := self.method(member, "get"):
            return self._call(method, owner, type(owner))
        return member.__get__(owner, type(owner)) if hasattr(type(member), "__get__") else member

    def store(self, value: Any, owner: Any, name: str) -> None:
        if method := self.method(owner, "setattr"):
            self._call(method, name, value)
        elif getattr(type(owner), "__setattr__", None) is dict.__setitem__:
            self._call(operator.setitem, owner, name, value)
        else:
            self.store_plainly(value, owner, name)

    def store_plainly(self, value: Any, owner: Any, name: str) -> None:
        holder = holder_of(type(owner).__mro__, name)
        found = None if holder is None else vars(holder)[name]
        if type(found) is property and is_followed(found.fset):
            self._call(found.fset, owner, value)
        elif method := self.method(found, "set"):
            self._call(method, owner, value)
        else:
            self._set(owner, name, value)

    def delete(self, owner: Any, name: str) -> None:
        if method := self.method(owner, "delattr"):
            self._call(method, name)
        else:
            self._set(owner, name, ABSENT)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        outside = self._outside
        outside.refuse_if_uncertain(owner)
        source = (
            outside.source_of_shared(owner) if isinstance(owner, ModuleType | type) else outside.source(owner)
        )
        if source is None:
            if isinstance(owner, STAND_INS) and name not in ("real", "imag"):
                outside.record.unfollow([owner])
            set_attribute(owner, name, value)
        else:
            outside.writes.attribute(owner, source, name, value)
