"""Random loops and branches under jit, against the plain function."""

import copy

import numpy as np
import pytest

import inloco as il
from tests.helpers.environment import seeds
from tests.helpers.random_loops import random_arguments, random_function

SEEDS = seeds(12)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function_does_what_python_does(seed):
    function, text = random_function(seed)
    jitted = il.jit(function, check_numerics=seed % 4 == 1)
    for size, turns in ((6, 3), (7, 2)):
        ours = random_arguments(seed, size, turns)
        theirs = copy.deepcopy(ours)
        try:
            expected = function(*theirs)
        except IndexError:
            expected = None
        try:
            actual = jitted(*ours)
        except il.AliasingError as error:
            # Only a name that is bound to another array can make the memory behind it uncertain.
            assert "copy()" in str(error) and "bind" in str(error), text
            pytest.skip("its aliases are refused")
        except il.BoundsError:
            assert expected is None, text
            continue
        assert expected is not None, text
        for got, wanted in zip([*actual, *ours], [*expected, *theirs], strict=True):
            np.testing.assert_array_equal(got, wanted, text)
