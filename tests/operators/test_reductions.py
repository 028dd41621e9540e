"""Reductions, softmax, norms and matrix products against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import inloco as il
from tests.helpers.edge_values import (
    FLOATS,
    TYPES,
    assert_same,
    check_expressions,
    edge_values,
    is_float,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = ["sum", "max", "min", "any", "all", "argmax", "argmin"]


def numpy_reduction(name, x, *arguments, **keywords):
    """Floats are reduced in float64, where NumPy would round each step to their type."""
    result = getattr(np, name)(x.astype("float64") if is_float(x.dtype) else x, *arguments, **keywords)
    return result.astype(x.dtype) if is_float(x.dtype) and is_float(result.dtype) else result


def normal(shape, dtype="float32"):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep
def test_every_type(dtype):
    x = sample((5, 67), dtype)
    cases = [(name, 1) for name in [*EXACT, "mean"]] + [("sum", 0), ("prod", 0), ("max", 0)]
    results = il.jit(lambda x: [getattr(il, name)(x, axis) for name, axis in cases])(x)
    for (name, axis), result in zip(cases, results, strict=True):
        assert_same(result, numpy_reduction(name, x, axis), (name, axis), zero_signs=False)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float32"])
@pytest.mark.sweep
def test_edge_values_in_any_lane(dtype, target):
    values = edge_values(dtype)
    x = np.ones((values.size, 37), dtype)
    x[np.arange(values.size), np.arange(values.size) * 7 % 37] = values
    results = il.jit(lambda x: [getattr(il, name)(x, 1) for name in ["prod", *EXACT[1:]]])(x)
    for name, result in zip(["prod", *EXACT[1:]], results, strict=True):
        assert_same(result, numpy_reduction(name, x, 1), name)


def test_axes_and_keepdims():
    axes = [None, 0, 1, -1, (0, 2), (2, 1), ()]
    lines = [f"x.sum({axis}, keepdims={keep})" for axis in axes for keep in (False, True)]
    lines += [f"x.{name}({axis})" for name in ("min", "argmax") for axis in (None, 0, 1)]
    lines += ["x.argmin(keepdims=True)", "x.sum(dtype='int8')", "x.T[::2].max(1)", "(x > 0).sum(0, bool)"]
    check_expressions(lines, x=sample((3, 5, 19)))


def test_empty_axes():
    names = ["sum", "prod", "any", "all", "mean", "var"]
    lines = [f"x.{name}({axis})" for name in names for axis in (None, 0, 1)]
    check_expressions([*lines, "x.max(0)", "x.argmin(0)"], x=np.zeros((3, 0), "float32"))
    assert il.softmax(np.zeros((3, 0))).shape == il.hardmax(np.zeros((3, 0))).shape == (3, 0)
    assert il.logsumexp(np.zeros((1, 0)), 1).tolist() == [-np.inf]


@pytest.mark.parametrize("shape", [(100_003,), (3, 40_001), (40_001, 3), (70, 1001)], ids=str)
@pytest.mark.sweep
def test_reductions_long_enough_for_pieces(shape):
    x = sample(shape)
    x.flat[-2] = 7
    check_expressions(["x.sum()", "x.sum(0)", "x.max(-1)", "x.argmax()", "(x < 7).all()"], x=x)


@pytest.mark.cpu_only
def test_a_few_long_rows_are_each_summed_as_one_alone():
    """Lanes across the rows would give other bits, and be thirty times slower."""
    x = np.random.default_rng(0).standard_normal((3, 100_000)).astype("f4")
    # The sums of the pieces may be added in any order.
    x[:, 8000:] = 0
    total = il.jit(lambda x: x.sum(-1))
    np.testing.assert_array_equal(total(x), [total(row) for row in x])
    np.testing.assert_allclose(total(x), x.sum(-1, float), atol=1e-3)


def test_a_long_sum_is_accurate_on_any_number_of_threads(target):
    x = np.random.default_rng(0).random(1 << 22, "float32")
    total = il.jit(lambda x: x.sum(), threads=1)(x)
    assert_same(total, x.sum(dtype="float64").astype("float32"), ulps=4)
    assert_same(il.jit(lambda x: x.sum(), threads=2)(x), total)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 300_001), 1), ((3, 30_000), 1), ((300_001, 3), 0), ((9000, 70), 0), ((3000, 3, 9), (0, 2))],
    ids=str,
)
def test_the_error_of_a_sum_does_not_grow_along_any_axis(shape, axis, target):
    # Equal terms round the same way again and again. NumPy's pairwise sum stays within 2 ULP of these.
    for x in (np.full(shape, 0.1, "float32"), np.full(shape, 20.3, "float32", order="F")):
        assert_same(il.sum(x, axis), numpy_reduction("sum", x, axis), ulps=3)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_keep_infinities_and_nan(axis):
    x = np.ones((40, 2000), "float32")
    x[0, 5], x[1, 1500], x[2, 9], x[3, ::999], x[4] = np.inf, -np.inf, np.nan, (np.inf, 1, -np.inf), 3e38
    x = x if axis else x.T.copy()
    assert_same(il.sum(x, axis), x.sum(axis))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_sum_with_the_largest_number_stays_finite(dtype):
    x, largest = np.zeros((40, 40), dtype), np.finfo(dtype).max
    x[0], x[16] = -1.5 * (largest - np.nextafter(largest, 0)), largest
    assert_same(il.sum(x, 0), x.sum(0))


@pytest.mark.parametrize(("rows", "columns"), [(1, 130), (7, 20)])
def test_a_deep_product_is_summed_in_pieces(rows, columns, target):
    a, b = np.full((rows, 40_000), 0.1, "float32"), np.ones((40_000, columns), "float32")
    # One running sum is 6,000 ULP off.
    assert_same(il.matmul(a, b), numpy_product(a, b), ulps=100)


def test_variance_of_values_far_from_zero():
    x = normal((6, 301)) + 100
    cases = [("var", {"axis": 1}), ("std", {"axis": 1, "ddof": 1}), ("var", {"keepdims": True})]
    results = il.jit(lambda x: [getattr(il, name)(x, **keywords) for name, keywords in cases])(x)
    for (name, keywords), result in zip(cases, results, strict=True):
        assert_same(result, numpy_reduction(name, x, **keywords), name, ulps=8)
    assert_same(il.std(np.array([1, 3], "int8")), np.float64(1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sweep
def test_softmax_family(dtype):
    # Eighths make the differences from the maximum exact.
    x = (np.rint(normal((6, 45)) * 16) / 8).astype(dtype)
    x[0] += 1000
    x[1, ::2], x[2, 40] = -np.inf, np.nan
    wide = x.astype("float64")
    expected = [
        special.softmax(wide, -1),
        special.softmax(wide[3:], 0),
        special.softmax(wide[3:]),
        special.log_softmax(wide, -1),
        special.logsumexp(wide, 1),
        np.arange(45) == wide.argmax(1)[:, None],
    ]
    results = il.jit(
        lambda x: [
            *(il.softmax(x), il.softmax(x[3:], 0), il.softmax(x[3:], (0, 1))),
            *(il.log_softmax(x), il.logsumexp(x, 1), il.hardmax(x)),
        ]
    )(x)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_same(result, wanted.astype(dtype), number, ulps=1 if dtype.itemsize == 2 else 8)


def test_logsumexp_of_infinities():
    assert il.logsumexp(np.array([[-np.inf, -np.inf], [np.inf, 1]]), 1).tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.sweep
def test_norms(dtype, target):
    x, scale, bias = normal((2, 3, 45), dtype) * 200, normal(45, dtype), sample(45, dtype)
    wide = x.astype("float64")

    expected = [
        standardised(x, -1, 1e-5) * scale + bias,
        standardised(x.reshape(2, -1), 1, 1000).reshape(x.shape),
        wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5) * scale,
    ]
    results = il.jit(
        lambda x, scale, bias: [
            il.layer_norm(x, scale, bias),
            il.layer_norm(x, axis=1, epsilon=1000),
            il.rms_norm(x, scale),
        ]
    )(x, scale, bias)
    for result, wanted in zip(results, expected, strict=True):
        # Subtracting the mean and adding the bias cancel, and leave the rounding of terms up to 8.
        assert_same(result, wanted.astype(dtype), ulps=1, slack=16 * 2.0**-23)


def standardised(x, axis, epsilon):
    wide = x.astype("float64")
    wide -= np.take(wide, [0], axis)
    return (wide - wide.mean(axis, keepdims=True)) / np.sqrt(wide.var(axis, keepdims=True) + epsilon)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [3, 768, 1000, 40_003])
@pytest.mark.sweep
def test_norms_of_equal_values_are_zero(dtype, length):
    values = [0.1, 1.1, 20.3, -100.1, 3001, 1e-30, ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).min]
    x = np.array(values, dtype)[:, None, None].repeat(length, 2)
    norms = il.jit(lambda x: (il.layer_norm(x, epsilon=1e-12), il.group_norm(x, 1)), check_numerics=True)
    for result in norms(x):
        assert_same(result, np.zeros_like(x), zero_signs=False)


@pytest.mark.parametrize(
    ("dtype", "centre"), [("float32", 3e3), ("float32", -3e6), ("float16", 1e3), ("float64", 1e15)]
)
@pytest.mark.parametrize("length", [2, 768, 40_003])
@pytest.mark.sweep
def test_norms_of_values_far_from_zero(dtype, centre, length):
    x = (normal((2, 3, length), "float64") + centre).astype(dtype)
    for result in il.jit(lambda x: (il.layer_norm(x, axis=2), il.instance_norm(x), il.group_norm(x, 3)))(x):
        assert_same(result, standardised(x, 2, 1e-5).astype(dtype), ulps=4, slack=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1e37), ("float64", 1e306)])
@pytest.mark.parametrize(("length", "order"), [(3, "C"), (768, "C"), (100, "F"), (40_003, "C")])
@pytest.mark.sweep
def test_norms_of_rows_that_need_different_passes(dtype, largest, length, order):
    huge = np.finfo(dtype).max ** 0.5
    spreads, centres = [1, 1e-3, huge / 4, huge * 4, largest], [0, 0.9, 1.1, -30, 1e4]
    rows = [(each, centre) for each in spreads for centre in centres if abs(centre) < 2 or each < largest]
    spread, centre = np.array(rows, "float64").T[..., None]
    x = ((normal((len(rows), length), "float64") + centre) * spread).astype(dtype, order)
    # A power of two brings each row into range exactly.
    unit = 2.0 ** -np.frexp(spread)[1]
    scaled, epsilon = x * unit, 1e-5 * unit * unit
    expected = (
        standardised(scaled, 1, epsilon),
        scaled / np.sqrt((scaled**2).mean(1, keepdims=True) + epsilon),
    )
    plain, checked = (
        il.jit(lambda x: (il.layer_norm(x), il.rms_norm(x)), check_numerics=each)(x) for each in (False, True)
    )
    for result, twin, wanted in zip(plain, checked, expected, strict=True):
        assert_same(result, wanted.astype(dtype), ulps=6, slack=3 * np.finfo(dtype).eps)
        assert_same(twin, result)


@pytest.mark.parametrize("length", [768, 40_003])
def test_norms_of_nearly_equal_values(length):
    x = np.float32([0.1, 20.3, -3e6, 1e15, 1e30])[:, None].repeat(length, 1)
    x[:, 7] = np.nextafter(x[:, 7], 0)
    # The odd one comes out as the root of the length, and sets the scale of the errors.
    slack = 2.0**-22 * length**0.5
    assert_same(il.layer_norm(x, epsilon=1e-30), np.float32(standardised(x, 1, 1e-30)), ulps=4, slack=slack)


def test_batch_norm_of_values_far_from_zero():
    mean, variance, bias = np.float32([[3000.1, -1e6], [1e-4, 0], [0.1, 0.2]])
    x = mean + normal((9, 2)) * np.sqrt(variance)
    expected = (x.astype("float64") - mean) / np.sqrt(variance.astype("float64") + 1e-5) + bias
    assert_same(
        il.batch_norm(x, np.ones(2, "float32"), bias, mean, variance), np.float32(expected), slack=1e-6
    )


def numpy_product(a, b):
    return (a.astype("float64") @ b.astype("float64")).astype(a.dtype) if is_float(a.dtype) else a @ b


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep
def test_matmul_of_every_type(dtype, target):
    a, b = sample((13, 21), dtype), sample((21, 70), dtype, 1)
    if dtype.kind in "iu":
        a[0] = np.iinfo(dtype).max
    for result in il.jit(lambda a, right: (a @ right, il.matmul(a, b)))(a, b):
        assert_same(result, numpy_product(a, b), zero_signs=False)


def test_matmul_around_the_tile_edges(target):
    product = il.jit(lambda a, b: a @ b)
    for rows in (1, 2, 5, 6, 7, 12, 13, 97):
        for columns in (5, 15, 16, 17, 63, 64, 65, 129):
            for depth in (7, 401):
                a, b = sample((rows, depth)), sample((depth, columns), seed=1)
                assert_same(product(a, b), numpy_product(a, b), (rows, depth, columns), zero_signs=False)


@pytest.mark.parametrize(("depth", "columns"), [(1, 9), (2, 2), (9, 1), (33, 65), (1100, 130)])
def test_matmul_by_a_constant(depth, columns):
    b = sample((depth, columns), seed=1)
    product = il.jit(lambda a: a @ b)
    for rows in (1, 6, 7, 50):
        a = sample((rows, depth))
        assert_same(product(a), numpy_product(a, b), rows, zero_signs=False)


def test_matmul_of_batches_and_vectors():
    check_expressions(
        """
        a @ b
        a[0, 0] @ b
        a @ b[0]
        a @ b[0, :, 0]
        a[0, 0, 0] @ b
        a[0, 0, 0] @ b[0, :, 0]
        b.mT @ a.mT
        a[..., ::-2] @ b[:, ::2]
        a[..., :0] @ b[:, :0]
        a[:0] @ b
        a.astype("int8") @ b
        a @ np.arange(3 * 9 * 20, dtype="float32").reshape(3, 9, 20)
        np.arange(18, dtype="float32").reshape(2, 9) @ b
        np.dot(a, b[0])
        np.dot(a[0, 0, 0], b)
        np.dot(a, b[0, 0, 0])
        """,
        a=sample((2, 1, 7, 9)),
        b=sample((3, 9, 18), seed=1),
    )


def test_matmul_keeps_nan_in_its_own_row_and_column(target):
    a, b = np.ones((7, 9), "float32"), np.ones((9, 17), "float32")
    a[6, 8], b[8, 16] = np.inf, np.nan
    assert_same(il.matmul(a, b), (a[:, :, None] * b).sum(1))
