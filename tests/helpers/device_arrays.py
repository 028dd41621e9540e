"""Other libraries' arrays on a device, and a record of what its driver is asked for."""

from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np

from inloco._devices import finding, transfers


def affine(x):
    return x * 2 + 1


@cache
def users_queue():
    """In a context that inloco did not make."""
    cl = import_module("pyopencl")
    return cl.CommandQueue(cl.Context(finding.device_named("opencl").context.devices))


def put(device, values):
    """A copy on the device, which belongs to another library if there is one."""
    values = np.array(values, order="C")
    if device.startswith("opencl"):
        return import_module("pyopencl.array").to_device(users_queue(), values)
    if find_spec("cupy"):
        return import_module("cupy").asarray(values)
    if find_spec("torch") and (torch := import_module("torch")).cuda.is_available():
        return torch.from_numpy(values).to(device)
    own = finding.device_named(device)
    return own.export(transfers.send(own, values))


def get(array):
    assert not isinstance(array, np.ndarray)
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get()


def view(flat, offset, shape, strides):
    """Of a vector on the host or a device. The offset and strides count elements."""
    adopted = finding.adopt(flat)
    size = flat.itemsize if adopted is None else adopted.itemsize
    offset, strides = offset * size, tuple(each * size for each in strides)
    if adopted is None:
        return np.ndarray(shape, flat.dtype, flat, offset, strides)
    if finding.kind_of(flat) == "opencl":
        return flat._new_with_changes(flat.base_data, offset, shape=shape, strides=strides)
    # PyTorch has no negative strides.
    return adopted.memory.device.export(adopted.showing(offset, shape, strides))


@contextmanager
def traffic(device):
    """The sizes of the transfers and allocations made inside, and the counts of waits and recordings."""
    kind = type(finding.device_named(device))
    seen = SimpleNamespace(upload=[], download=[], allocate=[], finish=[], record=[])

    def spy(name):
        original = getattr(kind, name)

        def method(self, *arguments):
            last = arguments[-1] if arguments else 0
            getattr(seen, name).append(last if isinstance(last, int) else len(last))
            return original(self, *arguments)

        return method

    with mock.patch.multiple(kind, **{name: spy(name) for name in vars(seen)}):
        yield seen
