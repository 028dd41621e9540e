"""A constant's elements, which need not be kept twice once a kernel has them in a layout of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from inloco._base.dtypes import Array


class Weight:
    """Takes over a packed array that nothing will change."""

    def __init__(self, values: Array) -> None:
        self.dtype, self.shape = values.dtype, values.shape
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
