"""Stand-ins for other libraries' arrays, with DLPack's structures written out again from its header."""

import ctypes
from contextlib import nullcontext
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

Deleter = ctypes.CFUNCTYPE(None, c_void_p)
CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}
LEGACY_NAME, VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
USED_NAMES = {name: b"used_" + name for name in (LEGACY_NAME, VERSIONED_NAME)}


def python_function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = python_function("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, Deleter)
# These take a capsule's address, since a destructor must not bring it back to life.
name_of = python_function("PyCapsule_GetName", c_char_p, c_void_p)
pointer_of = python_function("PyCapsule_GetPointer", c_void_p, c_void_p, c_char_p)
rename = python_function("PyCapsule_SetName", ctypes.c_int, c_void_p, c_char_p)


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = structure(
    data=c_void_p,
    device=c_int32 * 2,
    ndim=c_int32,
    dtype=structure(code=c_uint8, bits=c_uint8, lanes=c_uint16),
    shape=POINTER(c_int64),
    strides=POINTER(c_int64),
    byte_offset=c_uint64,
)
STRUCTURES = {
    LEGACY_NAME: structure(tensor=Tensor, context=c_void_p, deleter=Deleter),
    VERSIONED_NAME: structure(
        version=c_uint32 * 2, context=c_void_p, deleter=Deleter, flags=c_uint64, tensor=Tensor
    ),
}
# Each structure that is out on loan, with its owner, by its address.
loans = {}


@Deleter
def delete(address):
    _, owner = loans.pop(address)
    owner.deletions += 1


@Deleter
def destroy_capsule(capsule):
    if (name := name_of(capsule)) in STRUCTURES:
        delete(pointer_of(capsule, name))


def device_array(gpu, values):
    """A NumPy view of new memory on the simulated GPU, which bypasses its streams."""
    size = max(values.nbytes, 1)
    view = np.ndarray(values.shape, values.dtype, gpu.bytes_at(gpu.allocate(size), size))
    view[...] = values
    return view


class Lent:
    """Any producer. `edit` may change each structure before it is handed out."""

    def __init__(self, driver, view, stream=None, *, number=0, is_legacy=False, edit=lambda managed: None):
        self.driver, self.view, self.stream, self.number = driver, view, stream, number
        self.is_legacy, self.edit, self.exports, self.deletions = is_legacy, edit, 0, 0

    def __dlpack_device__(self):
        return 2, self.number

    def __dlpack__(self, *, stream=None, **options):
        if self.is_legacy and options:
            raise TypeError("__dlpack__() got an unexpected keyword argument")
        assert stream in (None, 1, -1)
        if self.stream is not None and stream != -1:
            self.driver.gpus[self.number].legacy.add(self.stream.mark())
        name, view = VERSIONED_NAME if options.get("max_version") else LEGACY_NAME, self.view
        managed = STRUCTURES[name](deleter=delete)
        if name == VERSIONED_NAME:
            managed.version, managed.flags = (1, 1), not view.flags.writeable
        managed.tensor = Tensor(
            view.ctypes.data,
            (2, self.number),
            view.ndim,
            (CODES[view.dtype.kind], 8 * view.itemsize, 1),
            (c_int64 * view.ndim)(*view.shape),
            (c_int64 * view.ndim)(*(each // view.itemsize for each in view.strides)),
        )
        self.edit(managed)
        self.exports += 1
        loans[ctypes.addressof(managed)] = managed, self
        return new_capsule(ctypes.addressof(managed), name, destroy_capsule)


class TorchTensor(Lent):
    @property
    def shape(self):
        return self.view.shape

    def is_neg(self):
        return False

    def data_ptr(self):
        return self.view.ctypes.data


class CupyArray(Lent):
    pass


class JaxArray(Lent):
    pass


def libraries(current):
    """For `sys.modules`. `current.handle` is their current stream."""
    torch = SimpleNamespace(_cuda_getCurrentRawStream=lambda number: current.handle)
    cupy = SimpleNamespace(get_current_stream=lambda number: SimpleNamespace(ptr=current.handle))
    return {
        "torch": SimpleNamespace(Tensor=TorchTensor, _C=torch, cuda=SimpleNamespace(device_of=nullcontext)),
        "cupy": SimpleNamespace(ndarray=CupyArray, cuda=cupy),
        "jax": SimpleNamespace(Array=JaxArray),
    }


class Consumer:
    """Takes a capsule as the standard says. `close` calls the deleter."""

    def __init__(self, capsule):
        name = name_of(id(capsule))
        self.managed = STRUCTURES[name].from_address(pointer_of(id(capsule), name))
        rename(id(capsule), USED_NAMES[name])
        self.tensor, self.is_versioned = self.managed.tensor, name == VERSIONED_NAME

    def read(self, gpu, dtype):
        tensor, dtype = self.tensor, np.dtype(dtype)
        assert (tensor.dtype.code, tensor.dtype.bits) == (CODES[dtype.kind], 8 * dtype.itemsize)
        first = gpu.bytes_at(tensor.data + tensor.byte_offset, dtype.itemsize).view(f"u{dtype.itemsize}")
        strides = (
            [each * dtype.itemsize for each in tensor.strides[: tensor.ndim]] if tensor.strides else None
        )
        return np.lib.stride_tricks.as_strided(first, tensor.shape[: tensor.ndim], strides).copy().view(dtype)

    def close(self):
        self.managed.deleter(ctypes.addressof(self.managed))
