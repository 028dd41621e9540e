"""Dense arrays, coordinates and components, checked and made into a pattern and its values."""

import math
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from inloco._base.dtypes import INT64, Array
from inloco._base.errors import ArgumentError, BoundsError, ShapeError
from inloco._runtime.arrays import as_input
from inloco._sparse.assembly import Parts, assembled
from inloco._sparse.pattern import Pattern, running_total
from inloco._sparse.validation import (
    as_shape,
    check_is_vector,
    copied_indices,
    copied_values,
    first_outside,
    stored_type,
)


def _positions(indices: Any, shape: tuple[int, ...]) -> Array:
    """The flat positions of `[count, rank]` coordinates."""
    coordinates = copied_indices(indices, "indices")
    if coordinates.shape == (0,):
        return coordinates
    if coordinates.ndim != 2 or coordinates.shape[1] != len(shape):
        raise ShapeError(
            f"indices must have shape (count, {len(shape)}) for a matrix of shape {shape}, "
            f"not {coordinates.shape}"
        )
    positions = np.zeros(len(coordinates), INT64)
    for along, size in zip(coordinates.T, shape, strict=True):
        if (entry := first_outside(along, size)) is not None:
            raise BoundsError(
                f"entry {entry} is at {tuple(coordinates[entry].tolist())}, outside shape {shape}"
            )
        positions *= size
        positions += along
    return positions


def from_dense(dense: Any, indices: Any) -> Parts:
    array = as_input(dense, "dense")
    shape = as_shape(array.shape)
    positions = np.flatnonzero(array != 0) if indices is None else _positions(indices, shape)
    if indices is not None and not np.all(positions[1:] > positions[:-1]):
        # These select elements, so naming one twice must not double it.
        positions = np.unique(positions)
    values = array.reshape(-1)[positions] if array.flags.c_contiguous else array.flat[positions]
    return assembled(shape, positions, values.astype(stored_type(array.dtype), copy=False))


def from_coo(indices: Any, values: Any, shape: Any) -> Parts:
    shape = as_shape(shape)
    positions, values = _positions(indices, shape), copied_values(values, "values")
    if len(positions) != len(values):
        raise ShapeError(f"there are {len(positions)} indices but {len(values)} values")
    return assembled(shape, positions, values)


def _joined(
    parts: Any, name: str, shape: tuple[int, ...], copied: Callable[[Any, str], Array]
) -> tuple[Array, Array]:
    """The members' vectors end to end in private memory, and the length of each."""
    if len(shape) == 2:
        parts = [parts]
    elif not isinstance(parts, list | tuple) and not (isinstance(parts, np.ndarray) and parts.ndim):
        raise ArgumentError(f"{name} must be a list with a vector for each member of shape {shape}")
    elif len(parts) != shape[0]:
        raise ShapeError(f"{name} has {len(parts)} items, but shape {shape} needs a vector for each member")
    vectors = [part if type(part) is np.ndarray else as_input(part, name) for part in parts]
    for vector in vectors:
        check_is_vector(vector, name if len(shape) == 2 else f"each member's {name}")
    # An empty list has no type of its own, so it must not widen the others.
    filled = [vector for vector in vectors if vector.size] or vectors or [np.empty(0, np.float32)]
    if len({vector.dtype for vector in filled}) > 1:
        filled = [copied(vector, name) for vector in filled]
    joined = copied(np.concatenate(filled) if len(filled) > 1 else filled[0], name)
    return joined, np.array([len(vector) for vector in vectors], INT64)


def of_member(shape: tuple[int, ...], member: SupportsIndex) -> str:
    """The words that name a member in a message, if there is a batch."""
    return f" of member {member}" if len(shape) == 3 else ""


def from_components(row_ptrs: Any, col_inds: Any, values: Any, shape: Any) -> Parts:
    shape = as_shape(shape)
    rows, width = shape[-2:]
    pointers, pointer_counts = _joined(row_ptrs, "row_ptrs", shape, copied_indices)
    columns, counts = _joined(col_inds, "col_inds", shape, copied_indices)
    values, value_counts = _joined(values, "values", shape, copied_values)

    for member in np.flatnonzero(pointer_counts != rows + 1):
        raise ShapeError(
            f"row_ptrs{of_member(shape, member)} has {pointer_counts[member]} elements, "
            f"but {rows} rows need {rows + 1}"
        )
    for member in np.flatnonzero(counts != value_counts):
        raise ShapeError(
            f"col_inds{of_member(shape, member)} has {counts[member]} elements, "
            f"but there are {value_counts[member]} values"
        )
    pointers = pointers.reshape(len(counts), rows + 1)
    for member, row in np.argwhere(pointers[:, 1:] < pointers[:, :-1]):
        raise ArgumentError(
            f"row_ptrs{of_member(shape, member)} falls from {pointers[member, row]} "
            f"to {pointers[member, row + 1]} at row {row}"
        )
    for member in np.flatnonzero((pointers[:, 0] != 0) | (pointers[:, -1] != counts)):
        raise ArgumentError(
            f"row_ptrs{of_member(shape, member)} must run from 0 to the count of entries, {counts[member]}, "
            f"but runs from {pointers[member, 0]} to {pointers[member, -1]}"
        )
    pointers = running_total(np.diff(pointers).reshape(-1))
    if (entry := first_outside(columns, width)) is not None:
        owner, place = divmod(int(np.searchsorted(pointers, entry, "right")) - 1, rows)
        raise BoundsError(
            f"column index {columns[entry]} in row {place}{of_member(shape, owner)} is not in [0, {width})"
        )

    is_in_order = np.ones(len(columns) + 1, bool)
    np.greater(columns[1:], columns[:-1], out=is_in_order[1:-1])
    is_in_order[pointers] = True
    if is_in_order.all():
        return Pattern(shape, pointers, columns), values
    columns += np.repeat(np.arange(math.prod(shape[:-1]), dtype=INT64) * width, np.diff(pointers))
    return assembled(shape, columns, values)


def to_coordinates(pattern: Pattern) -> Array:
    coordinates = np.empty((len(pattern.columns), len(pattern.shape)), INT64)
    coordinates[:, -1] = pattern.columns
    if len(pattern.shape) == 2:
        coordinates[:, 0] = pattern.entry_rows()
    else:
        np.divmod(pattern.entry_rows(), max(pattern.rows, 1), out=(coordinates[:, 0], coordinates[:, 1]))
    return coordinates
