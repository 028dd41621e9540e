"""The benchmark's everyday functions at tiny sizes, against NumPy."""

import numpy as np
import pytest

import inloco as il
from benchmarks.everyday.cases import CASES, TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_everyday_function_agrees_with_numpy(case):
    jitted = il.jit(case.function)
    for size in (11, 19):
        arguments = case.arguments(size)
        np.testing.assert_allclose(
            jitted(*arguments), case.function(*arguments), TOLERANCE, TOLERANCE, strict=True
        )
