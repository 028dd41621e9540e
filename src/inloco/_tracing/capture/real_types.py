"""Type tests, answered for what a stand-in stands for."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from inloco._tracing.loops.ranges import Range
from inloco._tracing.number import example_of
from inloco._tracing.tensor import Tensor


class RealTypes:
    def __init__(self) -> None:
        # By the identity of the stand-in, which is kept so that no other object gets that.
        self._given: dict[int, tuple[Any, type]] = {}

    def note(self, stand_in: Any, kind: type) -> None:
        self._given[id(stand_in)] = stand_in, kind

    def of(self, value: Any) -> type:
        if id(value) in self._given:
            return self._given[id(value)][1]
        if isinstance(value, Range):
            return range
        if isinstance(value, Tensor):
            return value.dtype.type if value.is_scalar else np.ndarray
        return type(example_of(value))

    def is_instance(self, value: Any, kinds: Any) -> bool:
        kind = self.of(value)
        return isinstance(value, kinds) if kind is type(value) else issubclass(kind, kinds)

    def is_scalar(self, element: Any) -> bool:
        kind = self.of(element)
        return (
            np.isscalar(element) if kind is type(element) else issubclass(kind, np.generic | numbers.Number)
        )

    def pattern_class(self, subject: Any, kind: Any) -> Any:
        return (
            type(subject)
            if self.of(subject) is not type(subject) and self.is_instance(subject, kind)
            else kind
        )
