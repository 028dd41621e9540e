"""The array API standard's main namespace, by the names that array-api-strict lists, against NumPy."""

import copy
import inspect

import array_api_compat
import array_api_strict as strict
import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import assert_same, edge_pairs, edge_values, sample

FUNCTIONS = {
    name: member
    for name in strict.__all__
    if inspect.isfunction(member := getattr(strict, name))
    and "array_api_strict" not in name
    and name[0] != "_"
}
ELEMENTWISE = [
    name
    for name, each in FUNCTIONS.items()
    if each.__module__.endswith("elementwise_functions") and name != "clip"
]
# `e` has the type's edge values, `x` small whole numbers in 3 rows of 5, and `k` positions below 3.
CALLS = {
    "Creation": """
        arange(x.shape[1], device=x.device); asarray(e, copy=True); empty(x.shape, dtype=x.dtype).size
        empty_like(e).size; eye(x.shape[0], 4, k=1, dtype=x.dtype); from_dlpack(e)
        full(x.shape, 1, dtype=x.dtype)
        full_like(x, 1); linspace(0, 1, x.shape[1]); meshgrid(e, e[:3]); ones(x.shape, dtype=x.dtype)
        ones_like(e, device=e.device); tril(x, k=1); triu(x); zeros(x.shape, dtype=x.dtype); zeros_like(e)
    """,
    "Types": """
        astype(e, xp.bool, copy=False, device=e.device); broadcast_arrays(x, x[0]); can_cast(x, xp.float32)
        broadcast_shapes(x.shape, (2, 1, 1)); broadcast_to(e, (2, e.shape[0])); isdtype(x.dtype, "integral")
        finfo((x + 0.5).dtype).eps; iinfo(k.dtype).bits; result_type(x, xp.int8, 1.0).itemsize
    """,
    "Manipulation": """
        concat((e, x), axis=None); expand_dims(e, axis=-1); flip(x, axis=1); moveaxis(x, 0, -1)
        permute_dims(x, (1, 0)); repeat(e, 2); repeat(x, k, axis=0); reshape(x, (5, -1), copy=True)
        roll(e, 3); squeeze(x[:1], axis=0); stack((e, e), axis=1); tile(e, (2, 2)); unstack(x, axis=1)
        take(x, k, axis=1); take_along_axis(x, k[:, None], axis=1)
    """,
    "Products": "matmul(x, x.mT); matrix_transpose(x); tensordot(x, k, axes=(0, 0)); vecdot(x, x[0])",
    "Statistics": """
        cumulative_prod(x, axis=0); cumulative_sum(x, axis=1, include_initial=True); max(e); min(e[1:])
        mean(x, axis=0); prod(x, axis=0); std(x[:2], axis=0, correction=1); sum(x, axis=1, keepdims=True)
        var(x[:2], axis=0); all(x, axis=0); any(e); diff(x, n=2, append=x); clip(e, x[0, 0], x[0, 1])
    """,
    "Searching": """
        argmax(e); argmin(x, axis=1); count_nonzero(x, axis=0); nonzero(e); searchsorted(xp.sort(e), e)
        where(e != 0, e, e[::-1]); argsort(e, stable=True); sort(x, axis=0); isin(e, e[::2])
    """,
    "Sets": "unique_all(x); unique_counts(x); unique_inverse(x); unique_values(x).shape[0]",
}
NEEDING_ORDER = ("max", "min", "clip")


def calls_of(group):
    return [each.strip() for line in CALLS[group].splitlines() for each in line.split(";") if each.strip()]


def compare(calls, ulps, **arguments):
    def evaluate(*values):
        names = {"xp": values[0].__array_namespace__(), **dict(zip(arguments, values, strict=True))}
        results = [eval(f"xp.{each}", names) for each in calls]
        return tuple(tuple(map(np.asarray, each if isinstance(each, tuple) else [each])) for each in results)

    with np.errstate(all="ignore"):
        expected = evaluate(*arguments.values())
    for call, *pair in zip(calls, il.jit(evaluate)(*arguments.values()), expected, strict=True):
        for got, wanted in zip(*pair, strict=True):
            for part in (np.real, np.imag):
                assert_same(
                    part(got), part(wanted), call, ulps * (wanted.dtype.kind in "fc"), zero_signs=False
                )


def test_every_name_has_a_case():
    called = {each.partition("(")[0] for group in CALLS for each in calls_of(group)}
    assert called == FUNCTIONS.keys() - ELEMENTWISE


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float32"])
def test_elementwise(dtype):
    a, b = edge_pairs(dtype)
    calls = []
    for name in ELEMENTWISE:
        count = len(inspect.signature(FUNCTIONS[name]).parameters)
        try:
            with np.errstate(all="ignore"):
                FUNCTIONS[name](*[strict.ones(1, dtype=getattr(strict, dtype))] * count)
        except TypeError:
            continue
        calls.append(
            "pow(a, b & 63)" if name == "pow" and "int" in dtype else f"{name}({'a, b'[: 3 * count - 2]})"
        )
    assert len(calls) >= 10
    compare(calls, 4, a=a, b=b)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("group", "dtype"),
    [*((each, "float32") for each in CALLS), *((each, "complex128") for each in [*CALLS][:5])],
)
def test_other_functions(group, dtype):
    calls, x, e = calls_of(group), sample((3, 5), dtype), edge_values(dtype.replace("complex128", "float64"))
    if dtype == "complex128":
        calls = [each for each in calls if not each.startswith(NEEDING_ORDER)]
        x, e = x + 1j * sample((3, 5), seed=1), np.stack([e, e[::-1]], 1).view(dtype)[:, 0]
    compare(calls, 4, x=x, e=e, k=np.array([2, 0, 1]))


def test_code_for_any_namespace_traces():
    def function(x):
        xp = array_api_compat.array_namespace(x)
        ranked = xp.clip(xp.sort(x, axis=-1, descending=True), -1, 2)
        padded = xp.concat(
            [ranked, xp.zeros((1, x.shape[1]), dtype=x.dtype, device=array_api_compat.device(x))]
        )
        return xp.cumulative_sum(padded.to_device(x.device), axis=0) * x.nbytes * xp.finfo(x).eps

    assert_same(il.jit(function)(sample((3, 5))), function(sample((3, 5))))


@pytest.mark.parametrize(
    ("make", "shares"),
    [
        (lambda x: np.matrix_transpose(x), True),
        (lambda x: np.unstack(x)[1], True),
        (lambda x: np.broadcast_arrays(x[0], x)[0], True),
        (lambda x: x.T.reshape(-1, order="F"), True),
        (lambda x: x.view("int32")[1:], True),
        (lambda x: x.reshape(-1, order="F"), False),
        (lambda x: np.meshgrid(x[0])[0], False),
        (lambda x: np.roll(x, 0, 0), False),
        (lambda x: copy.copy(x.T), False),
    ],
)
@pytest.mark.sweep
def test_views_see_later_writes(make, shares):
    def function(x):
        made = make(x)
        x.sort(0)
        x += 1
        return made

    x = sample((3, 5))
    expected = function(x.copy())
    assert np.array_equal(expected, make(x)) != shares
    assert_same(il.jit(function)(x), expected)
