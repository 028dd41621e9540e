"""Variables that lie on a device."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from tests.helpers.arrays import floats
from tests.helpers.device_arrays import get, put, traffic


def step(variable):
    variable += 1


def zeros():
    return il.Variable(np.zeros(40, np.float32))


def test_it_stays_on_the_device_until_the_host_looks(device):
    variable, there = zeros(), il.jit(step, device=device)
    there(variable)
    with traffic(device) as seen:
        there(variable)
        il.jit(step)(variable)
    assert variable.size * 4 not in seen.upload and not seen.download
    with traffic(device) as seen:
        assert np.sum(variable) == np.sum(variable) == 120
    assert seen.download == [160]
    there(variable)
    assert "4." in repr(variable)
    assert_array_equal(pickle.loads(pickle.dumps(variable)), np.full(40, 4))


def test_direct_operators_run_where_it_lies(device):
    expected = floats(40)
    variable = il.Variable(put(device, expected))
    with traffic(device) as seen:
        variable[3:9] = floats(6)
        variable[10:30] += floats(20)
    assert not seen.download
    expected[3:9] = floats(6)
    expected[10:30] += floats(20)
    assert_array_equal(variable.read(), expected, strict=True)
    assert_array_equal(get(il.add(variable, put(device, expected))), 2 * expected)


def test_a_view_of_a_live_view_stays_live(device):
    variable, there = zeros(), il.jit(step, device=device)
    there(variable)
    live = np.asarray(variable)[5:].reshape(5, 7)
    for count in (2, 3):
        there(variable)
        assert (live == count).all()
    with traffic(device) as seen:
        variable.read()
    assert seen.download == [160]
    del live
    with traffic(device) as seen:
        there(variable)
    assert not seen.download


def test_its_overlap_with_its_live_view_is_seen(device):
    def late(variable, live):
        variable += 1
        return live[::-1] * 2

    variable = zeros()
    il.jit(step, device=device)(variable)
    with pytest.raises(il.AliasingError, match="is read after"):
        il.jit(late)(variable[:20], np.asarray(variable)[1:21])


def test_bindings_on_either_side_take_turns(device):
    variable = zeros()
    functions = [il.jit(lambda: step(variable), device=name) for name in (device, "cpu")]
    runs = [*functions, *(each.compile().bind().dispatch for each in functions)]
    for count, number in enumerate(np.random.default_rng(0).integers(0, 4, 60), 1):
        runs[number]()
        if count % 3 == 0:
            assert_array_equal(variable, np.full(40, count))


@pytest.mark.parametrize("key", [..., slice(4, 30, 2), "positions"])
@pytest.mark.sweep
def test_a_failed_call_restores_it_there(device, key):
    variable, positions, value = (
        il.Variable(floats(4000)),
        np.array([7, 3999, 7, -5]),
        np.array(np.nan, np.float32),
    )

    @il.jit(device=device)
    def write(positions, value):
        variable[positions if key == "positions" else key] = value
        il.check_numerics(variable[-1] + value, "written")

    write(positions, np.array(1, np.float32))
    expected = variable.read()
    for run in (
        lambda: write(positions, value),
        write.compile(positions, value).bind(positions, value).dispatch,
    ):
        with traffic(device) as seen, pytest.raises(il.NumericsError, match="written"):
            run()
        assert max(seen.upload + seen.download) < expected.nbytes
        assert key is ... or max(seen.allocate, default=0) < expected.nbytes
        assert_array_equal(variable, expected)


def test_threads_lose_no_update(device):
    variable, functions = zeros(), [il.jit(step, device=name) for name in (device, None, "cpu")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: functions[number % 3](variable), range(150)))
    assert_array_equal(variable, np.full(40, 150))
