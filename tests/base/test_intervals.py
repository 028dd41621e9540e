"""Bounds of expressions and questions about counts, against trying every value."""

import random
from itertools import product

import pytest

from inloco._base import guards
from inloco._base.symbolic import Symbol, evaluate, step

SIZE = Symbol("n")


def expression(generator, leaves, depth):
    if not depth:
        return generator.choice([*leaves, generator.randint(-3, 6)])
    left, right = (expression(generator, leaves, generator.randrange(depth)) for _ in range(2))
    divisor = generator.choice([2, 3, generator.choice(leaves) + 1])
    return generator.choice([left + right, left - right, left * right, left // divisor, step(left) * right])


@pytest.mark.parametrize("seed", range(4))
def test_answers_hold_for_all_values_of_the_counts(seed):
    generator = random.Random(seed)
    for _ in range(25):
        active = guards.Guards({SIZE: generator.randint(3, 6)})
        with active.active():
            first = guards.new_count("a", 0, SIZE)
            second, least = guards.new_count("b", 1, 2 * first + 1), guards.least(first, 2)
            value = expression(generator, [SIZE, first, second, least], 3)
            is_sure, bound = guards.is_always_at_most(0, value), active.upper_bound(value)
        for size, one, other in product(range(1, 7), range(7), range(1, 14)):
            if one <= size and other <= 2 * one + 1 and active.hold_for({SIZE: size}):
                actual = evaluate(value, {SIZE: size, first: one, second: other, least: min(one, 2)})
                assert actual <= evaluate(bound, {SIZE: size}) and (actual >= 0 or not is_sure)
