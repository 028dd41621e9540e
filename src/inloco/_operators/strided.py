"""TensorFlow's strided slices, translated to NumPy's indexing.

The work is done by two jitted functions that take the bounds as run-time ints, so that new bounds
compile nothing, and variables get the same care as in any other call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from inloco._base.symbolic import Integer
from inloco._dispatch.jitted import jit
from inloco._operators.validation import has_shape
from inloco._runtime.arrays import as_argument, as_buffer, as_input, is_array_like, is_dask_array
from inloco._tracing.number import Number, as_int, as_position
from inloco._tracing.operands import as_operand, as_tensor, is_number, is_traced, type_of
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, operating, scalar_array
from inloco._tracing.variable import Variable

_ENTRY_LIMIT = 31


class _Entry(NamedTuple):
    """What is fixed when compiling about one entry of a slice."""

    kind: Literal["ellipsis", "new axis", "shrink", "range"]
    stride: int = 1
    has_begin: bool = False
    has_end: bool = False


def _vector(value: Any, name: str) -> list[Any]:
    if isinstance(value, Tensor):
        raise ArgumentError(
            f"{name} is a traced tensor; make it a list of ints, which for begin and end may be arguments"
        )
    if not isinstance(value, list | tuple | range):
        array = as_input(value, name) if is_array_like(value) and not is_number(value) else None
        if array is None or array.ndim != 1:
            raise ArgumentError(f"begin, end and strides must be vectors, and {name} is {value!r}")
        value = array.tolist()
    return [
        each if isinstance(each, Number) and type(each.example) is int else as_int(each) for each in value
    ]


def _parse(
    begin: Any, end: Any, strides: Any, masks: Sequence[Any]
) -> tuple[tuple[_Entry, ...], list[int | Number]]:
    """The entries, and the bounds: each entry's begin, then each entry's end."""
    begin, end, strides = _vector(begin, "begin"), _vector(end, "end"), _vector(strides, "strides")
    if not len(begin) == len(end) == len(strides):
        raise ArgumentError(
            f"begin, end and strides have unequal lengths: {len(begin)}, {len(end)} and {len(strides)}"
        )
    if len(begin) > _ENTRY_LIMIT:
        raise ArgumentError(f"begin, end and strides have {len(begin)} entries, of {_ENTRY_LIMIT} at most")
    begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask = map(as_int, masks)
    if ellipsis_mask & (ellipsis_mask - 1):
        raise ArgumentError(f"multiple ellipses are not allowed, and ellipsis_mask is {ellipsis_mask:#b}")
    entries = []
    for number, stride in enumerate(strides):
        bit = 1 << number
        if ellipsis_mask & bit:
            entry = _Entry("ellipsis")
        elif new_axis_mask & bit:
            entry = _Entry("new axis")
        elif shrink_axis_mask & bit:
            entry = _Entry("shrink", as_int(stride))
        else:
            entry = _Entry("range", as_int(stride), not begin_mask & bit, not end_mask & bit)
        entries.append(entry)
    return tuple(entries), begin + end


def _axes(entries: Sequence[_Entry], rank: int) -> dict[int, int]:
    """The axis of each entry that uses one up, by the entry's number."""
    numbers = [number for number, entry in enumerate(entries) if entry.kind in ("shrink", "range")]
    if len(numbers) > rank:
        raise BoundsError(f"too many indices: {len(numbers)} for rank {rank}")
    ellipsis = entries.index(_Entry("ellipsis")) if _Entry("ellipsis") in entries else len(entries)
    skipped = rank - len(numbers)
    return {number: axis + skipped * (number > ellipsis) for axis, number in enumerate(numbers)}


def _counted_from_zero(bounds: Sequence[Any], entries: Sequence[_Entry], x: Any) -> list[Any]:
    """Outside `jit`, makes the bounds plain positions. A negative or clamped one is another kernel."""
    result = list(bounds)
    if active_trace.get() is not None:
        return result
    shape = (x if isinstance(x, Variable) or is_dask_array(x) else as_argument(x, "x")).shape
    for number, axis in _axes(entries, len(shape)).items():
        first, size, entry = bounds[number], shape[axis], entries[number]
        if -size <= first < 0:
            result[number] = first + size
        elif entry.kind == "range":
            result[number] = max(first, 0) if entry.stride > 0 else min(first, size - 1)
        end = bounds[len(entries) + number]
        result[len(entries) + number] = end + size if -size <= end < 0 else min(end, size)
    return result


def _check_shrink(index: int | Number, size: Integer, axis: int) -> None:
    # A number that is no plain sum of arguments is looked up, and checked, by the compiled code.
    if isinstance(index, Number) and index.symbolic is None:
        return
    position = as_position(index)
    if guards.is_less(position, -size) or guards.is_at_most(size, position):
        raise BoundsError(
            f"shrink out of range: index {guards.example(position)} "
            f"on axis {axis}, of size {guards.example(size)}"
        )


def _key(x: Tensor, entries: Sequence[_Entry], bounds: Sequence[int | Number]) -> tuple[Any, ...]:
    axes = _axes(entries, x.ndim)
    key: list[Any] = []
    for number, entry in enumerate(entries):
        first, last = bounds[number], bounds[len(entries) + number]
        if number not in axes:
            key.append(Ellipsis if entry.kind == "ellipsis" else None)
            continue
        stride = f"strides[{number}], for axis {axes[number]}, is {entry.stride}"
        if entry.stride == 0:
            raise ArgumentError(f"zero stride: {stride}")
        if entry.kind == "range":
            key.append(
                slice(first if entry.has_begin else None, last if entry.has_end else None, entry.stride)
            )
        elif entry.stride < 0:
            raise ArgumentError(f"shrink with a negative stride: {stride}")
        else:
            _check_shrink(first, x.sizes[axes[number]], axes[number])
            key.append(first)
    return tuple(key)


@jit
def _read(x: Any, entries: Sequence[_Entry], *bounds: int | Number) -> Tensor:
    with operating("strided_slice"):
        x = as_tensor(x)
        # A value, as in TensorFlow, and not a view that later writes would change.
        return Tensor(x[_key(x, entries, bounds)].node)


@jit
def _write(
    target: Any, value: Any, broadcast: bool, entries: Sequence[_Entry], *bounds: int | Number
) -> None:
    with operating("strided_slice_assign"):
        target, value = as_tensor(target), as_operand(value)
        key = _key(target, entries, bounds)
        given = value.dtype if isinstance(value, Tensor) else type_of([target, value])
        if given != target.dtype:
            raise DTypeError(f"value must be {target.dtype}, not {given}")
        sizes, value = target[key].sizes, as_tensor(value, given)
        if 0 in sizes:
            return
        if not broadcast and not has_shape(value, sizes):
            raise ShapeError(
                f"value has shape {guards.spell(value.sizes)}, but the slice has shape "
                f"{guards.spell(sizes)}; broadcast=True lets it stretch"
            )
        target[key] = value


def _listed(value: Sequence[Any], dtype: DType) -> Any:
    """Python numbers in a list have no type yet, and take `dtype` if they fit it."""
    if active_trace.get() is not None and is_traced(value):
        return as_tensor(value, dtype)
    array = as_input(value, "value")
    if array.size and dtypes.is_integer(array.dtype) and dtypes.is_integer(dtype):
        for extreme in (array.min(), array.max()):
            scalar_array(int(extreme), dtype)
    elif array.size and not dtypes.can_cast_same_kind(array.dtype, dtype):
        raise DTypeError(f"value must be {dtype}, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _passable(value: Any, name: str) -> Any:
    """`value` as `jit` should get it, which would take a tuple or any unknown object as compile-time."""
    if is_traced(value) or is_number(value) or is_array_like(value):
        return value
    return as_input(value, name)


def strided_slice(
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    out: Any = None,
) -> Any:
    """TensorFlow's StridedSlice. Bit `i` of a mask refers to entry `i` of `begin`, `end` and `strides`."""
    with operating("strided_slice"):
        masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
        entries, bounds = _parse(begin, end, strides, masks)
        x = _passable(x, "x")
        return _read(x, entries, *_counted_from_zero(bounds, entries, x), out=out)


def strided_slice_assign(
    variable: Any,
    begin: Any,
    end: Any,
    strides: Any,
    value: Any,
    broadcast: bool = False,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> None:
    """Writes `value` where `strided_slice` would read. It needs the slice's shape, unless `broadcast`."""
    with operating("strided_slice_assign"):
        masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
        entries, bounds = _parse(begin, end, strides, masks)
        if not isinstance(broadcast, bool | np.bool_):
            raise ArgumentError(f"broadcast must be True or False, not {broadcast!r}")
        dtype = (
            variable if isinstance(variable, Tensor | Variable) else as_buffer(variable, "variable")
        ).dtype
        value = _listed(value, dtype) if isinstance(value, list | tuple) else _passable(value, "value")
        _write(variable, value, bool(broadcast), entries, *_counted_from_zero(bounds, entries, variable))
