"""Making, converting, transposing, adding and multiplying CSR matrices."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse

import inloco as il
from inloco import sparse
from inloco.sparse import CSRMatrix

TYPES = ["float32", "float64", "complex64", "complex128"]
SHAPES = [(5, 7), (1, 4, 3), (6, 9, 4), (0, 3), (3, 0), (2, 0, 3), (2, 3, 0), (0, 2, 3)]
FORMATS = ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]


def small_integers(random, shape, dtype):
    """Their sums and products are exact, and often cancel."""
    values = random.integers(-2, 3, shape) + (1j * random.integers(-1, 2, shape) if "complex" in dtype else 0)
    return (values * (random.random(shape) < 0.4)).astype(dtype)


def assert_holds(matrix, dense, is_stored=None):
    """The matrix has these values, at exactly these places, in row-major order."""
    is_stored = dense != 0 if is_stored is None else is_stored
    indices, values, shape = matrix.to_coo()
    assert shape == matrix.shape == dense.shape
    np.testing.assert_array_equal(indices, np.argwhere(is_stored), strict=True)
    np.testing.assert_array_equal(values, dense[is_stored], strict=True)
    np.testing.assert_array_equal(matrix.to_dense(), dense, strict=True)
    np.testing.assert_array_equal(matrix.nnz, is_stored.sum((-2, -1)))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_round_trips(shape, dtype):
    dense = small_integers(np.random.default_rng(0), shape, dtype)
    a = CSRMatrix.from_dense(dense)
    assert (a.dtype, a.ndim) == (dtype, len(shape))
    assert_holds(a, dense)
    assert_holds(CSRMatrix.from_dense(np.asfortranarray(dense)), dense)
    assert_holds(CSRMatrix.from_coo(*a.to_coo()), dense)
    assert_holds(pickle.loads(pickle.dumps(a)), dense)
    assert_holds(CSRMatrix.zeros(shape, dtype), np.zeros_like(dense))
    if len(shape) == 2:
        assert type(a.nnz) is int
        assert_holds(CSRMatrix.from_components(*a.components(), shape), dense)
        assert_holds(CSRMatrix.from_scipy(a.to_scipy()), dense)
    elif shape[0]:
        assert_holds(
            CSRMatrix.from_components(*zip(*map(a.components, range(shape[0])), strict=True), shape), dense
        )
        assert_holds(CSRMatrix.from_scipy(a.to_scipy()), dense)


@pytest.mark.parametrize("seed", range(8))
def test_coordinates_are_sorted_and_summed(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 7, 2 + seed % 2))
    indices = random.integers(0, shape, (60, len(shape)))
    values = random.integers(-2, 3, 60).astype(np.float32)
    dense, is_stored = np.zeros(shape, np.float32), np.zeros(shape, bool)
    np.add.at(dense, tuple(indices.T), values)
    is_stored[tuple(indices.T)] = True
    assert_holds(CSRMatrix.from_coo(indices, values, shape), dense, is_stored)
    assert_holds(CSRMatrix.from_dense(dense, indices), dense, is_stored)


def test_components_are_sorted_and_summed():
    a = CSRMatrix.from_components(
        [[0, 0, 0], [0, 3, 4]], [[], [2, 0, 2, 1]], [[], np.float32([1, 2, -1, 4])], (2, 2, 3)
    )
    assert [part.tolist() for part in a.components(1)] == [[0, 2, 3], [0, 2, 1], [2, 0, 4]]
    assert a.dtype == np.float32


def test_nan_is_not_zero():
    assert CSRMatrix.from_dense([[np.nan, -0.0, np.inf]]).components()[1].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        *[(name, "float32") for name in ("bool", "int8", "uint16", "float16", ">f4")],
        *[(name, "float64") for name in ("int32", "uint64")],
        (">c8", "complex64"),
    ],
)
def test_other_types_are_converted_before_summing(given, stored):
    assert CSRMatrix.from_dense(np.ones((1, 1), given)).dtype == stored
    assert_holds(
        CSRMatrix.from_coo([[0, 0]] * 300, np.ones(300, given), (1, 1)), np.full((1, 1), 300, stored)
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_every_scipy_format(name, kind):
    dense = small_integers(np.random.default_rng(1), (3, 6, 8), "complex64")
    dense[1] = 0
    members = [kind(member).asformat(name) for member in dense]
    np.testing.assert_array_equal(CSRMatrix.from_scipy(members).to_dense(), dense, strict=True)
    np.testing.assert_array_equal(CSRMatrix.from_scipy(members[0]).to_dense(), dense[0], strict=True)


def test_scipy_blocks_and_batched_coordinates():
    dense = small_integers(np.random.default_rng(2), (2, 6, 8), "float32")
    blocks = scipy.sparse.bsr_array(dense[0], blocksize=(3, 2))
    np.testing.assert_array_equal(CSRMatrix.from_scipy(blocks).to_dense(), dense[0])
    assert_holds(CSRMatrix.from_scipy(scipy.sparse.coo_array(dense)), dense)


def test_scipy_matrices_are_neither_trusted_nor_changed():
    source = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    source.has_canonical_format = True
    assert_holds(CSRMatrix.from_scipy(source), np.array([[2.0, 4.0]]))
    assert source.indices.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "field", "value", "error"),
    [
        *[
            (name, *damage)
            for name in ("csr", "csc", "bsr")
            for damage in [
                ("indices", [0, 1, 10**9], il.BoundsError),
                ("indices", [0, -1, 2], il.BoundsError),
                ("indices", [0], il.ShapeError),
                ("indptr", [0, 10**9, 2, 3], il.ArgumentError),
                ("indptr", [0, 1, 2, 10**9], il.ArgumentError),
                ("indptr", [0, 3], il.ShapeError),
            ]
        ],
        *[(name, "data", [1.0], il.ShapeError) for name in ("csr", "csc", "bsr", "coo", "dia")],
        ("coo", "coords", [[0, 1, 2], [0, 1, 3]], il.BoundsError),
        ("dia", "offsets", [0, 1], il.ShapeError),
        ("lil", "rows", [[0], [1], [3]], il.BoundsError),
        ("lil", "rows", [[0, 1], [0, 1], [0, 1]], il.ShapeError),
    ],
)
def test_corrupted_scipy_matrices_are_refused(name, field, value, error):
    good, bad = (scipy.sparse.csr_array(np.eye(3)).asformat(name) for _ in range(2))
    setattr(bad, field, np.array(value))
    with pytest.raises(error, match=r"from_scipy at test_structure\.py"):
        CSRMatrix.from_scipy(bad)
    with pytest.raises(error, match="member 1"):
        CSRMatrix.from_scipy([good, bad])


def zeros(*shape, dtype="float32"):
    return CSRMatrix.zeros(shape, dtype)


def coo(indices, values=(1.0,), shape=(2, 3)):
    return CSRMatrix.from_coo(indices, values, shape)


def components(pointers=(0, 1, 2), columns=(0, 1), values=(1.0, 2.0), shape=(2, 3)):
    return CSRMatrix.from_components(pointers, columns, values, shape)


REFUSALS = [
    (lambda: CSRMatrix(np.eye(2)), il.DTypeError, "from_dense"),
    (lambda: zeros(3), il.ShapeError, "rank 2"),
    (lambda: zeros(2, -1), il.ShapeError, "negative"),
    (lambda: zeros(2, 1.5), il.DTypeError, "integers"),
    (lambda: zeros(4, 2**62), il.ShapeError, "64-bit"),
    (lambda: zeros(0, 2**70), il.ShapeError, "64-bit"),
    (lambda: zeros(2**62, 1), il.ShapeError, "too many rows"),
    (lambda: zeros(2, 2, dtype="int32"), il.DTypeError, "int32"),
    (lambda: zeros(2, 2, dtype="nonsense"), il.DTypeError, "nonsense"),
    (lambda: zeros(2, 2).components(0.0), il.DTypeError, "integer"),
    (lambda: zeros(3, 2, 2).components(3), il.BoundsError, r"index \(3\) not in \[0, 3\)"),
    (lambda: CSRMatrix.from_dense([["a"]]), il.DTypeError, "is not supported"),
    (lambda: CSRMatrix.from_dense([[1], [1, 2]]), il.ShapeError, "regular"),
    (lambda: CSRMatrix.from_dense(np.eye(2), [[0, 2]]), il.BoundsError, r"\(0, 2\)"),
    (lambda: coo([[2, 0]]), il.BoundsError, r"entry 0 is at \(2, 0\), outside shape \(2, 3\)"),
    (lambda: coo([[1, -1]]), il.BoundsError, r"\(1, -1\)"),
    (lambda: coo([[0, 2**32]]), il.BoundsError, str(2**32)),
    (lambda: coo(np.uint64([[0, 2**63]])), il.BoundsError, str(2**63)),
    (lambda: coo([[0.0, 1.0]]), il.DTypeError, "integers, not float64"),
    (lambda: coo([[False, True]]), il.DTypeError, "integers, not bool"),
    (lambda: coo([[0, 0, 0]]), il.ShapeError, r"\(count, 2\)"),
    (lambda: coo([[0, 0], [1, 1]]), il.ShapeError, "2 indices but 1 values"),
    (lambda: coo([[0, 0]], [[1.0]]), il.ShapeError, "vector"),
    (lambda: components([0, 2]), il.ShapeError, "2 rows need 3"),
    (lambda: components([0, 3, 2]), il.ArgumentError, "falls from 3 to 2 at row 1"),
    (lambda: components([1, 1, 2]), il.ArgumentError, "from 1 to 2"),
    (lambda: components([0, 1, 1]), il.ArgumentError, "from 0 to 1"),
    (lambda: components([0.0, 1.0, 2.0]), il.DTypeError, "row_ptrs"),
    (lambda: components(columns=[0, -1]), il.BoundsError, "-1 in row 1"),
    (lambda: components(values=[1.0]), il.ShapeError, "2 elements, but there are 1 values"),
    (lambda: components(shape=(2, 2, 3)), il.ShapeError, "3 items"),
    (lambda: components(0, shape=(2, 2, 3)), il.ArgumentError, "list"),
    (lambda: components([[0, 1]] * 2, [[0], [3]], [[1], [1]], (2, 1, 3)), il.BoundsError, "of member 1"),
    (lambda: CSRMatrix.from_scipy(np.eye(2)), il.DTypeError, "ndarray"),
    (lambda: CSRMatrix.from_scipy([]), il.ShapeError, "empty list"),
    (lambda: CSRMatrix.from_scipy(scipy.sparse.coo_array([1.0])), il.ShapeError, "rank 2"),
    (lambda: CSRMatrix.from_scipy([*map(scipy.sparse.eye_array, (2, 3))]), il.ShapeError, "member 1"),
    (lambda: sparse.add(zeros(2, 2), zeros(2, 1), 1, 1), il.ShapeError, r"\(2, 2\) and \(2, 1\)"),
    (lambda: sparse.add(zeros(2, 2, 2), zeros(3, 2, 2), 1, 1), il.ShapeError, "batch"),
    (lambda: sparse.add(zeros(2, 2), zeros(2, 2), 1j, 1), il.DTypeError, "alpha"),
    (lambda: sparse.add(zeros(2, 2), zeros(2, 2), 1, [1, 2]), il.ShapeError, "beta"),
    (lambda: zeros(8, 1) @ zeros(1, 2**62), il.ShapeError, "64-bit"),
    (lambda: sparse.transpose(zeros(1, 2**62)), il.ShapeError, "too many rows"),
]


@pytest.mark.parametrize(("call", "error", "words"), REFUSALS)
def test_refusals_name_the_cause_and_the_line(call, error, words):
    with pytest.raises(error, match=rf" at test_structure\.py:\d+: .*{words}"):
        call()


def test_a_damaged_pickle_is_refused():
    data = pickle.dumps(CSRMatrix.from_coo([[0, 0x1234]], [1.0], (1, 0x2000)))
    with pytest.raises(il.BoundsError):
        pickle.loads(data.replace(np.int32(0x1234).tobytes(), np.int32(0x4321).tobytes()))


def test_a_matrix_shares_nothing_writable():
    given = np.int32([0, 1, 2]), np.int32([0, 1]), np.float32([1, 2])
    dense = np.diag(given[2])
    matrices = CSRMatrix.from_components(*given, (2, 2)), CSRMatrix.from_dense(dense)
    for a in matrices:
        copy = a.to_scipy()
        for array in (*given, dense, *a.to_coo()[:2], copy.indptr, copy.indices, copy.data):
            array[...] = 10**9
        assert_holds(a, np.diag(np.float32([1, 2])))
        assert not any(part.flags.writeable for part in a.components())
        for array in a.components()[:2]:
            while isinstance(array, np.ndarray):
                with pytest.raises(ValueError, match="WRITEABLE"):
                    array.flags.writeable = True
                array = array.base


def test_indices_widen_only_when_they_must():
    shape = (2, 2**61)
    for column, dtype in ((2**31 - 1, np.int32), (2**31, np.int64), (2**61 - 1, np.int64)):
        indices = [[1, column], [0, 5]] * 6
        a = CSRMatrix.from_coo(indices, np.ones(12), shape)
        pointers, columns, values = a.components()
        assert (pointers.dtype, columns.dtype) == (np.int32, dtype)
        assert (columns.tolist(), values.tolist()) == ([5, column], [6, 6])
        # Nothing here may take memory for each column.
        swapped = CSRMatrix.from_dense([[0.0, 1.0], [1.0, 0.0]]) @ a
        assert sparse.add(a, swapped, 1, 1).components()[1].tolist() == [5, column] * 2


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_transposes(shape, dtype):
    dense = small_integers(np.random.default_rng(3), shape, dtype)
    is_stored = (dense != 0) | np.eye(*shape[-2:], dtype=bool)
    a = CSRMatrix.from_dense(dense, np.argwhere(is_stored))
    assert_holds(sparse.transpose(a, False), dense.mT, is_stored.mT)
    assert_holds(sparse.transpose(a, True), dense.conj().mT, is_stored.mT)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "batches",
    [((), ()), ((4,), (4,)), ((), (3,)), ((3,), ()), ((1,), (3,)), ((3,), (1,)), ((), (1,)), ((1,), (0,))],
)
def test_sums_and_products_keep_cancelled_entries(batches, dtype):
    random = np.random.default_rng(4)
    for rows, inner, width in [(9, 8, 7), (3, 2, 30), (1, 1, 1), (0, 2, 2), (2, 0, 2), (2, 2, 0)]:
        left = small_integers(random, (*batches[0], rows, inner), dtype)
        term, right = (
            small_integers(random, (*batches[1], *sizes), dtype) for sizes in [(rows, inner), (inner, width)]
        )
        a, b, c = map(CSRMatrix.from_dense, (left, term, right))
        assert_holds(sparse.add(a, b, 2, -1), 2 * left - term, (left != 0) | (term != 0))
        assert_holds(sparse.add(a, a, 1, -1), left - left, left != 0)
        assert_holds(a @ c, left @ right, (left != 0) @ (right != 0))


@pytest.mark.parametrize("value", [2.0, 2.0**-100])
def test_products_of_positive_values_keep_entries_that_underflow(value):
    dense = np.float32([[value, value], [0, value]])
    a = CSRMatrix.from_dense(dense)
    assert_holds(a @ a, dense @ dense, dense != 0)


def test_mixed_types_are_promoted():
    left, right = np.float64([[1, 2], [0, 3]]), np.complex64([[1j, 0], [0, 2]])
    a, b = CSRMatrix.from_dense(left), CSRMatrix.from_dense(right)
    assert_holds(sparse.add(a, b), left + right)
    assert_holds(a @ b, left @ right)


def test_missing_entries_make_no_nan():
    a, b = CSRMatrix.from_dense([[np.inf, 0]]), CSRMatrix.from_dense([[0, 1.0]])
    assert_holds(sparse.add(a, b, 1, np.inf), np.array([[np.inf, np.inf]]))
    assert_holds(a @ CSRMatrix.from_dense(np.eye(2)), np.array([[np.inf, 0]]))


def test_matrices_go_by_identity_and_are_freed_without_the_collector():
    a = CSRMatrix.from_dense(np.eye(2))
    assert len({a, a, CSRMatrix.from_dense(np.eye(2))}) == 2
    assert repr(a) == "<CSRMatrix of shape (2, 2), float64, 2 stored>"
    gc.disable()
    try:
        pattern = weakref.ref(a._pattern)
        derived = sparse.transpose(a), a._pattern.repeated(3)
        del a
        assert pattern() is None and derived
    finally:
        gc.enable()


def test_libraries_are_imported_on_first_use():
    code = "import sys, inloco.sparse; assert not {'scipy', 'pymetis'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("spread", [50, 20_000])
def test_memory_follows_entries_and_results(spread):
    size = 20_000
    rows = np.repeat(np.arange(size), 10)
    columns = (rows + np.random.default_rng(5).integers(0, spread, len(rows))) % size
    indices, values = np.stack((rows, columns), axis=1), np.ones(len(rows), np.float32)
    a, b = (CSRMatrix.from_coo(each, values, (size, size)) for each in (indices, indices[:, ::-1]))
    # Imports are not to be counted.
    sparse.ordering_amd(CSRMatrix.from_dense([np.eye(300), np.eye(300, k=-299)]))
    for step in (
        lambda: CSRMatrix.from_coo(indices, values, (size, size)),
        lambda: CSRMatrix.from_scipy(a.to_scipy()),
        lambda: CSRMatrix.from_components(*a.components(), a.shape),
        a.to_coo,
        lambda: sparse.transpose(a),
        lambda: sparse.add(a, b, 2, 3),
        lambda: a @ b,
        lambda: sparse.ordering_amd(a),
    ):
        tracemalloc.start()
        try:
            result = step()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 64 * len(rows) + 32 * getattr(result, "nnz", 0)
