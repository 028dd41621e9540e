"""SciPy's sparse arrays. A batch is one block-diagonal matrix, here and for the other peers."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import _sparsetools, block_diag, csr_array

from benchmarks.libraries import Forms, Task, placed


def joined(members: Sequence[csr_array]) -> csr_array:
    """The members along a diagonal, with int32 indices, in arrays that each start a page."""
    matrix = block_diag(members, "csr")
    matrix.data = placed(matrix.data)
    matrix.indices, matrix.indptr = (
        placed(each.astype(np.int32)) for each in (matrix.indices, matrix.indptr)
    )
    return matrix


def stacked(dense: np.ndarray) -> np.ndarray:
    """A view of a batch with its members one below the other."""
    return dense.reshape(-1, dense.shape[-1]) if dense.ndim == 3 else dense


def product(members: Sequence[csr_array], x: np.ndarray) -> np.ndarray:
    result = joined(members) @ stacked(x)
    return result.reshape(x.shape) if x.ndim == 3 else result


def attention(
    members: Sequence[csr_array], queries: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> np.ndarray:
    pattern = joined([*members] * len(queries)).tocoo()
    rows, columns = pattern.coords
    weights = np.exp(np.vecdot(stacked(queries)[rows], stacked(keys)[columns]))
    weights /= np.bincount(rows, weights)[rows]
    return product([csr_array((weights, pattern.coords), pattern.shape)], values)


def expected_result(work: str, members: Sequence[csr_array], *dense: np.ndarray) -> np.ndarray:
    """Computed in float64."""
    function = {"product": product, "attention": attention}[work]
    return function(members, *(each.astype(np.float64) for each in dense)).astype(np.float32)


def forms(task: Task) -> Forms:
    if task.work != "product":
        return {}
    matrix, x = joined(task.arguments[0]), stacked(placed(task.arguments[1]))
    out = placed(np.zeros_like(task.expected))
    routine = _sparsetools.csr_matvec if x.ndim == 1 else _sparsetools.csr_matvecs
    arguments = (
        *matrix.shape,
        *x.shape[1:],
        matrix.indptr,
        matrix.indices,
        matrix.data,
        x.ravel(),
        out.ravel(),
    )

    def preallocated() -> np.ndarray:
        """`@` has no `out=`, but the routine behind it adds to an array."""
        out.fill(0)
        routine(*arguments)
        return out

    return {"operator": lambda: (matrix @ x).reshape(out.shape), "preallocated": preallocated}
