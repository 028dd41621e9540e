"""Masks, and the other sizes from data, under `jit`. The plain function on NumPy's arrays is the oracle."""

import pickle
import re
import traceback
import warnings
from dataclasses import replace

import numpy as np
import pytest

import inloco as il
from inloco._base.target import AVX512, TARGETS, runnable_targets
from inloco._llvm import engine
from inloco._schedule import cpu
from tests.helpers.arrays import normal
from tests.helpers.buffers import fenced, spoilt_arenas
from tests.helpers.kernels import pretend_target

pytestmark = pytest.mark.usefixtures(spoilt_arenas.__name__)
# Nothing, a few, half, and all.
THRESHOLDS = (9.0, 2.5, 0.0, -9.0)


def assert_as_numpy(function, *arrays, jitted=None, thresholds=THRESHOLDS):
    jitted = jitted or il.jit(function)
    for number, threshold in enumerate(thresholds):
        ours, theirs = [fenced(each, number != 1) for each in arrays], [each.copy() for each in arrays]
        with warnings.catch_warnings(action="ignore"):
            expected = function(*theirs, threshold)
        for result, wanted in zip([*jitted(*ours, threshold), *ours], [*expected, *theirs], strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-12, atol=1e-12, strict=True)
    return jitted


def reading(a, t):
    m, rows, columns = a > t, a[:, 0] > t, a[0] > t
    return a[m], a[rows], a[:, columns], a[rows, 1], a[::2].T[columns, 1:] * 2, a[rows][:, columns].sum(0)


def several_axes(a, t):
    m = a[0] > t
    return a[:, m], a[1, :, m[0]], a[None, ..., m[0]], a[[1], m], a[a[..., 0] > t], a[0][t > 1]


def writing(a, b, t):
    m = a > t
    b[m] = np.tanh(a[m]) + b[m]
    a[a > t] *= 2
    a[:, b[0] > t] = a[:, :1]
    b[b[:, 0] > t, 1:3] = np.arange(2)
    return (a + b,)


def writing_in_order(a, b, t):
    m, rows = a > t, a[:, 0] > t
    b[m] = np.cumsum(a[m])
    a[rows] = a[rows][::-1] + len(a[rows])
    picked = b[rows, 0]
    picked[picked > 0] = np.sort(picked[picked > 0])
    return (picked,)


def reducing(a, t):
    m, rows = a > t, a[:, 0] > t
    few = a[rows, :3]
    return a[m].sum(), a[m].var(), few.mean(0), (a[m] > 3).any(), a[rows].sum(0), (few**2).sum(1).prod() > 0


def positions(a, t):
    m = a > t
    return *np.nonzero(m), *np.where(m[0]), np.argwhere(m), np.flatnonzero(m), np.count_nonzero(m, axis=0)


def compressing(a, t):
    return (
        np.compress(a[0, :5] > t, a, 1),
        np.extract(a > t, a.T),
        a[0].compress(a[1] > t),
        a[a > t] @ a[a > t],
    )


def distinct(a, t):
    x = np.round(a[a > t])
    return np.unique(x), *np.unique_counts(x), *np.unique(x, True, True, True), *np.unique_inverse(a > t)


def distinct_rows(a, t):
    return np.unique(a[a[:, 0] > t, :3] > 0, True, True, True, axis=0)


def counting(a, t):
    m = a > t
    k = (np.abs(a[m]) * 3).astype(np.int32)
    return np.bincount(k), np.bincount(k, a[m], 5) + 0.0, np.repeat(a[m], k), np.repeat(a, m[0] * 2, 1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        *((each, [(41, 67)]) for each in (reading, reducing, positions, compressing)),
        *((each, [(41, 67)]) for each in (distinct, distinct_rows, counting)),
        *((each, [(41, 67)] * 2) for each in (writing, writing_in_order)),
        (several_axes, [(3, 4, 5)]),
    ],
)
@pytest.mark.sweep
def test_as_numpy_at_every_density(function, shapes):
    assert_as_numpy(function, *(normal(*each, seed=seed) for seed, each in enumerate(shapes)))


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "uint64"])
@pytest.mark.sweep
def test_every_width_on_every_target(dtype, target):
    jitted = il.jit(lambda x, y, t: (x[y > t],))
    for size in (1, 33, 4096, 9001):
        x = (abs(normal(size)) * 30).astype(int).astype(dtype)
        assert_as_numpy(lambda x, y, t: (x[y > t],), x, normal(size, seed=1), jitted=jitted)


@pytest.mark.skipif("avx2" not in runnable_targets(), reason="LLVM is to split the wide vectors for AVX2")
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.sweep
def test_the_schedule_for_avx512_with_a_portable_instruction(dtype, monkeypatch):
    add = engine.Batch.add

    def portable(batch, text, *arguments, **keywords):
        text = re.sub(
            r"x86.avx512.mask.compress(\.\w+)\(([^,]+), ([^,]+), ([^,)]+)\)",
            r"experimental.vector.compress\1(\2, \4, \3)",
            text,
        )
        return add(batch, text, *arguments, **keywords)

    monkeypatch.setattr(engine.Batch, "add", portable)
    pretend_target(monkeypatch, replace(TARGETS["avx2"], machine=AVX512))
    x = (abs(normal(9001)) * 30).astype(dtype)
    assert_as_numpy(lambda x, y, t: (x[y > t], *np.nonzero(y > t)), x, normal(9001, seed=1))


def test_common_shapes_move_nothing(monkeypatch):
    def step(z, c, t):
        m = abs(z) > t
        z[m] = z[m] ** 2 + c[m]
        z[z > t] *= 0.5
        return z[m].sum(), c[c > -9].max()

    monkeypatch.delitem(cpu.TEMPLATES, "compaction")
    assert_as_numpy(step, normal(50, 70), normal(50, 70, seed=1))


def k_means(points, t):
    centres = points[:3].copy()
    for _ in il.range(3):
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        for k in il.range(3):
            centres[k] = points[labels == k].mean(0)
    return (centres,)


def mandelbrot(a, t):
    c = a + 1j * a[::-1]
    z, steps = np.zeros_like(c), np.zeros(c.shape, int)
    for turn in il.range(5):
        m = abs(z) < t
        steps[m] = turn + 1
        z[m] = z[m] ** 2 + c[m]
    return z, steps, z[steps > 2], z[steps > 2].sum()


def medians(a, t):
    result, high = np.zeros(len(a)), a[a > t]
    for row in il.range(len(a)):
        picked = np.sort(np.concatenate([a[row, :row][a[row, :row] > t], a[row, :1]]))
        result[row] = picked[len(picked) // 2] + high[row:].sum()
    return (result,)


@pytest.mark.parametrize(
    ("function", "shape"), [(k_means, (50, 2)), (k_means, (50, 5)), (mandelbrot, (9, 11)), (medians, (9, 11))]
)
@pytest.mark.sweep
def test_masks_in_compiled_loops(function, shape):
    assert_as_numpy(function, normal(*shape))


def test_a_checked_run_blames_only_what_the_mask_selects():
    @il.jit(check_numerics=True)
    def invert(x, y, m):
        x[m] = 1 / x[m] + y[m]
        return np.log(y[m]).sum(), y[m]

    x, y = np.array([2.0, 0, np.nan, 4]), np.array([1.0, -1, np.inf, 1])
    total, picked = invert(x, y, np.array([True, False, False, True]))
    assert total == 0 and picked.tolist() == [1, 1]
    np.testing.assert_array_equal(x, [1.5, 0, np.nan, 1.25])
    with pytest.raises(
        il.NumericsError, match=r"divide at test_masks.* \+Inf at index \(1,\) from 1.0, 0.0$"
    ):
        invert(x.copy(), y, np.array([True, True, False, False]))
    with pytest.raises(il.NumericsError, match="input 'x' holds NaN"):
        invert(x.copy(), y, np.array([False, False, True, False]))


@pytest.mark.sweep
def test_no_index_is_tested_outside_the_mask():
    def look_up(x, t):
        at = np.where(x > t, 1, 1000)
        x[x > t] = x[:5][at[x > t]]
        return ()

    assert_as_numpy(look_up, normal(40))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x[x > 9].max(), il.ShapeError, "max at .* empty axis"),
        (lambda x: x[x > 0] + x[x > 1], il.ShapeError, "add at .* differ"),
        (lambda x: x.__setitem__(x > 0, x[:7]), il.ShapeError, "assign at .* differ"),
        (lambda x: x[x[1:] > 0], il.BoundsError, r"mask of shape \(39,\) does not fit"),
        (lambda x: np.bincount(x.astype(int)), il.ShapeError, "cannot be negative"),
        (lambda x: np.bincount((abs(x) * 1e13).astype(int)), il.ShapeError, "not enough memory"),
        (
            lambda x: np.bincount(abs(x).astype(int), minlength=2).reshape(2, 1),
            il.ShapeError,
            "more elements",
        ),
    ],
)
@pytest.mark.sweep
def test_what_does_not_fit_is_an_error(function, kind, message):
    with pytest.raises(kind, match=message):
        il.jit(function)(fenced(normal(40)))


def test_a_call_that_outgrows_its_memory_runs_again():
    calls = il.Variable(np.zeros(1))

    @il.jit
    def count(k):
        calls[...] += 1
        return {"bins": np.bincount(k)}

    for turn, k in enumerate(([3, 1_000_000], [3, 1], [1_000_000, 0]), 1):
        np.testing.assert_array_equal(count(np.array(k))["bins"], np.bincount(k), strict=True)
        assert calls[0] == turn


@pytest.mark.sweep
def test_a_call_that_has_written_to_its_argument_does_not_run_again():
    with pytest.raises(il.ShapeError, match=r"bincount at .* writes to its arguments"):
        il.jit(lambda k: np.bincount(np.add(k, 1, out=k)))(np.array([3, 1_000_000]))


@pytest.mark.parametrize(("width", "times"), [(1, 100_000), (100_000, 2), (1000, 500)])
@pytest.mark.sweep
def test_long_repeats_and_wide_ones(width, times):
    x, k = normal(2, width), np.array([1, times])
    np.testing.assert_array_equal(il.jit(lambda x, k: np.repeat(x, k, 0))(x, k), np.repeat(x, k, 0))


@pytest.mark.sweep
def test_a_confusion_matrix():
    def confusion(a, t):
        pairs = (a[0] > t) * len(a) + (a[1] > t)
        return (np.bincount(pairs, minlength=len(a) ** 2).reshape(len(a), len(a)),)

    assert_as_numpy(confusion, normal(3, 40))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, at: x[at][0],
        lambda x, at: x[at][at < 6][0],
        lambda x, at: x[x[:, 0] > 9][:, at].sum() + x,
        lambda x, at: np.take(x, at, 0).ndim + x,
        lambda x, at: np.take_along_axis(x[0], at, 0).ndim + x,
        lambda x, at: np.compress(at > 0, x[:1], 0).ndim + x,
        lambda x, at: x.copy().__setitem__(at, 1) or x,
        lambda x, at: np.add.at(x.copy(), at, 1) or x,
    ],
)
@pytest.mark.sweep
def test_an_index_is_tested_whatever_becomes_of_the_result(use):
    x, jitted = normal(6, 6), il.jit(use)
    np.testing.assert_array_equal(jitted(x, np.array([1, 0, 0])), use(x, np.array([1, 0, 0])))
    with pytest.raises(il.BoundsError):
        jitted(x, np.array([1, 6, 0]))


def test_a_traceback_names_the_public_error():
    with pytest.raises(il.UnsupportedError) as caught:
        il.jit(lambda x: np.squeeze(x[x > 0]))(normal(4))
    assert traceback.format_exception_only(caught.value)[0].startswith("inloco.UnsupportedError: squeeze")
    assert type(pickle.loads(pickle.dumps(caught.value))) is il.UnsupportedError


def test_variables_and_direct_calls():
    values = normal(40)
    variable, mask = il.Variable(values), values > 0
    variable[mask] *= 2
    values[mask] *= 2
    np.testing.assert_array_equal(variable[mask], values[mask])
    with pytest.raises(il.ShapeError, match="differ"):
        variable[mask] = np.ones(3)
    np.testing.assert_array_equal(variable, values)
    np.testing.assert_array_equal(il.nonzero(mask), np.nonzero(mask))


@pytest.mark.sweep
def test_out_is_judged_before_anything_is_written():
    state = il.Variable(np.zeros(40))

    @il.jit
    def add(x):
        state[x > 0] += np.cumsum(x[x > 0])
        return x[x > 0].mean(keepdims=True)

    x, out = normal(40), np.zeros(1)
    with pytest.raises(il.ShapeError, match="output 0 has shape"):
        add(x, out=np.zeros(2))
    assert not np.any(state) and add(x, out=out) is out
    np.testing.assert_allclose([out[0], np.max(state)], [x[x > 0].mean(), x[x > 0].sum()])


def positive(x):
    return x[x > 0]


@pytest.mark.sweep
def test_a_program_keeps_its_counts_through_a_pickle():
    program = il.jit(positive).compile(il.TensorDesc(("n",), "float64"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(x := normal(99)), x[x > 0])
