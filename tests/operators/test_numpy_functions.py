"""NumPy's ways to rearrange, contract and search, on traced tensors, against NumPy."""

import pickle

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import assert_same, check_expressions, edge_values, sample

REARRANGING = """
    np.roll(x, 2)
    np.roll(x, -1, 1)
    np.roll(x, (1, -17), (0, 2))
    np.roll(x, (1, 2), 2)
    np.roll(x, 1, (0, 1))
    np.roll(x, n, -1)
    np.roll(x, -n)
    np.roll(x, x.shape[1] // 2, 1)
    np.roll(x, k[0], 2)
    np.roll(x[:0], 3, 0)
    np.roll(x[0, 0, 0], 1)
    np.repeat(x, 2)
    x.repeat(3, axis=1)
    np.repeat(x, [2, 0], 0)
    np.repeat(x, 0, -1)
    np.repeat(x[0, 0, 0], v.shape[0])
    np.tril(x)
    np.triu(x, 1)
    np.tril(x, -n)
    np.triu(x, k[0])
    np.triu(v, -1)
    np.tril(x > 0)
    np.matrix_transpose(x)
    np.unstack(x)[1]
    np.unstack(v, axis=-1)[2]
    np.stack(np.broadcast_arrays(x, v, 2))
    np.stack(np.meshgrid(v, k, x))
    np.stack(np.meshgrid(v, k, indexing="ij"))
    np.meshgrid(v, k, sparse=True)[0]
    np.meshgrid(v)[0]
    x.reshape((5, -1), order="F")
    x.flatten("F")
    np.take(v, k * 3, mode="wrap")
    x.take(k * 3, 1, mode="clip")
    x.view("uint32")
    np.array(v, ndmin=3)
"""
SUMMING = """
    np.diff(x)
    np.diff(x, 2, 1)
    np.diff(x, 0)
    np.diff(x, 7)
    np.diff(x > 0, axis=0)
    np.diff(x, prepend=0, append=x[..., :2])
    np.diff(k, prepend=0.5)
    np.cumulative_sum(k)
    np.cumulative_sum(x, axis=-2, include_initial=True)
    np.cumulative_prod(v, dtype="float64", include_initial=True)
    np.cumulative_sum(v[0], include_initial=True)
    np.cumulative_prod(v[:0], include_initial=True)
    np.tensordot(x, v, 1)
    np.tensordot(v, k, 0)
    np.tensordot(x, x[0])
    np.tensordot(x, x.T, ([2, 0], [0, 2]))
    np.tensordot(v, v, (0, -1))
    np.vecdot(x, v)
    np.vecdot(x, x[0], axis=-2)
    np.vecdot(x > 0, v > 0)
    np.vecdot(k, k)
    np.vecdot(x, x, axis=1, keepdims=True)
    np.linalg.matmul(x, v)
    np.matvec(x, v)
    np.vecmat(x[:, :, 0], x)
"""
SEARCHING = """
    np.searchsorted(np.sort(a), v)
    np.sort(a).searchsorted(v, side="right")
    np.searchsorted(a[:9], v[:, None], sorter=np.argsort(a[:9]))
    np.searchsorted(np.sort(a[:9]), 1.5)
    np.isin(v, a, invert=True)
    np.isin(v, a // 4 % 16)
"""


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
def test_functions_of_shapes(part):
    expressions = [each.strip() for each in (REARRANGING + SUMMING).splitlines()[part::4]]
    check_expressions(expressions, x=sample((2, 3, 5)), v=sample(5, seed=1), k=np.int8([2, -3, 1]), n=7)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "size"), [("float32", 0), ("float32", 70), ("int16", 5), ("int64", 130)])
def test_searches(dtype, size):
    edges = edge_values(dtype)
    check_expressions(SEARCHING, a=np.random.default_rng(size).choice(edges[::2], size), v=edges)


def test_a_search_serves_many_sizes():
    search, traces = il.jit(lambda a, v: np.searchsorted(a, v)), il.stats()["traces"]
    for size in range(2, 600, 7):
        a, v = np.arange(size) // 2, np.arange(-1, size)
        assert_same(search(a, v), np.searchsorted(a, v))
    assert il.stats()["traces"] == traces + 1


def rearranged(x, k):
    out = np.zeros(x.shape)
    np.add.at(out, k, np.gcd(k, 4))
    return out + np.roll(x, 1), np.fmax.accumulate(x), np.searchsorted(np.sort(x), k), x.view("int64")


def test_a_program_of_them_is_pickled():
    program = il.jit(rearranged).compile(il.TensorDesc(("n",), "float64"), il.TensorDesc((3,), "int64"))
    x, k = sample(7, "float64"), np.array([2, 0, 2])
    for pair in zip(pickle.loads(pickle.dumps(program))(x, k), rearranged(x, k), strict=True):
        assert_same(*pair)


def test_signed_and_unsigned_members_are_told_apart():
    signed = np.arange(-50, 50) * 3
    unsigned = np.append(signed.astype("uint64"), np.uint64(2**62 + 1))
    found = il.jit(lambda a, b: np.isin(a, b))(np.append(signed, 2**62), unsigned)
    assert found.tolist() == [False] * 50 + [True] * 50 + [False]


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 10**7])
def test_members_of_a_long_list(step):
    """Its least entry is found in pieces, before the branch between a table and a search."""
    values, entries = np.random.default_rng(0).integers(0, 10**6, (2, 300_000)) * step
    assert_same(il.jit(lambda a, b: np.isin(a, b))(values, entries), np.isin(values, entries))
