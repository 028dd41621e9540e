import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import TYPES, assert_same, sample

LINES = (Path(__file__).parents[1] / "cases" / "strided_slice.jsonl").read_text(encoding="utf-8").splitlines()
# Recorded from TensorFlow 2.22.
CASES = [json.loads(line) for line in LINES]
CAUSES = {
    "unequal_lengths": (il.ArgumentError, "unequal lengths"),
    "multiple_ellipses": (il.ArgumentError, "multiple ellipses"),
    "too_many_indices": (il.BoundsError, "too many indices"),
    "zero_stride": (il.ArgumentError, "zero stride"),
    "shrink_negative_stride": (il.ArgumentError, "shrink with a negative stride"),
    "shrink_out_of_range": (il.BoundsError, "shrink out of range"),
}


def counting(*shape):
    return np.arange(math.prod(shape), dtype="int32").reshape(shape)


def compiled():
    return il.stats()["kernels_compiled"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.sweep(one_in=12)
def test_recorded_case(case):
    x = counting(*case["shape"])
    spec = case["begin"], case["end"], case["strides"]
    masks = {name: value for name, value in case.items() if name.endswith("_mask")}
    variable, expected = il.Variable(x), x.copy()
    if "error" in case:
        error, text = CAUSES[case["error"]]
        with pytest.raises(error, match=rf"^strided_slice at test_strided_slice.py:\d+: .*{text}"):
            il.strided_slice(x, *spec, **masks)
        with pytest.raises(error, match=rf"^strided_slice_assign at test_strided_slice.py:\d+: .*{text}"):
            il.strided_slice_assign(variable, *spec, -1, broadcast=True, **masks)
    else:
        picked = np.array(case["picked"], "int32").reshape(case["out_shape"])
        assert_same(il.strided_slice(x, *spec, **masks), picked)
        value = np.asarray(-1 - counting(*case["out_shape"]))
        il.strided_slice_assign(variable, *spec, value, **masks)
        expected.reshape(-1)[case["picked"]] = value.reshape(-1)
    assert_same(variable.read(), expected)


@pytest.mark.parametrize(
    ("spec", "masks", "text"),
    [
        (([0, 0], [1], [1, 1]), {"ellipsis_mask": 3}, "unequal lengths"),
        (([0] * 3, [1] * 3, [1] * 3), {"ellipsis_mask": 3 << 8}, "multiple ellipses"),
        (([0] * 3, [1] * 3, [0] * 3), {}, "too many indices"),
        (([9, 0], [0, 0], [0, 1]), {"shrink_axis_mask": 1}, "zero stride"),
        (([9, 0], [0, 0], [-1, 0]), {"shrink_axis_mask": 1}, "negative stride"),
        (([9, 0], [0, 0], [1, 0]), {"shrink_axis_mask": 1}, "index 9 on axis 0, of size 2"),
        (([0, 9], [0, 0], [0, 1]), {"shrink_axis_mask": 2}, r"zero stride: strides\[0\]"),
        (([0] * 32, [0] * 32, [1] * 32), {"new_axis_mask": -1}, "32 entries"),
        ((0, 1, 1), {}, "must be vectors"),
        ((np.zeros((1, 1), int), [1], [1]), {}, "must be vectors"),
        (([0.5], [1], [1]), {}, "not a whole number"),
        (([0], [1], [1]), {"end_mask": "1"}, "not a whole number"),
    ],
)
def test_the_first_fault_is_reported(spec, masks, text):
    with pytest.raises(il.InlocoError, match=text):
        il.strided_slice(counting(2, 3), *spec, **masks)


def test_bounds_may_be_arrays_or_huge():
    x = counting(8)
    assert il.strided_slice(x, np.array([6]), np.array([1], "int32"), (np.int64(-2),)).tolist() == [6, 4, 2]
    assert il.strided_slice(x, [-(2**70)], [2**70], [3]).tolist() == [0, 3, 6]
    assert il.strided_slice(x, [2**63 - 1], [-(2**63)], [-(2**63)]).tolist() == [7]


def test_a_slice_is_a_copy_or_goes_to_out():
    x, out = counting(2, 3), np.zeros(3, "int32")
    assert not np.shares_memory(il.strided_slice(x, [], [], []), x)
    assert il.strided_slice(x, [1], [0], [1], shrink_axis_mask=1, out=out) is out
    assert out.tolist() == [3, 4, 5]


def test_new_bounds_compile_nothing():
    x, variable = counting(40, 9), il.Variable(counting(40, 9))
    expected = x.copy()

    def check(first, last, row):
        assert_same(il.strided_slice(x, [first, 1], [last, 8], [2, 1]), x[first:last:2, 1:8])
        assert_same(il.strided_slice(x, [last], [first], [-3]), x[last:first:-3])
        il.strided_slice_assign(variable, [row], [0], [1], x[7], shrink_axis_mask=1)
        expected[row] = x[7]

    check(1, 20, 3)
    before = compiled()
    for bounds in [(0, 40, 0), (5, 12, 39), (-30, -2, -1), (7, 1000, -40), (3, 4, 8), (-99, 5, 2), (5, 5, 1)]:
        check(*bounds)
    assert compiled() == before
    assert_same(variable.read(), expected)


def test_run_time_bounds_inside_jit():
    cache, expected = il.Variable(np.zeros((2, 30, 8), "int32")), np.zeros((2, 30, 8), "int32")

    @il.jit
    def step(keys, position):
        il.strided_slice_assign(
            cache, [0, position], [0, 0], [1, 1], keys * 2, begin_mask=1, end_mask=1, shrink_axis_mask=2
        )
        return il.strided_slice(cache, [0, position - 2], [2, position + 1], [1, 1]) + 1

    for position in range(2, 30):
        keys = sample((2, 8), "int32", position)
        expected[:, position] = keys * 2
        assert_same(step(keys, position), expected[:, position - 2 : position + 1] + 1)
        if position == 2:
            before = il.stats()
    assert [il.stats()[name] - before[name] for name in ("traces", "kernels_compiled")] == [0, 0]
    with pytest.raises(il.BoundsError, match="shrink out of range: index 30 on axis 1"):
        step(keys, 30)
    assert_same(cache.read(), expected)


def test_what_must_be_known_when_compiling():
    thin = il.jit(lambda x, stride: il.strided_slice(x, [0], [4], [stride]))
    for stride in (2, 3):
        assert_same(thin(counting(4), stride), counting(4)[::stride])
    with pytest.raises(il.ArgumentError, match="begin is a traced tensor"):
        il.jit(lambda x, begin: il.strided_slice(x, begin, [4], [1]))(counting(4), np.array([1]))


def test_inside_jit_a_slice_keeps_its_values_and_fuses():
    def swap(x):
        first = il.strided_slice(x, [0], [2], [1])
        il.strided_slice_assign(x, [0], [2], [1], il.strided_slice(x, [2], [4], [1]))
        il.strided_slice_assign(x, [2], [4], [1], first)

    x = counting(4)
    il.jit(swap)(x)
    assert x.tolist() == [2, 3, 0, 1]
    assert il.jit(lambda x: il.strided_slice(x + 1, [3], [0], [-1]) * 2).compile(x).kernel_count == 1


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (1, 1, 1, 3)])
def test_a_value_stretches_only_on_request(shape):
    variable, expected, value = il.Variable(counting(4, 3)), counting(4, 3), counting(*shape)
    with pytest.raises(il.ShapeError, match=re.escape(f"shape {shape}, but the slice has shape (2, 3)")):
        il.strided_slice_assign(variable, [1], [3], [1], value)
    assert_same(variable.read(), expected)
    il.strided_slice_assign(variable, [1], [3], [1], value, broadcast=True)
    expected[1:3] = value
    assert_same(variable.read(), expected)


@pytest.mark.parametrize("shape", [(2,), (6,), (3, 2), (2, 2, 3)])
def test_a_value_that_cannot_stretch(shape):
    with pytest.raises(il.ShapeError, match=re.escape(f"{shape} does not broadcast to (2, 3)")):
        il.strided_slice_assign(il.Variable(counting(4, 3)), [1], [3], [1], counting(*shape), broadcast=True)


def test_an_empty_slice_takes_a_value_of_any_shape():
    variable = il.Variable(counting(4))
    il.strided_slice_assign(variable, [3], [1], [1], counting(5, 7))
    assert variable.read().tolist() == [0, 1, 2, 3]


def test_python_numbers_take_the_type_of_the_variable():
    variable = il.Variable(np.zeros((2, 4), "float32"))
    il.strided_slice_assign(variable, [0, 3], [2, 0], [1, -2], [1, 2], broadcast=True)
    il.strided_slice_assign(variable, [1, 0], [0, 0], [1, 1], 0.5, shrink_axis_mask=3)
    assert variable.read().tolist() == [[0, 2, 0, 1], [0.5, 2, 0, 1]]


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (np.ones(2, "int8"), il.DTypeError),
        (np.int64(1), il.DTypeError),
        (1.5, il.DTypeError),
        ([1.5, 2], il.DTypeError),
        ("1", il.DTypeError),
        (256, il.ArgumentError),
        ([1, -1], il.ArgumentError),
    ],
)
def test_a_value_of_another_type_is_refused(value, error):
    variable = il.Variable(np.zeros(4, "uint8"))
    with pytest.raises(error, match="strided_slice_assign at"):
        il.strided_slice_assign(variable, [0], [2], [1], value, broadcast=True)
    assert not variable.read().any()


def test_the_value_may_overlap_the_slice():
    variable = il.Variable(counting(5))
    il.strided_slice_assign(variable, [1], [5], [1], np.asarray(variable)[:4])
    assert variable.read().tolist() == [0, 0, 1, 2, 3]
    il.strided_slice_assign(variable, [0], [0], [-1], variable, begin_mask=1, end_mask=1)
    assert variable.read().tolist() == [3, 2, 1, 0, 0]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep
def test_every_type(dtype):
    x, value = sample(9, dtype), sample(4, dtype, seed=1)
    expected = x.copy()
    expected[7:0:-2] = value
    il.strided_slice_assign(x, [7], [0], [-2], value)
    assert_same(x, expected)
    assert_same(il.strided_slice(x, [7], [0], [-2]), value)


def test_the_target_must_be_writable_memory():
    with pytest.raises(il.ArgumentError, match="variable must be an array"):
        il.strided_slice_assign([1, 2], [0], [1], [1], [3])
    with pytest.raises(il.AliasingError, match="read-only"):
        il.strided_slice_assign(b"ab", [0], [1], [1], [3])
