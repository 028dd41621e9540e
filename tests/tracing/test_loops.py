"""`range`, `while_loop` and `cond` under jit, against the plain function."""

import copy
import itertools
import math
import pickle
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il


def vector(size=7, dtype=np.float64):
    return np.random.default_rng(size).random(size).astype(dtype)


def traces_for(function, *calls):
    """Compares the results and the arguments of each call, and gives the number of further traces."""
    jitted, counts = il.jit(function), []
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        actual, expected = jitted(*ours), function(*theirs)
        results = zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
        for got, wanted in [*results, *zip(ours, theirs, strict=True)]:
            if wanted is not None:
                assert_allclose(got, wanted, rtol=1e-6, strict=True)
        counts.append(il.stats()["traces"])
    return counts[-1] - counts[0]


def test_outside_jit_they_are_plain_python():
    assert il.range(9, 2, -3) == range(9, 2, -3)
    assert il.while_loop(lambda n: n < 100, lambda n: n * 3, 1) == 243
    assert il.cond(np.float32(0), lambda a: 1 / 0, lambda a: a + 1, 2) == 3


def test_the_star_import_leaves_pythons_range():
    exec("from inloco import *", namespace := {})
    assert "cond" in namespace and "range" not in namespace and "range" in dir(il)


def test_a_triangular_nest_serves_every_size():
    def cholesky(a):
        for i in il.range(len(a)):
            for j in il.range(i):
                total = 0
                for k in il.range(j):
                    total += a[i, k] * a[j, k]
                a[i, j] = (a[i, j] - total) / a[j, j]
            a[i, i] = math.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
        return np.tril(a), i

    matrices = [np.cov(vector(size * 20).reshape(size, 20)) for size in (6, 9)]
    assert traces_for(cholesky, *zip(matrices)) == 0


def test_the_index_is_a_python_int():
    def function(x, out):
        n = len(x)
        for turn, i in enumerate(reversed(il.range(n)), 1):
            weight = i * 0.5 + 1 / (i + 1) + 2**i + 2**-i + abs(i - 3) + max(i, 2) + round(i / 2) + (i << 2)
            weight += math.hypot(i, 1, 2) + min([i, 4, n])
            x[i] = x[i - 1] * weight + x[(i + 1) % n] * turn + np.where(i % 2 == 0, 1, 2) + np.float32(i)
            out[i] = (isinstance(i, int) and i < n) + (i == turn) + (-i // 2) + int(math.sqrt(i))
        return x * i

    assert traces_for(function, *((vector(n, np.float32), np.zeros(n, np.int8)) for n in (7, 9))) == 0


def test_bounds_come_from_arguments_and_from_data():
    def function(edges, x, tile):
        sums, slices = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
        for row in il.range(len(sums)):
            for k in il.range(edges[row], edges[row + 1]):
                sums[row] += x[k]
            slices[row] = x[edges[row] - 1 : edges[row + 1] + 2].sum()
        for start in il.range(0, len(x), tile):
            x[start : min(start + tile, len(x))] += x[max(start - 2, 0) : start].sum()
        return sums, slices

    calls = (np.array([0, 2, 2, 7, 3]), vector(7), 3), (np.array([1, 4, 9]), vector(9), 4)
    assert traces_for(function, *calls) == 0
    traces_for(function, (np.array([0, 0, 0]), vector(0), 3))


def test_numbers_take_the_types_that_numpy_gives_them():
    def function(x, turns):
        total, count, drift, last, z = 0, 0, 0.1, None, 0j
        for i in il.range(turns):
            total += x[i]
            count += 1
            # The first turn has this sum in float64.
            drift = (drift + 0.2) * x[i]
            last = x * i if last is None else last + x
            z = z * 0.5j + x[i] * 1j**i
        return total, count, drift, -1 if last is None else last, z

    assert traces_for(function, *((vector(7, np.float32), turns) for turns in (5, 3))) == 0
    traces_for(function, (vector(7, np.float32), 0))


def test_exchanged_buffers_hold_what_they_would_in_python():
    def smooth(old, new, steps):
        for _ in il.range(steps):
            new[1:-1] = (old[2:] + old[:-2]) / 2
            old, new = new, old
        return old * 1

    def marked(old, new, steps):
        for _ in il.range(steps):
            new[1:] = old[:-1]
            old, new = new, old
        old[0] = 9

    calls = [(vector(), -vector(), steps) for steps in (3, 4, 7)]
    assert traces_for(smooth, *calls) == 0
    assert traces_for(marked, *calls) == 1
    traces_for(lambda x: smooth(np.arange(7.0), np.ones(7), len(x)), (vector(),))


def test_only_the_first_turn_writes_an_argument_whose_name_is_bound_anew():
    def function(u):
        for _ in il.range(3):
            u[0] += 1
            u = u[::-1] * 2
        return u

    traces_for(function, (vector(),))


@dataclass
class Tally:
    total: float = 0.0

    def add(self, x):
        for i in il.range(len(x)):
            self.total += x[i]


def test_cells_attributes_and_items_are_carried():
    def function(x):
        tally, seen, kept, out = Tally(), {"largest": -math.inf}, 0, np.zeros(len(x))

        def keep(value):
            nonlocal kept
            out[kept] = value
            kept += 1

        for i in il.range(len(x)):
            tally.add(x[:i])
            seen["largest"] = max(seen["largest"], x[i])
            il.cond(x[i] > 0.5, keep, lambda value: None, x[i])
        return tally.total, seen["largest"], out[:kept]

    assert traces_for(function, (vector(7),), (vector(12),)) == 0


def test_captured_arrays_and_variables_are_updated_in_place():
    captured, variable, matrix = np.zeros(7), il.Variable(np.zeros(7)), np.float64([[2, 0], [0, 4]])

    @il.jit
    def function(x):
        backwards, counts = captured[::-1], np.zeros(2)
        for i in il.range(len(x)):
            backwards[i] += x[i]
            variable[i] = captured.sum()
            counts[0] += 1
            if matrix[0, 0] > 1:
                counts[1] += matrix[1, 1]
        return counts

    assert function(vector()).tolist() == [7, 28]
    assert_array_equal(captured, vector()[::-1])
    assert_allclose(variable.read(), vector().cumsum())


def test_while_loop_and_cond_take_trees():
    def function(x, limit):
        def step(state):
            x[state["turns"] % len(x)] += 1
            scale, shift = il.cond(state["turns"] % 2 == 0, lambda: (0.5, x[0]), lambda: (0.25, 0))
            return {"turns": state["turns"] + 1, "y": state["y"] * scale + shift / 1000, "name": "y"}

        last = il.while_loop(
            lambda state: state["y"].max() > limit, step, {"turns": 0, "y": x * 9, "name": "y"}
        )
        return last["turns"], last["y"]

    assert traces_for(function, (vector(), 0.1), (vector(9), 100.0)) == 0


def test_a_branch_that_replaces_an_array_leaves_the_old_one_to_its_other_names():
    def function(u, flags):
        total = 0
        for i in il.range(len(flags)):
            old = u
            u = il.cond(flags[i], lambda v: v[::-1] + 1, lambda v: v, u)
            u = il.cond(flags[i - 1], lambda v: v, np.cumsum, u)
            total += old.sum()
        return u + 0, total

    traces_for(function, (vector(), vector(9) > 0.5))


def test_names_that_the_last_turn_binds_to_one_array_share_it():
    def function(x):
        for _ in il.range(3):
            x = new = x[::-1] / 2
        x[0] = 3
        return new

    traces_for(function, (vector(),))


def test_a_python_number_is_not_passed_off_as_a_type_that_would_change_it():
    @il.jit
    def function(x, turns):
        last = 0 if x.dtype == np.uint8 else 1e300
        for i in il.range(turns):
            last = x[i]
        return last - 1

    for x in (np.uint8([5, 4]), np.float32([5, 4])):
        assert function(x, np.array(2)) == 3
        with pytest.raises(il.ArgumentError, match=f"last is a Python number or {x.dtype}"):
            function(x, np.array(0))
    with pytest.raises(il.ArgumentError, match="Python number or uint8"):
        il.jit(lambda x: il.cond(x[0] > 0, lambda: x[0], lambda: 100) * 3)(np.uint8([0]))


def test_an_integer_that_meets_a_float_is_never_rounded():
    @il.jit
    def greatest(x):
        best = -math.inf
        for i in il.range(x[0]):
            best = max(best, x[i])
        return best

    @il.jit
    def first_or_half(x):
        return il.cond(x[0] > 0, lambda: x[1], lambda: 0.5)

    for function in (greatest, first_or_half):
        assert function(np.array([2, 2**53, 0])) == 2**53
        with pytest.raises(il.ArgumentError, match="would be rounded"):
            function(np.array([2, 2**53 + 1, 0]))


def test_only_what_runs_can_fail():
    @il.jit
    def function(x, turns):
        for i in il.range(turns):
            x[i] = il.cond(x[0] < 0, lambda _: x[100], lambda j: x[j] + 6 // (4 - j), i)

    function(x := np.zeros(6), 4)
    assert x.tolist() == [1, 2, 3, 6, 0, 0]
    with pytest.raises(il.BoundsError, match="100"):
        function(-np.ones(6), 4)
    with pytest.raises(il.ArgumentError, match="divided by zero"):
        function(np.zeros(6), 5)
    with pytest.raises(il.BoundsError, match=r"test_loops\.py"):
        function(np.zeros(2), 3)


def test_a_python_int_never_wraps():
    @il.jit
    def function(out, turns):
        power = 1
        for i in il.range(turns):
            power *= 1000
            out[0] = i * 30
        return power + 3 ** (43 - i)

    assert function(np.zeros(1, np.int8), 5) == 1000**5 + 3**39
    with pytest.raises(il.ArgumentError, match="does not fit int8"):
        function(np.zeros(1, np.int8), 6)
    with pytest.raises(il.ArgumentError, match="64 bits"):
        function(np.zeros(1), 7)


def test_anywhere_but_in_a_for_statement_it_unrolls():
    def function(x):
        def items():
            for i in il.range(2):
                yield i + 1

        turns, total = iter(il.range(1, 4)), 0
        for i, j in zip(turns, [4, 5], strict=False):
            total += i * j
        for i in il.range(3):
            if len(x) > 5:
                continue
            x[i] = 0
        else:
            total += sum([x[i * j] for i in il.range(2) for j in il.range(3)]) + sum(items())
        return x * total + len(list(il.range(len(x)))) + sum(j for j in il.range(3))

    traces_for(function, (vector(),))


def summed(x):
    total = 0
    for i in il.range(len(x)):
        total += np.log(x[i])
    return total


def test_a_loop_is_compiled_pickled_and_checked():
    program = il.jit(summed, check_numerics=True).compile(il.TensorDesc(("n",), "float64"))
    copied = pickle.loads(pickle.dumps(program))
    assert_allclose(copied(vector()), summed(vector()))
    with pytest.raises(il.NumericsError, match=r"log at test_loops\.py"):
        copied(np.float64([1, 2, -1]))


def test_a_long_plain_loop_of_plain_work_does_not_warn():
    with warnings.catch_warnings(action="error"):
        traces_for(lambda x: x * sum(i % 3 for i in range(5000)), (vector(),))


OUTSIDE = SimpleNamespace(calls=0, log=[])
REFUSED = {
    "break": "break, a return or an exception",
    "return x": "break, a return or an exception",
    "if i == 2: x[i] = 0": r"np\.where, il\.cond",
    "if x[i] > 0: break": r"il\.while_loop",
    "items.append(i)": "changes items",
    "table[len(table)] = 1": "changes table",
    "OUTSIDE.calls += 1": r"changes OUTSIDE\.calls",
    "OUTSIDE.log.append(1)": r"changes OUTSIDE\.log",
    "x[i] = next(counter)": "advance it only once",
    "x[i] = next(turns)": "advance it only once",
    "x[i] = generator.random()": "changes generator",
    "x[i] = items[i]": "index an array",
    "x = np.concatenate([x, x])": "before a turn",
    "text += 'a'; x[0] = len(text)": "before a turn",
    "for j in range(i): x[j] = 0": r"il\.range",
    "for j in il.range(i): last = x[j]\nx[i] = last": "no value if there are no turns",
    "for j in il.range(0.5 * i): pass": "single integers",
    "for j in il.range(0, 5, 0): pass": "step cannot be 0",
    "try: x[i] = 1 if i else 2\nexcept Exception: pass": r"np\.where, il\.cond",
    "try:\n for j in il.range(3): raise KeyError\nexcept KeyError: pass": "an exception leaves",
    "il.cond(x[0] > 9, lambda: table['key'], lambda: 1)": "raises KeyError.* while it is traced",
    "for j in il.range(i): count = (count - 1) * np.uint8(x[j])\nx[i] = count": "Python number or uint8",
    "x[i] = math.sin(x[i] + math.inf)": "Python would raise",
    "x[i] = 2 ** (3 - i)": "make the base a float",
    "x[i] = y[0]; y = x[::-1]": "bind it to a copy",
    "y = il.cond(x[0] > 0, lambda: x, lambda: x + 1); y[0] = 1": "bind the name to a copy",
    "il.cond(x[0] > 0, lambda: items, lambda: [3, 4])[0] = 1": "change a copy",
    "for j in il.range(3): late = lambda j=j: j\nx[0] = late()": "cannot be used after it",
    "il.cond(x > 0, lambda: 1, lambda: 2)": r"any\(\) or all\(\)",
    "il.cond(x[0] > 0, lambda: x, lambda: x[1:])": "after one branch",
    "il.cond(x[0] > 0, lambda: items.pop(), lambda: 1)": "changes items",
    "il.while_loop(lambda y: y.sum() > 0, lambda y: y[1:], x)": "before a turn",
}


@pytest.mark.sweep
@pytest.mark.parametrize("body", REFUSED)
def test_a_refusal_names_the_line_and_the_remedy(body):
    text = f"""
def function(x):
    y, items, table, text, counter = x * 2, [1, 2], {{}}, "", itertools.count()
    generator, turns = np.random.default_rng(0), iter(il.range(99))
    for i in il.range(len(x)):
        count = 0
        {body.replace(chr(10), chr(10) + " " * 8)}
    return x
"""
    namespace = {"il": il, "np": np, "math": math, "itertools": itertools, "OUTSIDE": OUTSIDE}
    exec(compile(text, "script.py", "exec"), namespace)
    with pytest.raises(il.InlocoError, match=rf"script\.py:\d+.*{REFUSED[body]}"):
        il.jit(namespace["function"])(vector())
    assert vars(OUTSIDE) == {"calls": 0, "log": []}
