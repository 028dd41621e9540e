"""The algebra of indices, against plain integers."""

import itertools
from random import Random

import numpy as np
import pytest

from inloco._base import symbolic
from inloco._base.symbolic import Symbol, evaluate, is_nonnegative, loop_variable, step, substitute

ROWS, COLUMNS = Symbol("rows"), Symbol("columns")
ROW, COLUMN, LANE = loop_variable("i", ROWS), loop_variable("j", COLUMNS + 2), loop_variable("k", 8)
POINTS = np.array(
    [
        (rows, columns, row, column, lane)
        for rows, columns in itertools.product((1, 2, 5), (1, 3, 6))
        for row, column, lane in itertools.product(range(rows), range(columns + 2), range(8))
    ]
)
BINDINGS = dict(zip((ROWS, COLUMNS, ROW, COLUMN, LANE), POINTS.T, strict=True))


def random_pair(random, depth):
    """An expression, and its values at every point, computed without the algebra."""
    if depth == 0:
        leaf = random.choice([*BINDINGS, *BINDINGS, -3, -1, 1, 2, 4, 8])
        return leaf, BINDINGS.get(leaf, leaf)
    (left, left_values), (right, right_values) = (
        random_pair(random, random.randrange(depth)) for _ in range(2)
    )
    divisor = random.choice([2, 4, 8, 16, 3, ROWS, COLUMNS + 2, ROWS * 8])
    divisor_values = evaluate(divisor, BINDINGS)
    return random.choice(
        [
            lambda: (left + right, left_values + right_values),
            lambda: (left - right, left_values - right_values),
            lambda: (left * right, left_values * right_values),
            lambda: (left * divisor + right, left_values * divisor_values + right_values),
            lambda: (left // divisor, left_values // divisor_values),
            lambda: (left % divisor, left_values % divisor_values),
            lambda: (step(left), (np.asarray(left_values) >= 0) * 1),
            lambda: (symbolic.clamp(left, divisor), np.clip(left_values, 0, divisor_values - 1)),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_proofs_are_true(seed):
    random, proved = Random(seed), 0
    for _ in range(500):
        expression, values = random_pair(random, 4)
        assert np.all(evaluate(expression, BINDINGS) == values), expression
        for candidate, truth in ((expression, values), (7 - expression, 7 - values)):
            if is_nonnegative(candidate):
                proved += 1
                assert np.all(truth >= 0), candidate
    assert proved > 200


def test_a_flattened_index_comes_apart_again():
    flat = (ROW * (COLUMNS + 2) + COLUMN) * 8 + LANE
    assert (flat % 8, flat // 8 % (COLUMNS + 2), flat // (8 * (COLUMNS + 2))) == (LANE, COLUMN, ROW)


def test_quotient_and_remainder_recombine():
    assert ROW // COLUMNS * COLUMNS + ROW % COLUMNS == ROW


def test_a_clamp_vanishes_for_an_index_that_is_in_range():
    position = Symbol("position", 0)
    assert substitute(symbolic.clamp(position, ROWS), {position: ROW}) == ROW
