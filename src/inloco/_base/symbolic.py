"""Integer expressions, for sizes and indices.

An expression is a polynomial over three kinds of atom: symbols, floor quotients, and steps (1 where
the argument is at least 0, else 0). Remainders, clamps and mirrors are spelled with these, so plain
polynomial arithmetic does most simplifying: `k // 8 * 8 + k % 8` is `k`. An expression that turns out
constant is a Python int. `==` compares structure; `guards` answers questions about values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

_Entry = TypeVar("_Entry")
_Monomial: TypeAlias = "tuple[Atom, ...]"
_Terms: TypeAlias = "dict[_Monomial, int]"


class Expression:
    __slots__ = ("key", "symbols", "terms")
    # Makes NumPy's scalars defer to our reflected operators.
    __array_ufunc__ = None

    def __init__(self, terms: _Terms) -> None:
        spelled = sorted([("*".join([atom.key for atom in each[0]]), *each) for each in terms.items()])
        self.terms: _Terms = {monomial: coefficient for _, monomial, coefficient in spelled}
        self.key: str = "+".join([f"{coefficient}*{text}" for text, _, coefficient in spelled])
        self.symbols: frozenset[Symbol] = frozenset().union(
            *[atom.symbols for monomial in terms for atom in monomial]
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.terms,)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth of its own; ask the guards")

    def __add__(self, other: Integer) -> Integer:
        return self if isinstance(other, int) and other == 0 else _add(self, other)

    __radd__ = __add__

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + other * -1

    def __rsub__(self, other: Integer) -> Integer:
        return self * -1 + other

    def __mul__(self, other: Integer) -> Integer:
        return self if isinstance(other, int) and other == 1 else _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Integer) -> Integer:
        """The divisor must be positive."""
        return _floor_divide(self, divisor)

    def __rfloordiv__(self, numerator: Integer) -> Integer:
        return _floor_divide(numerator, self)

    def __mod__(self, divisor: Integer) -> Integer:
        return self - divisor * (self // divisor)

    def __rmod__(self, numerator: Integer) -> Integer:
        return numerator - self * (numerator // self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: not term[0]):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors + list(map(repr, monomial)))
        return text[3:] if text[1] == "+" else "-" + text[3:]


Integer: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Integer, ...]


class Atom(Expression):
    __slots__ = ("depth", "parts")

    def __init__(self, key: str, parts: tuple[Integer, ...], bounds: Iterable[Integer] = ()) -> None:
        self.key = key
        self.parts = parts
        self.terms = {(self,): 1}
        self.symbols = frozenset().union(*map(symbols_of, parts))
        # An atom is deeper than everything it is defined by; proofs remove the deepest first.
        self.depth: int = max(
            (atom.depth + 1 for part in (*parts, *bounds) for atom in atoms(part)), default=0
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts


class Symbol(Atom):
    """An unknown of at least `low` (None: any sign). One with an `extent` is a loop variable below it."""

    __slots__ = ("extent", "low", "name")
    _KEY_SUFFIX = ""

    def __init__(self, name: str, low: int | None = 1, extent: Integer | None = None) -> None:
        bounds = () if extent is None else (extent,)
        super().__init__(f"{name!r}[{low}:{','.join(map(key_of, bounds))}]{self._KEY_SUFFIX}", (), bounds)
        self.name, self.low, self.extent = name, low, extent
        self.symbols = frozenset((self,))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.low, self.extent)

    def __repr__(self) -> str:
        return self.name


class NamedSize(Symbol):
    """A size that a caller or a model has named. Whatever the name, it is none of our own symbols."""

    __slots__ = ()
    _KEY_SUFFIX = "named"


class CountedSize(Symbol):
    """A size that only the run knows. Memory is laid out for the most that it can be."""

    __slots__ = ()
    _KEY_SUFFIX = "counted"


class Quotient(Atom):
    __slots__ = ()

    def __init__(self, numerator: Integer, divisor: Integer) -> None:
        super().__init__(f"({key_of(numerator)})/({key_of(divisor)})", (numerator, divisor))

    def __repr__(self) -> str:
        return "({} // {})".format(
            *(each if isinstance(each, Atom | int) else f"({each})" for each in self.parts)
        )


class Step(Atom):
    __slots__ = ()

    def __init__(self, argument: Expression) -> None:
        super().__init__(f"step({argument.key})", (argument,))

    def __repr__(self) -> str:
        return f"({self.parts[0]} >= 0)"


@lru_cache(maxsize=1024)
def loop_variable(name: str, extent: Integer) -> Symbol:
    return Symbol(name, 0, extent)


def extent_of(variable: Symbol) -> Integer:
    assert variable.extent is not None
    return variable.extent


def key_of(value: Integer) -> str:
    return str(value) if isinstance(value, int) else value.key


def symbols_of(value: Integer) -> frozenset[Symbol]:
    return frozenset() if isinstance(value, int) else value.symbols


def is_counted(value: Integer) -> bool:
    return any(isinstance(each, CountedSize) for each in symbols_of(value))


def variables_of(values: Iterable[Integer]) -> frozenset[Symbol]:
    """The loop variables, as opposed to sizes and strides, that `values` depend on."""
    return frozenset(symbol for value in values for symbol in symbols_of(value) if symbol.extent is not None)


def terms_of(value: Integer) -> _Terms:
    if isinstance(value, int):
        return {(): value} if value else {}
    return value.terms


def atoms(value: Integer, nested: bool = False) -> Iterator[Atom]:
    for monomial in terms_of(value):
        for atom in monomial:
            yield atom
            for part in atom.parts if nested else ():
                yield from atoms(part, nested)


def _build(terms: _Terms) -> Integer:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if len(terms) > 1:
        return Expression(terms)
    for monomial, coefficient in terms.items():
        if not monomial:
            return coefficient
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else Expression(terms)
    return 0


def total(values: Iterable[Integer]) -> Integer:
    terms: _Terms = {}
    for value in values:
        for monomial, coefficient in terms_of(value).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _build(terms)


def product(values: Iterable[Integer]) -> Integer:
    result: Integer = 1
    for value in values:
        result = result * value
    return result


def dot(index: Iterable[Integer], strides: Iterable[Integer]) -> Integer:
    return total(position * stride for position, stride in zip(index, strides, strict=True))


def packed_strides(shape: Shape, unit: Integer = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(unit)
        unit = unit * size
    return tuple(reversed(strides))


def with_entry(entries: Sequence[_Entry], axis: int, entry: _Entry) -> tuple[_Entry, ...]:
    """A shape or an index with another entry for one axis, which is not negative."""
    return (*entries[:axis], entry, *entries[axis + 1 :])


def ceiling_divide(numerator: Integer, divisor: Integer) -> Integer:
    return (numerator + divisor - 1) // divisor


@lru_cache(maxsize=4096)
def _add(left: Integer, right: Integer) -> Integer:
    return total((left, right))


@lru_cache(maxsize=4096)
def _multiply(left: Integer, right: Integer) -> Integer:
    terms: _Terms = {}
    for first, first_coefficient in terms_of(left).items():
        for second, second_coefficient in terms_of(right).items():
            # A step is 0 or 1, so it is its own square.
            factors = first + tuple(atom for atom in second if not (isinstance(atom, Step) and atom in first))
            monomial = tuple(sorted(factors, key=key_of))
            terms[monomial] = terms.get(monomial, 0) + first_coefficient * second_coefficient
    return _build(terms)


def _without(monomial: _Monomial, factors: _Monomial) -> _Monomial | None:
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)


def _split_multiples(numerator: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """Some q and r with `numerator = q * divisor + r`, by long division."""
    leading, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[1]))
    quotient: Integer = 0
    # Each round removes a term; the bound only stops divisors whose other terms bring it back.
    for _ in range(2 * len(terms_of(numerator))):
        for monomial, coefficient in sorted(terms_of(numerator).items(), key=lambda term: -len(term[0])):
            rest = _without(monomial, leading)
            if rest is not None and coefficient % scale == 0:
                part = _build({rest: coefficient // scale})
                quotient, numerator = quotient + part, numerator - part * divisor
                break
        else:
            break
    return quotient, numerator


@lru_cache(maxsize=4096)
def _floor_divide(numerator: Integer, divisor: Integer) -> Integer:
    if isinstance(numerator, int) and isinstance(divisor, int):
        return numerator // divisor
    whole, rest = _split_multiples(numerator, divisor)
    if isinstance(divisor, int):
        carried = terms_of(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if rest == 0 or is_below(rest, divisor):
        return whole
    if is_below(rest + divisor, divisor):
        return whole - 1
    if isinstance(rest, Quotient):
        return whole + rest.parts[0] // (rest.parts[1] * divisor)
    if isinstance(divisor, int):
        # (f * a + b) // (f * d) is a // d when 0 <= b < f.
        factors = {math.gcd(coefficient, divisor) for coefficient in terms_of(rest).values()} - {1}
        for factor in sorted(factors, reverse=True):
            high, low = _split_multiples(rest, factor)
            if is_below(low, factor):
                return whole + high // (divisor // factor)
    elif (count := math.gcd(*divisor.terms.values())) > 1:
        # Likewise for a symbolic f, as when groups of channels are merged with space and split again.
        high, low = _split_multiples(rest, divisor // count)
        if is_below(low, divisor // count):
            return whole + high // count
    return whole + Quotient(rest, divisor)


def step(argument: Integer) -> Integer:
    """1 where `argument >= 0`, else 0."""
    if is_nonnegative(argument):
        return 1
    if is_nonnegative(-1 - argument):
        return 0
    assert isinstance(argument, Expression)
    return Step(argument)


def clamp(value: Integer, size: Integer) -> Integer:
    """The nearest index of an axis of `size`."""
    return value - value * step(-1 - value) + (size - 1 - value) * step(value - size)


def lies_inside(position: Integer, size: Integer) -> Integer:
    """1 for an index of an axis of `size`, else 0. It has the steps of `clamp`, so both share them."""
    return (1 - step(-1 - position)) * (1 - step(position - size))


def unclamped(value: Integer) -> Integer:
    """The form of a clamped or mirrored index away from the edges."""
    return substitute(value, {each: 0 for each in atoms(value) if isinstance(each, Step)})


def linear_part(value: Integer, atom: Atom) -> tuple[Integer, Integer] | None:
    """c and r with `value = c * atom + r`, where neither has `atom` as a factor; None for a power."""
    inside: _Terms = {}
    outside: _Terms = {}
    for monomial, coefficient in terms_of(value).items():
        rest = _without(monomial, (atom,))
        if rest is None:
            outside[monomial] = coefficient
        elif atom in rest:
            return None
        else:
            inside[rest] = coefficient
    return _build(inside), _build(outside)


def slope(value: Integer, variable: Symbol) -> Integer | None:
    """How much `value` grows with each step of `variable`; None unless that is the same for every step."""
    if variable not in symbols_of(value):
        return 0
    parts = linear_part(value, variable)
    if parts is None or any(variable in symbols_of(part) for part in parts):
        return None
    return parts[0]


def substitute(value: Integer, replacements: Mapping[Any, Integer]) -> Integer:
    """`value` with atoms replaced, all at once, and simplified anew."""
    if isinstance(value, int):
        return value
    touched = frozenset().union(*map(symbols_of, replacements))
    return _substituted(value, dict(replacements), touched)


def _substituted(value: Integer, known: dict[Any, Integer], touched: frozenset[Symbol]) -> Integer:
    """`known` gains each atom's result, since the sizes of an image's layers nest the same atoms."""
    if isinstance(value, int) or value.symbols.isdisjoint(touched):
        return value
    if isinstance(value, Atom):
        if (found := known.get(value)) is None:
            parts = tuple([_substituted(part, known, touched) for part in value.parts])
            if parts == value.parts:
                return value
            found = known[value] = step(parts[0]) if isinstance(value, Step) else parts[0] // parts[1]
        return found
    replaced = {atom: _substituted(atom, known, touched) for atom in atoms(value)}
    if all(old is new for old, new in replaced.items()):
        return value
    return total(
        product(map(replaced.__getitem__, monomial)) * coefficient
        for monomial, coefficient in value.terms.items()
    )


def evaluate(value: Integer, bindings: Mapping[Symbol, Any]) -> Any:
    """The value for the given numbers, or NumPy arrays of numbers."""
    if isinstance(value, int):
        return value
    if isinstance(value, Symbol):
        return bindings[value]
    if isinstance(value, Quotient):
        return evaluate(value.parts[0], bindings) // evaluate(value.parts[1], bindings)
    if isinstance(value, Step):
        return (evaluate(value.parts[0], bindings) >= 0) * 1
    result = 0
    for monomial, term in value.terms.items():
        for atom in monomial:
            term = term * evaluate(atom, bindings)
        result = result + term
    return result


def is_below(value: Integer, limit: Integer) -> bool:
    """Whether `0 <= value < limit` can be proved."""
    return is_nonnegative(value) and is_nonnegative(limit - 1 - value)


@lru_cache(maxsize=8192)
def is_nonnegative(value: Integer) -> bool:
    """Whether `value >= 0` can be proved from the bounds of its symbols. False means only "unknown"."""
    # Most questions have the answer no, and a proof takes long to fail.
    corners = ((size, is_last) for size in (0, _LARGE_SIZE) for is_last in (False, True))
    is_refuted = not isinstance(value, int) and any(_is_negative_at(value, *each) for each in corners)
    return not is_refuted and _prove(value, [_PROOF_STEPS])


_LARGE_SIZE = 10_007


def _is_negative_at(value: Integer, size: int, is_last: bool) -> bool:
    """With every size so far above its least, and every loop at its first or its last step."""
    numbers: dict[str, int] = {}

    def number_of(value: Integer) -> int:
        if isinstance(value, int):
            return value
        if value.key not in numbers:
            numbers[value.key] = computed(value)
        return numbers[value.key]

    def computed(value: Expression) -> int:
        if isinstance(value, Step):
            return int(number_of(value.parts[0]) >= 0)
        if isinstance(value, Quotient):
            return number_of(value.parts[0]) // max(number_of(value.parts[1]), 0)
        if not isinstance(value, Symbol):
            return sum(math.prod(map(number_of, each), start=factor) for each, factor in value.terms.items())
        if value.extent is None:
            return (value.low or 0) + size
        return (-1 if is_last else 0) % max(number_of(value.extent), 0)

    try:
        return number_of(value) < 0
    except ZeroDivisionError:
        # No call has an empty loop or such a divisor.
        return False


# A proof branches at every step atom; past this budget we give up, which costs speed and not truth.
_PROOF_STEPS = 200


def _prove(value: Integer, budget: list[int]) -> bool:
    if isinstance(value, int):
        return value >= 0
    budget[0] -= 1
    if budget[0] < 0:
        return False
    common = math.gcd(*(coefficient for monomial, coefficient in value.terms.items() if monomial))
    if common > 1:
        value = _build({monomial: coefficient // common for monomial, coefficient in value.terms.items()})
    bounded = [atom for atom in atoms(value) if not isinstance(atom, Symbol) or atom.extent is not None]
    if not bounded:
        if any(symbol.low is None for symbol in symbols_of(value)):
            return False
        shifted = substitute(value, {symbol: symbol + (symbol.low or 0) for symbol in symbols_of(value)})
        return all(coefficient >= 0 for coefficient in terms_of(shifted).values())
    atom = max(bounded, key=lambda atom: atom.depth)
    parts = linear_part(value, atom)
    if parts is None:
        return False
    factor, rest = parts
    if isinstance(atom, Step):
        if isinstance(factor, int):
            return _prove(rest + min(factor, 0), budget)
        return _prove(rest, budget) and _prove(rest + factor, budget)
    rises = _prove(factor, budget)
    if not rises and not _prove(-factor, budget):
        return False
    if isinstance(atom, Symbol):
        return _prove(rest if rises else rest + factor * (extent_of(atom) - 1), budget)
    numerator, divisor = atom.parts
    if rises and _prove(numerator, budget) and _prove(rest, budget):
        return True
    extent = numerator.extent if isinstance(numerator, Symbol) else None
    if not rises and extent is not None and _prove(rest + factor * ((extent - 1) // divisor), budget):
        return True
    # Multiplied by the divisor, the quotient lies between numerator - divisor + 1 and the numerator.
    scaled = numerator - divisor + 1 if rises else numerator
    return _prove(divisor * rest + factor * scaled + divisor - 1, budget)
