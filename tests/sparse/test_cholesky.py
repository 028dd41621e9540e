"""Fill-reducing orderings and Cholesky factors."""

import sys

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import inloco as il
from inloco.sparse import CSRMatrix, cholesky, ordering_amd

TYPES = ["float32", "float64", "complex64", "complex128"]


def definite(random, batch, size, dtype):
    shape = (*batch, size, size)
    values = random.normal(size=shape) + (1j * random.normal(size=shape) if "complex" in dtype else 0)
    lower = np.tril(values * (random.random(shape) < 0.25), -1)
    dense = lower + lower.conj().mT
    return (dense + np.eye(size) * (np.abs(dense).sum(-1, keepdims=True) + 1)).astype(dtype)


def laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def arrow(size):
    dense = np.eye(size) * size
    dense[1:, 0] = 1
    return dense


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("batch", [(), (1,), (5,)])
def test_factors_match_numpy(dtype, batch):
    random = np.random.default_rng(0)
    for size in (1, 2, 7, 40):
        dense = definite(random, batch, size, dtype)
        # The upper triangle is never read.
        a = CSRMatrix.from_dense(np.where(np.tri(size, dtype=bool), dense, np.nan))
        shuffled = random.permuted(np.broadcast_to(np.arange(size), (*batch, size)), axis=-1)
        for permutation in (None, random.permutation(size), shuffled, ordering_amd(a)):
            orders = np.broadcast_to(np.arange(size) if permutation is None else permutation, (*batch, size))
            permuted = np.take_along_axis(
                np.take_along_axis(dense, orders[..., None], -2), orders[..., None, :], -1
            )
            factor = cholesky(a, permutation)
            assert factor.dtype == dtype
            tolerance = 1e-5 if dtype in ("float32", "complex64") else 1e-12
            np.testing.assert_allclose(
                factor.to_dense(), np.linalg.cholesky(permuted), rtol=0, atol=tolerance
            )
            assert all(member.has_canonical_format for member in np.ravel(factor.to_scipy()))


def test_one_matrix_broadcasts_over_permutations():
    factor = cholesky(CSRMatrix.from_dense(np.diag([4.0, 9.0])), [[0, 1], [1, 0]])
    np.testing.assert_array_equal(factor.to_dense(), [np.diag([2, 3]), np.diag([3, 2])])


def test_stored_zeros_stay():
    a = CSRMatrix.from_coo([[0, 0], [1, 0], [1, 1]], [4.0, 0.0, 9.0], (2, 2))
    assert cholesky(a).components()[2].tolist() == [2, 0, 3]


def test_the_diagonal_counts_as_real():
    assert cholesky(CSRMatrix.from_dense([[4 + 1j]])).to_dense() == 2


def test_badly_scaled_matrices_are_not_taken_for_singular():
    scales = np.array([1e-100, 1, 1e100])
    dense = np.array([[4.0, 1, 1], [1, 4, 1], [1, 1, 4]]) * scales * scales[:, None]
    np.testing.assert_allclose(
        cholesky(CSRMatrix.from_dense(dense)).to_dense(), np.linalg.cholesky(dense), 1e-14
    )


@pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 3, 3)])
def test_empty_shapes(shape):
    a = CSRMatrix.zeros(shape)
    assert ordering_amd(a).shape == shape[:-1]
    assert cholesky(a, ordering_amd(a)).shape == shape


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ([[1, 0, 0], [2, 1, 0], [0, 0, 1]], "pivot 1 is -3"),
        ([[1, 0, 0], [1, 1, 0], [0, 0, 1]], "singular"),
        ([[1, 0, 0], [1, 1, 0], [0, 1, 1]], "pivot 1 is 0"),
        ([[1, 0, 0], [0, 0, 0], [0, 0, 1]], r"0.0 at \(1, 1\)"),
        ([[1, 0, 0], [0, 1, 0], [0, 0, -1]], r"-1.0 at \(2, 2\)"),
        ([[1, 0, 0], [0, 1, 0], [np.nan, 0, 1]], r"nan.* at \(2, 0\)"),
        ([[np.inf, 0, 0], [0, 1, 0], [0, 0, 1]], r"inf.* at \(0, 0\)"),
    ],
)
def test_a_failure_names_its_member(bad, reason, dtype):
    with pytest.raises(il.ArgumentError, match=f"cholesky at test_cholesky.py.*the matrix is not.*{reason}"):
        cholesky(CSRMatrix.from_dense(np.array(bad, dtype)))
    for member in (0, 3, 6):
        batch = np.tile(np.eye(3, dtype=dtype), (7, 1, 1))
        batch[member] = bad
        with pytest.raises(il.ArgumentError, match=f"member {member} is not positive definite.*{reason}"):
            cholesky(CSRMatrix.from_dense(batch))


@pytest.mark.parametrize("side", [2, 3, 5, 10, 31])
def test_a_singular_laplacian_is_refused_despite_rounding(side):
    grid = laplacian(side)
    a = CSRMatrix.from_scipy(grid - scipy.sparse.diags_array(grid.sum(axis=1)))
    for permutation in (None, ordering_amd(a)):
        with pytest.raises(il.ArgumentError, match="not positive definite"):
            cholesky(a, permutation)


def test_small_integer_matrices_are_accepted_exactly_when_definite():
    random = np.random.default_rng(1)
    for _ in range(300):
        size = random.integers(2, 8)
        lower = np.tril(random.integers(-1, 2, (size, size)) * (random.random((size, size)) < 0.5), -1)
        dense = lower + lower.T + np.diag(random.integers(1, 3, size))
        if np.linalg.eigvalsh(dense)[0] > 1e-9:
            factor = cholesky(CSRMatrix.from_dense(dense)).to_dense()
            np.testing.assert_allclose(factor @ factor.T, dense, atol=1e-12)
        else:
            with pytest.raises(il.ArgumentError, match="not positive definite"):
                cholesky(CSRMatrix.from_dense(dense))


@pytest.mark.parametrize(
    ("permutation", "error", "words"),
    [
        ([0, 1], il.ShapeError, r"shape \(2,\)"),
        (0, il.ShapeError, r"shape \(\)"),
        ([[0, 1, 2]] * 3, il.ShapeError, r"shape \(3, 3\)"),
        ([0, 1, 3], il.BoundsError, "holds 3"),
        ([[0, 1, 2], [0, -1, 2]], il.BoundsError, "member 1 holds -1"),
        ([[0, 1, 2], [0, 2, 2]], il.ArgumentError, "member 1 repeats an index, and leaves out 1"),
        ([0.0, 1.0, 2.0], il.DTypeError, "integers"),
    ],
)
def test_bad_permutations_are_refused(permutation, error, words):
    with pytest.raises(error, match=words):
        cholesky(CSRMatrix.from_dense([np.eye(3)] * 2), permutation)


@pytest.mark.parametrize("function", [cholesky, ordering_amd])
def test_only_square_sparse_matrices_are_taken(function):
    with pytest.raises(il.ShapeError, match=r"square.*\(2, 3\)"):
        function(CSRMatrix.zeros((2, 3)))
    with pytest.raises(il.DTypeError, match="ndarray"):
        function(np.eye(2))


@pytest.mark.parametrize("size", [50, 600])
def test_an_arrow_gets_no_fill(size):
    a = CSRMatrix.from_dense(arrow(size))
    assert cholesky(a, ordering_amd(a)).nnz == a.nnz


def test_ordering_does_without_pymetis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    a = CSRMatrix.from_dense(arrow(600))
    assert cholesky(a, ordering_amd(a)).nnz == a.nnz


def test_each_member_gets_its_own_order():
    size = 400
    path = np.eye(size) * 3 - np.eye(size, k=-1)
    lone_edge = np.eye(size) * 2 + np.eye(size, k=1 - size)
    a = CSRMatrix.from_dense([path, arrow(size), np.eye(size), lone_edge, path])
    orders = ordering_amd(a)
    assert orders.dtype == np.int32
    np.testing.assert_array_equal(cholesky(a, orders).nnz, a.nnz)


def test_ordering_reads_only_the_lower_pattern():
    dense = definite(np.random.default_rng(2), (), 60, "float64")
    other = np.where(np.tril(dense) != 0, np.nan, 0) + np.triu(np.ones((60, 60)), 1)
    np.testing.assert_array_equal(*(ordering_amd(CSRMatrix.from_dense(each)) for each in (dense, other)))
    assert sorted(ordering_amd(CSRMatrix.zeros((5, 5)))) == list(range(5))


@pytest.mark.parametrize("side", [60, 300])
def test_a_grid_fills_about_as_little_as_with_minimum_degree(side):
    grid = laplacian(side)
    a = CSRMatrix.from_scipy(grid)
    order = ordering_amd(a)
    factor = cholesky(a, order).to_scipy()
    reference = scipy.sparse.linalg.splu(
        grid.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    assert factor.nnz <= 1.3 * reference.L.nnz
    probe = np.random.default_rng(3).normal(size=side * side)
    np.testing.assert_allclose(factor @ (factor.T @ probe[order]), (grid @ probe)[order], rtol=0, atol=1e-12)
