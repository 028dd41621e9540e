"""Callers' objects as NumPy views, or as arrays on a device."""

import sys
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._base.errors import AliasingError, ArgumentError, DeviceError, DTypeError, InlocoError, ShapeError
from inloco._base.memory import address_of
from inloco._devices import capsules
from inloco._devices.device import AnyArray, DeviceArray
from inloco._devices.finding import adopt, kind_of
from inloco._runtime import dlpack
from inloco._runtime.aliasing import overlaps_itself

_DLPACK_HOST_DEVICES = (capsules.HOST, capsules.CUDA_HOST)


def is_array_like(value: object) -> bool:
    if isinstance(value, type):
        return False
    if isinstance(value, list) or any(
        hasattr(value, name) for name in ("__array__", "__array_interface__", "__dlpack__")
    ):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return is_on_device(value) or is_dask_array(value)
    return True


def is_on_device(value: object) -> bool:
    return type(value) is DeviceArray or kind_of(value) is not None


def is_dask_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def refuse_lazy(value: Any, name: str) -> None:
    """Converting one of Dask's collections, or a list with one inside, would compute it."""
    if "dask" not in sys.modules:
        return
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, list | tuple):
            if id(each) not in seen and not {int, float, bool}.issuperset(map(type, each)):
                seen.add(id(each))
                pending += each
        elif hasattr(type(each), "__dask_graph__") and each.__dask_graph__() is not None:
            raise ArgumentError(
                f"{name} {'is' if each is value else 'holds'} a Dask {type(each).__name__}, "
                "whose values are needed here; call its compute() first"
            )


def _view(value: Any, name: str) -> Array | None:
    """`value` without a copy, or None if it has no memory to show."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ArgumentError(
            f"{name} is a masked array, whose mask would be ignored; pass its .filled() or .data"
        )
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    refuse_lazy(value, name)
    if isinstance(value, list | tuple | np.generic) or not is_array_like(value):
        return None
    if is_on_device(value):
        raise DeviceError(f"{name} is not in host memory, where it is needed here; copy it to the host first")
    try:
        is_on_host = (
            not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
        )
    except ValueError:
        is_on_host = False
    if not is_on_host:
        raise DeviceError(f"{name} is not in host memory, nor on a device that inloco can use")
    try:
        # PyTorch's `__array__` refuses bfloat16.
        if hasattr(value, "__dlpack__") and (
            not hasattr(value, "__array__") or "bfloat16" in str(getattr(value, "dtype", ""))
        ):
            return dlpack.view(value)
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"{name} cannot be viewed as an array: {error}") from error
    # An `__array__` that makes a new array each time has given us a copy.
    return array if isinstance(value, bytes) or address_of(array) == address_of(np.asarray(value)) else None


def _checked(array: Array, name: str) -> Array:
    try:
        dtypes.as_dtype(array.dtype)
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    return array


def as_input(value: Any, name: str) -> Array:
    """A view if there can be one, else a converted copy."""
    array = _view(value, name)
    if array is None:
        try:
            array = np.array(value)
        except ValueError as error:
            raise ShapeError(f"{name} is not a regular array: {error}") from None
        array.flags.writeable = False
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
        # A write to the copy would be lost, so it is refused as any write to read-only memory is.
        array.flags.writeable = False
    return _checked(array, name)


def as_view(value: Any, name: str) -> Array:
    array = _view(value, name)
    if array is None:
        raise ArgumentError(
            f"{name} must be an array that can be used where it lies, not a {type(value).__name__}"
        )
    if not array.dtype.isnative:
        raise ArgumentError(f"{name} has a foreign byte order, so it cannot be used where it lies")
    return _checked(array, name)


def adopted(value: Any, name: str) -> DeviceArray | None:
    if isinstance(value, np.ndarray):
        return None
    try:
        return adopt(value)
    except InlocoError as error:
        raise type(error)(f"{name}: {error}") from None


def as_argument(value: Any, name: str) -> AnyArray:
    """As `as_input`, but it takes a device's arrays too."""
    array = adopted(value, name)
    return as_input(value, name) if array is None else array


def as_buffer(value: Any, name: str) -> AnyArray:
    """As `as_view`, but it takes a device's arrays too."""
    array = adopted(value, name)
    return as_view(value, name) if array is None else array


def for_caller(array: AnyArray, exports: bool) -> Any:
    if not isinstance(array, DeviceArray):
        return array
    return array.memory.device.export(array) if exports else array.to_host()


def check_writable(array: AnyArray, name: str) -> None:
    if not array.flags.writeable:
        raise AliasingError(f"{name} is read-only, or had to be converted, and so cannot be written")
    if overlaps_itself(array):
        raise AliasingError(f"{name} overlaps itself (shape {array.shape}, strides {array.strides} in bytes)")
