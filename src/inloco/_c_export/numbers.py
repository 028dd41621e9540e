"""The Python numbers that a function computes from sizes, as a table over those sizes.

So any function of them has the bits that it has in Python.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from inloco._base.dtypes import UINT64, Array
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._base.symbolic import Symbol
from inloco._tracing.traced import Traced

_ROW_LIMIT = 1 << 17


class Numbers(NamedTuple):
    # The sizes that a row depends on. The last changes fastest.
    ranges: dict[Symbol, range]
    # Each row is a word that is 1 if the trace serves its sizes, and then a word for each hidden number.
    rows: Array


class _Watched(dict[Symbol, int]):
    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        super().__init__(sizes)
        self.asked: set[Symbol] = set()

    def __getitem__(self, symbol: Symbol) -> int:
        self.asked.add(symbol)
        return super().__getitem__(symbol)


def tabulated(traced: Traced, ranges: Mapping[Symbol, range]) -> Numbers:
    """It also tries each reshape that is written through, since no guard says when that is a view."""
    arguments = [None] * (len(traced.inputs) - len(traced.scalars))
    sizes = _Watched(traced.guards.examples)
    traced.scalar_arrays(arguments, sizes)
    used = {each: values for each, values in ranges.items() if each in sizes.asked or traced.reshapes}
    count = math.prod(map(len, used.values()))
    if count > _ROW_LIMIT or not sizes.asked <= ranges.keys():
        cause = "it writes through a reshape" if traced.reshapes else "Python computes a number from sizes"
        raise UnsupportedError(
            f"{cause}, which is done ahead for each combination of {', '.join(sorted(map(str, used)))}; "
            f"give shapes with at most {_ROW_LIMIT:,} of them"
        )
    rows = np.zeros((count, 1 + len(traced.scalars)), UINT64)
    for row, point in zip(rows, product(*used.values()), strict=True):
        sizes.update(zip(used, point, strict=True))
        if traced.reshapes and traced.guards.hold_for(sizes) and not traced.reshapes_alike(arguments, sizes):
            raise UnsupportedError(
                "it writes through a reshape that is a view at some of these sizes and a copy at others"
            )
        try:
            scalars = traced.scalar_arrays(arguments, sizes)
        except ArgumentError:
            # A call from Python raises at these sizes, and one from C fails.
            continue
        if scalars is not None:
            row[:] = [1, *(int.from_bytes(each.tobytes(), "little") for each in scalars)]
        elif traced.guards.hold_for(sizes):
            where = ", ".join(f"{symbol} = {sizes[symbol]}" for symbol in used)
            raise UnsupportedError(f"it cannot cover {where}, where Python's arithmetic takes another course")
    return Numbers(used, rows)
