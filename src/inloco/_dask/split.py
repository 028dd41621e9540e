"""A trace for the whole arrays, and the conditions on which it can run chunk by chunk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inloco._base.dtypes import Array
from inloco._base.errors import UnsupportedError
from inloco._base.forks import cached_property
from inloco._base.guards import Guards
from inloco._base.symbolic import (
    Expression,
    Integer,
    Shape,
    Symbol,
    is_nonnegative,
    loop_variable,
    substitute,
    symbols_of,
)
from inloco._dask import proof
from inloco._dask.node_fields import substituted, symbols_in
from inloco._graph.nodes import Node
from inloco._graph.origin import Origin, current_origin, originating_from
from inloco._tracing.trace import call_site
from inloco._tracing.traced import Traced

# A trace for a length that Dask does not know must hold for all up to this.
_UNKNOWN_LIMIT = 1 << 40
COMPUTE_SIZES = "call compute_chunk_sizes() on it first"


class ChunkedAxis(NamedTuple):
    name: str
    number: int
    is_unknown: bool

    def __str__(self) -> str:
        return f"axis {self.number} of {self.name}"

    def refusal(self, origin: Origin | None, deed: str) -> UnsupportedError:
        rechunk = f"rechunk({{{self.number}: -1}})"
        rechunk = f"compute_chunk_sizes().{rechunk}" if self.is_unknown else rechunk
        error = UnsupportedError(
            f"it {deed} {self}, so it cannot run on the chunks of that axis one by one; "
            f"join them with {rechunk}, or leave this step to Dask"
        )
        try:
            with originating_from(origin):
                raise error
        except UnsupportedError:
            return error


# By the position of an array, and the axis.
Chunked = dict[tuple[int, int], ChunkedAxis]


@dataclass(frozen=True)
class Split:
    """A trace that is to be split along each of `axes`."""

    traced: Traced
    # Those of the array arguments, in which each chunked axis is a key of `axes`.
    shapes: list[Shape]
    axes: dict[Symbol, ChunkedAxis]
    # The values of all symbols, for the whole arrays.
    sizes: dict[Symbol, int]
    scalars: list[Array]

    @cached_property
    def fixed(self) -> dict[Symbol, Integer]:
        """What replaces each symbol but those of `axes`."""
        numbers = {symbol: value for symbol, value in self.sizes.items() if symbol not in self.axes}
        return numbers | {key: substitute(value, numbers) for key, value in self.traced.guards.solved.items()}

    def shape_of(self, node: Node) -> Shape:
        shape: Shape = substituted(node.shape, self.fixed)
        return shape


class Questions(dict[Expression, bool]):
    """The guards' answers, with who asked each and what was solved by then."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self.askers: dict[Expression, tuple[Origin, dict[Symbol, Integer]]] = {}

    def __setitem__(self, question: Expression, answer: bool) -> None:
        origin = current_origin() or Origin("Python code", call_site())
        self.askers.setdefault(question, (origin, self._guards.solved))
        super().__setitem__(question, answer)


def check_split(split: Split, chunked: Chunked) -> None:
    for length, axis in split.axes.items():
        _check_axis(split, length, axis)
    if any(axis.is_unknown for axis in split.axes.values()):
        _check_guards(split)
    _check_inputs(split.shapes, split.axes, chunked)


def _check_axis(split: Split, length: Symbol, axis: ChunkedAxis) -> None:
    graph = split.traced.graph
    for node, scalar in zip(graph.inputs[len(split.shapes) :], split.traced.scalars, strict=True):
        if length in symbols_in(substituted(tuple(scalar.symbols), split.fixed)) and node in graph.nodes:
            raise axis.refusal(scalar.origin, proof.USES_SIZE)
    try:
        batch_axes = proof.prove(graph, length, split.fixed)
    except proof.Unsplittable as fault:
        raise axis.refusal(fault.node.origin, fault.deed) from None
    for output in graph.outputs:
        if output in batch_axes and batch_axes[output].width != 1:
            raise axis.refusal(output.origin, proof.MERGES)


def _check_guards(split: Split) -> None:
    """No answer may depend on the example for an unknown length."""
    unknown = {length: axis for length, axis in split.axes.items() if axis.is_unknown}
    values = split.sizes | {length: loop_variable(length.name, _UNKNOWN_LIMIT) + 1 for length in unknown}
    zeros, signs = split.traced.guards.zeros, split.traced.guards.signs
    for questions in (zeros, signs):
        assert isinstance(questions, Questions)
        for question, answer in questions.items():
            asked = substitute(question, split.fixed)
            value = substitute(asked, values)
            if questions is signs:
                holds = is_nonnegative(value if answer else -1 - value)
            else:
                holds = value == 0 if answer else is_nonnegative(value - 1) or is_nonnegative(-1 - value)
            if not holds:
                axis = next(axis for length, axis in unknown.items() if length in symbols_of(asked))
                with originating_from(questions.askers[question][0]):
                    raise UnsupportedError(f"it needs the size of {axis}, which is unknown; {COMPUTE_SIZES}")


def _check_inputs(shapes: Sequence[Shape], axes: dict[Symbol, ChunkedAxis], chunked: Chunked) -> None:
    """Every axis that must be as long as a chunked one is chunked alike, also if nothing reads it."""
    for position, shape in enumerate(shapes):
        for number, size in enumerate(shape):
            for length in sorted(symbols_of(size) & axes.keys(), key=str):
                own, axis = chunked.get((position, number)), axes[length]
                if size != length or shape.count(length) > 1:
                    raise axis.refusal(None, proof.PAIRS)
                if bool(own and own.is_unknown) != axis.is_unknown:
                    raise UnsupportedError(
                        f"the size of {axis if axis.is_unknown else own} is unknown, and must match "
                        f"another; {COMPUTE_SIZES}"
                    )
