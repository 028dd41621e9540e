"""Running an export: as a shared library, through its C functions, or as the sample program."""

import ctypes
import re
import shutil
import subprocess
import sys
import weakref
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

import inloco as il

HAS_CC = sys.platform == "linux" and bool(shutil.which("cc"))
needs_cc = pytest.mark.skipif(not HAS_CC, reason="it needs Linux and cc")
STATUSES = "OK BAD_ARGUMENT BAD_SHAPE BAD_WEIGHTS BAD_PROCESSOR NO_MEMORY NOT_FINITE BAD_DATA".split()  # noqa: SIM905


class CTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("rank", c_int64), ("shape", c_int64 * 32))


def tensors(arrays):
    """None stands for an output that has no buffer yet."""
    filled = [
        CTensor() if it is None else CTensor(it.ctypes.data, it.nbytes, it.ndim, it.shape) for it in arrays
    ]
    return (CTensor * len(filled))(*filled)


class Failure(Exception):
    """Its text is the name of the status, and the message."""


class Exported:
    def __init__(self, program, folder, shapes=None, threads=2, **options):
        il.export(program, folder, shapes, name="net", **options)
        # With `-z defs`, a symbol that the C library lacks is an error.
        command = [
            "cc",
            "-shared",
            "-nodefaultlibs",
            "-Wl,-z,defs,-z,text",
            "net.o",
            "-o",
            "net.so",
            "-lc",
            "-lpthread",
        ]
        subprocess.run(command, cwd=folder, check=True)
        self.library, self.weights = ctypes.CDLL(str(folder / "net.so")), folder / "net.weights"
        self.types = re.findall(r"^// output \d+ '.*': (\w+)", (folder / "net.h").read_text(), re.MULTILINE)
        self.model = self.create(self.weights, threads)
        self.destroy = weakref.finalize(self, self.library.net_destroy, self.model)

    def call(self, function, *arguments):
        message = ctypes.create_string_buffer(1024)
        if status := self.library[f"net_{function}"](*arguments, message):
            raise Failure(f"{STATUSES[status]}: {message.value.decode()}")

    def create(self, weights, threads=1):
        self.call("create", byref(model := c_void_p()), bytes(weights), threads)
        return model

    def query(self, inputs, outputs):
        self.call("query", self.model, inputs, outputs, byref(size := c_size_t()))
        return size.value

    def run(self, inputs, outputs, scratch):
        self.call("run", self.model, inputs, outputs, c_void_p(scratch.ctypes.data), c_size_t(scratch.size))

    def __call__(self, *arrays, out=None, lengths=()):
        """A list of the outputs. Their buffers and the scratch memory are tested for overruns."""
        inputs, outputs = tensors(arrays), tensors(out or [None] * len(self.types))
        for tensor, length in zip(inputs, lengths, strict=False):
            tensor.bytes = length
        sizes = [self.query(inputs, outputs), *(each.bytes for each in outputs if not out)]
        blocks = [np.full(size + 64, 0xFF, np.uint8) for size in sizes]
        for tensor, block in zip(outputs, blocks[1:], strict=False):
            tensor.data = block.ctypes.data
        self.run(inputs, outputs, blocks[0][:-64])
        assert all((each[-64:] == 0xFF).all() for each in blocks)
        found = zip(outputs, self.types, blocks[1:], strict=False)
        return out or [np.ndarray(each.shape[: each.rank], dtype, block) for each, dtype, block in found]


def assert_same_bits(actual, expected):
    expected = list(map(np.asarray, expected if isinstance(expected, tuple | list) else [expected]))
    assert [(it.dtype, it.shape) for it in actual] == [(it.dtype, it.shape) for it in expected]
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)
        assert one.tobytes() == other.tobytes()


def needs(*programs):
    return pytest.mark.skipif(
        not all(map(shutil.which, programs)), reason=f"it needs {' and '.join(programs)}"
    )


def build_sample(folder, *flags, compiler="cc"):
    files = [*folder.glob("*.c"), *folder.glob("*.o")]
    subprocess.run([compiler, *flags, *files, "-pthread", "-lm"], cwd=folder, check=True)


def run_sample(folder, inputs, outputs, *wrapper, has_shapes=False):
    """The bytes of so many outputs, and what it printed."""
    arguments = []
    for number, array in enumerate(inputs):
        array.tofile(folder / f"{number}.in")
        shape = f":{'x'.join(map(str, array.shape))}" if has_shapes and array.ndim else ""
        arguments.append(f"{number}.in{shape}")
    results = [f"{number}.out" for number in range(outputs)]
    command = [*wrapper, "./a.out", *arguments, *results]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return [(folder / each).read_bytes() for each in results], ended.stdout
