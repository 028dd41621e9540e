from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from inloco._artifact.encoding import TRANSIENT, NotStorable, dumps, loads, stored
from inloco._base.symbolic import Symbol, loop_variable, step


@stored
class Pair(NamedTuple):
    left: object
    right: object


@stored
@dataclass(eq=False)
class Box:
    held: object
    scratch: object = field(default=None, metadata=TRANSIENT)


def test_plain_data_comes_back_with_its_types():
    n, m = Symbol("n"), Symbol("m", None)
    sizes = [n, (n + 3) // 4 * m - step(n - m) * 7, loop_variable("i", n * 2) % 3]
    atoms = [None, True, 1, 1.0, -0.0, float("inf"), 2**80, "\ud800\n", b"", b"\0\xff"]
    value = {(1, (2,)): Pair(atoms, sizes), n: [{3}, frozenset("a"), range(9, 1, -2), np.dtype("e"), (), {}]}
    again = loads(dumps(value))
    assert again == value
    assert repr(again) == repr(value)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float64", ml_dtypes.bfloat16])
def test_arrays_come_back_aligned_and_read_only(dtype):
    whole = np.arange(24).reshape(2, 3, 4).astype(dtype)
    arrays = [whole, whole.T, whole[:0], whole[0, 0, 1, ...]]
    for old, new in zip(arrays, loads(dumps([b"odd", *arrays]))[1:], strict=True):
        np.testing.assert_array_equal(new, old, strict=True)
        assert not new.flags.writeable
        assert not new.size or new.ctypes.data % 64 == 0


def test_shared_objects_stay_shared_and_transient_fields_are_left_out():
    box = Box((1, 2), scratch=print)
    one, other, third = loads(dumps([box, box, Box(box.held)]))
    assert one is other is not third
    assert (one.held, one.scratch, third.held) == ((1, 2), None, (1, 2))


def test_nothing_else_is_stored():
    with pytest.raises(NotStorable, match="function"):
        dumps(Box(lambda: 0))
