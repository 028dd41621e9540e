"""A constant's elements, which need not be kept twice once a kernel has them in a layout of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from inloco._base.dtypes import Array

_Fact = TypeVar("_Fact")
# A smaller array is not worth letting go.
_LARGE_BYTES = 4096


class Weight:
    """Takes over a packed array that nothing will change."""

    def __init__(self, values: Array) -> None:
        self.dtype, self.shape = values.dtype, values.shape
        self.facts: dict[Hashable, Any] = {}
        self._source: Callable[[], Array] = lambda: values
        self._latest = weakref.ref(values)

    def values(self) -> Array:
        values = self._latest()
        if values is None:
            values = self._source()
            self._latest = weakref.ref(values)
        return values

    def release(self, restore: Callable[[], Array]) -> None:
        """Lets the array go. `restore` makes it again, should some other plan need it."""
        self._source = restore


def releasable(values: Array) -> Array | Weight:
    """The caller must keep no reference of its own to the array."""
    return Weight(values) if values.nbytes >= _LARGE_BYTES else values


def remembered(stored: Array | Weight, question: Hashable, answer: Callable[[], _Fact]) -> _Fact:
    """Asks about a weight's elements once, so that a later plan need not restore them."""
    if not isinstance(stored, Weight):
        return answer()
    if question not in stored.facts:
        stored.facts[question] = answer()
    fact: _Fact = stored.facts[question]
    return fact
