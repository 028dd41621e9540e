"""What a call makes of its arguments: plain values, and the symbolic types that they are traced with."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from inloco._base.errors import DTypeError
from inloco._base.memory import SHUFFLE_SPACING
from inloco._base.symbolic import Integer, Symbol
from inloco._devices.device import AnyArray, DeviceArray
from inloco._runtime.arrays import as_argument, is_array_like
from inloco._tracing.traced import ArrayType, Static
from inloco._tracing.variable import Variable

PLAIN_TYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQefdFD")
PLAIN_KINDS = frozenset((int, float, complex, Static, DeviceArray, Variable))


def describe_freely(
    arrays: Sequence[AnyArray], varying: Collection[int] = ()
) -> tuple[list[ArrayType], dict[Symbol, int]]:
    """Every size is a symbol, but for 0 and for channels: a short last axis, or three planes.

    The `varying` sizes are never taken for channels.
    """
    types, sizes = [], {}
    for position, array in enumerate(arrays):
        shape: list[Integer] = []
        for axis, size in enumerate(array.shape):
            is_channels = (
                size <= SHUFFLE_SPACING if 0 < axis == array.ndim - 1 else (axis, size) == (array.ndim - 3, 3)
            )
            if size == 0 or (is_channels and size not in varying):
                shape.append(size)
            else:
                symbol = Symbol(f"size {position}.{axis}")
                shape.append(symbol)
                sizes[symbol] = size
        types.append(ArrayType(array.dtype, tuple(shape)))
    return types, sizes


def is_dynamic(out: object) -> bool:
    """Whether an output takes the shape of its result, as a dynamic `TensorBuffer` does."""
    return hasattr(out, "_resize") and getattr(out, "is_dynamic", False)


def is_plain(value: object) -> bool:
    if type(value) is ndarray:
        return value.dtype in PLAIN_TYPES
    return type(value) in PLAIN_KINDS


def normalised(value: Any, name: str) -> Any:
    """An argument as a plain ndarray, a `DeviceArray`, a Python number, or a `Static`."""
    if isinstance(value, Static) or type(value) in (int, float, complex):
        return value
    if isinstance(value, Variable):
        return value._array
    if hasattr(type(value), "tocsr"):
        raise DTypeError(f"{name} is one of SciPy's sparse matrices; convert it with CSRMatrix.from_scipy")
    if not isinstance(value, str | tuple) and is_array_like(value):
        return as_argument(value, name)
    return Static(value)
