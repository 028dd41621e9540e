"""Scalars, views, type tests and refusals under `jit`, against the same function on NumPy."""

import json
import math
import numbers

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from tests.helpers.arrays import counting

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "spaced": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "cropped": lambda x: np.tile(x, 2)[:, :6],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
}


def assert_like_numpy(function, make, jitted=None):
    theirs, ours = make(), make()
    expected, actual = function(*theirs), (jitted or il.jit(function))(*ours)
    for got, wanted in zip([actual, *ours], [expected, *theirs], strict=True):
        assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "x.reshape(-1)",
        "x.reshape(6, 4)",
        "x.reshape(2, 2, 3, 2)",
        "x.ravel()",
        "x.T.ravel()",
        "x[:, 0].ravel()",
        "x[1].ravel()",
        "x[::2].reshape(-1)",
        "x[i]",
        "x[:, i]",
        "x[i, i]",
        "x[i, i, ...]",
        "x[i][1:]",
        "x[x[:, 0].argmax()]",
        "x[np.array(1)]",
        "x[np.asarray(i)]",
        "x[0, 0][None]",
        "x[0, 0][...]",
        "np.flip(x[0, 0, ...])",
        "np.einsum('ij->ji', x)",
        "np.einsum('ii->i', x[:, :4])",
        "np.einsum('ij->i', x)",
        "np.asarray(x)",
        "np.array(x)",
        "np.ascontiguousarray(x)",
        "x.astype('float32', copy=False)",
        "x.astype('float32', order='F', copy=False)",
        "np.broadcast_to(x[0], (2, 6)).reshape(-1)",
    ],
)
@pytest.mark.sweep
def test_views_and_copies_are_numpys_for_the_strides_of_each_call(source):
    show = eval(f"lambda x, i: {source}")

    def function(x, i):
        y = show(x, i)
        y += 100
        x[1] *= 2
        return y

    jitted = il.jit(function)
    for lay in LAYOUTS.values():
        assert_like_numpy(function, lambda lay=lay: (lay(counting(4, 6)), np.int64(1)), jitted)


@pytest.mark.parametrize(
    "source", ["x * 2", "x.copy()", "np.copy(x)", "x.astype(int)", "np.zeros_like(x)", "x + x[0]"]
)
@pytest.mark.sweep
def test_new_arrays_are_ordered_as_numpys(source):
    make = eval(f"lambda x: {source}")

    def function(x):
        y = make(x)
        y.ravel()[1] = -1
        return y

    jitted = il.jit(function)
    for lay in LAYOUTS.values():
        assert_like_numpy(function, lambda lay=lay: (lay(counting(4, 6)),), jitted)


def test_an_order_that_is_not_certain_is_refused_only_where_it_shows():
    def function(x, reads):
        y = x.T + x
        flat = y.reshape(-1)
        flat += 1
        return y if reads else flat

    assert_like_numpy(function, lambda: (counting(3, 3), False))
    with pytest.raises(il.AliasingError, match=r"copy\(\)"):
        il.jit(function)(counting(3, 3), True)


def test_writing_through_a_reshape_traces_once_for_all_sizes():
    @il.jit
    def bump(x):
        x.reshape(-1)[::2] += 1

    bump(counting(6, 8))
    before = il.stats()["traces"]
    bump(counting(8, 10))
    assert il.stats()["traces"] == before


def test_scalars_never_change():
    def bounds(x, spread):
        low = high = x.mean()
        low -= spread
        high += spread
        spread += 1
        return np.stack([low, high, spread])

    def widen(x, y):
        total = x[0]
        total += y[0]
        return total

    assert_like_numpy(bounds, lambda: (counting(4), np.float32(1)))
    assert_like_numpy(widen, lambda: (np.int8([100]), np.int64([100])))
    with pytest.raises(TypeError, match="scalars"):
        il.jit(lambda x: np.add(x[0], 1, out=x[1]))(counting(2))


@pytest.mark.parametrize("factor", [np.int64(100), np.uint8(100), np.float32(100)])
def test_a_size_takes_the_type_of_a_numpy_scalar(factor):
    assert_like_numpy(lambda x: x * (x.shape[0] * factor), lambda: (np.uint8([1, 2]),))
    assert_like_numpy(lambda x: x * (factor * x.shape[0]), lambda: (np.uint8([1, 2]),))


def test_such_a_size_is_still_a_size():
    assert_like_numpy(lambda x: x.reshape(x.shape[0] // np.int64(2), -1), lambda: (counting(6),))
    assert_like_numpy(lambda x: x[: x.shape[0] // np.int32(2)], lambda: (counting(6),))


@pytest.mark.parametrize(
    "source",
    ["x * len(str(k))", "x * {'n2': 5}.get(f'n{x.shape[0]}', 1)", "-x if str(x.shape) == '(2,)' else x"],
)
def test_text_made_of_a_run_time_number_decides_nothing(source):
    with pytest.raises(il.ArgumentError, match="text is made of it"):
        il.jit(eval(f"lambda x, k: {source}"))(counting(2), 10)


def test_printing_a_run_time_number_costs_no_trace(capsys):
    function = il.jit(lambda x, k: print(f"{x.shape[0]} rows, " + str(k)) or x * k)
    for size in (2, 3):
        assert_array_equal(function(counting(size), size), counting(size) * size)
    assert capsys.readouterr().out.count("rows") == 1


@pytest.mark.parametrize(
    ("source", "is_free"),
    [
        ("x / len(x)", True),
        ("x.reshape(len(x), -1) * (len(x) - 1) / math.sqrt(len(x))", True),
        ("x[: len(x) // 2] + x[len(x) - 1] / float(x.shape[0])", True),
        ("x if len(x) > 3 else -x", True),
        ("x * int(np.log2(len(x))) + np.ceil(len(x) / 2).astype(int)", False),
        ("x if np.sqrt(math.sqrt(x.shape[0])) > 1.7 else -x", False),
        ("x + np.fft.fft(np.arange(len(x)) / len(x)).real", False),
        ("x + sum(range(len(x))) + len([0] * len(x)) + len(x).bit_length()", False),
        ("x * {'n6': 2}.get(f'n{len(x)}', 1) * len(json.dumps([len(x) ** 2]))", False),
        ("x * np.array([len(x), 2]).prod() * np.full(len(x), 1 / len(x))", False),
    ],
)
def test_a_length_is_a_symbol_where_it_can_be(source, is_free):
    function = eval(f"lambda x: {source}", {"np": np, "math": math, "json": json})
    jitted = il.jit(function)
    for size in (6, 10, 14):
        before = il.stats()["traces"]
        assert_like_numpy(function, lambda size=size: (counting(size),), jitted)
    assert (il.stats()["traces"] == before) == is_free


def matched(value):
    match value:
        case np.ndarray():
            return 1
        case float() | int():
            return 2
    return 3


@pytest.mark.parametrize("value", [0.5, 3, True, np.float32(2), np.array(2.0), counting(2), [1.0], None])
def test_type_tests_answer_for_the_real_argument(value):
    def function(x, k):
        kinds = (float, int, np.ndarray, np.generic, numbers.Real, list)
        answers = [
            answer
            for each in (k, x, x[0], x.sum(), x[:1], x.shape[0])
            for answer in (
                *(isinstance(each, kind) for kind in kinds),
                *(type(each) is kind for kind in kinds),
                each.__class__ is np.ndarray,
                np.isscalar(each),
                hasattr(each, "shape"),
                hasattr(each, "__len__"),
                matched(each),
            )
        ]
        return x[0] + np.array(answers)

    assert_array_equal(il.jit(function)(counting(2), value), function(counting(2), value))


class Table:
    """As pandas' classes are made."""

    def __array__(self, dtype=None, copy=None):
        return counting(2)

    def mask(self, condition):
        return self

    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize(
    ("make", "name"), [(lambda: np.matrix([[1, 2]]), "matrix"), (Table, "Table"), (lambda: [1, 2], "list")]
)
def test_an_argument_with_other_arithmetic_is_refused_by_name(make, name):
    with pytest.raises(il.DTypeError, match=f"a is a {name}.*asarray"):
        il.jit(lambda a: a * 2)(make())


def test_a_list_of_numbers_is_read_in_each_call():
    function = il.jit(lambda x, gains: x * gains + np.sum(gains))
    function(counting(2), [1.0, 2.0])
    before = il.stats()["traces"]
    assert function(counting(3), [3.0, 4.0, 5.0]).tolist() == [12, 16, 22]
    assert il.stats()["traces"] == before
    assert_like_numpy(lambda x, gains: x * gains[0], lambda: (counting(2), [1.5, 2.0]))


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ("x ** k", 2, -1),
        ("x ** k", np.int64([1, 2]), np.int64([1, -2])),
        ("np.power(2, x - k)", 1, 2),
        ("x ** -1 if k else x", False, True),
        ("(x[k], x)[1]", np.int64(1), np.int64(2)),
        ("(x[k], x)[1]", np.int64([0, -2]), np.int64([0, -3])),
        ("x & k", 1, 1.0),
        ("~(x * k)", 1, 1.0),
        ("np.pad(x, k)", (1, 0), (-1, 0)),
    ],
)
def test_what_numpy_refuses_is_refused(source, good, bad):
    function = eval(f"lambda x, k: {source}")
    jitted = il.jit(function)
    assert_like_numpy(function, lambda: (np.int64([1, 2]), good), jitted)
    with pytest.raises((ValueError, TypeError, IndexError)) as theirs:
        function(np.int64([1, 2]), bad)
    with pytest.raises(theirs.type) as ours:
        jitted(np.int64([1, 2]), bad)
    assert isinstance(ours.value, il.InlocoError)
