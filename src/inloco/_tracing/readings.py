"""Elements of small integer inputs that serve as sizes: symbols, so that a new value compiles nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer, Symbol

# A greater number is no size, but a way to say "to the end".
_SYMBOL_LIMIT = 1 << 56


@dataclass(frozen=True)
class Reading:
    """A symbol is at least 1, so it stands for the magnitude, and each sign is traced by itself."""

    position: int
    index: tuple[int, ...]
    # The sign if there is a symbol, else the value.
    factor: int
    symbol: Symbol | None

    @staticmethod
    def of(position: int, index: tuple[int, ...], array: Array) -> Reading:
        value = int(array[index])
        if array.dtype.kind == "b" or not 0 < abs(value) < _SYMBOL_LIMIT:
            return Reading(position, index, value, None)
        return Reading(position, index, 1 if value > 0 else -1, Symbol(f"value {position}{list(index)}"))

    @property
    def value(self) -> Integer:
        return self.factor if self.symbol is None else self.symbol * self.factor


def symbols_read(readings: Iterable[Reading], arrays: Sequence[Array]) -> dict[Symbol, int] | None:
    """None if the arrays hold values of other kinds."""
    symbols = {}
    for reading in readings:
        try:
            value = int(arrays[reading.position][reading.index])
        except IndexError:
            return None
        if reading.symbol is not None and 0 < value * reading.factor < _SYMBOL_LIMIT:
            symbols[reading.symbol] = abs(value)
        elif reading.symbol is not None or value != reading.factor:
            return None
    return symbols
