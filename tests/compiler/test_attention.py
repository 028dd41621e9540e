"""Attention, as the compiler recognises it, against NumPy in float64."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.buffers import fenced


def expected(scores, values):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ values


def wide(*arrays):
    return [each.astype(np.float64) for each in arrays]


def attend(q, k, v, mask):
    return il.softmax(q @ k.mT * 0.25 + mask) @ v


def operands(generator, queries, keys, depth, width, dtype="float32", batch=(2, 3)):
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [generator.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(one_in=8)
def test_random_shapes_and_masks(seed, target):
    generator = np.random.default_rng(seed)
    queries, keys = generator.choice([2, 7, 16, 33, 140, 300], 2)
    depth, width = generator.choice([3, 8, 20, 32, 64, 70], 2)
    dtype = generator.choice(["float32", "float32", "float64"])
    q, k, v = operands(generator, queries, keys, depth, width, dtype)
    k, v = (k[:, :1], v[:, :1]) if seed % 3 == 0 else (np.asfortranarray(k), v[..., ::-1])
    shape = [(keys,), (2, 1, 1, keys), (queries, keys)][seed % 3]
    # The first keys are hidden, so whole blocks of them may come before any finite score.
    mask = np.where(generator.random(shape) < np.linspace(2, 0, keys), -np.inf, 0).astype(dtype)
    function = il.jit(attend)
    program = function.compile(q, k, v, mask) if seed % 2 else function
    left, right = wide(q, k)
    result = expected(left @ right.mT * 0.25 + mask, v)
    np.testing.assert_allclose(program(q, k, v, mask), result, rtol=0, atol=100 * np.finfo(dtype).eps)
    assert seed % 2 == 0 or program.kernel_count == 1 or queries <= 16 < keys / 8


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep
def test_a_few_queries_share_the_kernel_of_many(seed, target):
    generator = np.random.default_rng(seed)
    depth, width = generator.choice([5, 16, 20, 64, 70, 256], 2)
    dtype, tolerance = [("float32", 1e-5), ("float64", 1e-13), ("float16", 5e-3)][seed % 3]
    function = il.jit(lambda q, k, v, mask: attend(q, k, v, mask[:, None, None]))
    before = il.stats()["plans"]
    for queries, keys in [(1, 5), (9, 40), (1, 64), (2, 130), (8, 21), (1, 2100)]:
        q, k, v = operands(generator, queries, keys, depth, width, dtype)
        q, k = fenced(q / 4), fenced(k.mT.copy()).mT if seed % 2 else fenced(k)
        v = fenced(v.mT.copy()).mT if seed // 2 else fenced(v)
        mask = np.where(generator.random((2, keys)) < 0.5, -np.inf, 0).astype(dtype)
        mask[0, ..., :2048], mask[..., -1] = -np.inf, 0
        left, right = wide(q, k)
        result = expected(left @ right.mT * 0.25 + mask[:, None, None], v)
        np.testing.assert_allclose(function(q, k, v, mask), result, rtol=0, atol=tolerance)
    assert il.stats()["plans"] == before + 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("size", [2, 4])
def test_as_many_keys_as_queries_give_the_same_bits_with_fixed_sizes(size):
    arrays = *operands(np.random.default_rng(size), size, size, 16, 16), np.zeros(size, np.float32)
    function = il.jit(attend)
    np.testing.assert_array_equal(function.compile(*arrays)(*arrays), function(*arrays))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (3, 3)])
def test_a_few_queries_or_single_ones_that_share_keys_are_the_rows_of_a_matmul(queries, heads):
    q, k, v = operands(np.random.default_rng(2), queries, 150, 8, 8)
    k, v = k[:, :heads].copy(), v[:, :heads].copy()
    program = il.jit(lambda q, k, v: attend(q, k, v, 0)).compile(q, k, v)
    np.testing.assert_allclose(program(q, k, v), expected(q.astype(float) @ k.mT * 0.25, v), atol=1e-5)
    assert program.kernel_count > 1


@pytest.mark.parametrize("drops_nan", [False, True])
def test_a_fixed_single_query_without_a_finite_peak(drops_nan):
    q, k, v = operands(np.random.default_rng(1), 1, 150, 8, 8, batch=(5,))
    v[4] = np.float32(3e38)
    mask = np.zeros((5, 1, 150), np.float32)
    mask[1], mask[2, 0, 140], mask[3, 0, 2] = -np.inf, np.inf, np.nan

    def function(q, k, v, mask):
        weights = il.softmax(q @ k.mT + mask)
        return (il.where(il.isnan(weights), 0, weights) if drops_nan else weights) @ v

    result = expected(q.astype(float) @ k.mT + mask, v)
    np.testing.assert_allclose(
        il.jit(function).compile(q, k, v, mask)(q, k, v, mask),
        np.nan_to_num(result) if drops_nan else result,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3e38), ("float32", 1e-33), ("float64", 1e308)])
@pytest.mark.parametrize("keys", [2, 64, 1000])
@pytest.mark.sweep
def test_values_at_the_ends_of_their_range(dtype, size, keys):
    generator = np.random.default_rng(0)
    q, k, v = operands(generator, 20, keys, 8, 16, dtype, batch=())
    v = (generator.uniform(0.5, 1, v.shape) * size).astype(dtype)
    left, right = wide(q, k)
    result = il.jit(attend, check_numerics=True)(q, k, v, np.zeros(keys, dtype))
    np.testing.assert_allclose(result, expected(left @ right.T * 0.25, v), rtol=20 * np.finfo(dtype).eps)


def test_scores_are_never_stored_and_a_new_length_compiles_nothing():
    generator = np.random.default_rng(0)
    description = il.TensorDesc((4, "length", 32), "float32")

    def causal(q, k, v, position):
        scores = il.where(position[:, None] >= position, il.tanh(q @ k.mT) * 5, -np.inf)
        return il.relu(il.softmax(scores) @ v)

    program = il.jit(causal).compile(*[description] * 3, il.TensorDesc(("length",), "int32"))
    before = il.stats()["kernels_compiled"]
    for length in (5, 64, 700):
        q, k, v = operands(generator, length, length, 32, 32, batch=(4,))
        out = np.empty_like(q)
        binding = program.bind(q, k, v, np.arange(length, dtype=np.int32), out=out)
        binding.dispatch()
        scores = np.where(np.tri(length, dtype=bool), np.tanh(q.astype(float) @ k.mT) * 5, -np.inf)
        np.testing.assert_allclose(out, np.maximum(expected(scores, v), 0), atol=2e-5)
        assert binding.scratch_bytes == 0
    assert il.stats()["kernels_compiled"] == before


@pytest.mark.parametrize("drops_nan", [False, True])
def test_rows_without_a_finite_peak(drops_nan):
    q, k, v = operands(np.random.default_rng(1), 20, 150, 8, 8, batch=())
    mask = np.zeros((20, 150), np.float32)
    mask[3], mask[5, 140], mask[17, 2] = -np.inf, np.inf, np.nan

    def function(q, k, v, mask):
        weights = il.softmax(q @ k.T + mask)
        return (il.where(il.isnan(weights), 0, weights) if drops_nan else weights) @ v

    program = il.jit(function).compile(q, k, v, mask)
    result = expected(q.astype(float) @ k.T + mask, v)
    np.testing.assert_allclose(
        program(q, k, v, mask), np.nan_to_num(result) if drops_nan else result, atol=1e-5
    )
    assert program.kernel_count == 1


def test_weights_that_are_read_elsewhere_are_stored():
    q, k, v = operands(np.random.default_rng(2), 9, 11, 8, 8)

    def function(q, k, v):
        scores = q @ k.mT
        weights = il.softmax(scores)
        return weights @ v, weights.sum(-1), il.softmax(scores * 2) @ v, scores

    first, sums, second, scores = il.jit(function)(q, k, v)
    np.testing.assert_allclose(first, expected(scores.astype(float), v), atol=1e-5)
    np.testing.assert_allclose(second, expected(scores.astype(float) * 2, v), atol=1e-5)
    np.testing.assert_allclose(sums, 1, rtol=1e-5)


def test_constant_keys_half_floats_and_in_place():
    q, k, v = operands(np.random.default_rng(3), 40, 40, 16, 16)
    result = expected(q.astype(float) @ k.mT * 0.25, v)
    np.testing.assert_allclose(il.jit(lambda q: attend(q, k, v, 0))(q), result, atol=1e-5)
    halves = [each.astype(np.float16) for each in (q, k, v)]
    np.testing.assert_allclose(il.jit(attend)(*halves, 0), result, atol=5e-3)
    for number in range(3):
        arrays = [each.copy() for each in (q, k, v)]
        il.jit(attend)(*arrays, 0, out=arrays[number])
        np.testing.assert_allclose(arrays[number], result, atol=1e-5)


@pytest.mark.parametrize(("product", "softmax"), [("float32", "float64"), ("float64", "float32")])
def test_a_product_of_another_type_than_the_softmax(product, softmax):
    q, k, v = operands(np.random.default_rng(5), 37, 41, 16, 9, product)
    function = il.jit(lambda q, k, v: il.softmax(il.cast(q @ k.mT, softmax) / 4) @ v)
    result = expected(q.astype(float) @ k.mT / 4, v)
    np.testing.assert_allclose(function(q, k, v.astype(softmax)), result, atol=1e-5)


def test_a_product_that_is_gathered_or_read_along_its_diagonal_is_stored():
    q, k, v = operands(np.random.default_rng(6), 9, 11, 8, 5, batch=(9,))
    picks, scores = np.arange(9)[::-1] // 2, q.astype(float) @ k.mT
    gathered = il.jit(lambda q, k, v, picks: il.softmax(q @ k.mT + (-q @ k.mT)[picks]) @ v)
    np.testing.assert_allclose(gathered(q, k, v, picks), expected(scores - scores[picks], v), atol=1e-5)
    diagonal = il.jit(lambda q, k, v: il.softmax(il.einsum("iij->ij", q @ k.mT)) @ v[0])
    np.testing.assert_allclose(diagonal(q, k, v), expected(np.einsum("iij->ij", scores), v[0]), atol=1e-5)


@pytest.mark.parametrize(("queries", "row"), [(20, 17), (1, 0)])
def test_checked_runs_name_each_step(queries, row):
    q, k, v = operands(np.random.default_rng(4), queries, 150, 8, 8)
    mask = np.where(np.arange(150) < 140, 0, -np.inf).astype(np.float32)
    hidden = np.where(np.arange(queries)[:, None] == row, -np.inf, mask)

    def blamed(mask, *arrays):
        with pytest.raises(il.NumericsError) as caught:
            il.jit(lambda q, k, v: attend(q, k, v, mask), check_numerics=True)(*arrays)
        return caught.value.operator, caught.value.index

    def with_value(array, index, value):
        array = array.copy()
        array[index] = value
        return array

    checked = il.jit(lambda q, k, v: attend(q, k, v, mask), check_numerics=True)
    np.testing.assert_array_equal(checked(q, k, v), il.jit(lambda q, k, v: attend(q, k, v, mask))(q, k, v))
    index = (1, 2, row, 5)
    for number in range(3):
        arrays = [
            with_value(each, index, np.nan) if place == number else each
            for place, each in enumerate((q, k, v))
        ]
        assert blamed(mask, *arrays) == ("input", index)
    assert blamed(mask, with_value(q, index, 1e30), with_value(k, (1, 2, 135, 5), 1e30), v) == (
        "matmul",
        (1, 2, row, 135),
    )
    assert blamed(hidden, q, k, v) == ("softmax", (0, 0, row, 0))


def test_blocks_that_a_mask_hides_still_pass_on_what_outweighs_it():
    q, k, v = operands(np.random.default_rng(7), 300, 300, 8, 8, batch=(4,))
    mask = np.where(np.tri(300), 0, -1e4).astype(np.float32)
    mask[20, 250] = 0
    k[1, 290], k[2, 290, 3], v[3, 290, 5] = 1e6, np.nan, np.inf
    left, right = wide(q, k)
    np.testing.assert_allclose(
        il.jit(attend)(q, k, v, mask)[:3], expected(left @ right.mT * 0.25 + mask, v)[:3], atol=1e-5
    )
    assert np.isnan(il.jit(attend)(q, k, v, mask)[3, :290, 5]).all()


@pytest.mark.cpu_only
def test_heads_that_share_keys_decode_together():
    # More than go together, in groups that fill no whole tiles.
    heads = 21
    q, k, v = operands(np.random.default_rng(heads), 1, 2300, 20, 44, batch=(2, heads))
    k, v = fenced(k[:, :1]), fenced(v[:, :1])

    def function(q, k, v):
        return attend(q, *(il.broadcast_to(each, (2, heads, *each.shape[2:])) for each in (k, v)), 0)

    results = [il.jit(function, threads=each).compile(q, k, v)(q, k, v) for each in (1, 3)]
    np.testing.assert_allclose(results[0], expected(q.astype(float) @ k.mT * 0.25, v), atol=1e-6)
    np.testing.assert_array_equal(*results)
