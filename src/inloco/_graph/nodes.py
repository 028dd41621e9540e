"""The primitives. Nodes are immutable; `build` makes them, and `interpreter` defines their meaning.

Every size of a node that is not the int 0 is at least 1 in every call that passes the guards, and
every index that a node computes lies inside its operand. No back end has to think about either. Only the
value of an update may turn out empty, as a decoder's past does, and so may a node whose shape has a count
(`counts.py`). Their launches then have no units. A count may also leave a reduction or a matmul no terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any, ClassVar

from inloco._base.dtypes import FLOAT64, Array, DType, is_float
from inloco._base.symbolic import Integer, Shape, Symbol, loop_variable, substitute
from inloco._graph.origin import Origin, current_origin
from inloco._graph.weight import Weight

Index = tuple[Integer, ...]
next_number = count().__next__


@cache
def axis(number: int) -> Symbol:
    """Stands, in a node's formulas, for the position along one axis of its result."""
    return Symbol(f"axis {number}", 0)


def axes(rank: int) -> Index:
    return tuple(map(axis, range(rank)))


def bounded_axes(shape: Shape) -> Index:
    """Unlike `axes` these have bounds, which let the remainders of a reshape cancel."""
    return tuple(0 if size == 1 else loop_variable(f"p{number}", size) for number, size in enumerate(shape))


def broadcast_index(shape: Shape, leading: Sequence[Integer], *trailing: Integer) -> Index:
    """An index into `shape`, whose leading axes may be missing or of size 1."""
    sizes = shape[: len(shape) - len(trailing)]
    entries = leading[len(leading) - len(sizes) :]
    return (*(0 if size == 1 else entry for size, entry in zip(sizes, entries, strict=True)), *trailing)


def at(formulas: Iterable[Integer], index: Index) -> Index:
    """`formulas` for the element at `index`."""
    replacements = dict(zip(axes(len(index)), index, strict=True))
    return tuple(substitute(formula, replacements) for formula in formulas)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    dtype: DType
    shape: Shape
    operands: tuple[Node, ...]
    origin: Origin | None = field(default_factory=current_origin, kw_only=True)
    # Program order, in which operands come first.
    number: int = field(default_factory=next_number, kw_only=True)

    @property
    def overwritten(self) -> tuple[Node, ...]:
        """Its first operands, if it writes to their memory."""
        return ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype} {self.shape}>"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    stored: Array | Weight
    # Set for a finite number that its type cannot hold, whose Inf is therefore no mask.
    has_overflowed: bool = False

    @property
    def values(self) -> Array:
        return self.stored.values() if isinstance(self.stored, Weight) else self.stored


class Blank(Node):
    """Memory that updates will fill entirely before anything reads it."""


@dataclass(frozen=True, eq=False, repr=False)
class Formula(Node):
    """An int64 tensor computed from sizes and the position of each element."""

    value: Integer


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An entry of `elements.OPERATIONS` on operands of the node's own shape."""

    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Arranged(Map):
    """A copy whose elements are adjacent along the axis `innermost`."""

    innermost: int


class Reserved(Arranged):
    """A copy in memory of its own. If it turns out empty, index 0 can still be read, and holds anything."""


class Panels(Arranged):
    """A matmul's right matrix, copied into the panels of its tile."""


class Carried(Map):
    """A `copy` of an input that is a cache, or a `where` that also clears its unused part.

    That part may hold anything, so neither is done if the cache is updated in place. It keeps its positions
    in the update that takes it. A checked run tests only what is read after that.
    """

    @property
    def cache(self) -> Node:
        return self.operands[1 if self.operation == "where" else 0]


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """The operand at `index`. `inverse` leads back, for a view that only rearranges."""

    index: Index
    inverse: Index | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Choose(Node):
    """The first operand where `condition`, a formula of the position, is 1; the second where it is 0."""

    condition: Integer


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """The first operand at `index`, but along `looked_up` axes at the values of the other operands.

    Those are int64 and have the node's shape. Negative values count from the end, and one out of
    range is an error.
    """

    index: Index
    looked_up: tuple[int, ...]


class Version(Node):
    """New contents for the memory of `base`."""

    @property
    def base(self) -> Node:
        return self.operands[0]


@dataclass(frozen=True, eq=False, repr=False)
class Update(Version):
    """The first operand with the second written into it, each element at `index`.

    Further operands are positions, as for `Gather`, each within its entry of `limits`. In `index` they
    stand as the axes after the value's own. Only through them can elements meet; the last one wins.
    """

    index: Index
    limits: Shape = ()

    @property
    def overwritten(self) -> tuple[Node, ...]:
        return self.operands[:1]


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Combines along `axes`, which keep a size of 1, by add, multiply, maximum, minimum, and, or or xor."""

    operation: str
    axes: tuple[int, ...]


class Opaque(Node):
    """A primitive with a schedule of its own, which takes element-wise work as an epilogue."""

    # Whether an operand that is broadcast along its adjacent axis needs no copy either.
    reads_broadcasts: ClassVar[bool] = True

    @property
    def adjacent_axes(self) -> Mapping[int, int]:
        """By operand: an axis along which its elements must be adjacent, if need be in a copy."""
        return {}

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        raise NotImplementedError


class Matmul(Opaque):
    """A product over the last two axes. Leading axes that are missing or of size 1 broadcast."""

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        left, right = (each.astype(FLOAT64 if is_float(self.dtype) else self.dtype) for each in operands)
        result: Array = left @ right
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Opaque):
    """Runs `body` for `steps`, of which only a count can leave none. It has no value of its own.

    The body has an input for each operand. The first `states` operands are the first values of the states,
    and the body's first outputs are their next values.
    """

    body: Graph
    steps: Integer
    states: int

    def needs(self, wanted: set[int]) -> tuple[list[int], list[int]]:
        """The body's outputs and inputs, by number, on which those outputs and its effects depend."""
        while True:
            needed = ancestors([*(self.body.outputs[which] for which in wanted), *self.body.effects])
            used = {each.position for each in needed if isinstance(each, Input)}
            if wanted.issuperset(states := used.intersection(range(self.states))):
                return sorted(wanted), sorted(used)
            wanted = wanted | states


@dataclass(frozen=True, eq=False, repr=False)
class Verify(Node):
    """Fails the run if the operand holds a NaN or an Inf. It has no value, and nothing reads it."""

    message: str
    is_signed: bool


@dataclass(frozen=True, eq=False, repr=False)
class Count(Node):
    """From here on in program order, `symbol` is the operand, a single int64, brought within its limits."""

    symbol: Symbol


@dataclass(frozen=True)
class Graph:
    """`nodes` are those that the outputs and effects need, in program order."""

    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    effects: tuple[Node, ...]
    nodes: tuple[Node, ...]

    @staticmethod
    def of(inputs: Sequence[Input], outputs: Sequence[Node], effects: Sequence[Node]) -> Graph:
        return Graph(tuple(inputs), tuple(outputs), tuple(effects), tuple(ancestors([*outputs, *effects])))

    def giving(self, outputs: Sequence[Node]) -> Graph:
        return Graph.of(self.inputs, outputs, self.effects)

    def rewritten(self, rule: Callable[[Node], Node]) -> Graph:
        """Applies `rule` to each node in turn, once its operands have been replaced."""
        new: dict[Node, Node] = {node: rule(node) for node in self.inputs}
        for node in self.nodes:
            if node not in new:
                operands = tuple(new[operand] for operand in node.operands)
                new[node] = rule(node if operands == node.operands else replace(node, operands=operands))
        inputs = [node for node in map(new.__getitem__, self.inputs) if isinstance(node, Input)]
        return Graph.of(inputs, [new[node] for node in self.outputs], [new[node] for node in self.effects])


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all they depend on, in program order."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for operand in (reader := pending.pop()).operands:
            if operand not in found or operand.number == reader.number:
                found[operand] = found.pop(operand, None)
                pending.append(operand)
    # A node that a pass puts in front of another shares its number, and is last found after it.
    return sorted(found, key=lambda node: -node.number)[::-1]


def made_after(number: int, roots: Sequence[Node]) -> list[Node]:
    """The `ancestors` that come after that place in program order."""
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.number > number and node not in found:
            found[node] = None
            pending += node.operands
    return sorted(found, key=lambda node: node.number)


def own_fields(node: Node) -> dict[str, Any]:
    """All but its operands, its origin and its number."""
    return {name: value for name, value in vars(node).items() if name not in ("operands", "origin", "number")}


def is_map(node: Node, operation: str) -> bool:
    return isinstance(node, Map) and node.operation == operation


def first_version(node: Node) -> Node:
    while isinstance(node, Version):
        node = node.base
    return node


def beneath_copies(node: Node) -> Node:
    while type(node) is Map and node.operation == "copy":
        node = node.operands[0]
    return node


def beneath_views(node: Node) -> Node:
    while isinstance(node, View):
        node = node.operands[0]
    return node
