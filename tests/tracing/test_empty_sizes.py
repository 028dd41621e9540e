"""Sizes that only the run knows, and that may be 0, in each primitive. NumPy gets them as plain ints."""

import warnings

import numpy as np
import pytest

import inloco as il
from inloco._tracing.counts import read_count
from inloco._tracing.number import size_number
from tests.helpers.buffers import fenced, spoilt_arenas

pytestmark = pytest.mark.usefixtures(spoilt_arenas.__name__)
SIDE = 37


def counted(value, limit=SIDE):
    return size_number(read_count(value.node, limit))


def with_counts(function, counted=counted):
    return lambda a, i, j: function(a, counted(i), counted(j))


def matrix(at_end=True):
    return fenced(np.random.default_rng(0).standard_normal((SIDE, SIDE)), at_end)


def reductions(a, i, j):
    rows, tail = a[:i], a[j:, 3]
    return rows.sum(0), rows.mean(), tail.prod(), a[j:, i:].var(1), (rows > 2).any(), (tail > -1).all()


def products(a, i, j):
    return a[0, :i] @ a[:i, 1], a[j:, :i] @ a[:i, 2], a[3, i:] @ a[i:] + 1, np.tanh(a[:j, i:] @ a[i:, j:]) + 1


def transposed_products(a, i, j):
    return a[i:].T @ a[i:], a[:3, i:] @ a[j:, i:].T, np.einsum("ij,ik->jk", a[:i, :j], a[:i])


def sequences(a, i, j):
    return np.cumsum(a[:i, 0]), np.sort(a[j:, :i]), np.argsort(a[1, j:]), np.cumsum(a[i:], 0).sum(0)


def joins(a, i, j):
    return (
        np.concatenate([a[0, :i], a[1, j:], a[2, :2]]),
        np.pad(a[i:, 0], 2),
        a[i:, 0, None] * a[1, :j] / (i + 1),
        np.stack([a[0, :i], a[:i, 0]]),
    )


def slices(a, i, j):
    row = a[-1]
    return (
        row[i:j],
        row[i - 2 : j + 1],
        row[i:][1:-1],
        row[j:i:-2],
        row[:i][::-1],
        row[i - 1],
        a[i:][j:].sum(),
    )


@pytest.mark.parametrize("function", [reductions, products, transposed_products, sequences, joins, slices])
@pytest.mark.sweep
def test_every_size_gives_what_numpy_gives(function):
    plain = with_counts(function, int)
    jitted = il.jit(with_counts(function), check_numerics=function in (transposed_products, joins, slices))
    for number, pair in enumerate(
        [(5, 9), (0, 0), (SIDE, SIDE), (0, SIDE), (SIDE, 0), (1, SIDE - 1), (30, 2)]
    ):
        arguments = matrix(number % 3 != 1), *map(np.array, pair)
        with warnings.catch_warnings(action="ignore"):
            expected = plain(*arguments)
        for result, wanted in zip(jitted(*arguments), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.sweep
def test_a_size_from_data_broadcasts_where_it_is_1():
    plain = with_counts(lambda a, i, j: a[:i, 0] * a[:j, 1], int)
    jitted = il.jit(with_counts(lambda a, i, j: a[:i, 0] * a[:j, 1]))
    for pair in [(1, 5), (5, 1), (1, 0), (0, 1), (0, 0), (1, 1), (SIDE, SIDE)]:
        arguments = matrix(), *map(np.array, pair)
        np.testing.assert_array_equal(jitted(*arguments), plain(*arguments), strict=True)


@pytest.mark.sweep
def test_top_k_needs_as_many():
    jitted = il.jit(with_counts(lambda a, i, j: il.top_k(a[0, i:], 3)[0]))
    np.testing.assert_array_equal(jitted(a := matrix(), np.array(9), np.array(0)), np.sort(a[0, 9:])[:-4:-1])
    for start in (SIDE - 2, SIDE):
        with pytest.raises(il.ShapeError, match="k does not fit"):
            jitted(a, np.array(start), np.array(0))


@pytest.mark.sweep
def test_a_deep_product_with_any_depth():
    jitted = il.jit(lambda a, k: (rows := a[: counted(k, 9000)]).T @ rows)
    a = fenced(np.random.default_rng(1).standard_normal((9000, 5)))
    for depth in (9000, 0, 4100, 3):
        np.testing.assert_allclose(jitted(a, np.array(depth)), a[:depth].T @ a[:depth], atol=1e-10)


@pytest.mark.parametrize(
    ("function", "bad", "kind", "message"),
    [
        (lambda a, i, j: a[i:].max(0) + a[:j, 0].argmin(), (SIDE, 3), il.ShapeError, "max at .*empty axis"),
        (lambda a, i, j: a[i:, 0][j] + a[j + 1, 0], (SIDE, 0), il.BoundsError, "index at .* of size 0"),
        (lambda a, i, j: a[i:, 0] * a[j:, 1], (SIDE, 0), il.ShapeError, "multiply at .* differ"),
        (lambda a, i, j: a[j:, 0] @ a[i:, 1], (SIDE, 0), il.ShapeError, "matmul at .* differ"),
        (
            lambda a, i, j: np.einsum("i,i", a[j:, 0], a[i:, 1]),
            (SIDE, 0),
            il.ShapeError,
            "einsum at .* differ",
        ),
        (lambda a, i, j: a[:i].reshape(-1, 2), (3, 0), il.ShapeError, "reshape at .* more elements"),
    ],
)
@pytest.mark.sweep
def test_what_numpy_refuses_fails_the_run(function, bad, kind, message):
    plain, good = with_counts(function, int), (matrix(), np.array(4), np.array(4))
    jitted = il.jit(with_counts(function))
    with pytest.raises(kind, match=message):
        jitted(matrix(), *map(np.array, bad))
    np.testing.assert_allclose(jitted(*good), plain(*good), rtol=1e-12)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda a, i, j: np.pad(a[:i], 1, "edge"), "pad"),
        (lambda a, i, j: np.squeeze(a[:i]), "squeeze"),
        (lambda a, i, j: a if i > j else -a, "a run-time number"),
    ],
)
def test_what_cannot_serve_every_size_is_refused(function, name):
    with pytest.raises(il.UnsupportedError, match=f"{name}.* depends on data.*where"):
        il.jit(with_counts(function))(matrix(), np.array(3), np.array(4))
