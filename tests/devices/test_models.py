"""Loops, cuts and sizes from data on a device, against ONNX Runtime."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._devices import finding
from inloco._runtime import device_run
from tests.helpers.arrays import floats
from tests.helpers.device_arrays import get, put, traffic
from tests.helpers.onnx_models import parse, reference


def check(device, text, **feeds):
    """With host arrays, with the device's, and bound to those."""
    model, feeds = parse(text), {name: np.asarray(each) for name, each in feeds.items()}
    program, expected = il.load(model, device=device), reference(model, feeds)
    there = {name: put(device, each) for name, each in feeds.items()}
    out = {name: put(device, np.zeros_like(each)) for name, each in expected.items()}
    program.bind(there, out=out).dispatch()
    # The later runs replay recordings.
    results = [program.run(feeds) for _ in range(3)]
    results += [
        {name: get(each) for name, each in run.items()} for run in (out, *map(program.run, [there] * 3))
    ]
    for result in results:
        for name, each in expected.items():
            assert type(result[name]) is np.ndarray
            assert_allclose(result[name], each, rtol=1e-6, strict=True)
    return program


SCAN = """(float[3] h, float[3,T] a) => (float[?] y, float[?,?] p) <float half = {0.5}> {
    y, p = Scan(h, a) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
        scan_output_axes = [1], body = g (float[3] s, float[3] u) => (float[3] t, float[3] m) {
            m = Mul(s, half) t = Add(m, u) }>
}"""


@pytest.mark.parametrize("steps", [20, 21, device_run._BATCH_STEPS + 1])
def test_a_loop_of_known_length(device, steps):
    check(device, SCAN, h=floats(3), a=floats(3, steps))


def test_an_endless_loop_can_be_interrupted(device):
    text = """(float[4] x, int64 n) => (float[4] y) <float one = {1}> {
        y = Loop(n, "", x) <body = g (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c) t = Add(s, one) }>
    }"""
    program, x = il.load(parse(text), device=device), np.zeros(4, np.float32)
    waiting = mock.patch.object(type(finding.device_named(device)), "finish", side_effect=KeyboardInterrupt)
    for run in (lambda: program(x, 10**12), program.bind(x, np.array(10**12), out=x.copy()).dispatch):
        with waiting, pytest.raises(KeyboardInterrupt):
            run()
    assert program(x, 50).tolist() == [50] * 4


def test_a_loop_that_ends_on_a_condition(device):
    text = """(float[1] x, bool go) => (float[1] y, float[?,1] rows) <float limit = {9}> {
        y, rows = Loop("", go, x) <
        body = g (int64 i, bool c, float[1] s) => (bool d, float[1] t, float[1] r) {
            t = Add(s, x) d = Less(t, limit) r = Identity(s) }>
    }"""
    check(device, text, x=np.float32([1.5]), go=True)


def test_a_shape_is_read_from_a_small_input(device):
    text = "(float[N] x, int64[2] shape) => (float[?,?] y) { r = Reshape(x, shape) y = Neg(r) }"
    program, x = check(device, text, x=floats(120), shape=[10, 12]), floats(120)
    assert_array_equal(get(program(x, put(device, [12, 10]))), -x.reshape(12, 10))


def test_results_with_counts_stay_on_the_device(device):
    text = """(float[N,2] x, bool[N] keep) => (float[?,2] y) { y = Compress<axis=0>(x, keep) }"""
    program, x = il.load(parse(text)), floats(100, 2)
    for count in (100, 70, 3, 0):
        keep = np.arange(100) < count
        assert_array_equal(get(program(put(device, x), put(device, keep))), x[keep], strict=True)


def test_tensors_stay_on_the_device_across_a_cut(device):
    text = """(float[N] x, float[1] f) => (float[?] y) <int64[1] zero = {0}> {
        a = Neg(x) g = Neg(f) end = Cast<to=7>(g) y = Slice(a, zero, end)
    }"""
    x = floats(1000)
    program = check(device, text, x=x, f=np.float32([-30]))
    with traffic(device) as seen:
        assert_array_equal(program(x, np.float32([-30])), -x[:30])
    assert max(seen.download) == 120


@pytest.mark.parametrize("count", [50, 3 * device_run._BATCH_STEPS])
def test_a_later_step_does_not_take_the_blame(device, count):
    text = """(float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = g (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c) [difference] u = Sub(s, s) v = Add(s, u) [square] t = Mul(v, v) }>
    }"""
    program = il.load(parse(text), device=device, check_numerics=True)
    for _ in range(2):
        with pytest.raises(il.NumericsError) as caught:
            program(np.float32([1.5, 10]), count)
        assert (caught.value.origin, caught.value.index, caught.value.kind) == ("square", (1,), "inf")
        assert program(np.float32([1, 0]), count).tolist() == [1, 0]
    with pytest.raises(il.NumericsError, match="input 'x'"):
        program(np.float32([np.nan, 10]), count)
