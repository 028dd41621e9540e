"""The watched copy of a function does what the function does, whatever syntax it has."""

import contextlib
import difflib
import fractions
import textwrap
import traceback
import types

import numpy as np
import pytest

import inloco as il
from inloco._tracing.capture.rewriting import rewritten


def rewritten_module(module):
    copy = types.ModuleType(module.__name__)
    exec(rewritten(module.__spec__.loader.get_code(module.__name__)), vars(copy))
    return copy


def test_modules_of_the_standard_library_still_work():
    text = " ".join(map(str, range(0, 3000, 7)))
    assert rewritten_module(textwrap).wrap(text, 23) == textwrap.wrap(text, 23)
    ours, theirs = (each.Fraction("-3.25") ** -2 % 3 + 1 for each in (rewritten_module(fractions), fractions))
    assert str(ours) == str(theirs)


class Counter:
    total = 0

    def __enter__(self):
        self.total += 1
        return self

    def __exit__(self, kind, *_):
        return kind is KeyError

    def __eq__(self, other):
        return NotImplemented


def doubling(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


def syntax(x):
    found = []

    @doubling
    @doubling
    def inner(a, /, b=2, *rest, c, **others):
        nonlocal found
        found = [*found, len(rest), len(others)]
        return a + b + c

    @contextlib.contextmanager
    def stepping():
        try:
            yield from (1,)
        finally:
            found.append(9)

    class Local(Counter):
        total = len(found) + 5

        def __enter__(self):
            return super().__enter__().total

    with Local() as total, stepping() as one:
        found += [total, one, Counter() == Counter(), {}[0]]
    first, *others = (n * n for n in range(4) if n != 2)
    found[len(found) :] = others[::-1]
    del found[0]
    while (first := first + 1) < 3 or not found:
        try:
            assert first > 1, "small"
        except AssertionError as error:
            found.append(len(f"{error!s:>{first + 7}}"))
            continue
    match {"key": (1, 2)}:
        case {"key": [low, high]} if 0 < low < high:
            found += [-low, +high, ~high, low in found, low not in found, (found and 3) or 4]
    found.append(inner(1, *others, c=3, **dict.fromkeys("d")) + eval("first + 1") + (lambda: lambda: 7)()())
    found.append(int(difflib.SequenceMatcher(None, "abcd", "abxd").ratio() * 4))
    return x + np.array(found)


def test_all_kinds_of_syntax_work_under_the_watch():
    assert il.jit(syntax)(np.zeros(1)).tolist() == syntax(np.zeros(1)).tolist()


def test_long_jumps_and_handlers_reach_their_targets():
    body = "".join(f"            total += {number} if turn else -1\n" for number in range(400))
    namespace = {}
    exec(
        "def function(x):\n    total = 0\n    for turn in range(3):\n"
        f"        try:\n{body}            1 / turn\n"
        "        except ZeroDivisionError:\n            total *= 2\n    return x + total",
        namespace,
    )
    assert il.jit(namespace["function"])(np.zeros(1))[0] == namespace["function"](0)


def test_a_traceback_has_the_functions_own_lines():
    def function(x):
        x = x + 1
        return x + {}["missing"]

    with pytest.raises(KeyError) as caught:
        il.jit(function)(np.zeros(1))
    (frame,) = [
        each
        for each in traceback.extract_tb(caught.tb)
        if each.name == "function" and each.filename == __file__
    ]
    assert frame.line == 'return x + {}["missing"]'
