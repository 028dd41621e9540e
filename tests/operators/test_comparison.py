"""The comparison that the operator tests rely on."""

import numpy as np
import pytest

from tests.helpers.edge_values import assert_same


@pytest.mark.parametrize(
    ("actual", "expected", "ulps"),
    [(-0.0, 0.0, 0), (np.nan, 1.0, 4), (1.0, np.nan, 4), (1.0, np.inf, 4), (1 + 5 * 2.0**-52, 1.0, 4)],
)
def test_the_comparison_notices_a_difference(actual, expected, ulps):
    with pytest.raises(AssertionError):
        assert_same(np.array([actual]), np.array([expected]), ulps=ulps)
