"""SciPy's matrices, checked and made into a pattern and its values.

Their arrays are public and SciPy's compiled converters trust them, so we read them ourselves.
"""

from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.errors import DTypeError, InlocoError, ShapeError
from inloco._runtime.arrays import as_input
from inloco._sparse import conversions
from inloco._sparse.assembly import Parts
from inloco._sparse.pattern import running_total
from inloco._sparse.validation import as_shape, check_is_vector, copied_indices, copied_values

Components = tuple[Array, Array, Array]


def _compressed(matrix: Any) -> Components:
    """SciPy allows spare room after the last entry."""
    pointers, indices, data = map(np.asarray, (matrix.indptr, matrix.indices, matrix.data))
    if pointers.ndim == indices.ndim == 1 and pointers.size and pointers.dtype.kind == "i" and data.ndim:
        count = max(int(pointers[-1]), 0)
        return pointers, indices[:count], data[:count]
    return pointers, indices, data


def _from_coordinates(along_axes: Any, values: Any, shape: tuple[int, ...]) -> Parts:
    vectors = [copied_indices(along, "coordinates") for along in along_axes]
    if len({vector.shape for vector in vectors}) != 1:
        raise ShapeError(f"the axes' coordinates have shapes {[vector.shape for vector in vectors]}")
    return conversions.from_coo(np.array(vectors).T, values, shape)


def _from_columns(matrix: Any) -> Parts:
    try:
        flipped, values = conversions.from_components(*_compressed(matrix), matrix.shape[::-1])
    except InlocoError as error:
        raise type(error)(f"in the CSC matrix, read as the CSR of its transpose, {error}") from None
    pattern, order = flipped.transposed
    return pattern, values[order]


def _from_blocks(matrix: Any) -> Parts:
    pointers, indices, blocks = _compressed(matrix)
    if blocks.ndim != 3 or 0 in blocks.shape[1:] or any(np.remainder(matrix.shape, blocks.shape[1:])):
        raise ShapeError(f"blocks of shape {blocks.shape[1:]} do not tile shape {matrix.shape}")
    height, width = blocks.shape[1:]
    grid = (matrix.shape[0] // height, matrix.shape[1] // width)
    # This checks the structure, before the indices are scaled.
    pointers, indices = copied_indices(pointers, "indptr"), copied_indices(indices, "indices")
    conversions.from_components(pointers, indices, blocks[:, 0, 0], grid)
    rows = np.repeat(np.arange(grid[0]), np.diff(pointers))[:, None, None] * height
    columns = indices[:, None, None] * width
    along_axes = np.broadcast_arrays(rows + np.arange(height)[:, None], columns + np.arange(width))
    return _from_coordinates([along.ravel() for along in along_axes], blocks.ravel(), matrix.shape)


def _from_diagonals(matrix: Any) -> Parts:
    offsets, data = copied_indices(matrix.offsets, "offsets"), as_input(matrix.data, "data")
    check_is_vector(offsets, "offsets")
    if data.ndim != 2 or len(data) != len(offsets):
        raise ShapeError(f"there are {len(offsets)} offsets, but the diagonals have shape {data.shape}")
    # As in SciPy, zeros in a diagonal are padding.
    diagonals, columns = np.nonzero(data[:, : matrix.shape[1]])
    rows = columns - offsets[diagonals]
    is_inside = (rows >= 0) & (rows < matrix.shape[0])
    values = data[diagonals, columns][is_inside]
    return _from_coordinates((rows[is_inside], columns[is_inside]), values, matrix.shape)


def _from_lists(matrix: Any) -> Parts:
    lengths = [len(row) for row in matrix.rows]
    if lengths != [len(row) for row in matrix.data]:
        raise ShapeError("the LIL matrix has lists of columns and of values that differ in length")
    columns = [column for row in matrix.rows for column in row]
    values = np.array([value for row in matrix.data for value in row], matrix.dtype)
    return conversions.from_components(running_total(np.array(lengths, int)), columns, values, matrix.shape)


def _from_one(matrix: Any) -> Parts:
    as_shape(matrix.shape)
    match matrix.format:
        case "csr":
            return conversions.from_components(*_compressed(matrix), matrix.shape)
        case "csc":
            return _from_columns(matrix)
        case "bsr":
            return _from_blocks(matrix)
        case "dia":
            return _from_diagonals(matrix)
        case "lil":
            return _from_lists(matrix)
        case "dok":
            values = np.array(list(matrix.values()), matrix.dtype)
            return conversions.from_coo(list(matrix.keys()), values, matrix.shape)
    matrix = matrix.tocoo(copy=False)
    return _from_coordinates(matrix.coords, copied_values(matrix.data, "data"), matrix.shape)


def _components(matrix: Any, member: int) -> Components:
    if matrix.format == "csr":
        return _compressed(matrix)
    try:
        pattern, values = _from_one(matrix)
    except InlocoError as error:
        raise type(error)(f"member {member}: {error}") from None
    return pattern.pointers, pattern.columns, values


def from_scipy(source: Any) -> Parts:
    from scipy.sparse import issparse

    is_batch = isinstance(source, list | tuple)
    for matrix in source if is_batch else [source]:
        if not issparse(matrix):
            raise DTypeError(f"expected a SciPy sparse matrix or a list of them, not {type(matrix).__name__}")
    if not is_batch:
        return _from_one(source)
    if not source:
        raise ShapeError("an empty list has no shape; use CSRMatrix.zeros for a batch with no members")
    shape = source[0].shape
    if len(shape) != 2:
        raise ShapeError(f"the members of a batch must be matrices, but member 0 has shape {shape}")
    for member, matrix in enumerate(source):
        if matrix.shape != shape:
            raise ShapeError(f"member {member} has shape {matrix.shape}, but member 0 has shape {shape}")
    pointers, columns, values = zip(*map(_components, source, range(len(source))), strict=True)
    return conversions.from_components(pointers, columns, values, (len(source), *shape))
