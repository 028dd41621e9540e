"""Indexing as NumPy does it, and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import bool_, integer, ndarray

from inloco._artifact.checks import EMPTY_AXIS, NO_WRAP, index_error
from inloco._base import dtypes, guards, symbolic
from inloco._base.dtypes import BOOL, INT64, UINT64
from inloco._base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from inloco._base.symbolic import Integer, Shape, ceiling_divide, with_entry
from inloco._graph import build, nodes
from inloco._graph.lookups import Lookup
from inloco._graph.nodes import Node
from inloco._graph.origin import current_origin
from inloco._operators.arithmetic import maximum, minimum
from inloco._operators.definition import operator
from inloco._operators.logic import where
from inloco._operators.masks import Masked
from inloco._operators.types import copy
from inloco._operators.views import axis_or_flat, expand_dims
from inloco._runtime.arrays import is_array_like
from inloco._tracing.counts import fail_if, read_count, require_at_most
from inloco._tracing.number import Number, as_int, as_position
from inloco._tracing.operands import (
    as_assigned,
    as_tensor,
    broadcast_shape,
    is_number,
    stretch,
    stretch_assigned,
)
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating

_TAKING = ("take", "take_along_axis", "gather", "compress", "extract")


def _from_end(position: Integer, size: Integer) -> Integer:
    try:
        return position + size if guards.is_less(position, 0) else position
    except guards.DependsOnData:
        return position + size * symbolic.step(-1 - position)


def clamped(value: Integer, size: Integer, low: Integer, high: Integer) -> Integer:
    """A slice's bound, counted from the end if negative, and brought within `low` to `high`."""
    if (guards.has_counts(value) or guards.has_counts(size)) and guards.is_at_most(low, high):
        return low + guards.within(_from_end(value, size) - low, high - low)
    if guards.is_less(value, 0):
        value = value + size
    # Asked in this order, "to the end" spelled as a huge number needs the same guard as any call.
    return high if guards.is_less(high, value) else low if guards.is_less(value, low) else value


def range_along(x: Tensor, axis: int, start: Integer, stop: Integer, step: int = 1) -> Tensor:
    """A view of the positions `range(start, stop, step)`, which must lie inside the axis."""
    shape, index = list(x.sizes), list(nodes.axes(x.ndim))
    length = (stop - start) * (1 if step > 0 else -1)
    if guards.has_counts(length) and not guards.is_always_at_most(0, length):
        length = guards.within(length, shape[axis])
    shape[axis] = ceiling_divide(length, abs(step))
    # A step past the end picks one element, however large it is.
    index[axis] = start if abs(step) >= 1 << 56 else start + index[axis] * step
    return x.viewed(build.view(x.node, shape, index))


def sliced(x: Tensor, axis: int, start: Any, stop: Any) -> Tensor:
    """`x[start:stop]` along an axis. Unlike `range_along`, it takes whatever Python's slices do."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _bound(value: Any, size: Integer, low: Integer, high: Integer) -> Integer:
    """`clamped`, for whatever a slice may hold. One from data becomes a count."""
    trace = current_trace()
    if isinstance(value, Tensor) and trace.body is None:
        trace.unfollow([value])
    is_computed = isinstance(value, Number) and value.symbolic is None and not value.is_visible
    if not (isinstance(value, Tensor) or is_computed) or trace.may_break:
        return clamped(as_position(value), size, low, high)
    given = as_tensor(value)
    if given.ndim or not dtypes.is_integer(given.dtype):
        raise DTypeError(f"a slice takes single integers, not {given.dtype} {guards.spell(given.sizes)}")
    if size == 0:
        return low
    position, end = as_positions(given), Tensor(build.formula((), size))
    position = minimum(maximum(where(position < 0, position + end, position), low), end) - low
    return low + read_count(position.node, high - low)


def _slice_along(x: Tensor, axis: int, entry: slice) -> Tensor:
    size, step = x.sizes[axis], 1 if entry.step is None else as_int(entry.step)
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start = first if entry.start is None else _bound(entry.start, size, low, high)
    stop = last if entry.stop is None else _bound(entry.stop, size, low, high)
    return range_along(x, axis, start, stop, step)


def _is_inside(position: Integer, size: Integer) -> bool:
    return guards.is_always_at_most(-size, position) and guards.is_always_at_most(position + 1, size)


def _tested_if_counted(position: Integer, size: Integer) -> Integer | Tensor:
    """A tensor, whose look-up tests it, if only the run can tell whether it is in range."""
    is_open = guards.has_counts(position) or guards.has_counts(size) or current_trace().body is not None
    if not is_open or _is_inside(position, size):
        return position
    if build.may_be_zero(size):
        # Whatever reads the element may then be empty too, and would be skipped with its look-up.
        require_at_most(1, size, EMPTY_AXIS, BoundsError)
    return Tensor(build.formula((), position)).as_scalar()


def _unless_reached(x: Tensor, axis: int) -> Tensor:
    """For an index of an empty axis. In a body that may never run, only the run can fail."""
    if current_trace().body is None:
        return x
    fail_if(build.full((), 1, INT64), EMPTY_AXIS, BoundsError)
    return Tensor(build.full(with_entry(x.sizes, axis, 1), 0, x.dtype))


def _pick_along(x: Tensor, axis: int, position: Integer) -> Tensor:
    size = x.sizes[axis]
    if not _is_inside(position, size):
        raise index_error(guards.example(position), guards.example(size))
    index = list(nodes.axes(x.ndim - 1))
    index.insert(axis, _from_end(position, size))
    return x.viewed(build.view(x.node, x.sizes[:axis] + x.sizes[axis + 1 :], index))


def as_positions(indices: Tensor) -> Tensor:
    if indices.dtype == BOOL:
        raise DTypeError("indices must be integers, not bool; for a mask, write x[mask]")
    if not dtypes.is_integer(indices.dtype) and not build.is_empty(indices.sizes):
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    # Wrapped round, a huge unsigned index would pass for a negative one.
    return as_tensor(minimum(indices, 2**63 - 1) if indices.dtype == UINT64 else indices, INT64)


def from_start(indices: Tensor) -> Tensor:
    """Positions that do not count from the end: a look-up at a negative one fails."""
    positions = as_positions(indices)
    return where(positions < 0, positions + NO_WRAP, positions)


def gather_along(x: Tensor, indices: dict[int, Tensor], place: int) -> Tensor:
    """Looks up several axes at once. The indices' common shape stands at axis `place` of the result."""
    return Tensor(build.gather(x.node, *lookup_index(x, indices, place)))


def lookup_index(x: Tensor, indices: dict[int, Tensor], place: int) -> tuple[list[Integer | Node], Shape]:
    common = broadcast_shape([each.sizes for each in indices.values()], will_stretch=True)
    kept = [axis for axis in range(x.ndim) if axis not in indices]
    shape = [x.sizes[axis] for axis in kept]
    shape[place:place] = common
    positions = nodes.axes(len(shape))
    index: dict[int, Integer | Node] = dict(
        zip(kept, positions[:place] + positions[place + len(common) :], strict=True)
    )
    for axis, each in indices.items():
        given = as_positions(each)
        index[axis] = spread = build.view(stretch(given, common), shape, positions[place:][: len(common)])
        _note_lookup(given, spread, x.sizes[axis])
    return [index[axis] for axis in range(x.ndim)], build.settle(shape)


def _note_lookup(positions: Tensor, spread: Node, size: Integer) -> None:
    """For the indices that a user wrote. With an empty result, NumPy tests only those in brackets."""
    if (origin := current_origin()) is None:
        return
    is_taken = origin.operator in _TAKING or origin.operator.endswith(".at")
    if origin.operator in ("index", "assign") or (is_taken and not build.is_empty(spread.shape)):
        current_trace().lookups.append(Lookup(positions.node, spread, size, origin))


def _is_integer(number: Any) -> bool:
    return type(number) is int or isinstance(number, integer)


def _entry(entry: Any) -> Any:
    """One entry of an index as None, Ellipsis, a slice, a mask, a tensor of positions, or an int."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, Number) and isinstance(entry.example, bool | bool_):
        return as_tensor(entry)
    if isinstance(entry, Tensor | bool | list | tuple) or (
        not is_number(entry) and is_array_like(entry) and getattr(entry, "shape", None) != ()
    ):
        positions = as_tensor(entry)
        if _is_mask(positions):
            return positions
        positions = as_positions(positions)
        if positions is not entry:
            positions.is_scalar = isinstance(entry, Tensor) and entry.is_scalar
        return positions
    if isinstance(entry, Number) and entry.symbolic is None and _is_integer(entry.example):
        return as_tensor(entry).as_scalar()
    if isinstance(entry, float) or (is_number(entry) and isinstance(getattr(entry, "example", 0), float)):
        raise DTypeError(f"an index must be an integer, not {entry!r}")
    return as_position(entry)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == BOOL


def _axes_used(entries: Sequence[Any]) -> int:
    return sum(each.ndim if _is_mask(each) else each is not None and each is not Ellipsis for each in entries)


def _entries(x: Tensor, key: Any) -> list[Any]:
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else [key])]
    if (used := _axes_used(entries)) > x.ndim:
        raise BoundsError(f"{used} indices are too many for shape {guards.spell(x.sizes)}")
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise BoundsError("an index can have only one ellipsis")
    return entries


def _select(x: Tensor, entries: Sequence[Any]) -> tuple[Tensor, dict[int, Tensor] | Masked, int]:
    """The view that ints and slices give; then a lone mask, or the tensors that index it, by axis; and the
    place of their axes in the result."""
    skipped = x.ndim - _axes_used(entries)
    axis, place = 0, 0
    looked_up: list[tuple[int, Tensor]] = []
    advanced: list[int] = []
    for number, entry in enumerate(entries):
        if entry is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif entry is Ellipsis:
            axis += skipped
        elif isinstance(entry, slice):
            x, axis = _slice_along(x, axis, entry), axis + 1
        else:
            place = place if advanced else axis
            advanced.append(number)
            entry = entry if isinstance(entry, Tensor) else _tested_if_counted(entry, x.sizes[axis])
            if isinstance(entry, Tensor):
                x = _unless_reached(x, axis) if not entry.ndim and x.sizes[axis : axis + 1] == (0,) else x
                looked_up.append((axis, entry))
                axis += entry.ndim if _is_mask(entry) else 1
            else:
                x = _pick_along(x, axis, entry)
    # NumPy moves the looked-up axes to the front unless their entries, ints included, stand together.
    place = place if advanced and advanced[-1] - advanced[0] == len(advanced) - 1 else 0
    if len(looked_up) == 1 and _is_mask(looked_up[0][1]):
        return x, Masked(x, looked_up[0][1], looked_up[0][0]), place
    return *_with_positions(x, looked_up), place


def _with_positions(x: Tensor, indices: Sequence[tuple[int, Tensor]]) -> tuple[Tensor, dict[int, Tensor]]:
    """Each mask becomes the positions that it selects, along one axis that takes the place of its own."""
    positions, rank = {}, x.ndim
    for axis, entry in indices:
        axis += x.ndim - rank
        if _is_mask(entry):
            masked = Masked(x, entry, axis)
            x, entry = masked.merged(), masked.positions()
        positions[axis] = entry
    return x, positions


def _index(x: Tensor, key: Any) -> Tensor:
    with operating("index"):
        entries = _entries(x, key)
        result, looked_up, place = _select(x, entries)
        if isinstance(looked_up, Masked):
            return looked_up.read(place)
        if looked_up:
            gathered = gather_along(result, looked_up, place)
            if not all(each.is_scalar for each in looked_up.values()):
                return gathered
            result = result.viewed(gathered.node)
        # NumPy gives a single element as a value, and copies what an array of rank 0 picks.
        is_element = result.ndim == 0 and not any(entry is Ellipsis for entry in entries)
        parts = key if isinstance(key, tuple) else [key]
        return copy(result) if is_element or any(isinstance(each, ndarray) for each in parts) else result


def _assign(x: Tensor, key: Any, value: Any) -> None:
    with operating("assign"):
        (target, looked_up, place), source = _select(x, _entries(x, key)), as_assigned(value, x.dtype)
        if isinstance(looked_up, Masked):
            looked_up.write(source, place)
        elif looked_up:
            index, shape = lookup_index(target, looked_up, place)
            target.scatter(stretch_assigned(source, shape), index)
        else:
            stretched = stretch_assigned(source, target.sizes)
            is_view = stretched is source.node or source.node in stretched.operands
            target.assign(source.viewed(stretched) if is_view else Tensor(stretched))


OPERATORS.update(index=_index, assign=_assign)


@operator
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened `x`. Negative ones count from the end."""
    x, axis = axis_or_flat(x, axis)
    return gather_along(x, {axis: indices}, axis)


@operator
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`take`, along the first axis by default."""
    return take(x, indices, axis)


@operator
def take_along_axis(x: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    """For each position of `indices`, the element that it names along `axis`."""
    x, axis = axis_or_flat(x, axis)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"indices of shape {guards.spell(indices.sizes)} need the rank of shape {guards.spell(x.sizes)}"
        )
    shape = broadcast_shape([with_entry(x.sizes, axis, 1), indices.sizes])
    source = stretch(x, with_entry(shape, axis, x.sizes[axis]))
    index: list[Integer | Node] = list(nodes.axes(x.ndim))
    index[axis] = spread = stretch(positions := as_positions(indices), shape)
    _note_lookup(positions, spread, x.sizes[axis])
    return Tensor(build.gather(source, index, shape))
