"""What is particular to OpenCL: contexts, queues, buffers, and what a device or machine may lack."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inloco as il
from inloco._devices import finding, opencl
from tests.helpers.arrays import floats
from tests.helpers.device_arrays import affine, put, users_queue
from tests.helpers.devices import absence
from tests.helpers.processes import run_fresh

pytestmark = pytest.mark.skipif(absence("opencl") is not None, reason=absence("opencl") or "")
cl = pytest.importorskip("pyopencl")
Array = pytest.importorskip("pyopencl.array").Array


def test_results_are_in_the_context_of_the_arguments():
    x = put("opencl", floats(40))
    assert il.jit(affine, device="opencl:0")(x).context == x.context
    queue = cl.CommandQueue(cl.Context(x.context.devices))
    with pytest.raises(il.DeviceError, match="another context"):
        il.add(x, Array(queue, 40, np.float32))


@pytest.mark.parametrize("has_queue", [True, False])
def test_our_work_comes_between_the_lenders(has_queue):
    function, queue, values, seen = il.jit(affine), users_queue(), floats(40), floats(40)
    x = put("opencl", 0 * values)
    x = x if has_queue else x.with_queue(None)
    function(x, out=x)
    gate = cl.UserEvent(queue.context)
    try:
        write = cl.enqueue_copy(queue, x.data, values, wait_for=[gate, *x.events], is_blocking=False)
        if not has_queue:
            x.add_event(write)
        # It would never return if it waited.
        function(x, out=x)
        read = cl.enqueue_copy(
            queue, seen, x.data, wait_for=None if has_queue else x.events, is_blocking=False
        )
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    read.wait()
    assert_array_equal(seen, affine(values))


def test_the_overlap_of_sub_buffers_is_seen():
    values = floats(4096)
    whole = put("opencl", values)
    part = Array(whole.queue, 2048, np.float32, data=whole.data.get_sub_region(4096, 8192))
    with pytest.raises(il.AliasingError):
        il.jit(affine).compile(part).bind(whole[:2048], out=part)
    il.jit(affine)(whole[:2048], out=part)
    values[1024:3072] = affine(values[:2048])
    whole.queue.finish()
    assert_array_equal(whole.get(), values)


def test_arrays_that_no_kernel_could_use_are_refused():
    queue, flags = users_queue(), cl.mem_flags

    def array(flag=flags.READ_WRITE, dtype=np.float32, **layout):
        return Array(queue, 10, dtype, data=cl.Buffer(queue.context, flag, 80), **layout)

    for error, message, out in [
        (il.DeviceError, "multiples", array(offset=2)),
        (il.DeviceError, "multiples", array(strides=(6,))),
        (il.ShapeError, "outside its buffer", array(offset=44)),
        (il.ShapeError, "outside its buffer", array(strides=(-4,))),
        (il.DeviceError, "write-only", array(flags.WRITE_ONLY)),
        (il.AliasingError, "read-only", array(flags.READ_ONLY)),
        (il.DTypeError, "timedelta64", array(dtype="m8[s]")),
    ]:
        with pytest.raises(error, match=message):
            il.jit(affine)(floats(10), out=out)


class Lesser:
    """The hardware, with some of its properties changed."""

    def __init__(self, hardware, **changes):
        vars(self).update(changes, hardware=hardware)

    def __getattr__(self, name):
        return getattr(self.hardware, name)


def on_lesser_device(values, function=affine, **changes):
    queue = cl.CommandQueue(cl.Context(users_queue().context.devices))
    array = cl.array.to_device(queue, values)
    device = finding.adopt(array).memory.device
    with mock.patch.object(device, "_hardware", Lesser(device._hardware, **changes)):
        return il.jit(function)(array).get()


def test_a_device_without_float64_says_so():
    assert_array_equal(on_lesser_device(floats(40), double_fp_config=0), affine(floats(40)))
    with pytest.raises(il.DeviceError, match=r"affine at .*needs float64"):
        on_lesser_device(np.ones(40), double_fp_config=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: il.stack([il.sin(x), il.cos(x * 1e30), il.tan(x * 1e6), il.gelu(x)]),
        lambda x: abs(x) ** 1.7 + il.power(3, x),
        lambda x: il.resize(x, sizes=[97], mode="linear"),
        lambda x: il.resize(x, sizes=[29], mode="cubic", coordinate_transformation_mode="align_corners"),
        lambda x: il.resize(x, scales=[1.7]),
    ],
    ids=["trigonometry", "power", "linear", "cubic", "nearest"],
)
@pytest.mark.sweep
def test_float32_needs_no_float64(function):
    x = floats(40)
    assert_array_equal(on_lesser_device(x, function, double_fp_config=0), il.jit(function, device="cpu")(x))


def test_arguments_that_are_too_many_come_in_a_buffer():
    with mock.patch.object(opencl, "opencl_text", wraps=opencl.opencl_text) as text:
        assert_array_equal(on_lesser_device(floats(40), max_parameter_size=24), affine(floats(40)))
    assert text.call_args.args[1]


REFUSAL = """
try:
    il.jit(abs, device="opencl")
except il.DeviceError as error:
    print(error)
"""


def test_a_missing_extra_or_driver_says_what_to_install():
    assert "'inloco[opencl]'" in run_fresh("import sys\nsys.modules['pyopencl'] = None" + REFUSAL)
    with mock.patch.object(cl, "get_platforms", list), pytest.raises(il.DeviceError, match="pocl-opencl-icd"):
        opencl._hardware.__wrapped__()


def test_a_forked_child_is_refused_and_the_cpu_needs_no_driver():
    script = """
        import sys
        il.add(x[:9], 1)
        assert not {"pyopencl", "cuda"} & sys.modules.keys()
        function = il.jit(lambda x: x * 2 + 1, device="opencl")
        function(x[:40])
        if os.fork() == 0:
            try:
                function(x[:40])
            except il.DeviceError as error:
                print(error, il.add(x[:9], 1)[0], flush=True)
            os._exit(0)
        os.wait()
    """
    assert {"'spawn'", "1.0"} <= set(run_fresh(script))


def test_a_captured_array_is_used_where_it_lies():
    values = floats(40)
    total = put("opencl", values)

    @il.jit
    def add(x):
        total[...] += x
        return total * 2

    add(values)
    before = il.stats()
    assert_array_equal(add(values).get(), (values + values + values) * 2)
    assert il.stats() == before
