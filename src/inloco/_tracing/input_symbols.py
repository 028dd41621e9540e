"""Elements of small integer inputs that serve as sizes: symbols, so that a new value compiles nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from inloco._artifact.encoding import stored
from inloco._base.symbolic import Integer, Symbol
from inloco._devices.device import AnyArray, on_host
from inloco._graph import nodes
from inloco._graph.pairs import as_pairs

# A greater number is no size, but a way to say "to the end".
SYMBOL_LIMIT = 1 << 56


@stored
@dataclass(frozen=True)
class InputSymbol:
    """A symbol is at least 1, so it stands for the magnitude, and each sign is traced by itself."""

    position: int
    index: tuple[int, ...]
    # The sign if there is a symbol, else the value.
    factor: int
    symbol: Symbol | None

    @staticmethod
    def of(position: int, index: tuple[int, ...], array: AnyArray) -> InputSymbol:
        value = int(array[index])
        if array.dtype.kind == "b" or not 0 < abs(value) < SYMBOL_LIMIT:
            return InputSymbol(position, index, value, None)
        return InputSymbol(position, index, 1 if value > 0 else -1, Symbol(f"value {position}{list(index)}"))

    @property
    def value(self) -> Integer:
        return self.factor if self.symbol is None else self.symbol * self.factor


def symbols_read(
    input_symbols: Iterable[InputSymbol], arrays: Sequence[AnyArray]
) -> dict[Symbol, int] | None:
    """None if the arrays hold values of other kinds."""
    symbols, fetched = {}, dict[int, Any]()
    for element in input_symbols:
        if element.position not in fetched:
            fetched[element.position] = on_host(arrays[element.position])
        try:
            value = int(fetched[element.position][element.index])
        except IndexError:
            return None
        if element.symbol is not None and 0 < value * element.factor < SYMBOL_LIMIT:
            symbols[element.symbol] = abs(value)
        elif element.symbol is not None or value != element.factor:
            return None
    return symbols


def inputs_on_host(wanted: Iterable[nodes.Node], arrays: Sequence[Any]) -> list[Any]:
    """The arrays, for the interpreter to compute these nodes from."""
    positions = {each.position for each in wanted if isinstance(each, nodes.Input)}
    return [
        as_pairs(on_host(each)) if position in positions else each for position, each in enumerate(arrays)
    ]
