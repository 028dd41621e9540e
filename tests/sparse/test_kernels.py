"""The generated sparse kernels, against dense NumPy arithmetic in float64."""

import numpy as np
import pytest

import inloco as il
from inloco import sparse
from inloco._graph.interpreter import interpret
from inloco.sparse import CSRMatrix


def random_matrix(generator, shape, dtype="float32", density=None):
    """The matrix, its dense form and its mask. Rows and members have very unequal counts."""
    density = generator.random((*shape[:-1], 1)) ** 2 if density is None else density
    mask = generator.random(shape) < density
    dense = np.where(mask, numbers(generator, shape, dtype), 0)
    return CSRMatrix.from_dense(dense, np.argwhere(mask)), dense, mask


def numbers(generator, shape, dtype="float32"):
    values = generator.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * generator.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def scrambled(generator, array):
    """The same values in some other layout."""
    match generator.integers(4):
        case 0:
            return np.asfortranarray(array)
        case 1:
            return np.repeat(array, 2, -1)[..., ::2]
        case 2:
            return np.flip(np.flip(array).copy())
    return array


def wide(array):
    return array.astype(np.result_type(array, np.float64))


def assert_close(actual, expected, dtype, depth=1):
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=20 * np.finfo(dtype).eps * (depth + 1))


def dense_softmax(scores, mask):
    weights = np.where(mask, np.exp(wide(scores) - scores.max(initial=0)), 0)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def random_batches(generator, count):
    size = int(generator.integers(2, 5))
    return [[(), (1,), (size,)][generator.integers(3)] for _ in range(count)]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(one_in=8)
def test_products_with_dense(seed, target):
    generator = np.random.default_rng(seed)
    dtype = generator.choice(["float32", "float32", "float64", "complex64", "complex128"])
    rows, depth = generator.choice([1, 2, 7, 40, 300], 2)
    first, second = random_batches(generator, 2)
    a, dense, _ = random_matrix(generator, (*first, rows, depth), dtype)
    for width in (None, *generator.choice([1, 3, 8, 9, 17, 33, 64, 70, 150], 3)):
        b = numbers(generator, (depth,) if width is None else (*second, depth, width), dtype)
        assert_close(a @ scrambled(generator, b), wide(dense) @ b, dtype, depth)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_captured_matrices_of_any_shape(seed):
    generator = np.random.default_rng(seed)
    rows, depth, width = generator.choice([1, 1, 2, 9, 70], 3)
    first, second = random_batches(generator, 2)
    a, dense, mask = random_matrix(generator, (*first, rows, depth), density=0.7)
    b = numbers(generator, (*second, depth, width))
    program = il.jit(lambda b: (a @ b) * 2).compile(b)
    assert_close(program(b), 2 * wide(dense) @ b, np.float32, depth)
    left = numbers(generator, (*second, rows, width))
    attend = il.jit(lambda left, b: sparse.softmax(sparse.sampled_matmul(a, left, b.mT))).compile(left, b)
    assert_close(attend(left, b).to_dense(), dense_softmax(left @ b.mT, mask), np.float32, width)


def test_dense_times_sparse():
    generator = np.random.default_rng(0)
    a, dense, _ = random_matrix(generator, (3, 20, 11))
    for x in (numbers(generator, 20), numbers(generator, (6, 20)), numbers(generator, (3, 6, 20))):
        assert_close(x @ a, x @ wide(dense), np.float32, 20)
        assert_close(il.jit(lambda x, a: x @ a)(x, a), x @ wide(dense), np.float32, 20)


def long_rows(generator, members):
    lengths = generator.choice([0, 3, 4095, 4096, 4097, 8192, 15000], (members, 12, 1))
    return random_matrix(generator, (members, 12, 15000), density=lengths / 15000)


@pytest.mark.parametrize(
    ("members", "batch", "width"), [(1, (), None), (2, (), 5), (1, (3,), 70), (2, (2,), 1)]
)
@pytest.mark.sweep
def test_long_rows_are_summed_in_pieces_whatever_the_threads(members, batch, width):
    generator = np.random.default_rng(members)
    a, dense, _ = long_rows(generator, members)
    b = numbers(generator, (*batch, 15000, width) if width else 15000)
    alone, shared = (il.jit(lambda a, b: a @ b + 1, threads=threads)(a, b) for threads in (1, 5))
    assert_close(alone, wide(dense) @ b + 1, np.float32, 500)
    np.testing.assert_array_equal(alone, shared)
    np.testing.assert_array_equal(il.jit(lambda b: a @ b + 1)(b), alone)


@pytest.mark.parametrize("width", [(), (5,), (40,)])
def test_a_dense_operand_too_large_for_the_caches(width):
    generator = np.random.default_rng(0)
    depth = 600_000 // (width or (1,))[0]
    indices = np.stack([generator.integers(0, size, 3000) for size in (50, depth)], 1)
    a = CSRMatrix.from_coo(indices, numbers(generator, 3000), (50, depth))
    x = numbers(generator, (depth, *width))
    assert_close(a @ x, a.to_scipy() @ wide(x), np.float32, 60)


def test_rows_that_end_exactly_on_a_piece():
    lengths = [4096, 4096, 1, 8191, 4095, 4097]
    pointers = np.cumsum([0, *lengths])
    columns = np.concatenate([np.arange(each) for each in lengths])
    a = CSRMatrix.from_components(pointers, columns, np.ones(pointers[-1], np.float32), (6, 8191))
    assert (a @ np.ones(8191, np.float32)).tolist() == lengths


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_sampled_products_and_softmax(seed, target):
    generator = np.random.default_rng(seed)
    dtype = generator.choice(["float32", "float64"])
    rows, width, depth = generator.choice([1, 3, 8, 21, 100], 3)
    first, second, third = random_batches(generator, 3)
    pattern, dense, mask = random_matrix(generator, (*first, rows, width), dtype)
    a, b = (
        numbers(generator, (*second, rows, depth), dtype),
        numbers(generator, (*third, depth, width), dtype),
    )
    scores = sparse.sampled_matmul(pattern, scrambled(generator, a), scrambled(generator, b))
    assert_close(scores.to_dense(), np.where(mask, wide(a) @ b, 0), dtype, depth)
    assert np.sum(scores.nnz) == np.broadcast_to(mask, scores.shape).sum()
    assert_close(sparse.softmax(pattern).to_dense(), dense_softmax(dense, mask), dtype)


def test_complex_sampled_products_and_factors():
    generator = np.random.default_rng(0)
    pattern, dense, mask = random_matrix(generator, (2, 5, 6), "complex64")
    a, b = numbers(generator, (5, 4), "complex64"), numbers(generator, (2, 4, 6))
    assert_close(sparse.sampled_matmul(pattern, a, b).to_dense(), np.where(mask, a @ b, 0), np.complex64, 4)
    assert_close((pattern * (1 - 2j)).to_dense(), dense * (1 - 2j), np.complex64)
    real, dense, _ = random_matrix(generator, (5, 6))
    assert_close((2j * real).to_dense(), 2j * dense, np.complex64)


def test_softmax_of_a_long_row_and_of_large_values():
    a = CSRMatrix.from_dense(np.float32([[0.3] * 10**6, [1e30, 1e30, -1e30] + [0] * (10**6 - 3)]))
    values = sparse.softmax(a).components()[2]
    np.testing.assert_allclose(values, [1e-6] * 10**6 + [0.5, 0.5, 0], rtol=1e-6)


@pytest.mark.parametrize("mask_batch", [(), (4,)])
def test_attention_is_three_kernels(mask_batch):
    generator = np.random.default_rng(1)
    pattern, _, mask = random_matrix(generator, (*mask_batch, 50, 60))
    q, k, v = (numbers(generator, (4, length, 24)) for length in (50, 60, 60))

    def attend(q, k, v):
        return sparse.softmax(sparse.sampled_matmul(pattern, q, k.mT) * 0.2) @ v

    expected = dense_softmax(q @ k.mT * 0.2, mask) @ v
    program = il.jit(attend).compile(q, k, v)
    assert program.kernel_count == 3
    assert_close(program(q, k, v), expected, np.float32, 24)
    assert_close(attend(q, k, v), expected, np.float32, 24)


def test_the_interpreter_agrees():
    generator = np.random.default_rng(2)
    pattern, _, _ = random_matrix(generator, (3, 9, 7))
    q, k = numbers(generator, (3, 9, 5)), numbers(generator, (7, 5))
    program = il.jit(lambda q, k: sparse.softmax(sparse.sampled_matmul(pattern, q, k.T)) @ k).compile(q, k)
    assert_close(program(q, k), interpret(program._first.graph.outputs, [q, k], {})[0], np.float32)


def test_an_epilogue_joins_the_kernel():
    generator = np.random.default_rng(3)
    a, dense, _ = random_matrix(generator, (2, 30, 20))
    x, bias = numbers(generator, (2, 20, 12)), numbers(generator, 12)
    program = il.jit(lambda x, bias: il.relu(a @ x + bias)).compile(x, bias)
    assert program.kernel_count == 1
    assert_close(program(x, bias), np.maximum(wide(dense) @ x + bias, 0), np.float32, 20)


def test_a_new_pattern_or_count_compiles_nothing():
    generator = np.random.default_rng(4)
    layer = il.jit(lambda a, x: il.relu(sparse.softmax(sparse.sampled_matmul(a, x, x.mT)) @ x))
    before = None
    for batch, size, width, density in [(5, 30, 16, 0.2), (2, 77, 40, 0.01), (7, 9, 5, 1), (2, 4200, 8, 0)]:
        density = np.where(np.arange(size)[:, None] == 0, 1, density)
        a, _, mask = random_matrix(generator, (batch, size, size), density=density)
        x = numbers(generator, (batch, size, width)) / 4
        assert_close(layer(a, x), np.maximum(dense_softmax(x @ x.mT, mask) @ x, 0), np.float32, width)
        before = before or il.stats()
        assert il.stats() | {"plans": 0} == before | {"plans": 0}


def test_matrices_pass_through_jit():
    generator = np.random.default_rng(5)
    factors = numbers(generator, (3, 1, 1))

    @il.jit
    def change(a, factors):
        flipped = sparse.transpose(a)
        return a, flipped * factors, sparse.transpose(2 * flipped), factors + 1

    for shape in [(3, 6, 8), (6, 8), (1, 6, 8)]:
        a, dense, _ = random_matrix(generator, shape)
        same, flipped, doubled, _ = change(a, factors)
        np.testing.assert_array_equal(same.to_dense(), dense, strict=True)
        np.testing.assert_array_equal(flipped.to_dense(), dense.mT * factors, strict=True)
        np.testing.assert_array_equal(doubled.to_dense(), 2 * dense, strict=True)


@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (4, 0), (2, 4, 5)])
def test_matrices_without_entries(shape):
    a, x = CSRMatrix.zeros(shape), np.ones((shape[-1], 6), np.float32)
    np.testing.assert_array_equal(a @ x, np.zeros(shape, np.float32) @ x, strict=True)
    assert sparse.softmax(a).shape == (a * 2).shape == shape
    assert sparse.sampled_matmul(a, np.ones((shape[-2], 6)), x.T).shape == shape


def test_a_product_in_place():
    generator = np.random.default_rng(6)
    a, dense, _ = random_matrix(generator, (40, 40))
    x = numbers(generator, (40, 10))
    expected = wide(dense) @ x
    assert sparse.matmul(a, x, out=x) is x
    assert_close(x, expected, np.float32, 40)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_pythons_operators(dtype):
    generator = np.random.default_rng(9)
    (a, left, _), (b, right, _) = (random_matrix(generator, (2, 6, 6), dtype) for _ in range(2))
    assert_close((-a / 3 + b.T - a).to_dense(), -left / 3 + right.mT - left, dtype)
    divisors = np.float32([2, 4]).reshape(2, 1, 1)
    assert_close((a / divisors).to_dense(), left / divisors, dtype)


def test_complex_matrices_divide_in_their_own_precision():
    a, dense, _ = random_matrix(np.random.default_rng(10), (4, 4), "complex128", 1)
    for divisor in (np.float32(3), np.complex64(3 + 1j), 7j):
        assert_close((a / divisor).to_dense(), dense / divisor, np.complex128)


def test_types_promote_as_in_numpy():
    a = CSRMatrix.from_dense(np.float32([[1, 2]]))
    assert (a @ np.float64([1, 2])).dtype == (a @ [1, 2]).dtype == np.float64
    assert (a @ np.uint8([1, 2])).dtype == (a @ np.float16([1, 2])).dtype == (a * 2.5).dtype == np.float32
    assert (a @ np.complex64([1, 2j])).tolist() == [1 + 4j]
    assert sparse.add(a, a * np.float64(1)).dtype == np.float64


def test_missing_entries_make_no_nan():
    a = CSRMatrix.from_dense(np.float32([[0, 2], [0, 0]]))
    checked = il.jit(lambda a, x: a @ x, check_numerics=True)
    assert checked(a, np.float32([np.inf, 3])).tolist() == [6, 0]
    assert checked(a, np.float32([[np.nan] * 9, [3] * 9])).tolist() == [[6] * 9, [0] * 9]


@pytest.mark.parametrize("width", [(), (20,)])
def test_checked_products_name_the_culprit(width):
    generator = np.random.default_rng(7)
    a, dense, _ = random_matrix(generator, (2, 30, 25), density=0.5)
    x = numbers(generator, (25, *width))
    layer = il.jit(lambda a, x: il.tanh(a @ x), check_numerics=True)
    np.testing.assert_array_equal(layer(a, x), il.jit(lambda a, x: il.tanh(a @ x))(a, x))

    def blamed(a, x):
        with pytest.raises(il.NumericsError) as caught:
            layer(a, x)
        return caught.value.operator, caught.value.origin, caught.value.index

    spoilt = x.copy()
    spoilt[(17, 13)[: x.ndim]] = np.nan
    assert blamed(a, spoilt) == ("input", "x", (17, 13)[: x.ndim])
    dense[1, 21, 4] = np.inf
    position = np.count_nonzero(dense.ravel()[: np.ravel_multi_index((1, 21, 4), dense.shape)])
    assert blamed(CSRMatrix.from_dense(dense), x) == ("input", "a.values", (position,))
    dense[1, 21, 4], x[4] = 3e38, 2
    operator, _, index = blamed(CSRMatrix.from_dense(dense), x)
    assert (operator, index) == ("sparse.matmul", (1, 21, 0)[: 1 + x.ndim])


def test_checked_attention_names_the_culprit():
    generator = np.random.default_rng(8)
    pattern, _, _ = random_matrix(generator, (10, 10), density=1)
    weights = il.jit(lambda p, q, k: sparse.softmax(sparse.sampled_matmul(p, q, k)), check_numerics=True)
    q, k = numbers(generator, (2, 10, 12)), numbers(generator, (12, 10))
    assert np.isfinite(weights(pattern, q, k).to_dense()).all()
    q[1, 3, 11], k[11] = 1e30, np.where(np.arange(10) == 6, -1e30, 0)
    with pytest.raises(il.NumericsError, match=r"sparse.sampled_matmul .* -Inf at index \(1, 36\)"):
        weights(pattern, q, k)
    k[2, 5] = np.nan
    with pytest.raises(il.NumericsError, match=r"input 'k' holds NaN at index \(2, 5\)"):
        weights(pattern, q, k)


def test_checked_softmax():
    masked, broken = (CSRMatrix.from_dense(np.float32([[1, 0], [last, -np.inf]])) for last in (2, -np.inf))
    with pytest.raises(il.NumericsError, match=r"'a.values' holds -Inf at index \(2,\)"):
        il.jit(lambda a: sparse.softmax(a), check_numerics=True)(masked)
    tolerant = il.jit(lambda a: sparse.softmax(a), check_numerics="nan")
    assert tolerant(masked).to_dense().tolist() == [[1, 0], [1, 0]]
    with pytest.raises(il.NumericsError, match=r"sparse.softmax .* NaN at index \(1,\)"):
        tolerant(broken)


EYE = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda a: a @ np.ones(4), il.ShapeError, r"inner sizes of shapes \(3, 3\) and \(4,\)"),
        (lambda a: a @ np.ones((2, 2, 3, 1)), il.ShapeError, "at most one batch axis"),
        (lambda a: a @ 2.0, il.ShapeError, "scalar"),
        (lambda a: a @ "text", il.DTypeError, "not supported"),
        (lambda a: a @ a.to_scipy(), il.DTypeError, "must be dense"),
        (lambda a: il.relu(a), il.InlocoError, "to_dense"),
        (lambda a: il.jit(lambda a: a.nnz)(a), il.UnsupportedError, "outside jit"),
        (lambda a: il.jit(lambda a: a * 2)(a.to_scipy()), il.DTypeError, "from_scipy"),
        (lambda a: a * a, il.DTypeError, "must be dense"),
        (lambda a: a * EYE, il.ShapeError, r"\(batch, 1, 1\), not \(3, 3\)"),
        (lambda a: sparse.softmax(EYE), il.DTypeError, "must be a CSRMatrix"),
        (lambda a: sparse.softmax(a * 1j), il.DTypeError, "not one of complex64"),
        (lambda a: sparse.sampled_matmul(a, EYE, EYE[:, :2]), il.ShapeError, "does not fit"),
        (lambda a: sparse.matmul(a, a, out=EYE.copy()), il.ArgumentError, "no out="),
        (lambda a: il.jit(lambda a: a * 2)(a, out=EYE[0].copy()), il.ArgumentError, "no out="),
        (lambda a: il.jit(lambda a: a @ a)(a), il.UnsupportedError, "outside jit"),
        (lambda a: il.jit(lambda a: sparse.add(a, a))(a), il.UnsupportedError, "outside jit"),
        (lambda a: il.jit(lambda a, x: a @ x).compile(a, EYE), il.ArgumentError, "capture it"),
    ],
)
def test_refusals(action, error, text):
    with pytest.raises(error, match=text):
        action(CSRMatrix.from_dense(EYE))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_vector_meets_rows_of_every_length_in_any_order(target, dtype):
    generator = np.random.default_rng(0)
    lengths = generator.choice([0, 1, 31, 33, 300, 511, 512, 513, 527, 528, 1500, 4095, 4096, 4700], 200)
    mask = generator.permuted(np.arange(5000) < lengths[:, None], axis=1)
    dense = np.where(mask, numbers(generator, mask.shape, dtype), 0)
    a, x = CSRMatrix.from_dense(dense, np.argwhere(mask)), numbers(generator, 5000, dtype)
    alone, shared = (il.jit(lambda a, x: a @ x, threads=threads) for threads in (1, 5))
    assert_close(alone(a, x), wide(dense) @ x, dtype, 100)
    np.testing.assert_array_equal(alone(a, x), shared(a, x))
    x[17] = np.nan
    np.testing.assert_array_equal(np.isnan(alone(a, x)), mask[:, 17])
