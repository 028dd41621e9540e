"""Fill-reducing orderings: SuperLU's minimum degree, and METIS's nested dissection."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from inloco._base.dtypes import Array
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.pattern import Pattern, index_type
from inloco._sparse.triangle import check_is_square, lower_entries
from inloco._tracing.trace import operating

# Minimum degree fills less on small and narrow matrices, but its time grows faster than the square of
# the bandwidth on irregular ones. That of dissection stays close to linear in the entries.
_WIDEST_BAND = 256
# SuperLU counts its workspace, a multiple of the entries, in 32 bits.
_MOST_ENTRIES = 2**26


def _graph(pattern: Pattern) -> tuple[Any, Array]:
    """The members' undirected graphs as one SciPy matrix, and which members have a narrow band."""
    from scipy.sparse import csr_array

    _, rows, columns = lower_entries(pattern)
    is_narrow = np.ones(pattern.members, bool)
    is_narrow[rows[rows - columns > _WIDEST_BAND] // pattern.rows] = False
    is_edge = rows != columns
    rows, columns = rows[is_edge], columns[is_edge]
    size = pattern.members * pattern.rows
    half = csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
    return half + half.T, is_narrow


def _minimum_degree(graph: Any, size: int) -> Array:
    """An order for each run of `size` vertices; no edge joins two runs."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import spilu

    # SciPy shows the ordering only with a factorisation. This one drops all but the diagonal.
    dominant = graph.astype(np.float32) + diags_array(np.full(graph.shape[0], 2.0**20, np.float32))
    places = spilu(
        dominant.tocsr().T,
        drop_tol=1.0,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True},
    ).perm_c
    return np.argsort(places.reshape(-1, size), axis=1)


def _nested_dissection(graph: Any) -> Array:
    import pymetis

    dtype = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype(dtype), graph.indices.astype(dtype))
    return np.asarray(pymetis.nested_dissection(adjacency)[0])


def ordering_amd(a: CSRMatrix) -> Array:
    """A permutation that keeps `cholesky(a, permutation)` sparse, of shape `(n,)` or `(batch, n)`.

    It reads the pattern of the lower triangle, and no values. The order is heuristic: minimum degree
    for a member whose entries lie within 256 of the diagonal, and nested dissection for any other.
    Where PyMetis is not installed (it has no wheels for Windows, ARM Linux or Python 3.15) all get
    minimum degree, which is slow on large irregular graphs.
    """
    with operating("ordering_amd"):
        check_is_square(a)
    size = a.shape[-1]
    orders = np.empty((a._pattern.members, size), index_type(size))
    if orders.size:
        graph, is_narrow = _graph(a._pattern)
        is_narrow &= graph.nnz + orders.size <= _MOST_ENTRIES
        if not is_narrow.all() and find_spec("pymetis") is None:
            is_narrow[:] = True
        if is_narrow.any():
            is_kept = np.repeat(is_narrow, size)
            orders[is_narrow] = _minimum_degree(graph if is_kept.all() else graph[is_kept][:, is_kept], size)
        for member in np.flatnonzero(~is_narrow):
            span = slice(member * size, (member + 1) * size)
            orders[member] = _nested_dissection(graph[span, span])
    return orders.reshape(a.shape[:-1])
