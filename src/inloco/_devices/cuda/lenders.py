"""Other libraries' arrays: taking their memory through DLPack, and keeping in step with their streams."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, DTypeError
from inloco._devices import capsules
from inloco._devices.cuda.context import QUEUE_NUMBER, Context
from inloco._devices.device import ALIGNMENT, Device, DeviceArray, Memory

_NO_ORDERING = -1
_KINDS = {capsules.SIGNED: "int", capsules.UNSIGNED: "uint", capsules.FLOAT: "float"}
_FAULTS = (AssertionError, BufferError, RuntimeError, TypeError, ValueError)


class _Library:
    """Any producer of DLPack. The protocol can put its work before ours, but not ours before its next."""

    is_writable = True
    # What `__dlpack__` is told when an array is adopted.
    consumer = QUEUE_NUMBER

    def exporting(self, value: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def renew(self, loan: "_Loan") -> None:
        """Called before each use of the memory. A capsule keeps the array, but not always its memory."""
        _, contents = _capsule(loan.lender, self)
        if not contents.flags & capsules.IS_COPIED:
            loan.check_is_at(*_place(contents.tensor))

    def current_stream(self, number: int) -> int | None:
        return None


class _Jax(_Library):
    # Its capsules cannot say so.
    is_writable = False

    def renew(self, loan: "_Loan") -> None:
        """The values were ready for the queue when they were adopted, and never change."""


class _CuPy(_Library):
    consumer = _NO_ORDERING

    def renew(self, loan: "_Loan") -> None:
        pass

    def current_stream(self, number: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(number).ptr)


class _PyTorch(_Library):
    consumer = _NO_ORDERING

    def exporting(self, value: Any) -> AbstractContextManager[Any]:
        if value.is_neg():
            raise BufferError("DLPack would lose its negative bit; use tensor.resolve_neg()")
        # PyTorch exports only from its current device.
        guard: AbstractContextManager[Any] = sys.modules["torch"].cuda.device_of(value)
        return guard

    def renew(self, loan: "_Loan") -> None:
        # As `resize_` and `set_` may have changed them. A new capsule would cost a dispatch far more.
        loan.check_is_at(loan.lender.data_ptr(), getattr(loan.lender, "shape", loan.shape))

    def current_stream(self, number: int) -> int:
        # As Triton asks. The public way builds a Stream object, which a dispatch would feel.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(number))


_LIBRARIES = {("torch", "Tensor"): _PyTorch(), ("cupy", "ndarray"): _CuPy(), ("jax", "Array"): _Jax()}
_ANY_LIBRARY = _Library()


def _library_of(value: Any) -> _Library:
    for (module, name), library in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return library
    return _ANY_LIBRARY


class _Loan(Memory):
    """The capsule is kept unconsumed, so its own destructor calls the lender's deleter, once."""

    library: _Library
    capsule: Any
    # The address of the first element, or 0 if there is none.
    first: int
    shape: tuple[int, ...]

    def check_is_at(self, first: int, shape: tuple[int, ...]) -> None:
        if shape != self.shape or (self.first and first != self.first):
            raise ArgumentError("a tensor has moved, or has been resized, since it was bound; bind it again")


def _place(tensor: Any) -> tuple[int, tuple[int, ...]]:
    """The address of the first element, and the shape."""
    shape = tuple(tensor.shape[: tensor.rank])
    return 0 if 0 in shape else tensor.data + tensor.byte_offset, shape


def _capsule(value: Any, library: _Library) -> tuple[Any, Any]:
    """A capsule and its contents."""
    try:
        with library.exporting(value):
            try:
                capsule = value.__dlpack__(stream=library.consumer, max_version=capsules.VERSION)
            except TypeError:
                capsule = value.__dlpack__(stream=library.consumer)
        return capsule, capsules.contents(capsule)
    except _FAULTS as error:
        raise ArgumentError(f"a {type(value).__name__} cannot be used where it lies: {error}") from error


@lru_cache
def _element_type(code: int, bits: int, lanes: int) -> DType:
    if (code, bits, lanes) == (capsules.BFLOAT, 16, 1):
        return dtypes.bfloat16()
    if (code, bits, lanes) == (capsules.BOOL, 8, 1):
        return dtypes.BOOL
    if (
        code in _KINDS
        and lanes == 1
        and bits in ((16, 32, 64) if code == capsules.FLOAT else (8, 16, 32, 64))
    ):
        return dtypes.as_dtype(f"{_KINDS[code]}{bits}")
    raise DTypeError(
        f"DLPack's type {code} of {bits} bits{f' and {lanes} lanes' * (lanes != 1)} is not supported; "
        "use bool, an 8- to 64-bit integer, float16, bfloat16, float32 or float64"
    )


def adopt(value: Any, find_device: Callable[[int], Device]) -> DeviceArray:
    library = _library_of(value)
    capsule, contents = _capsule(value, library)
    tensor, kind = contents.tensor, type(value).__name__
    if tensor.device_type not in (capsules.CUDA, capsules.CUDA_MANAGED):
        raise ArgumentError(f"a {kind} is not in CUDA's memory, but on DLPack's device {tensor.device_type}")
    dtype = _element_type(tensor.type_code, tensor.bits, tensor.lanes)
    size, rank = dtype.itemsize, tensor.rank
    first, shape = _place(tensor)
    if tensor.strides:
        # Wrapped to 64 bits, because CuPy divides a negative stride as if it were unsigned.
        strides = tuple((each * size + 2**63) % 2**64 - 2**63 for each in tensor.strides[:rank])
    else:
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(rank))
    device, is_empty = find_device(tensor.device_number), 0 in shape
    if min(shape, default=0) < 0 or not (is_empty or tensor.data):
        raise ArgumentError(f"a {kind} of shape {shape} has no memory")
    lowest = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True) if stride < 0)
    # Aligned as our own blocks are, so that an offset alone tells how an element is aligned.
    start = 0 if is_empty else (first + lowest) // ALIGNMENT * ALIGNMENT
    loan = _Loan(device, start, start, value)
    loan.library, loan.capsule, loan.first, loan.shape = library, capsule, first, shape
    # A write to a copy would be lost.
    is_writable = library.is_writable and not contents.flags & (capsules.READ_ONLY | capsules.IS_COPIED)
    return DeviceArray(loan, first - start, shape, strides, dtype, is_writable)


class Borrowing:
    """Once it ends, the lenders may write or free the memory as they would after a kernel of their own."""

    def __init__(self, context: Context, number: int, blocks: Sequence[Memory]) -> None:
        self._context, self._number, self._blocks = context, number, blocks
        self._streams: set[int | None] = set()

    def __enter__(self) -> None:
        libraries, is_taken = set(), False
        for block in self._blocks:
            if isinstance(block, _Loan):
                block.library.renew(block)
                libraries.add(block.library)
            else:
                is_taken |= block.is_shared
        # Both libraries call the legacy stream 0.
        self._streams = {each.current_stream(self._number) for each in libraries} - {0, QUEUE_NUMBER}
        for stream in self._streams:
            if stream is not None:
                self._context.order(stream, QUEUE_NUMBER)
        # The stream that took a result of ours may have been destroyed since, so it cannot be named.
        if is_taken:
            self._context.finish_all_streams()
            self._streams.add(None)

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            if stream is None:
                self._context.finish()
            else:
                self._context.order(QUEUE_NUMBER, stream)
