"""The short way to a call with new shapes: the runner tests the guards, and works out the sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inloco._base.capacity import capacity
from inloco._base.dtypes import Array
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, Symbol, evaluate
from inloco._dispatch.calls import Call, Describe, allocation
from inloco._tracing.input_symbols import symbols_read


class Pattern:
    """A call on packed host arrays that makes new results, as a pattern for those with other shapes.

    `describe` is needed where sizes choose the types that are traced, and not the guards alone.
    """

    def __init__(self, call: Call, arrays: Sequence[Array], describe: Describe | None) -> None:
        self._call, self._describe = call, describe
        self._kinds = [(each.dtype, each.ndim, True) for each in arrays]
        self._types = describe and describe(arrays)[0]
        sizes = list(enumerate(size for each in call.traced.inputs for size in each.shape))
        self._fixed = [(at, size) for at, size in sizes if not isinstance(size, Symbol)]
        self._symbols = [(at, size) for at, size in sizes if isinstance(size, Symbol)]
        numbers: dict[Integer, int] = {}
        self._results = [
            ([numbers.setdefault(size, len(numbers)) for size in each.shape], each.dtype)
            for each in call.traced.rooms or call.traced.outputs
        ]
        self._result_sizes = list(numbers)

    @staticmethod
    def suits(call: Call, arguments: Sequence[Any]) -> bool:
        traced = call.traced
        return (
            call.run is getattr(call.executable, "run", None)
            and not (traced.mutated or traced.has_numbers or traced.reshapes or traced.fixed_inputs)
            and all(type(each) is np.ndarray and each.flags.c_contiguous for each in arguments)
        )

    def call_for(self, arrays: Sequence[Array]) -> Call | None:
        """None if they need another variant, or an error."""
        call, traced = self._call, self._call.traced
        if (sizes := self._sizes_of(arrays)) is None:
            return None
        if traced.input_symbols:
            if (values := symbols_read(traced.input_symbols, arrays)) is None:
                return None
            sizes |= values
        try:
            if self._describe and self._describe(arrays)[0] != self._types:
                return None
            twin = call.resized(sizes)
        except ShapeError:
            return None
        if twin is None:
            return None
        known = [evaluate(each, sizes) for each in self._result_sizes]
        needed, twin.fresh = twin.scratch_bytes, []
        for numbers, dtype in self._results:
            shape = tuple([known[each] for each in numbers])
            needed += math.prod(shape) * dtype.itemsize
            twin.fresh.append(allocation(shape, dtype))
        twin.fixed_arrays = [(position, arrays[position].tobytes()) for position in traced.watched]
        twin.settle()
        return twin if needed <= capacity() else None

    def _sizes_of(self, arrays: Sequence[Array]) -> dict[Symbol, int] | None:
        if [(each.dtype, each.ndim, each.flags.c_contiguous) for each in arrays] != self._kinds:
            return None
        actual, sizes = [size for each in arrays for size in each.shape], dict[Symbol, int]()
        for at, size in self._fixed:
            if actual[at] != size:
                return None
        for at, symbol in self._symbols:
            if sizes.setdefault(symbol, actual[at]) != actual[at] or (symbol.low and not actual[at]):
                return None
        return sizes
