"""How compiled loops are planned and run. Outside `jit` the same functions are plain NumPy."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._graph.interpreter import interpret
from inloco._graph.listing import listing
from tests.helpers.buffers import fenced, spoilt_arenas

SIZE = 19


def matrix(seed=0, size=SIZE):
    return np.random.default_rng(seed).random((size, size))


def assert_as_plain(jitted, *arguments):
    """Also for what it writes to its arguments."""
    ours, theirs = deepcopy(arguments), deepcopy(arguments)
    results = jitted(*ours), jitted.__wrapped__(*theirs)
    got, wanted = ([*(each if isinstance(each, tuple) else [each])] for each in results)
    for one, other in zip([*got, *ours], [*wanted, *theirs], strict=True):
        if other is not None:
            assert_allclose(one, other, rtol=1e-10, atol=1e-12)


def kernels_of(function, *arguments):
    """The lines of `explain` that are about kernels and loops."""
    return [each for each in function.compile(*arguments).explain().splitlines() if not each.startswith(" ")]


@il.jit
def eliminate(a):
    for k in il.range(a.shape[0]):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        a[k, k:] -= a[k, :k] @ a[:k, k:] / 64


def test_updates_that_read_only_other_parts_of_their_array_need_no_temporary():
    a = matrix() + SIZE * np.eye(SIZE)
    assert kernels_of(eliminate, a)[0] == "3 kernels, no scratch"
    ours, theirs = fenced(a), a.copy()
    eliminate(ours), eliminate.__wrapped__(theirs)
    assert_allclose(ours, theirs, rtol=1e-10)


def test_only_the_row_and_the_column_that_a_step_would_ruin_are_set_aside():
    @il.jit
    def relax(d):
        for k in il.range(d.shape[0]):
            # Unlike shortest paths, this changes its own row and column.
            np.minimum(d, d[:, k, None] + d[k] - 0.01, out=d)

    d = matrix() / 64
    assert_as_plain(relax, d)
    assert relax.compile(d).bind(d).scratch_bytes < d.nbytes / 4


@pytest.mark.sweep
@pytest.mark.parametrize(
    "statement",
    [
        "a[i, 1:] += a[i, :-1]",
        "a[i:, i] += a[i, i:]",
        "a[i] += a[3]",
        "a[i] /= a[i, i] + 1",
        "a[:, i] -= a[2]",
        "a[i, :i] = a[i, :i][::-1] + 1",
        "a[i, 1::2] += a[i, :-1:2]",
        "a[i:] -= a[i] / 2",
        "a[i:, i] -= a[i:, :i] @ a[:i, i] / 64",
    ],
)
def test_an_update_sees_its_array_as_it_was(statement):
    scope = {"il": il}
    exec(f"def function(a):\n for i in il.range(a.shape[0]):\n  {statement}", scope)
    assert_as_plain(il.jit(scope["function"]), matrix(size=67))


def test_a_row_that_data_picks_is_updated_by_one_kernel():
    @il.jit
    def add_rows(a, picks):
        for i in il.range(picks.shape[0]):
            a[picks[i]] += a[0]

    picks = np.array([3, 0, -1, 3])
    assert_as_plain(add_rows, matrix(), picks)
    assert kernels_of(add_rows, matrix(), picks)[0] == "1 kernel, no scratch"


def wave(start, steps):
    older, old, heat, spare = start * 2, start.copy(), start + 1, start * 0
    for _ in il.range(steps):
        older, old = old, old - older[::-1] / 2
        heat[1:-1, 1:-1] += (heat[:-2, 1:-1] - heat[1:-1, 2:]) / 4
        spare[0] += heat[1]
    return older + 0, old + 0, heat, spare


@pytest.mark.usefixtures(spoilt_arenas.__name__)
def test_states_trade_memory_and_come_home_after_any_number_of_steps():
    jitted = il.jit(wave)
    # A GPU records the launches when it meets the same sizes again.
    for steps in (2, 3, 4, 4, 4):
        assert_as_plain(jitted, matrix(), steps)


def test_a_temporary_of_which_a_state_takes_only_a_part_does_not_become_that_state():
    @il.jit
    def shifted_sums(u):
        for _ in il.range(3):
            sums, u = np.cumsum(u), u + 1
            u[1::2] = sums[1::2]
        return u

    assert_as_plain(shifted_sums, matrix().ravel())


@pytest.mark.sweep
def test_a_swap_of_arguments_copies_nothing_in_its_steps():
    @il.jit
    def jacobi(a, b, steps):
        for _ in il.range(steps):
            b[1:-1] = a[2:] - a[:-2]
            a, b = b, a

    for steps in (2, 3):
        assert_as_plain(jacobi, matrix(), matrix(1), steps)
    assert kernels_of(jacobi, matrix(), matrix(1), 2)[1].endswith("kernels 1 to 1")


def recur(x, w, h):
    for t in il.range(x.shape[0]):
        h = np.tanh(x[t] + h @ w.T) * np.exp(-w[0])
    return h


@pytest.mark.cpu_only
def test_what_no_step_changes_is_computed_and_packed_once():
    arguments = np.random.default_rng(0).random((5, 3, SIZE)), matrix() / SIZE, matrix(1)[:3]
    jitted = il.jit(recur)
    assert_as_plain(jitted, *arguments)
    lines = kernels_of(jitted, *arguments)
    once, loop = (next(at for at, each in enumerate(lines) if each.startswith(it)) for it in ("once", "loop"))
    assert "exp" in "".join(lines[once:loop]) and "matmul" in "".join(lines[once:loop])
    assert "exp" not in "".join(lines[loop:])


def smooth(x):
    for i in il.range(1, x.shape[0]):
        x = x[::-1] / 2 + x[:i].sum(0) / 64
    return x


@pytest.mark.sweep
@pytest.mark.parametrize("change", ["checks", "strided out", "out is the input", "pickle"])
def test_bits_depend_on_nothing_but_the_arguments(change):
    x = matrix()
    wanted, out = il.jit(smooth)(x), x if change == "out is the input" else np.empty((SIZE, SIZE, 2))[..., 0]
    assert_allclose(wanted, smooth(x), rtol=1e-10)
    if change == "pickle":
        program = (
            il.jit(smooth).compile(il.TensorDesc(("n", "n"), "float64")).prepare({"x": (range(2, 30),) * 2})
        )
        assert_array_equal(pickle.loads(pickle.dumps(program))(x), wanted)
    elif change == "checks":
        assert_array_equal(il.jit(smooth, check_numerics=True)(x), wanted)
    else:
        assert_array_equal(il.jit(smooth)(x, out=out), wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("laid_out", [np.asfortranarray, lambda a: np.repeat(a, 2, 1)[::-1, ::2]])
def test_a_state_may_have_any_strides(laid_out):
    def step(a):
        for i in il.range(a.shape[0]):
            a[1:-1, 1:-1] += a[:-2, 2:] / 8
            a[...] = a.T / 2 + a[i]

    ours, theirs = laid_out(matrix()), laid_out(matrix())
    il.jit(step)(ours), step(theirs)
    assert_allclose(ours, theirs, rtol=1e-10)


def ragged(x, lengths):
    total = x * 0
    for i in il.range(lengths.shape[0]):
        for j in il.range(lengths[i]):
            part = np.cumsum(x[j : j + 3])
            total[j : j + 3] += part
    return total


def test_bounds_from_data_take_no_more_memory_than_the_slices_they_lead_to():
    x, lengths, jitted = np.arange(9.0), np.array([4, -3, 0, 30]), il.jit(ragged)
    assert_as_plain(jitted, x, lengths)
    assert jitted.compile(x, lengths).bind(x, lengths, out=x.copy()).scratch_bytes < 1024


def test_the_interpreter_and_the_listing_follow_a_loop():
    x, lengths = np.arange(9.0), np.array([4, -3, 0, 30])
    traced = il.jit(ragged).compile(x, lengths).bind(x, lengths, out=x.copy())._call.traced
    graph = traced.graph
    with traced.guards.active():
        (result,) = interpret(graph.outputs, [x, lengths], traced.guards.examples, graph.effects)
    assert_array_equal(result, ragged(x, lengths))
    assert any(line.startswith(" " * 8 + "%") and "Scan(" in line for line in listing(graph).splitlines())
    assert not traced.is_indirect


@pytest.mark.sweep
def test_a_loop_on_dask_arrays_is_refused():
    array = pytest.importorskip("dask.array").ones((8, 8), chunks=(4, 8))
    with pytest.raises(il.UnsupportedError, match=r"range at .* cannot run on Dask arrays"):
        il.jit(wave)(array, 2)
