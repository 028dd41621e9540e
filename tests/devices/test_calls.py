"""Naming devices, and calls on them with the host's arrays and their own."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._devices import finding
from inloco._runtime import timing
from tests.helpers.arrays import floats
from tests.helpers.device_arrays import affine, get, put, traffic, view
from tests.helpers.environment import seeds

SEEDS = seeds(150)


@pytest.mark.parametrize(
    "name", ["gpu", "CUDA", "cuda:", "cuda:-1", "opencl:0:1", "cpu:0", "opencl\n", "", 0, []]
)
def test_a_bad_name_fails_at_once(name):
    with pytest.raises(il.DeviceError, match="inloco devices"):
        il.jit(affine, device=name)


def test_a_number_that_is_too_high_fails_at_once(device):
    with pytest.raises(il.DeviceError, match=":99"):
        il.jit(affine, device=device.partition(":")[0] + ":99")


def test_the_list_has_every_kind_and_says_why_one_is_absent():
    listings = finding.list_devices()
    assert {each.name.partition(":")[0] for each in listings} == {"cuda", "opencl"}
    for each in listings:
        if each.memory is None:
            with pytest.raises(il.DeviceError) as caught:
                il.jit(affine, device=each.name)
            assert str(caught.value) == each.description
        else:
            assert finding.device_named(each.name).name == each.name and each.memory > 0


def test_results_are_where_the_arguments_are(device):
    x, on_device, anywhere = floats(5, 9), il.jit(affine, device=device), il.jit(affine)
    with traffic(device) as seen:
        assert_array_equal(on_device(x), affine(x), strict=True)
    assert (seen.upload, seen.download) == ([x.nbytes], [x.nbytes])
    for function in (on_device, anywhere, anywhere.compile(x)):
        assert_array_equal(get(function(put(device, x))), affine(x), strict=True)
        assert_array_equal(function(x), affine(x), strict=True)
    assert_array_equal(get(anywhere(anywhere(put(device, x)))), affine(affine(x)))


def test_arrays_of_the_host_and_a_device_mix(device):
    x, y = floats(5, 9), floats(5, 9, seed=1)
    there, here = put(device, 0 * x), 0 * x
    assert_array_equal(get(il.add(put(device, x), y)), x + y)
    assert il.add(x, y, out=there) is there
    assert il.add(there, y, out=here) is here
    assert_array_equal(here, x + y + y)
    assert_array_equal(il.add(x, y), x + y, strict=True)


def test_an_array_is_never_moved_to_another_device(device):
    with pytest.raises(il.DeviceError, match=r"affine at .*: x is on \w+:0, .* 'cpu'"):
        il.jit(affine, device="cpu")(put(device, floats(3)))
    with pytest.raises(il.DeviceError, match="out= is on"):
        il.jit(affine, device="cpu")(floats(3), out=put(device, floats(3)))
    with pytest.raises(il.ArgumentError, match="copy it to the host"):
        il.reshape(floats(6), put(device, [2, 3]))
    with pytest.raises(il.DeviceError, match="copy it to the host"):
        il.sparse.CSRMatrix.from_dense(put(device, floats(3, 3)))
    with pytest.raises(il.DeviceError, match="copy it to the host"):
        il.TensorBuffer.create_dynamic("float32").load_array(put(device, floats(3)))


def test_a_call_on_device_arrays_neither_copies_nor_waits(device):
    function, x, y = il.jit(affine), put(device, floats(5, 9)), put(device, floats(5, 9))
    function(x, out=y)
    with traffic(device) as seen:
        for _ in range(3):
            function(x, out=y)
    assert not (seen.upload or seen.download or seen.finish or seen.allocate)


def test_written_arguments_come_back_as_they_were_passed(device):
    def scale(x):
        x *= 2
        x += 1
        return x

    values, function = floats(5, 9), il.jit(scale, device=device)
    here, there = values.copy(), put(device, values)
    assert function(here) is here
    assert_array_equal(here, affine(values))
    assert_array_equal(get(function(there)), affine(values))
    assert_array_equal(get(there), affine(values))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_arrays(device, shape):
    x, function = np.asarray(floats(*shape)), il.jit(affine, device=device)
    assert_array_equal(function(x), affine(x), strict=True)
    assert_array_equal(get(function(put(device, x))), affine(x), strict=True)


def test_host_arrays_travel_in_any_layout(device):
    function, x = il.jit(affine, device=device), floats(12, 10)
    askew = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    askew[...] = x
    stretched = np.broadcast_to(x[:, 0, None], (12, 1000))
    for each, size in [(x.T[::-1], 480), (x[::2, 1:], 216), (askew, 480), (stretched, 48)]:
        with traffic(device) as seen:
            assert_array_equal(function(each), affine(each), strict=True)
        assert seen.upload == [size]
    brain = x.astype(ml_dtypes.bfloat16)[:, 1:]
    assert_array_equal(function(brain), il.jit(affine, device="cpu")(brain), strict=True)


def random_view(random, shape):
    """Its offset, shape and strides. Few classes of strides come up, since each has a kernel."""
    columns = shape[1]
    inner = int(random.choice([-1, 1]) * random.integers(17, 20))
    outer = int(random.choice([-1, 1]) * (abs(inner) * columns + random.integers(1, 4)))
    strides = (columns, 1) if random.random() < 0.3 else (outer, inner)
    low = -sum(min(0, stride * (size - 1)) for stride, size in zip(strides, shape, strict=True))
    return low + int(random.choice([0, 0, 1, 17, 18, 1200])), shape, strides


@pytest.mark.parametrize("is_on_host", [False, True])
def test_any_strides_and_overlap_give_what_separate_buffers_would(device, is_on_host):
    function = il.jit(affine, device=device)
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        shape = (int(random.integers(2, 4)), 9)
        source = random_view(random, shape)
        target = source if seed % 5 == 0 else random_view(random, shape)
        expected = floats(2000, seed=seed)
        flat = expected.copy() if is_on_host else put(device, expected)
        view(expected, *target)[...] = affine(view(expected, *source))
        function(view(flat, *source), out=view(flat, *target))
        assert_array_equal(flat if is_on_host else get(flat), expected, err_msg=str(seed))


def test_outputs_that_cannot_be_written_are_refused(device):
    flat, function = put(device, floats(100)), il.jit(affine)
    with pytest.raises(il.AliasingError, match="overlaps itself"):
        function(floats(5, 9), out=view(flat, 0, (5, 9), (4, 1)))
    with pytest.raises(il.AliasingError, match="both written"):
        il.jit(lambda x: (x, -x))(floats(9), out=(view(flat, 0, (9,), (1,)), view(flat, 8, (9,), (1,))))
    with pytest.raises(il.AliasingError, match="without being exactly"):
        function.compile(floats(9)).bind(view(flat, 0, (9,), (1,)), out=view(flat, 1, (9,), (1,)))
    assert_array_equal(get(flat), floats(100))


def test_a_binding_replays_one_recording(device):
    values = floats(5, 9)
    x, program = put(device, values), il.jit(lambda x, s: x * s).compile(values, 1.0)
    with traffic(device) as seen:
        binding = program.bind(x, 2.0, out=x)
    assert seen.record == [1]
    with traffic(device) as seen:
        for _ in range(3):
            binding.dispatch()
    assert not any(vars(seen).values())
    assert_array_equal(get(x), values * 8)


def test_a_binding_of_host_arrays_sees_what_they_hold_now(device):
    x, y = floats(5, 9), floats(5, 9)
    binding = il.jit(affine, device=device).compile(x).bind(x, out=y)
    for seed in range(3):
        x[...] = floats(5, 9, seed=seed)
        binding.dispatch()
        assert_array_equal(y, affine(x))


def lookup(table):
    return lambda indices: il.take(table, indices)


def test_weights_are_sent_once_and_the_status_is_read_once(device):
    table, indices = np.arange(5000, dtype=np.float32), put(device, np.arange(40))
    function = il.jit(lambda indices: il.take(np.arange(5000, dtype=np.float32), indices), device=device)
    with traffic(device) as seen:
        assert_array_equal(get(function(indices)), table[:40])
        assert_array_equal(get(function(view(indices, 0, (20,), (2,)))), table[:40:2])
    assert seen.upload.count(table.nbytes) == 1
    with traffic(device) as seen:
        function(indices)
    assert not seen.upload and len(seen.download) == 1


def test_a_failure_leaves_the_next_run_clean(device):
    table, indices, out = floats(5000), np.arange(40), floats(40)
    program = il.jit(lookup(put(device, table)), device=device).compile(indices)
    for run in (lambda: program(indices, out=out), program.bind(indices, out=out).dispatch):
        for last in (5000, 39, -5001, 7):
            indices[-1] = last
            if abs(last) < 5000:
                run()
                assert_array_equal(out, table[indices])
            else:
                with pytest.raises(il.BoundsError, match=f"take at .*index {last}"):
                    run()


def test_a_new_number_or_index_needs_no_new_plan(device):
    x, function = floats(5, 9), il.jit(lambda x, row, s: x[row] * s)
    there = put(device, x)
    function(there, 1, 1.0)
    before = il.stats()
    for row in (1, 2, 2, 2, 3):
        assert_array_equal(get(function(there, row, row + 0.5)), x[row] * np.float32(row + 0.5))
    assert il.stats() == before


def test_release_frees_the_arena(device):
    function, x = il.jit(affine, device=device), floats(5, 9)
    function(x)
    for allocations in (0, 1):
        with traffic(device) as seen:
            function(x)
        assert len(seen.allocate) == allocations
        function.release()


def test_no_argument_is_kept_alive(device):
    function, x = il.jit(affine), put(device, floats(5, 9))
    for _ in range(3):
        function(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_result_that_is_too_large_is_refused(device):
    huge = view(put(device, floats(1)), 0, (2**22, 2**22), (0, 0))
    with pytest.raises(il.ShapeError, match=r"affine at .*not enough memory"):
        il.jit(affine)(huge)


def test_threads_call_at_once(device):
    function = il.jit(affine, device=device)

    def work(seed):
        x = floats(3 + seed % 4, 9, seed=seed)
        assert_array_equal(get(function(put(device, x))) if seed % 3 else function(x), affine(x))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(200)))
    finally:
        sys.setswitchinterval(interval)


def test_tensor_buffers_travel_as_host_arrays(device):
    x = floats(5, 9)
    source, target = il.TensorBuffer.create_dynamic("float32"), il.TensorBuffer.create_dynamic("float32")
    source.load_array(x, x.shape)
    il.jit(affine, device=device)(source, out=target)
    assert_array_equal(target, affine(x))
    il.jit(affine)(put(device, x[:2]), out=target)
    assert_array_equal(target, affine(x[:2]))


def test_a_directml_program_takes_flat_buffers_on_the_device(device):
    source, target = (il.TensorDesc((2, 3), "float32", strides) for strides in ((1, 2), (4, 1)))
    program = il.directml.compile_operator(
        "ELEMENT_WISE_NEGATE", InputTensor=source, OutputTensor=target, device=device
    )
    flat = np.arange(1, 7, dtype=np.float32)
    assert program(flat).tolist() == get(program(put(device, flat))).tolist() == [-1, -3, -5, 0, -2, -4, -6]


def test_strided_slices_of_device_arrays(device):
    x = put(device, np.arange(20, dtype=np.float32))
    il.strided_slice_assign(x, [2], [4], [1], [-1, -2])
    assert get(il.strided_slice(x, [1], [-15], [1])).tolist() == [1, -1, -2, 4]


def test_a_sparse_matrix_is_sent_once(device):
    dense = np.triu(np.arange(81, dtype=np.float32).reshape(9, 9))
    matrix, vector = il.sparse.CSRMatrix.from_dense(dense), np.arange(9, dtype=np.float32)
    there, product = put(device, vector), il.jit(lambda a, b: a @ b, device=device)
    assert_array_equal(get(matrix @ there), dense @ vector)
    assert_array_equal(product(matrix, vector), dense @ vector, strict=True)
    with traffic(device) as seen:
        product(matrix, there)
    assert not seen.upload
    assert_array_equal(il.sparse.multiply(matrix, put(device, np.float32(2))).to_dense(), dense * 2)
    assert_array_equal(product(il.sparse.CSRMatrix.from_dense(dense * 1j), vector), dense @ vector * 1j)


def test_each_kernel_can_be_timed(device):
    x, y = floats(5, 9), floats(5, 9)
    with timing.recording() as spans:
        program = il.jit(affine, device=device).compile(x)
        program(x)
        program.bind(x, out=y).dispatch()
    assert_array_equal(y, affine(x))
    assert [(span.piece, span.threads) for span in spans] == [(0, 0)] * 2
