"""The CUDA device against the simulated driver. `test_cuda_simulated.py` runs these in their own process."""

import copy
import ctypes
import gc
import os
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import inloco as il
from inloco._artifact.source import Source
from inloco._base.recent import Recent
from inloco._devices import cuda, finding
from inloco._devices.cuda import compiling, gpus
from inloco._devices.device import Command, DeviceArray
from tests.helpers.processes import run_fresh
from tests.simulated_cuda.lenders import (
    Consumer,
    CupyArray,
    JaxArray,
    Lent,
    TorchTensor,
    device_array,
    libraries,
)

# p0[i] = p1[i] * 2 + p3, for i below p2.
AFFINE = Source(
    (True, True, False, False),
    32,
    "",
    "const i64 i = GROUP * 32 + THREAD; if (i < p2) ((i64 *)p0)[i] = ((i64 *)p1)[i] * 2 + p3;",
    False,
)
# Reverses each block's words through shared memory; p1 makes some threads miss the barrier.
REVERSE = Source(
    (True, False),
    32,
    "",
    """SHARED i64 held[32]; i64 *words = (i64 *)p0 + GROUP * 32; held[THREAD] = words[THREAD];
    if (THREAD >= p1) SYNCHRONISE();
    words[THREAD] = held[31 - THREAD];""",
    False,
)
VALUES = np.arange(64)
TYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", ml_dtypes.bfloat16, "float32", "float64"]


@pytest.fixture(scope="module")
def gpu():
    return cuda.device(0)


@pytest.fixture(scope="module")
def affine(gpu):
    kernel = gpu.load(AFFINE)
    return lambda target, source, addend=1, count=64: Command(kernel, 2, [target, source, count, addend])


@pytest.fixture
def current(driver, monkeypatch):
    """The stand-in libraries' current stream, which `switch` replaces with a new one."""
    current = SimpleNamespace(handle=0, stream=driver.gpus[0].legacy)
    current.switch = lambda: vars(current).update(
        zip(("handle", "stream"), driver.side_stream(), strict=True)
    )
    for name, module in libraries(current).items():
        monkeypatch.setitem(sys.modules, name, module)
    return current


def placed(gpu, values):
    memory = gpu.allocate(values.nbytes)
    gpu.upload(memory, 0, values.ravel().view(np.uint8))
    return DeviceArray(memory, 0, values.shape, values.strides, values.dtype)


def read(array):
    return array.memory.device.export(array).get()


def start(array):
    return array.memory, array.offset


def test_the_gpus_are_listed_and_each_is_one_object(gpu):
    assert cuda.descriptions() == [("Simulated GPU", 4 << 30), ("Small simulated GPU", 64 << 20)]
    assert (gpu.name, cuda.device(0)) == ("cuda:0", gpu)
    with pytest.raises(il.DeviceError, match="there is no cuda:2; the last is cuda:1"):
        cuda.device(2)


@pytest.mark.parametrize(
    ("version", "failures", "message"),
    [
        (12_080, {}, r"release 580 or newer, but the one installed is for CUDA 12\.8"),
        (13_000, {"cuInit": "STUB_LIBRARY"}, "release 580 or newer, and none is installed"),
        (13_000, {"cuInit": "NO_DEVICE"}, "finds no GPU"),
        (13_000, {"cuInit": "NOT_INITIALIZED"}, "forked"),
        (
            13_000,
            {"cuInit": "SYSTEM_DRIVER_MISMATCH"},
            "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        ),
    ],
)
def test_a_driver_that_cannot_serve_is_explained(driver, monkeypatch, version, failures, message):
    monkeypatch.setattr(driver, "version", version)
    monkeypatch.setattr(driver, "failures", failures)
    gpus._count.cache_clear()
    with pytest.raises(il.DeviceError, match=message):
        cuda.descriptions()


def test_a_driver_may_count_no_gpu(driver, monkeypatch):
    monkeypatch.setattr(driver, "gpus", [])
    gpus._count.cache_clear()
    with pytest.raises(il.DeviceError, match="finds no GPU"):
        cuda.descriptions()


def test_a_gpu_that_nvrtc_does_not_know_is_refused(driver, monkeypatch):
    monkeypatch.setattr(gpus, "_devices", {})
    monkeypatch.setattr(driver.gpus[1], "architecture", 61)
    with pytest.raises(il.DeviceError, match=r"cannot compile for compute capability 6\.1; the oldest"):
        cuda.device(1)


def test_launches_run_in_order_with_offsets_and_64_bit_integers(gpu, affine):
    first, second = placed(gpu, VALUES), placed(gpu, VALUES * 0)
    empty = affine(start(first), start(first))._replace(groups=0)
    steps = [
        affine(start(first), start(first), -(2**40)),
        empty,
        affine((second.memory, 8), start(first), 3, 63),
    ]
    gpu.launch(steps)
    assert read(second).tolist() == [0, *((VALUES[:63] * 2 - 2**40) * 2 + 3)]
    with pytest.raises(il.ShapeError, match="CUDA allows"):
        gpu.launch([empty._replace(groups=2**31)])


def test_an_upload_is_done_with_its_source_and_a_small_one_does_not_wait(gpu, driver):
    values = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    memory, offset = gpu.allocate(values.size), 0
    driver.calls.clear()
    for size in [0, 1, 7, 100_000, *[60_001] * 50]:
        row = values[offset : offset + size].copy()
        gpu.upload(memory, offset, row)
        row[:], offset = 0, offset + size
    assert driver.calls["cuMemcpyHtoD"] == 1
    assert driver.calls["cuStreamSynchronize"] <= 3
    result = np.empty(offset, np.uint8)
    gpu.download(memory, 0, result)
    np.testing.assert_array_equal(result, values[:offset])


def test_a_recording_is_one_graph_launch_and_keeps_what_it_uses(gpu, affine, driver):
    source, middle, result = placed(gpu, VALUES), gpu.allocate(512), placed(gpu, VALUES * 0)
    reverse = Command(gpu.load(REVERSE), 2, [(middle, 0), 0])
    steps = [affine((middle, 0), start(source)), reverse, reverse._replace(groups=0)]
    replay = gpu.record([*steps, affine(start(result), (middle, 0), 5)])
    del source, middle, reverse, steps
    gpu.release()
    driver.calls.clear()
    replay()
    assert set(driver.calls.items()) == {
        ("cuCtxPushCurrent", 1),
        ("cuGraphLaunch", 1),
        ("cuCtxPopCurrent", 1),
    }
    del replay
    gpu.release()
    assert read(result).tolist() == ((VALUES.reshape(2, 32)[:, ::-1].ravel() * 2 + 1) * 2 + 5).tolist()
    assert (driver.count("graph"), driver.count("executable")) == (0, 0)
    gpu.record([])()


def test_a_kernel_is_unloaded_only_after_its_last_launch(gpu, affine, driver, monkeypatch):
    monkeypatch.setattr(gpu, "_kernels", Recent(1))
    array = placed(gpu, VALUES)
    gpu.launch([affine(start(array), start(array))._replace(kernel=gpu.load(AFFINE))])
    count = driver.count("module")
    monkeypatch.undo()
    gpu.allocate(1)
    gpu.release()
    assert (driver.count("module"), read(array).tolist()) == (count - 1, (VALUES * 2 + 1).tolist())


def test_a_kernel_is_compiled_once_and_then_read_from_disk(gpu):
    source, before = replace(AFFINE, declarations="// Another."), il.stats()
    kernel = gpu.load(source)
    assert gpu.load(replace(source)) is kernel
    assert compiling.cubin(source, 90).startswith(b"\x7fELF")
    assert [il.stats()[name] - before[name] for name in ("kernels_compiled", "kernels_from_disk")] == [1, 1]
    with pytest.raises(il.DeviceError, match=r"(?s)NVRTC could not compile.*nonsense"):
        gpu.load(replace(AFFINE, body="nonsense;"))


def test_the_simulator_catches_faults_of_kernels(gpu, affine, driver):
    array, freed = placed(gpu, VALUES), gpu.allocate(512)
    stale = SimpleNamespace(handle=freed.handle)
    del freed
    gpu.release()
    faults = {
        "wild write": affine((array.memory, 8), start(array)),
        "wild read": affine(start(array), (stale, 0)),
        "misaligned": affine(start(array), (array.memory, 4), count=1),
        "same barrier": Command(gpu.load(REVERSE), 1, [start(array), 3]),
    }
    for text, command in faults.items():
        gpu.launch([command])
        with pytest.raises(
            il.DeviceError, match="cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"
        ):
            gpu.finish()
        assert text in driver.violations.pop()


def test_memory_is_reused_and_too_much_is_refused(driver):
    small = cuda.device(1)
    for _ in range(3):
        assert small.allocate(40 << 20).address % 128 == 0
    held = small.allocate(40 << 20)
    for size in (40 << 20, 2**70):
        with pytest.raises(il.ShapeError, match=f"not enough memory on cuda:1 for {size} bytes"):
            small.allocate(size)
    # Such a block waits for company before it is freed, unless memory runs out.
    small.export(DeviceArray(held, 0, (1,), (1,), np.dtype("uint8"))).__dlpack__(stream=-1)
    del held
    assert small.allocate(40 << 20).address
    assert small.allocate(0).address
    small.release()
    assert driver.gpus[1].used == 0


def test_any_thread_may_call_and_keeps_its_own_context(gpu, affine, driver):
    theirs, results = driver.add("context", gpu=driver.gpus[1]), {}

    def work(number):
        driver.thread.contexts += [theirs] * (number % 2)
        for _ in range(20):
            array = placed(gpu, VALUES)
            gpu.record([affine(start(array), start(array), number)])()
        results[number] = read(array).tolist(), driver.thread.contexts

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert results == {each: ((VALUES * 2 + each).tolist(), [theirs] * (each % 2)) for each in range(4)}


@pytest.mark.parametrize("name", ["cuGraphAddKernelNode", "cuGraphInstantiateWithFlags", "cuGraphLaunch"])
def test_a_failure_of_the_driver_is_a_device_error_and_leaks_nothing(gpu, affine, driver, name):
    array = placed(gpu, VALUES)
    driver.failures[name] = "INVALID_VALUE"
    with pytest.raises(
        il.DeviceError, match=r"cuGraph\w+ failed with CUDA_ERROR_INVALID_VALUE \(simulated\)"
    ):
        gpu.record([affine(start(array), start(array))])()
    gc.collect()
    gpu.release()
    assert (driver.count("graph"), driver.count("executable")) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_leaves_the_driver_alone(gpu, affine, driver):
    array = placed(gpu, VALUES)
    replay = gpu.record([affine(start(array), start(array))])
    if not (child := os.fork()):
        try:
            driver.calls.clear()
            for attempt in (replay, gpu.finish, lambda: gpu.allocate(1), lambda: cuda.device(1)):
                with pytest.raises(il.DeviceError, match="spawn"):
                    attempt()
            del array, replay, attempt
            gc.collect()
            os._exit(len(driver.calls))
        finally:
            os._exit(100)
    assert os.waitpid(child, 0)[1] == 0


def test_a_process_may_end_with_everything_alive():
    script = """
        import sys
        sys.unraisablehook = lambda _, end=os._exit: end(1)
        from tests import simulated_cuda
        from inloco._devices import cuda
        from inloco._devices.device import DeviceArray

        simulated_cuda.install()
        gpu = cuda.device(0)
        array = gpu.export(DeviceArray(gpu.allocate(4), 0, (1,), (4,), np.dtype("float32")))
        cycle = [array, array.__dlpack__(), gpu.record([])]
        cycle.append(cycle)
        print(array.device)
    """
    assert run_fresh(script, PYTHONPATH=os.pathsep.join(sys.path)) == ["cuda:0"]


# Taking other libraries' arrays


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_any_view_is_adopted_where_it_lies(driver, dtype, is_legacy):
    whole = device_array(driver.gpus[0], np.random.default_rng(0).uniform(0, 9, (4, 6, 50)).astype(dtype))
    views = [
        whole,
        whole.T,
        whole[::-1, 1::2, ::-7],
        whole[3, 5, 49, ...],
        np.broadcast_to(whole[1, 1], (3, 50)),
    ]
    for view in views:
        array = cuda.adopt(Lent(driver, view, is_legacy=is_legacy))
        assert (array.memory.address + array.offset, array.strides) == (view.ctypes.data, view.strides)
        assert array.memory.address % 128 == 0 <= array.offset
        assert array.is_writable == (is_legacy or view.flags.writeable)
        np.testing.assert_array_equal(read(array), view, strict=True)


def change(**fields):
    def edit(managed):
        for name, value in fields.items():
            part = managed if name in ("flags", "version") else managed.tensor
            setattr(part, name, value(getattr(part, name)) if callable(value) else value)

    return edit


@pytest.mark.parametrize(
    ("index", "edit"),
    [
        (..., change(strides=None)),
        (slice(1, None), change(data=lambda data: data - 64, byte_offset=64)),
        (..., change(device=(13, 0))),
        (slice(0), change(data=None)),
        # As CuPy spells a negative stride.
        (slice(None, None, -1), change(strides=(ctypes.c_int64 * 2)((2**64 - 64) // 8, 1))),
    ],
)
def test_the_spellings_that_dlpack_allows_are_understood(driver, index, edit):
    view = device_array(driver.gpus[0], VALUES.reshape(8, 8))[index]
    np.testing.assert_array_equal(read(cuda.adopt(Lent(driver, view, edit=edit))), view, strict=True)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (change(byte_offset=2), il.DeviceError, "no multiples"),
        (change(data=None), il.ArgumentError, "has no memory"),
        (change(device=(1, 0)), il.ArgumentError, "not in CUDA's memory"),
        (change(device=(2, 7)), il.DeviceError, "no cuda:7"),
        (change(version=(2, 0)), il.ArgumentError, "DLPack 2"),
        (change(dtype=(5, 64, 1)), il.DTypeError, "type 5 of 64 bits"),
        (change(dtype=(2, 8, 1)), il.DTypeError, "type 2 of 8 bits"),
        (change(dtype=(2, 32, 2)), il.DTypeError, "2 lanes"),
    ],
)
def test_a_capsule_that_cannot_be_used_is_refused_and_given_back(driver, edit, error, message):
    lent = Lent(driver, device_array(driver.gpus[0], VALUES), edit=edit)
    kept = []
    try:
        finding.adopt(lent)
    except error as refusal:
        kept.append(refusal)
    assert message in str(kept[0])
    kept.clear()
    gc.collect()
    assert lent.deletions == lent.exports == 1


def test_what_must_not_be_written_is_read_only(driver, current):
    view = device_array(driver.gpus[0], VALUES)
    assert not cuda.adopt(JaxArray(driver, view, is_legacy=True)).is_writable
    assert not cuda.adopt(Lent(driver, view, edit=change(flags=2))).is_writable


@pytest.mark.parametrize("kind", [TorchTensor, CupyArray, Lent])
def test_each_borrowing_falls_in_with_the_lenders_stream_of_that_moment(gpu, affine, driver, current, kind):
    view, seen = device_array(driver.gpus[0], VALUES * 0), []
    lent = kind(driver, view)
    array = cuda.adopt(lent)
    replay = gpu.record([affine(start(array), start(array))])
    for turn in range(3):
        current.switch()
        lent.stream = current.stream
        current.stream.add(lambda turn=turn: np.add(VALUES, turn, out=view))
        with gpu.borrowing([array.memory]):
            replay()
        assert bool(current.stream.pending) == (kind is not Lent), "only an unknown library makes us wait"
        # Either stream may be the one that hurries.
        if turn % 2:
            gpu.finish()
        current.stream.add(lambda: seen.append(view.tolist()))
        current.stream.finish()
    assert seen == [((VALUES + turn) * 2 + 1).tolist() for turn in range(3)]
    assert lent.deletions == lent.exports - 1
    del array, replay
    assert (lent.deletions, driver.count("event")) == (lent.exports, 0)


def test_the_default_stream_needs_no_events_and_no_wait(gpu, driver, current):
    view = device_array(driver.gpus[0], VALUES)
    blocks = [cuda.adopt(kind(driver, view)).memory for kind in (TorchTensor, CupyArray)]
    blocks.append(gpu.allocate(8))
    driver.calls.clear()
    with gpu.borrowing(blocks):
        pass
    assert not driver.calls


def test_a_jax_array_is_read_when_ready_and_may_be_freed_afterwards(gpu, affine, driver, current):
    current.switch()
    view, result = device_array(driver.gpus[0], VALUES * 0), placed(gpu, VALUES)
    current.stream.add(lambda: np.copyto(view, VALUES))
    array = cuda.adopt(JaxArray(driver, view, current.stream, is_legacy=True))
    with gpu.borrowing([array.memory]):
        gpu.launch([affine(start(result), start(array))])
    driver.gpus[0].free(view.ctypes.data)
    assert read(result).tolist() == (VALUES * 2 + 1).tolist()


def test_a_tensor_that_dlpack_would_misrepresent_is_refused(gpu, driver, current):
    tensor = TorchTensor(driver, device_array(driver.gpus[0], VALUES))
    array = cuda.adopt(tensor)
    tensor.view = device_array(driver.gpus[0], VALUES)
    with pytest.raises(il.ArgumentError, match="has moved"), gpu.borrowing([array.memory]):
        pass
    tensor.is_neg = lambda: True
    with pytest.raises(il.ArgumentError, match="negative bit"):
        cuda.adopt(tensor)


# Handing out our own


@pytest.mark.parametrize("dtype", TYPES)
def test_a_result_is_shared_or_copied_through_dlpack(gpu, driver, dtype):
    values = VALUES.reshape(8, 8).astype(dtype)
    expected, size = values[::-2, 1:], values.itemsize
    array = replace(placed(gpu, values), offset=57 * size, shape=expected.shape, strides=expected.strides)
    result = gpu.export(array)
    assert (result.shape, result.dtype, result.__dlpack_device__()) == ((4, 7), values.dtype, (2, 0))
    assert cuda.adopt(result) is array
    for options in (
        {},
        {"max_version": (1, 3)},
        {"max_version": (1, 0), "copy": True},
        {"dl_device": (2, 0)},
    ):
        consumer, is_copy = Consumer(result.__dlpack__(**options)), "copy" in options
        gpu.finish()
        assert (consumer.is_versioned, list(consumer.tensor.device)) == ("max_version" in options, [2, 0])
        assert getattr(consumer.managed, "flags", 0) == 2 * is_copy
        assert (consumer.tensor.data == array.memory.address + array.offset) != is_copy
        np.testing.assert_array_equal(consumer.read(driver.gpus[0], dtype), expected)
        consumer.close()
    if dtype is not ml_dtypes.bfloat16:
        np.testing.assert_array_equal(np.from_dlpack(result, device="cpu"), expected, strict=True)


def test_a_consumer_on_another_stream_waits_for_the_values_and_keeps_the_memory(gpu, affine, driver):
    gpu.release()
    (handle, stream), used, seen = driver.side_stream(), driver.gpus[0].used, []
    array = placed(gpu, VALUES)
    gpu.launch([affine(start(array), start(array))])
    consumer = Consumer(gpu.export(array).__dlpack__(stream=handle))
    stream.add(lambda: seen.append(consumer.read(driver.gpus[0], "int64").tolist()))
    stream.finish()
    address = array.memory.address
    del array
    gpu.release()
    assert driver.gpus[0].used == used + 512
    # It may let go while its work is still queued.
    stream.add(lambda: seen.append(driver.gpus[0].bytes_at(address, 512).view("int64").tolist()))
    consumer.close()
    gpu.allocate(1)
    gpu.release()
    stream.finish()
    assert (seen, driver.gpus[0].used) == ([(VALUES * 2 + 1).tolist()] * 2, used)


def test_a_result_says_what_it_cannot_do(gpu):
    result = gpu.export(replace(placed(gpu, VALUES), is_writable=False))
    consumer = Consumer(result.__dlpack__(max_version=(1, 0)))
    assert consumer.managed.flags == 1
    consumer.close()
    for options in ({}, {"dl_device": (2, 1)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError):
            result.__dlpack__(**options)
    with pytest.raises(ValueError, match="stream must be"):
        result.__dlpack__(stream=-2)
    for attempt in (np.asarray, copy.deepcopy):
        with pytest.raises(il.DeviceError, match=r"get\(\) copies it"):
            attempt(result)
    assert gpu.export(placed(gpu, np.zeros((0, 3)))).get().shape == (0, 3)
