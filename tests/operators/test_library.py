"""NumPy's functions beyond the array API standard, against NumPy."""

import os
import warnings
from random import Random

import numpy as np
import pytest

import inloco as il
from tests.helpers.library_calls import CALLS, EXACT, NAMES, random_call, random_operands

# INLOCO_TEST_SEEDS=start:stop runs a longer hunt.
SEEDS = range(*map(int, os.environ.get("INLOCO_TEST_SEEDS", "0:1").split(":")))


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
        if is_exact or theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(
                ours, theirs, 0, 200 * np.finfo(theirs.dtype).eps * largest, strict=True
            )


def is_quirk(name, x):
    """A ufunc reduces an axis that rank 0 lacks, and `average` divides by the size of its result."""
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
            if is_quirk(name, operands[0]):
                continue
            results.append(on_numpy(function, operands))
            if results[-1] is None:
                with pytest.raises((il.InlocoError, ValueError)):
                    compiled(*operands)
            else:
                assert_agree(compiled(*operands), results[-1], name in EXACT)
        if any(results):
            return
    pytest.fail("NumPy took none of the calls")
