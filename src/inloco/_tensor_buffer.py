"""`TensorBuffer`: a shape and a type over a store of bytes, after the class of TFLite Support."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, FLOAT64, INT32, UINT8, Array, DType
from inloco._base.errors import ArgumentError, BoundsError, DTypeError, InlocoError, ShapeError, private
from inloco._base.memory import LINE_BYTES, address_of
from inloco._operators.arithmetic import clip
from inloco._operators.definition import operator
from inloco._operators.types import cast
from inloco._runtime import dlpack
from inloco._runtime.arrays import as_input, as_view
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_sequence, widened
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating, scalar_array

_TYPES_BY_WIDTH = {
    1: "a one-byte type such as uint8",
    2: "a two-byte type such as float16",
    4: "a four-byte type such as float32",
    8: "an eight-byte type such as int64",
}


class TensorBuffer:
    """Packed, row-major elements that any operator or program can read or write where they lie.

    A fixed buffer keeps its shape. A dynamic one takes the shape of what is loaded into it, or
    written to it as `out=`. Conversions clamp, and never wrap.
    """

    def __init__(self, shape: Sequence[int], dtype: Any, *, is_dynamic: bool = False) -> None:
        with operating("TensorBuffer"):
            # Only ever replaced, never resized, so a view keeps the memory that it was taken from.
            self._array = _zeros(_as_shape(shape), dtypes.as_real_dtype(dtype))
        self._is_dynamic = is_dynamic

    @classmethod
    def create_fixed_size(cls, shape: Sequence[int], dtype: Any) -> TensorBuffer:
        """A buffer of zeros whose shape never changes."""
        return cls(shape, dtype)

    @classmethod
    def create_dynamic(cls, dtype: Any) -> TensorBuffer:
        """An empty buffer, of shape `(0,)`, that resizes to fit."""
        return cls((0,), dtype, is_dynamic=True)

    @classmethod
    def create_from(cls, buffer: TensorBuffer, dtype: Any) -> TensorBuffer:
        """A converted copy with the same shape, and dynamic if `buffer` is."""
        if not isinstance(buffer, TensorBuffer):
            with operating("TensorBuffer.create_from"):
                raise DTypeError(
                    f"it takes a TensorBuffer, not a {type(buffer).__name__}; load_array takes arrays"
                )
        result = cls(buffer.shape, dtype, is_dynamic=buffer.is_dynamic)
        result.load_array(buffer)
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._array.dtype
        return dtype

    @property
    def flat_size(self) -> int:
        return self._array.size

    @property
    def type_size(self) -> int:
        """The bytes of one element."""
        return self._array.itemsize

    @property
    def is_dynamic(self) -> bool:
        return self._is_dynamic

    @property
    def buffer(self) -> memoryview:
        """The bytes of the present store, not a copy."""
        return self._array.reshape(-1).view(UINT8).data

    def __repr__(self) -> str:
        return f"<TensorBuffer, {'dynamic' if self._is_dynamic else 'fixed'} {self.dtype} {self.shape}>"

    # Loading

    def load_array(self, values: Any, shape: Sequence[int] | None = None) -> None:
        """Converts and copies `values`, in row-major order. `shape` is by default the present one.

        The store is overwritten if it is writable and the flat size stays, and replaced otherwise.
        """
        with operating("TensorBuffer.load_array"):
            wanted = self.shape if shape is None else _as_shape(shape)
            source = _as_values(values, self.dtype)
            if source.size != (needed := math.prod(wanted)):
                raise ShapeError(
                    f"shape {wanted} of {self.dtype} needs {needed} values, but {source.size} were given"
                    + self._advice_on(shape)
                )
            self._check_may_take(wanted)
            store = self._store_for(wanted)
        # Flat arrays of all shapes share one kernel.
        source = source.reshape(-1) if source.flags.c_contiguous else source
        clamping_cast(source, self.dtype, out=store.reshape(source.shape))
        self._array = store

    def load_buffer(self, bytes: Any, shape: Sequence[int] | None = None) -> None:
        """Makes the caller's memory the store, with no copy or conversion. It may be read-only."""
        try:
            wanted = self.shape if shape is None else _as_shape(shape)
            memory = _as_bytes(bytes)
            count = math.prod(wanted)
            if memory.size != count * self.type_size:
                fitting = [name for width, name in _TYPES_BY_WIDTH.items() if count * width == memory.size]
                raise ShapeError(
                    f"shape {wanted} of {self.dtype} needs {count * self.type_size} bytes, "
                    f"but {memory.size} were given"
                    + (f", which would fit {fitting[0]}" if fitting else self._advice_on(shape))
                )
            self._check_may_take(wanted)
            self._array = _shaped(memory, wanted, self.dtype)
        except InlocoError:
            # Finding the caller's line would take longer than loading a frame.
            with operating("TensorBuffer.load_buffer"):
                raise

    def _advice_on(self, shape: Sequence[int] | None) -> str:
        return "; pass shape= to resize" if self._is_dynamic and shape is None else ""

    def _check_may_take(self, shape: tuple[int, ...]) -> None:
        if not self._is_dynamic and shape != self.shape:
            raise ShapeError(f"a fixed buffer of shape {self.shape} cannot take shape {shape}")

    def _store_for(self, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) == self.flat_size and self._array.flags.writeable:
            # Bindings take another object for another store.
            return self._array if shape == self.shape else _shaped(self._array, shape, self.dtype)
        return _zeros(shape, self.dtype)

    # Reading

    def get_float_array(self) -> Array:
        """A flat float32 copy."""
        result: Array = clamping_cast(self._array.reshape(-1), FLOAT32)
        return result

    def get_int_array(self) -> Array:
        """A flat int32 copy."""
        result: Array = clamping_cast(self._array.reshape(-1), INT32)
        return result

    def get_float_value(self, index: int) -> float:
        """`get_float_array()[index]`; the index may not be negative."""
        return float(clamping_cast(self._element(index, "get_float_value"), FLOAT32)[0])

    def get_int_value(self, index: int) -> int:
        """`get_int_array()[index]`; the index may not be negative."""
        return int(clamping_cast(self._element(index, "get_int_value"), INT32)[0])

    def _element(self, index: int, method: str) -> Array:
        with operating(f"TensorBuffer.{method}"):
            index = as_int(index)
            if not 0 <= index < self.flat_size:
                raise BoundsError(f"index {index} is out of range for flat size {self.flat_size}")
        return self._array.reshape(-1)[index : index + 1]

    # What a call uses to fit a dynamic `out=` to its result, and to take that back if it is refused.
    # A binding watches `_state` to follow the store.

    def _resize(self, shape: Sequence[int]) -> None:
        wanted = tuple(shape)
        self._check_may_take(wanted)
        self._array = self._store_for(wanted)

    def _state(self) -> Array:
        return self._array

    def _restore(self, state: Array) -> None:
        self._array = state

    # Sharing with other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and dtype is not None and np.dtype(dtype) != self.dtype:
            with operating("TensorBuffer"):
                raise ArgumentError(f"{self.dtype} cannot be shown as {np.dtype(dtype)} without a copy")
        return np.array(self._array.view(), dtype, copy=copy)

    def __buffer__(self, flags: int, /) -> memoryview:
        # NumPy tries this before `__array__`, so offering the bits as uint16 would mislead it.
        if self.dtype.name in dtypes.EXTENSION_NAMES:
            raise _NoFormatError(
                f"the buffer protocol has no {self.dtype}; the property `buffer` gives the bytes"
            )
        return self._array.data

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


@private
class _NoFormatError(DTypeError, BufferError):
    """Consumers of the buffer protocol expect a BufferError."""


@operator
def clamping_cast(x: Tensor, dtype: Any) -> Tensor:
    """`cast`, but integers saturate too."""
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        x = clip(widened(x), *dtypes.integer_range(dtype))
    return cast(x, dtype)


def _as_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(map(as_int, as_sequence(shape)))
    if any(size < 0 for size in sizes):
        raise ShapeError(f"shape {sizes} has a negative size")
    return sizes


def _shaped(memory: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        return np.ndarray(shape, dtype, memory.reshape(-1).view(UINT8))
    except ValueError as error:
        raise ShapeError(f"no array can have shape {shape}: {error}") from None


def _zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Aligned, and untouched: the system hands out large blocks already cleared."""
    try:
        block = np.zeros(math.prod(shape) * dtype.itemsize + LINE_BYTES, UINT8)
    except ValueError as error:
        raise ShapeError(f"no array can have shape {shape}: {error}") from None
    return _shaped(block[-address_of(block) % LINE_BYTES :], shape, dtype)


def _as_values(values: Any, dtype: DType) -> Array:
    # NumPy would round or refuse Python ints that are beyond int64.
    if isinstance(values, list | tuple) and set(map(type, values)) == {int}:
        least, greatest = dtypes.integer_range(dtypes.INT64)
        if min(values) < least or max(values) > greatest:
            if not dtypes.is_integer(dtype):
                return np.array([scalar_array(each, FLOAT64) for each in values])
            low, high = dtypes.integer_range(dtype)
            return np.array([min(max(each, low), high) for each in values], dtype)
    array = as_input(values, "values")
    dtypes.as_real_dtype(array.dtype)
    return array


def _as_bytes(source: Any) -> Array:
    """Flat bytes that hold on to `source`, which therefore cannot be resized or closed under them."""
    if hasattr(source, "__array__") or hasattr(source, "__dlpack__"):
        array = as_view(source, "bytes")
        if array.flags.c_contiguous:
            return array.reshape(-1).view(UINT8)
    else:
        try:
            memory = memoryview(source)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"a {type(source).__name__} has no memory to share: {error}") from None
        if memory.c_contiguous:
            return np.frombuffer(memory, UINT8)
    raise ArgumentError("the memory is not packed in row-major order; load_array copies any array")
