"""Padding, as index arithmetic that fuses with its neighbours."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, clamp, step
from inloco._graph import build, nodes
from inloco._operators.definition import operator
from inloco._operators.indexing import range_along
from inloco._operators.validation import check_choice
from inloco._tracing.number import as_size
from inloco._tracing.operands import Operand, as_sequence, as_tensor, one_axis, stretch
from inloco._tracing.tensor import Tensor

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def amounts_of(pad_width: Any, rank: int) -> list[tuple[Integer, Integer]]:
    if isinstance(pad_width, dict):
        given = {one_axis(axis, rank): amounts for axis, amounts in pad_width.items()}
        rows = [as_sequence(given.get(axis, 0)) for axis in range(rank)]
    else:
        entries = list(pad_width) if getattr(pad_width, "ndim", 0) else as_sequence(pad_width)
        is_nested = any(isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) for entry in entries)
        rows = [as_sequence(entry) for entry in entries] if is_nested or not entries else [entries]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(
            f"pad_width must be one amount, a pair, or a pair for each of {rank} axes, not {pad_width!r}"
        )
    return [(as_size(row[0]), as_size(row[-1])) for row in (rows if len(rows) == rank else rows * rank)]


def _source(position: Integer, size: Integer, before: Integer, after: Integer, mode: str) -> Integer:
    """Which element of an axis shows at `position`, counted from the axis's own start."""
    if mode == "edge" or size == 1:
        return clamp(position, size)
    repeats_edge = int(mode != "reflect")
    reach = size - 1 + repeats_edge
    if guards.is_at_most(before, reach) and guards.is_at_most(after, reach):
        # One turn on each side is a few straight runs, which become plain vector loops.
        is_before, is_after = step(-1 - position), step(position - size)
        if mode == "wrap":
            return position + size * (is_before - is_after)
        return (
            position
            - is_before * (2 * position + repeats_edge)
            + is_after * (2 * (reach - position) - repeats_edge)
        )
    if mode == "wrap":
        return position % size
    if guards.is_equal(size, 1):
        return 0
    phase = position % (2 * reach)
    return phase + step(phase - size) * (2 * (reach - phase) - repeats_edge)


def _pad_sides(x: Tensor, amounts: list[tuple[Integer, Integer]], values: Tensor) -> Tensor:
    """A constant for each side of each axis. As in NumPy, later axes own the corners."""
    try:
        sides = stretch(values, (x.ndim, 2))
    except ShapeError:
        raise ShapeError(
            f"constant_values must be one value, a pair, or a pair for each of {x.ndim} axes, "
            f"not of shape {guards.spell(values.sizes)}"
        ) from None
    node = x.node
    for axis, pair in enumerate(amounts):
        for side, amount in enumerate(pair):
            shape, starts = list(node.shape), list[Integer]([0] * x.ndim)
            shape[axis] += amount
            starts[axis] = 0 if side else amount
            node = build.embed(node, starts, build.view(sides, shape, (axis, side)))
    return Tensor(node)


@operator
def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: Operand = 0) -> Tensor:
    """A border in mode "constant", "edge", "reflect", "symmetric" or "wrap". Negative amounts crop first."""
    check_choice("mode", mode, _MODES)
    amounts = amounts_of(pad_width, x.ndim)
    for axis, pair in enumerate(amounts):
        front, back = (-amount if guards.is_less(amount, 0) else 0 for amount in pair)
        if guards.is_less(x.sizes[axis], front + back):
            raise ShapeError(
                f"amounts {guards.spell(pair)} crop more than axis {axis} of {guards.spell(x.sizes)} has"
            )
        x = range_along(x, axis, front, x.sizes[axis] - back)
        amounts[axis] = (pair[0] + front, pair[1] + back)
    shape = build.settle(
        [before + size + after for size, (before, after) in zip(x.sizes, amounts, strict=True)]
    )
    if mode == "constant" or build.is_empty(shape):
        value = as_tensor(constant_values, x.dtype)
        if any(size != 1 for size in value.sizes):
            return _pad_sides(x, amounts, value)
        border = stretch(Tensor(build.reshape(value.node, ())), shape)
        return Tensor(build.embed(x.node, [before for before, _ in amounts], border))
    if build.is_empty(x.sizes):
        raise ShapeError(
            f"shape {guards.spell(x.sizes)} has an empty axis, which mode {mode!r} cannot extend"
        )
    index = [
        position if (before, after) == (0, 0) else _source(position - before, size, before, after, mode)
        for position, size, (before, after) in zip(nodes.axes(x.ndim), x.sizes, amounts, strict=True)
    ]
    return Tensor(build.view(x.node, shape, index))
