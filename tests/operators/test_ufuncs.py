"""NumPy's ufuncs on traced tensors: the further functions, the methods, and `where=`."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import assert_same, check_expressions, edge_pairs, sample

EXACT = "heaviside fmax fmin signbit nextafter spacing divmod modf frexp deg2rad degrees gcd lcm"
ROUNDED = "hypot logaddexp logaddexp2 cbrt float_power"
METHODS = """
    np.add.reduce(x)
    np.add.reduce(k, None, keepdims=True)
    np.multiply.reduce(x, (0, 1), "float64")
    np.maximum.reduce(x, 1)
    np.minimum.reduce(x[:0], initial=2)
    np.fmax.reduce(gaps)
    np.fmin.reduce(gaps[:, 1:2], (1, 0))
    np.fmin.reduce(gaps, ())
    np.logical_and.reduce(x, -1)
    np.logical_xor.reduce(x, None)
    np.bitwise_and.reduce(k | 5, 1, where=m)
    np.bitwise_or.reduce(k, None)
    np.bitwise_xor.reduce(k[:0])
    np.add.reduce(x[0, 0])
    np.bitwise_xor.reduce(np.lib.stride_tricks.sliding_window_view(np.tile(k.ravel(), 9), 21), -1)
    np.add.accumulate(k)
    np.maximum.accumulate(gaps, 1)
    np.minimum.accumulate(k, -1)
    np.fmin.accumulate(gaps, 1)
    np.logical_or.accumulate(m, 1)
    np.bitwise_and.accumulate(k | 9, 1)
    np.bitwise_xor.accumulate(k)
    np.subtract.outer(x, k[0])
    np.less.outer(k[0], 1.5)
"""
MASKED = """
    np.add(x, 1, out=x * 2, where=m)
    np.divide(1, k, x.copy(), where=k != 0)
    np.power(k, k, out=np.ones_like(k), where=k >= 0)
    np.less(x, 0, out=m.copy(), where=m[0], dtype=bool)
    np.negative(x[0], out=x.copy(), where=[1, 0, 1, 0, 0])
    np.where(x > 0, np.sqrt(x, out=None, where=x > 0), 1)
    np.stack(np.divmod(x, 3, out=(x + 1, x + 2), where=m))
    np.stack(np.modf(x / 2, x.copy()))
    np.stack(divmod(k, 3) + divmod(7, k))
    np.add(k, 0.5, out=k.copy(), casting="unsafe")
    np.clip(x, 0, 1, out=x * 3, where=m, casting="no")
    np.copyto(y := x + 1, k[0], where=m) or y
    x.sum(where=m)
    np.sum(k, 0, None, None, True, 3, m[0])
    np.prod(x, 1, initial=0.5)
    x.max(1, where=m, initial=-9)
    np.min(k, initial=-100)
    np.any(x, 0, where=m)
    np.all(x, 1, where=m, keepdims=True)
    x.mean(0, where=m)
    k.var(1, where=[True, True, False, True, True])
    np.std(x[:, :4], 1, mean=x[:, :1], ddof=2)
"""


def operands():
    x = sample((3, 5))
    return {
        "x": x,
        "k": sample((3, 5), "int8", 1),
        "m": sample((3, 5), bool, 2),
        "gaps": np.where(x > 0, np.nan, x),
    }


def outcomes(names, a, b):
    """Pairs of a name and a result, for the functions that take these types."""
    for name in names:
        ufunc = getattr(np, name)
        results = ufunc(*(a, b)[: ufunc.nin])
        yield from ((name, each) for each in (results if ufunc.nout > 1 else [results]))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64"])
def test_edge_values(dtype):
    names = [each for each in f"{EXACT} {ROUNDED}".split() if "int" in dtype or each not in ("gcd", "lcm")]
    a, b = edge_pairs(dtype)
    results = il.jit(lambda a, b: tuple(each for _, each in outcomes(names, a, b)))(a, b)
    with np.errstate(all="ignore"):
        for got, (name, wanted) in zip(results, outcomes(names, a, b), strict=True):
            is_signed = name not in ("fmax", "fmin", "nextafter")
            # There the terms cancel, and NumPy's own result has no correct place.
            kept = ~((name == "logaddexp2") & (a != b) & (np.abs(a + 1.0) + np.abs(b + 1.0) < 0.01))
            assert_same(got[kept], wanted[kept], name, 4 * (name in ROUNDED.split()), zero_signs=is_signed)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_all_magnitudes(dtype):
    random, facts = np.random.default_rng(0), np.finfo(dtype)
    a = random.integers(0, 256, 4000 * facts.dtype.itemsize, "uint8").view(dtype)
    n = random.integers(-3 * facts.maxexp, 3 * facts.maxexp, a.size)
    n[:2] = -(2**63), 2**63 - 1

    def function(a, n):
        return (
            np.ldexp(a, n),
            *np.frexp(a),
            np.spacing(a),
            np.cbrt(a),
            np.hypot(a, a[::-1]),
            np.hypot(a, a / 3),
        )

    with np.errstate(all="ignore"):
        for at, (got, wanted) in enumerate(zip(il.jit(function)(a, n), function(a, n), strict=True)):
            assert_same(got, wanted, at, ulps=4 * (at > 3))


def test_cubes_have_exact_roots():
    whole = np.arange(-200.0, 200)
    assert_same(il.jit(lambda x: np.cbrt(x))(whole**3), whole)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
@pytest.mark.filterwarnings("ignore:Mean of empty")
def test_methods_and_masks(part):
    check_expressions([each.strip() for each in (METHODS + MASKED).splitlines()[part::4]], **operands())


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [3, 300])
def test_at_counts_every_visit(rows):
    def visit(x, k, places):
        np.add.at(x, places, 1)
        np.subtract.at(x.T, (places, places[::-1]), k[0, :4])
        np.minimum.at(x[1:3], (slice(None), [4, 4, 0]), k[1:3, :3])
        np.multiply.at(k, (places, 1), 2)
        np.maximum.at(k, 2, k[0])

    got, wanted = (
        [sample((rows, 5)), sample((rows, 5), "int8", 1), np.array([0, 2, 0, -1])] for _ in range(2)
    )
    jitted = il.jit(visit)
    jitted(*got)
    visit(*wanted)
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair, zero_signs=False)
    with pytest.raises(il.BoundsError, match=r"add\.at at test_ufuncs"):
        jitted(*got[:2], np.array([0, rows, 0, 0]))


def test_a_reduction_has_the_precision_of_its_output():
    expressions = """
        k.sum(out=np.zeros(()))
        np.multiply.reduce(k, out=np.zeros(()))
        np.cumsum(h, out=np.zeros(2, "float32"))
        np.nansum(h, out=np.zeros(()))
        h.mean(where=True, out=np.zeros(()))
        np.einsum("i,i", h, h, out=np.zeros(()))
        h.var(mean=np.float32(1))
    """
    check_expressions(expressions, k=np.array([2**62, 2**62]), h=np.float16([2048, 1]))


def test_a_checked_run_blames_only_what_where_keeps():
    @il.jit(check_numerics=True)
    def logarithms(x, keep):
        return np.log(x, out=np.zeros_like(x), where=keep), (x * 1e30).std(where=x == 1)

    x = np.float32([1, 0, -1])
    assert [each.tolist() for each in logarithms(x, x > 0)] == [[0, 0, 0], 0]
    with pytest.raises(il.NumericsError, match=r"log at test_ufuncs.py:\d+ made NaN at index \(2,\)"):
        logarithms(x, x != 0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "expression",
    [
        "np.add.reduce(z, 1, where=m, initial=2j)",
        "np.add.accumulate(z)",
        "z.var(where=m[:, :1] | True).round(3)",
        "np.multiply(z, z, out=z.copy(), where=m)",
        "np.multiply.outer(z[0], m[0])",
        "np.vecmat(z[:, 0], z)",
        "np.linalg.matmul(z, z[0])",
    ],
)
def test_complex_operands(expression):
    z = sample((2, 4), "float64") + 1j * sample((2, 4), seed=1)
    check_expressions([f"({expression}).real", f"({expression}).imag"], z=z, m=sample((2, 4), bool))
