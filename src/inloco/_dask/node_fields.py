"""The expressions in the fields of any kind of node."""

from collections.abc import Iterator, Mapping
from typing import Any

from inloco._base.symbolic import Expression, Integer, Symbol, substitute


def substituted(value: Any, replacements: Mapping[Symbol, Integer]) -> Any:
    if isinstance(value, tuple):
        return tuple(substituted(each, replacements) for each in value)
    is_affected = isinstance(value, Expression) and not value.symbols.isdisjoint(replacements)
    return substitute(value, replacements) if is_affected else value


def symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Expression):
        yield from value.symbols
    elif isinstance(value, tuple):
        for each in value:
            yield from symbols_in(each)
