"""What one kernel computes: stores of scalar terms over a box of loop variables.

A stage says nothing about loop order, vectors or threads, so every device can schedule it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from inloco._artifact.checks import Check
from inloco._base.dtypes import UINT8, Array, DType, unsigned_like
from inloco._base.symbolic import (
    Integer,
    Quotient,
    Step,
    Symbol,
    extent_of,
    is_counted,
    key_of,
    loop_variable,
    substitute,
    terms_of,
    variables_of,
)
from inloco._graph.elements import OPERATIONS
from inloco._graph.origin import Origin

# Keys that a ranking makes and tests at once. A multiple of the lanes of any register.
RANKING_BLOCK = 64
# In bytes: the longest list to sort that lies on the stack, and the room that any needs after its end.
SHORT_LIST, LIST_SLACK = 2048, 256
BYTE_VALUES = 256
# The values that an accumulation joins in one turn of its loop, each perhaps to a copy of the totals.
ACCUMULATION_WAYS = 4
_SIZE_GUESS = 256


@dataclass(eq=False)
class Storage:
    """A block of memory: the call's array at `position`, a constant, or `size` bytes of the arena."""

    position: int | None = None
    constant: Array | None = None
    size: Integer = 0
    is_input: bool = False


@dataclass(frozen=True)
class Template:
    """Names the schedule of an opaque term, in the tables of `cpu` and `gpu`."""

    name: str
    settings: Any = None


Kind = Literal[
    "literal",  # detail: the bits
    "argument",  # a float32 literal that the kernel is passed
    "integer",  # the value of integers[0]
    "load",  # detail: a Storage; integers[0]: the offset in bytes
    "store",  # operands[0], written like a load reads, with bound set to the other operands; only as a root
    "effect",  # operands[0], computed for the sake of its check; only as a root
    # operands[0], tested; detail: a NumericsCheck; integers[0]: the element's flat position. Only after
    # a hit are the others needed: the worst kind among what it was made from, the operands to report,
    # and checks that this one stands in for.
    "check",
    "map",  # detail: the operation
    "choose",  # operands[0] where integers[0] is 1, else operands[1]
    "lookup",  # operands[1], with bound[0] set to the index operands[0]; detail: an IndexCheck or None
    "reduce",  # operands[0] over all of bound; detail: the operation
    "row",  # operands[0] for each value of bound[0], kept on the stack; detail: the most that there may be
    "row_element",  # element integers[0] of the row operands[0]
    "segment",  # operands[0] for bound[0] from operands[1] up to operands[2]; detail: the operation
    "contract",  # operands[0] * operands[1] summed over bound[0], which an attention computes
    "supplied",  # a value that the schedule of an opaque term puts in; integers: its position
    "opaque",  # a primitive with a schedule of its own; detail: a Template, which knows the other fields
]


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """One value per setting of its `free` loop variables. Made by `term`, so equal terms are one object."""

    kind: Kind
    dtype: DType
    operands: tuple[Term, ...]
    detail: Any
    integers: tuple[Integer, ...]
    bound: tuple[Symbol, ...]
    free: frozenset[Symbol]
    _plain: Term | None

    @property
    def plain(self) -> Term:
        """The same value without checks. Every choice of loops looks at this, so checks change none."""
        return self._plain or self

    @property
    def cost(self) -> int:
        """In vector instructions, without the operands."""
        if self.kind == "map":
            return OPERATIONS[self.detail].cost
        return 0 if self.kind in ("literal", "argument", "effect") else 2


_terms: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


def term(
    kind: Kind,
    dtype: DType,
    operands: Sequence[Term] = (),
    detail: Hashable = None,
    integers: Sequence[Integer] = (),
    bound: Sequence[Symbol] = (),
) -> Term:
    if kind == "choose" and isinstance(integers[0], int):
        return operands[1 - integers[0]]
    if kind == "check":
        # Along a variable that the value ignores, the first element stands for all.
        ignored = variables_of(integers).union(*(operand.free for operand in operands)) - operands[0].free
        if ignored:
            zeros = dict.fromkeys(ignored, 0)
            operands, integers = (
                [operands[0], *substituted(operands[1:], zeros)],
                [substitute(integers[0], zeros)],
            )
    key = (kind, dtype, tuple(map(id, operands)), detail, tuple(integers), tuple(bound))
    found = _terms.get(key)
    if found is None:
        free = variables_of(integers).union(*(operand.free for operand in operands)).difference(bound)
        twin = operands[0].plain if kind == "check" else None
        if twin is None and any(operand.plain is not operand for operand in operands):
            twin = term(kind, dtype, plain(operands), detail, integers, bound)
        found = _terms[key] = Term(
            kind, dtype, tuple(operands), detail, tuple(integers), tuple(bound), free, twin
        )
    return found


def plain(roots: Iterable[Term]) -> list[Term]:
    return [root.plain for root in roots]


def literal(value: Array) -> Term:
    return term("literal", value.dtype, detail=value.view(unsigned_like(value.dtype)).item())


def lookup_variable(number: int, extent: Integer) -> Symbol:
    """Stands for an index that is read from data."""
    return loop_variable(f"lookup {number}", extent)


def variable_or_unit(position: Integer, name: str) -> Symbol:
    """A size may have turned out to be 1 after its primitive was traced, and then has no variable."""
    return position if isinstance(position, Symbol) else loop_variable(name, 1)


def is_lookup(variable: Symbol) -> bool:
    return variable.name.startswith("lookup ")


def is_byte_table(each: Term) -> bool:
    """Whether it looks a byte up in a table that has a byte for each, which shuffles can do."""
    if each.kind != "lookup" or each.operands[0].dtype != UINT8:
        return False
    entry = each.operands[1]
    is_whole = entry.integers == each.bound and extent_of(each.bound[0]) == BYTE_VALUES
    return is_whole and entry.kind == "load" and entry.dtype.kind in "iu" and entry.dtype.itemsize == 1


def walk(
    roots: Iterable[Term],
    descend: Callable[[Term], bool] = lambda _: True,
    operands: Callable[[Term], Sequence[Term]] = lambda each: each.operands,
) -> list[Term]:
    """Each term once, operands first. The operands of a term that fails `descend` are left out."""
    order: list[Term] = []
    seen: set[Term] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, finished = pending.pop()
        if finished:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            pending.append((current, True))
            if descend(current):
                pending.extend((operand, False) for operand in reversed(operands(current)))
    return order


def rewrite(roots: Sequence[Term], rule: Callable[[Term, list[Term]], Term]) -> list[Term]:
    """Replaces each term by `rule` of it and its replaced operands."""
    new: dict[Term, Term] = {}
    for old in walk(roots):
        new[old] = rule(old, [new[operand] for operand in old.operands])
    return [new[root] for root in roots]


def replaced(roots: Sequence[Term], old: Term, new: Term) -> list[Term]:
    """With `new` for the term whose plain form is `old`."""

    def rule(each: Term, operands: list[Term]) -> Term:
        if each.kind == old.kind and each.plain is old.plain:
            return new
        return term(each.kind, each.dtype, operands, each.detail, each.integers, each.bound)

    return rewrite(roots, rule)


def substituted(roots: Sequence[Term], replacements: Mapping[Any, Integer]) -> list[Term]:
    return with_integers(roots, lambda integer: substitute(integer, replacements))


def with_integers(roots: Sequence[Term], change: Callable[[Integer], Integer]) -> list[Term]:
    def rule(old: Term, operands: list[Term]) -> Term:
        return term(old.kind, old.dtype, operands, old.detail, list(map(change, old.integers)), old.bound)

    return rewrite(roots, rule)


def integers_in(roots: Iterable[Term]) -> list[Integer]:
    return list(dict.fromkeys(integer for each in walk(plain(roots)) for integer in each.integers))


@dataclass(frozen=True, eq=False)
class Stage:
    """For one setting of `variables`, every load comes before every store."""

    variables: tuple[Symbol, ...]
    stores: tuple[Term, ...]
    origins: tuple[Origin, ...] = ()

    def ordered_variables(self) -> frozenset[Symbol]:
        """Those along which stores may meet. The last in their given order wins."""
        return frozenset().union(*(position.free for each in self.stores for position in each.operands[1:]))

    def opaque(self) -> Term | None:
        return next((each for each in walk(self.stores) if each.kind == "opaque"), None)

    def storages(self, kind: Kind) -> list[Storage]:
        return list(dict.fromkeys(each.detail for each in walk(self.stores) if each.kind == kind))

    def signature(self) -> tuple[Hashable, list[Storage | Check]]:
        """A key that stages with the same code share, and the objects that it leaves out, in order.

        Its repr names a kernel on disk, so it must hold all that a schedule reads, alike in every process.
        """
        objects: dict[Storage | Check, int] = {}
        numbers: dict[Term, int] = {}
        entries = []
        for each in walk(self.stores):
            numbers[each] = len(numbers)
            detail = each.detail
            if isinstance(detail, Storage | Check):
                detail = (
                    objects.setdefault(detail, len(objects)),
                    getattr(detail, "kinds", None),
                    getattr(detail, "operand_types", None),
                )
            operands = tuple(numbers[operand] for operand in each.operands)
            integers, bound = tuple(map(key_of, each.integers)), tuple(map(key_of, each.bound))
            entries.append((each.kind, each.dtype, operands, detail, integers, bound))
        return (tuple(map(key_of, self.variables)), tuple(entries)), list(objects)


def typical(value: Integer) -> int:
    """A stand-in for a size or stride in cost estimates. Real sizes would tie a kernel to one call."""
    if isinstance(value, int):
        return abs(value)
    return _SIZE_GUESS if _is_difference(value) else max(abs(_guess(value)), 1)


@lru_cache(maxsize=4096)
def _is_difference(value: Integer) -> bool:
    """One size less another, as a count of windows is. Equal guesses at the two would leave nothing."""
    terms = {atoms: factor for atoms, factor in terms_of(value).items() if atoms}
    are_sizes = all(isinstance(first, Symbol) and first.low == 1 and not rest for first, *rest in terms)
    return are_sizes and sorted(terms.values()) == [-1, 1]


@lru_cache(maxsize=4096)
def _guess(value: Integer) -> int:
    if isinstance(value, Symbol):
        return 1 << 20 if value.low is None else _SIZE_GUESS
    if isinstance(value, Quotient):
        # Strided layers may shrink a guessed length to nothing.
        return _guess(value.parts[0]) // max(_guess(value.parts[1]), 1)
    if isinstance(value, Step):
        return int(_guess(value.parts[0]) >= 0)
    parts = {atoms: factor * math.prod(map(_guess, atoms)) for atoms, factor in terms_of(value).items()}
    # What a count leaves of an axis, as in `x[i:]`, is mostly long too.
    whole = sum(part for atoms, part in parts.items() if part > 0 or not any(map(is_counted, atoms)))
    return whole if whole > 0 else sum(parts.values())
