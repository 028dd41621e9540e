"""Scans, sorting, scatters and einsum, against NumPy."""

import random

import numpy as np
import pytest

import inloco as il
from tests.helpers.buffers import scattered
from tests.helpers.edge_values import BFLOAT16, TYPES, assert_same, check_expressions, edge_values, sample

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def noise(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def descending_order(x, axis=-1):
    """A stable sort from the other end, turned round."""
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(backwards, axis)


@pytest.mark.cpu_only
def test_scans_have_the_bits_of_numpys(target):
    layouts = random.Random(0)
    for shape in [(1000,), (3, 37), (70, 2), (2, 5, 300), (1, 9, 1)]:
        x = noise(shape)
        for axis in range(x.ndim):
            assert_same(il.cumsum(scattered(x, layouts), axis), np.cumsum(x, axis), (shape, axis))
    x = noise((7, 33), "float64")
    assert_same(il.cumprod(x, 1), np.cumprod(x, 1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float64"])
@pytest.mark.sweep
def test_scans_follow_numpys_types(dtype):
    check_expressions(
        """
        np.cumsum(x)
        np.cumsum(x, 0, x.dtype)
        np.cumprod(x[:, ::-1], -1) * 2
        np.cumsum(np.cumsum(np.pad(x, 1), 0), 1)
        np.cumsum(x[:0], 1)
        np.cumsum(x[0, 0])
        """,
        x=sample((5, 19), dtype),
    )


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_scans_wrap_as_numpys(dtype, target):
    x = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 203), dtype) | 1
    totals = il.jit(lambda x: (il.cumsum(x, 1, dtype), il.cumprod(x, 1, dtype)))(x)
    assert_same(totals[0], np.cumsum(x, 1, dtype))
    assert_same(totals[1], np.cumprod(x, 1, dtype))


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_short_floats_accumulate_in_float32(dtype):
    assert_same(il.cumsum(np.ones(5000, dtype)), np.arange(1, 5001).astype(dtype))


def test_a_scan_runs_in_place_in_one_kernel():
    x = np.round(noise((9, 50)) * 100)
    expected = np.cumsum(x * 2, 1) + 1
    program = il.jit(lambda x: il.cumsum(x * 2, 1) + 1).compile(x)
    binding = program.bind(x, out=x)
    binding.dispatch()
    assert (program.kernel_count, binding.scratch_bytes) == (1, 0)
    assert_same(x, expected)


def test_a_size_that_later_turns_out_to_be_one():
    def function(x, y):
        return il.cumsum(x, 0), il.sort(x, 0), il.scatter_nd(x, np.array([[0]]), x, "add"), x + y

    x = noise((1, 1))
    results = il.jit(function).compile(il.TensorDesc(("a", "b"), "float32"), noise((3, 4)))
    for result, expected in zip(results(x, noise((3, 4))), (x, x, x + x), strict=False):
        assert_same(result, expected)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep
def test_sorting_edge_values(dtype):
    x = np.random.default_rng(1).choice(edge_values(dtype), 150)
    wide = x.astype("float32") if dtype == BFLOAT16 else x
    order, values, (top, positions) = il.argsort(x), il.sort(x), il.top_k(x, 40)
    assert_same(order, np.argsort(wide, kind="stable"))
    assert_same(values, x[order])
    assert_same(positions, descending_order(wide)[:40])
    assert_same(top, x[positions])


def test_sorting_along_any_axis(target):
    layouts = random.Random(1)
    for shape in [(1,), (2,), (3001,), (5, 64), (65, 3, 2), (0, 4)]:
        x = np.round(noise(shape) * 20)
        for axis in range(x.ndim):
            assert_same(il.argsort(scattered(x, layouts), axis), np.argsort(x, axis, kind="stable"))
    x = noise((4, 9), "float64")
    assert_same(il.sort(x, None, descending=True), np.sort(x, None)[::-1])


@pytest.mark.parametrize("k", [0, 1, 5, 100, 4000, 5000])
@pytest.mark.sweep
def test_top_k_of_rows_in_any_order(k):
    rising = np.arange(5000, dtype="float32")
    x = np.stack([rising, -rising, rising * 0, rising % 7, noise(5000)])
    assert_same(il.top_k(x, k)[1], descending_order(x)[:, :k])
    assert_same(il.top_k(x.T, k, 0, largest=False)[1], np.argsort(x.T, 0, kind="stable")[:k])


@pytest.mark.parametrize("reduction", UFUNCS)
@pytest.mark.sweep
def test_scatters_join_in_order(reduction, target):
    generator, x = np.random.default_rng(2), noise((6, 300))
    rows, updates = generator.integers(-6, 6, (40, 1)), noise((40, 300), seed=1)
    expected = x.copy()
    UFUNCS[reduction].at(expected, rows[:, 0], updates)
    assert_same(il.scatter_nd(x, rows, updates, reduction), expected)
    for axis, shape in [(0, (40, 21)), (1, (5, 900))]:
        indices, updates = generator.integers(-6, 6, shape), noise(shape, seed=3)
        places, expected = list(np.indices(shape)), x.copy()
        places[axis] = indices
        UFUNCS[reduction].at(expected, tuple(places), updates)
        assert_same(il.scatter_elements(x, indices, updates, axis, reduction), expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
def test_scatters_of_other_types(dtype):
    x, tuples, updates = sample((3, 4), dtype), sample((20, 2), "uint8") % 3, sample(20, dtype, 1)
    added, replaced = x.copy(), x.copy()
    np.add.at(added, tuple(tuples.T), updates)
    replaced[tuple(tuples.T)] = updates
    assert_same(il.scatter_nd(x, tuples, updates, "add"), added)
    assert_same(il.scatter_nd(x, tuples, updates), replaced)
    assert_same(il.gather_nd(x, tuples), sample((3, 4), dtype)[tuple(tuples.T)])


def test_an_integer_mean_does_not_overflow():
    values = [2**63 - 1, 2**63 - 2, 2**63 - 9]
    result = il.scatter_elements(np.array([values[0], -7]), [0, 0, 1], [*values[1:], 2], reduction="mean")
    assert result.tolist() == [sum(values) // 3, -3]


def test_a_scatter_may_write_over_its_operands():
    x, indices = noise(50), np.arange(50)[::-1]
    expected = x + x[::-1]
    assert_same(il.scatter_elements(x, indices, x, reduction="add", out=x), expected)


@pytest.mark.parametrize("reduction", ["none", "add", "mean"])
@pytest.mark.parametrize("index", [4, -5, 2**62])
def test_scatters_check_their_indices(reduction, index):
    with pytest.raises(il.BoundsError, match=f"scatter_nd.*index {index} is out of range"):
        il.scatter_nd(noise((4, 9)), [[0], [index]], noise((2, 9)), reduction)


EQUATIONS = [
    ("ij,jk", "34 45"),
    ("bhqd,bhkd->bhqk", "2345 2365"),
    ("ii", "44"),
    ("iij->ji", "334"),
    ("...ij,...jk->...ik", "2134 545"),
    ("i...,i->...", "342 3"),
    ("Ba,aA", "23 34"),
    ("i,j->ij", "3 4"),
    ("ij,ij->", "31 34"),
    ("ij,k->i", "23 4"),
    ("ab,cd,bc->da", "23 45 34"),
    ("ij,ij,ij->j", "23 23 23"),
    ("ij,jk->ik", "30 04"),
    ("ij,jk->ik", "31 04"),
]


@pytest.mark.parametrize(("equation", "shapes"), EQUATIONS)
@pytest.mark.sweep
def test_einsum(equation, shapes):
    operands = [sample(tuple(map(int, each)), seed=seed) for seed, each in enumerate(shapes.split())]
    assert_same(il.einsum(equation, *operands), np.einsum(equation, *operands), zero_signs=False)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
@pytest.mark.sweep
def test_numpys_functions_trace(dtype):
    check_expressions(
        """
        np.einsum("ij,kj->ik", x, x, optimize=True)
        np.einsum("ij->j", x)
        np.sort(x, 0)
        np.argsort(x, kind="stable")
        """,
        x=sample((4, 6), dtype),
    )


def test_einsum_makes_no_outer_product():
    x = np.ones((300, 300), "float32")
    binding = il.jit(lambda x: il.einsum("ab,cd,bc->ad", x, x, x)).compile(x).bind(x, out=x.copy())
    assert binding.scratch_bytes <= 3 * x.nbytes


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("il.einsum('ij,jk', x, x)", il.ShapeError),
        ("il.einsum('ii', x)", il.ShapeError),
        ("il.einsum('i', x)", il.ShapeError),
        ("il.einsum('...->', x)", il.ShapeError),
        ("il.einsum('ij->k', x)", il.ArgumentError),
        ("il.einsum('i1', x)", il.ArgumentError),
        ("il.einsum('ij,jk', x)", il.ArgumentError),
        ("il.einsum(x, [0, 1])", il.ArgumentError),
        ("il.einsum('')", il.ArgumentError),
        ("il.top_k(x, 4)", il.ShapeError),
        ("il.top_k(x, -1)", il.ShapeError),
        ("il.top_k(x, 1.5)", il.ArgumentError),
        ("il.sort(x[0, 0])", il.ShapeError),
        ("il.cumsum(x, 2)", il.ShapeError),
        ("il.gather_nd(x, [[0, 0, 0]])", il.ShapeError),
        ("il.gather_nd(x, [[0]], 1)", il.ShapeError),
        ("il.scatter_nd(x, [[0]], x)", il.ShapeError),
        ("il.scatter_elements(x, x, x)", il.DTypeError),
        ("il.scatter_elements(x, [[0]], [[1]], reduction='sum')", il.ArgumentError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        eval(call, {"il": il, "x": sample((2, 3))})


def everything(x, rows):
    return (
        il.cumsum(x, 0),
        il.cumsum(x, 1),
        *il.top_k(x, 3),
        il.sort(x),
        il.scatter_elements(x, rows, x, 0, "add"),
        il.einsum("ij,kj->ik", x, x),
    )


def test_neither_threads_nor_checks_change_the_bits():
    x, rows = noise((300, 700)), sample((300, 700), "uint8")
    expected = il.jit(everything, threads=1)(x, rows)
    for options in ({"threads": 3}, {"check_numerics": True}):
        for result, wanted in zip(il.jit(everything, **options)(x, rows), expected, strict=True):
            assert_same(result, wanted)


def test_new_sizes_compile_nothing():
    program = il.jit(everything).compile(*(il.TensorDesc(("a", "b"), each) for each in ("float32", "uint8")))
    program(noise((8, 40)), sample((8, 40), "uint8"))
    plans = il.stats()["plans"]
    program(noise((21, 333)), sample((21, 333), "uint8"))
    assert il.stats()["plans"] == plans


def blame(function, *arguments, checks=True):
    with pytest.raises(il.NumericsError) as caught:
        il.jit(function, check_numerics=checks)(*arguments)
    return caught.value.operator, caught.value.index


@pytest.mark.parametrize("axis", [0, 1])
def test_checked_scans(axis):
    x = np.zeros((40, 40), "float32")
    x[17, 17] = x[17 + (1 - axis), 17 + axis] = 3e38
    assert blame(lambda x: il.tanh(il.cumsum(x, axis)), x) == ("cumsum", (18 - axis, 17 + axis))
    # An Inf that is passed on is not made, while the NaN where two of them meet is.
    x[17, 17], x[30 - 13 * axis, 17 + 13 * axis] = np.inf, -np.inf
    assert blame(lambda x: il.cumsum(x, axis), x) == ("input", (17, 17))
    assert blame(lambda x: il.cumsum(x, axis), x, checks="nan") == (
        "cumsum",
        (30 - 13 * axis, 17 + 13 * axis),
    )
    mask = np.where(np.eye(40), -np.inf, 0).astype("float32")
    x = np.round(noise((40, 40)) * 100)
    masked = il.jit(lambda x: il.cumsum(x + mask, axis), check_numerics=True)(x)
    assert_same(masked, np.cumsum(x + mask, axis))


def test_checked_sorts_and_scatters():
    x, indices = np.ones(200, "float32"), np.zeros(200, "int64")
    assert blame(lambda x: il.scatter_elements(x, indices + 3, x * 1e37, 0, "add"), x) == (
        "scatter_elements",
        (3,),
    )
    x[150] = -1
    assert blame(lambda x: il.top_k(il.sqrt(x), 2, largest=False), x) == ("sqrt", (150,))
    x[150] = np.nan
    assert blame(il.argsort, x) == blame(il.sort, x) == ("input", (150,))
    mask = np.float32([0, -np.inf, 0])
    assert_same(il.jit(lambda x: il.sort(x + mask), check_numerics=True)(x[:3]), np.sort(x[:3] + mask))
    assert blame(lambda x: il.scatter_elements(il.zeros_like(x), indices, x, 0, "min"), x) == (
        "input",
        (150,),
    )
