"""Running a Loop or a Scan one iteration at a time. Its body is compiled; this only hands arrays on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from inloco._base.capacity import require
from inloco._base.dtypes import BOOL, INT64, Array
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Shape, Symbol
from inloco._models.blocks import Iteration, check_state_types
from inloco._tracing.segments import Slot

# Gives the body's outputs, and their shapes as they were traced.
Body = Callable[[list[Array]], tuple[list[Array], Sequence[Shape]]]


def _slot(name: str, array: Array, known: Shape) -> Slot:
    """Sizes that are `known` ints stay so. An axis that has changed once is a symbol from then on."""
    is_alike = len(known) == array.ndim
    shape = (
        size if is_alike and size == known[axis] else Symbol(f"{name}.{axis}")
        for axis, size in enumerate(array.shape)
    )
    return Slot(array.dtype, tuple(shape))


class _Stack:
    """Grows by doubling, so that time and memory are in proportion to the iterations."""

    def __init__(self, first: Array, traced: Shape) -> None:
        self._rows, self._count, self.traced = np.empty((1, *first.shape), first.dtype), 0, traced

    def append(self, row: Array) -> None:
        rows = self._rows
        if row.shape != rows.shape[1:] or row.dtype != rows.dtype:
            raise ShapeError(
                f"a scan output is {rows.dtype} {rows.shape[1:]} at first, "
                f"and {row.dtype} {row.shape} in iteration {self._count}"
            )
        if self._count == len(rows):
            require(3 * rows.nbytes, f"a scan output after {len(rows)} iterations")
            try:
                self._rows = np.empty((2 * len(rows), *row.shape), row.dtype)
            except MemoryError:
                raise ShapeError(
                    f"there is no memory for a scan output after {len(rows)} iterations"
                ) from None
            self._rows[: len(rows)] = rows
        self._rows[self._count] = row
        self._count += 1

    def result(self, axis: int, way: int) -> tuple[Array, Shape]:
        rank = self._rows.ndim
        if not -rank <= axis < rank:
            raise ModelError(f"axis {axis} is out of range for rank {rank}")
        axis %= rank
        shape = (*self.traced[:axis], Symbol("iterations"), *self.traced[axis:])
        return np.moveaxis(self._rows[: self._count][::way], 0, axis), shape


def drive(
    iteration: Iteration,
    operands: Sequence[Array],
    shapes: Sequence[Shape],
    body_for: Callable[[Sequence[Slot]], Body],
) -> tuple[list[Array], list[Slot]]:
    """The node's outputs, for one iteration or more. `shapes` are those of the operands as traced."""
    first, end, is_loop = int(iteration.has_count), iteration.has_count + iteration.states, iteration.is_loop
    states = list(operands[first:end])
    slots = [_slot(f"state {at}", state, shapes[first + at]) for at, state in enumerate(states)]
    sequences, entries = [], []
    for at, (axis, way) in enumerate(iteration.sequences, end):
        sequences.append(np.moveaxis(operands[at], axis, 0)[::way])
        entries.append(
            _slot(f"entry {at}", sequences[-1][0, ...], shapes[at][:axis] + shapes[at][axis + 1 :])
        )
    limit = len(sequences[0]) if sequences else operands[0].item() if first else None
    counter = [Slot(INT64, ())] * is_loop
    body = body_for([*counter, *slots, *entries])
    stacks: list[_Stack] = []
    for step in count() if limit is None else range(limit):
        given = (
            [np.array(step, INT64), *states] if is_loop else states + [each[step, ...] for each in sequences]
        )
        results, traced = body(given)
        if is_loop:
            if results[0].dtype != BOOL or results[0].size != 1:
                raise ModelError("the condition that its body gives must be a single bool")
            results[0] = results[0].reshape(states[0].shape)
        old, states, rows = states, results[: len(states)], results[len(states) :]
        if any(a.shape != b.shape or a.dtype != b.dtype for a, b in zip(old, states, strict=True)):
            check_state_types(old, states)
            changed = [_slot(f"state {at}", state, slots[at].shape) for at, state in enumerate(states)]
            if changed != slots:
                slots, body = changed, body_for([*counter, *changed, *entries])
        stacks = stacks or list(map(_Stack, rows, traced[len(states) :]))
        for stack, row in zip(stacks, rows, strict=True):
            stack.append(row)
        if is_loop and not states[0]:
            break
    for at, (stack, (axis, way)) in enumerate(zip(stacks, iteration.stacks, strict=True)):
        array, shape = stack.result(axis, way)
        states.append(array)
        slots.append(_slot(f"stack {at}", array, shape))
    return states[is_loop:], slots[is_loop:]
