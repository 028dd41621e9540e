"""NumPy's functions beyond the array API standard, against NumPy."""

import warnings
from random import Random

import numpy as np
import pytest
import scipy.special

import inloco as il
from tests.helpers.environment import seeds
from tests.helpers.library_calls import CALLS, EXACT, NAMES, random_call, random_operands

SEEDS = seeds(1)


def described(result):
    """The arrays, and then a code for each that tells NumPy's scalars apart, and one for the container."""
    arrays = list(result) if isinstance(result, tuple | list) else [result]
    codes = [
        isinstance(result, tuple),
        isinstance(result, list),
        *(isinstance(each, np.ndarray) for each in arrays),
    ]
    return *arrays, sum(code << at for at, code in enumerate(codes))


def on_numpy(function, operands):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("error", DeprecationWarning)
        try:
            return function(*operands)
        except (ValueError, TypeError, IndexError, ArithmeticError, RuntimeError, DeprecationWarning):
            return None


def assert_agree(actual, expected, is_exact):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        if is_exact or theirs.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(
                ours, theirs, 0, 200 * np.finfo(theirs.dtype).eps * largest, strict=True
            )


def is_quirk(name, x, y):
    """A ufunc reduces an axis that rank 0 lacks, and `average` divides by the size of its result.

    `select` cannot copy a Python int into unsigned elements.
    """
    if name == "select":
        return "u" in (x.dtype.kind, y.dtype.kind)
    return x.size == 0 if name == "average" else x.ndim == 0 and name.startswith(("ptp", "nan"))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CALLS)
def test_calls_do_what_numpy_does(name, seed):
    """Calls are drawn until NumPy takes one. The second operands of each have other sizes."""
    random = Random(f"{name} {seed}")
    for _ in range(50):
        call, form, results = random_call(random, name), random.getrandbits(32), []
        function = eval(f"lambda {', '.join(NAMES)}: described({call})", {"np": np, "described": described})
        compiled = il.jit(function)
        for _ in range(2):
            operands = random_operands(random, Random(form))
            print(call, [(each.dtype.name, each.shape) for each in operands[:-2]], operands[-2:])
            if is_quirk(name, *operands[:2]):
                continue
            results.append(on_numpy(function, operands))
            if results[-1] is None:
                with pytest.raises((il.InlocoError, ValueError)):
                    compiled(*operands)
                continue
            is_complex = any(map(np.iscomplexobj, operands))
            try:
                assert_agree(compiled(*operands), results[-1], name in EXACT and not is_complex)
            except il.DTypeError as error:
                if not (is_complex and "complex" in str(error)):
                    raise
                results.pop()
        if any(results):
            return
    pytest.fail("NumPy took none of the calls")


def around(edges):
    return np.concatenate([edges, np.nextafter(edges, edges - 1), np.nextafter(edges, edges + 1)])


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_elements_on_and_beside_the_edges_are_counted_as_by_numpy(dtype):
    def counts(x, bins, low, high):
        return *np.histogram(x, bins, (low, high)), *np.histogram(x, bins)

    compiled, generator, eps = il.jit(counts), np.random.default_rng(0), float(np.finfo(dtype).eps)
    for turn in range(120):
        bins = int(generator.choice([1, 2, 7, 10, 100] + [3000] * (dtype != "float16")))
        # Every other range is only a few units in the last place for each bin, on both sides of a power of 2.
        span = bins * eps * generator.uniform(0.5, 4) if turn % 2 else generator.uniform(0.1, 9)
        low = float(1 - span * generator.random())
        x = around(np.linspace(low, low + span, bins + 1).astype(dtype))
        x = np.concatenate([x, generator.uniform(low, low + span, 200).astype(dtype)])
        if (expected := on_numpy(counts, (x, bins, low, low + span))) is None:
            with pytest.raises(il.ArgumentError, match=r"histogram at .*too many bins"):
                compiled(x, bins, low, low + span)
        else:
            assert_agree(compiled(x, bins, low, low + span), expected, is_exact=True)


def test_a_long_histogram_is_the_same_on_any_number_of_threads():
    def sums(x, weights):
        return np.histogram(x, 50, (-2, 2), weights=weights)[0], np.histogram(x, 900, (-2, 2))[0]

    x, weights = np.random.default_rng(0).standard_normal((2, 200_003))
    x[::1000], x[1::1000] = np.nan, np.inf
    alone, shared = (il.jit(sums, threads=threads)(x, weights) for threads in (1, 4))
    assert_agree(alone, shared, is_exact=True)
    assert_agree(alone, sums(x, weights), is_exact=False)


def test_the_bits_of_a_histogram_do_not_depend_on_what_is_fused_into_it():
    def sums(x, weights):
        return np.histogram(x, [-9, 0, 9], weights=weights)[0]

    x, logarithms = np.random.default_rng(0).standard_normal((2, 1003))
    fused, weights = il.jit(lambda x, y: (sums(x, np.exp(y)), np.exp(y)))(x, logarithms)
    assert fused.tolist() == il.jit(sums)(x, weights).tolist()


@pytest.mark.sweep
def test_selections_of_few_elements_or_none():
    def summaries(x):
        return *np.histogram(x[x > 0], 3), np.nanquantile(x[x > 0], 0.3)

    def filled(x):
        times, is_known = np.arange(len(x)), x > 0
        return np.interp(times, times[is_known], x[is_known]), np.pad(x[is_known], 1, "mean")

    for function in (summaries, filled):
        compiled = il.jit(function)
        for x in np.float64([[0, 1, 0, 0, 7, 2, 0], [0, 0, 3, 0, 0, 0, 0], [0] * 7]):
            if (expected := on_numpy(function, [x])) is None:
                with pytest.raises(il.ShapeError, match="at least one sample"):
                    compiled(x)
            else:
                assert_agree(compiled(x), expected, is_exact=False)


def test_a_histogram_of_one_element():
    counts = il.jit(lambda x: np.histogram(x, 3, (0, 3))[0])
    assert counts(np.full(1000, 0.5)).tolist() == [1000, 0, 0]
    assert counts(np.float64([1.5])).tolist() == counts(np.array(1.5)).tolist() == [0, 1, 0]


def test_searches_of_many_values_among_many_entries():
    def places(entries, x):
        return np.searchsorted(entries, x), np.digitize(x, entries), np.interp(x, entries[:-2], entries[1:-1])

    compiled, generator = il.jit(places), np.random.default_rng(0)
    for count in (4, 1000, 4096):
        entries = np.sort(np.append(generator.integers(-300, 300, count - 2), [np.inf, np.nan]))
        x = generator.integers(-700, 700, 1027) / 2
        x[[5, 600, 601]] = np.nan, np.inf, -np.inf
        for values in (x, np.sort(x)):
            assert_agree(compiled(entries, values), places(entries, values), is_exact=True)


def test_quantiles_of_rows_so_long_that_only_a_part_is_sorted():
    def quantiles(x):
        others = (np.quantile(x, q, 1, method=method) for q, method in ((0, "weibull"), ([0.7, 1], "hazen")))
        return np.median(x, 1), np.nanpercentile(x, 40, 1), *others

    compiled, generator = il.jit(quantiles), np.random.default_rng(0)
    for length in (300, 4096, 20_001):
        x = generator.standard_normal((5, length))
        x[1], x[2, ::3], x[3], x[4, 7] = np.rint(x[1]), np.nan, np.sort(x[3])[::-1], np.nan
        assert_agree(compiled(x), quantiles(x), is_exact=True)


def test_determinants_of_several_panels():
    determinants, generator = il.jit(lambda a: np.linalg.det(a)), np.random.default_rng(0)
    for order in (8, 9, 16, 23, 50):
        a = generator.standard_normal((3, order, order))
        a[2, :, order // 2] = 0
        np.testing.assert_allclose(determinants(a), np.linalg.det(a), rtol=1e-10)


def test_the_product_of_pivots_may_leave_the_range_of_floats_and_come_back():
    huge, tiny = 2.0**1023, 2.0**-1070
    pivots = [
        [huge, huge, tiny, -3],
        [tiny, tiny, huge, huge],
        [huge, huge, 0, 1],
        [huge] * 4,
        [tiny, 1, 1, 1],
    ]
    determinants = il.jit(lambda a: np.linalg.det(a))(np.float64(pivots)[:, None] * np.eye(4))
    assert determinants.tolist() == [-3 * 2.0**976, 2.0**-94, 0, np.inf, tiny]


def test_a_table_of_numpy_takes_traced_indices():
    assert il.jit(lambda at: np.take(np.array([4, 5, 6]), at))(np.int64([2, 0])).tolist() == [6, 4]


def test_writes_and_views():
    def edit(a, b, v):
        seen = np.diagonal(a, 1), np.lib.stride_tricks.sliding_window_view(v, 2), np.hstack([v]), np.diag(v)
        np.nan_to_num(a, copy=False, nan=5)
        np.fill_diagonal(a[:, 1:], v[:2])
        np.fill_diagonal(b, 7.9)
        np.copyto(a, v, where=a > 12)
        np.copyto(b[1], a[:3, :3], casting="unsafe")
        np.rot90(a)[0] += 1
        np.array_split(a, 3, 1)[1][...] *= 2
        np.atleast_3d(v)[0, 1] = -1
        return seen

    a = np.where(np.arange(20) == 3, np.nan, np.arange(20)).reshape(4, 5)
    ours, theirs = ([a.copy(), np.ones((3, 3, 3), np.int16), np.arange(5.0)] for _ in range(2))
    assert_agree([*il.jit(edit)(*ours), *ours], [*edit(*theirs), *theirs], is_exact=True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ("np.diagonal(x).fill(0)", il.AliasingError, "view of a diagonal"),
        ("np.lib.stride_tricks.sliding_window_view(x, 1, 0).fill(0)", il.AliasingError, "view of windows"),
        ("np.copyto(x.astype(int), 0.5)", il.DTypeError, "copyto at "),
        ("np.linalg.norm(x, 2)", il.UnsupportedError, "linalg.norm at .*singular values"),
        ("np.linalg.matrix_power(x, -1)", il.UnsupportedError, "needs an inverse"),
        ("np.histogram(x, 'auto')", il.UnsupportedError, "give a number of bins"),
        ("np.quantile(x, 0.5, weights=x)", il.UnsupportedError, "weights="),
        ("np.percentile(x, x[0, 0] + 100)", il.ArgumentError, "percentile at .*between 0 and 100"),
        ("np.average(x, weights=x - 1)", il.ArgumentError, "average at .*sum to zero"),
        ("np.histogram(x / 0)", il.ArgumentError, "histogram at .*must be finite"),
    ],
)
def test_refusals(call, error, text):
    with pytest.raises(error, match=text):
        il.jit(eval(f"lambda x: {call}"))(np.ones((2, 2)))


HUGE = [1, 2, 1.5e308, 1.6e308]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("call", "values", "blamed"),
    [
        ("np.nansum(x)", HUGE, ("nansum", ())),
        ("np.linalg.norm(x)", HUGE, ("linalg.norm", ())),
        ("np.median(x[2:])", HUGE, ("median", ())),
        ("np.gradient(x, 0.1)", HUGE, ("gradient", (1,))),
        ("np.kron(x[:2], x)", HUGE, ("kron", (6,))),
        ("np.cross(x[1:], x[:3])", HUGE, ("cross", (0,))),
        ("np.convolve(x, [1, 1])", HUGE, ("convolve", (3,))),
        ("np.corrcoef(x, x * 0)", [1, 2, 3], ("corrcoef", (0, 1))),
        ("np.nanmean(x.reshape(2, 2), 1)", [1, 2, np.nan, np.nan], ("nanmean", (1,))),
        ("np.histogram(x, [0, 9, 1.7e308], weights=x)", [*HUGE, np.nan], ("histogram", (1,))),
        ("np.median(x[1:])", HUGE, None),
        ("np.sinc(x)", [0, 1], None),
        ("np.isclose(x, -x), np.allclose(x, x)", [*HUGE, np.inf], None),
        ("np.interp(x, x, x), np.interp(x + 0.5, x, x)", [0, 1, 1, 2, 2], None),
        ("np.histogram(x, 3, (0, 2), weights=x)", [*HUGE, np.nan], None),
        (
            "np.nanmax(x), np.nanargmin(x), np.nanstd(x), np.nanmedian(x), np.nanpercentile(x, 5)",
            [np.nan, 1, 2],
            None,
        ),
        ("np.nanmin(x), np.median(x), np.percentile(x, 5)", [np.nan, np.nan], None),
        ("np.nanmax(x), np.nan_to_num(x) / 2", [np.nan, np.inf], None),
    ],
)
def test_checked_runs_blame_the_function_but_not_its_inner_steps(call, values, blamed):
    function, x = eval(f"lambda x: ({call})"), np.float64(values)
    checked = il.jit(function, check_numerics=True, unchecked=[] if np.isfinite(x).all() else ["x"])
    if blamed is None:
        assert_agree(described(checked(x))[:-1], described(on_numpy(function, [x]))[:-1], is_exact=False)
        return
    with pytest.raises(il.NumericsError) as caught:
        checked(x)
    assert (caught.value.operator, caught.value.index, caught.value.origin) == (*blamed, "<string>:1")


def test_a_nan_in_an_input_is_reported_even_if_it_is_skipped():
    with pytest.raises(il.NumericsError, match="input 'x'"):
        il.jit(lambda x: np.nansum(x), check_numerics=True)(np.float32([1, np.nan]))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_scipys_ufuncs_compute_in_scipys_types(dtype):
    def functions(x):
        names = ("cbrt", "erf", "erfc", "exp2", "expit", "expm1", "log1p", "round")
        return tuple(getattr(scipy.special, name)(x) for name in names)

    x = np.array([0, 1, 2.5, 3.5, 20]).astype(dtype)
    for ours, theirs in zip(il.jit(functions)(x), functions(x), strict=True):
        np.testing.assert_allclose(ours, theirs, 20 * np.finfo(theirs.dtype).eps, strict=True)


def test_another_librarys_ufunc_is_not_taken_for_the_operator_of_its_name(monkeypatch):
    # It then stands for one from `numba.vectorize`.
    foreign = scipy.special.log1p
    monkeypatch.delattr(scipy.special, "log1p")
    with pytest.raises(il.UnsupportedError, match="the ufunc log1p at test_library"):
        il.jit(lambda x: foreign(x))(np.ones(2))
