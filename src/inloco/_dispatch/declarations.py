"""Checking a call's values against the types and shapes that a program declares."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, Symbol
from inloco._devices import transfers
from inloco._devices.device import AnyArray, DeviceArray
from inloco._dispatch.adapting import Adapter
from inloco._dispatch.descriptions import TensorDesc, buffer_length, strided_view
from inloco._dispatch.interface import Interface
from inloco._runtime.arrays import as_argument, as_buffer, as_input, for_caller, is_dask_array
from inloco._tracing.operands import as_operand, as_tensor, is_number
from inloco._tracing.trace import operating, scalar_array
from inloco._tracing.traced import ArrayType
from inloco._tracing.variable import Variable

# What may be passed for each kind of Python number.
_NUMBERS: dict[type, Any] = {
    int: int | np.integer,
    float: int | float | np.integer | np.floating,
    complex: int | float | complex | np.number,
}
_LISTED = 6


class Declarations:
    """Those of one program's inputs and outputs."""

    def __init__(self, interface: Interface, outputs: Mapping[str, TensorDesc]) -> None:
        self._interface, self._arrays, self._outputs = interface, interface.arrays, outputs
        arrays = (*self._arrays.values(), *outputs.values())
        self.is_strided = any(each.strides is not None for each in arrays)
        is_plain = not self.is_strided and not interface.numbers
        self._plain_types = [each.dtype for each in arrays]
        self._plain_counts = (len(self._arrays), len(arrays)) if is_plain else (-1, -1)

    def in_order(self, values: Mapping[str, Any], names: Mapping[str, TensorDesc], noun: str) -> list[Any]:
        if isinstance(values, Mapping) and values.keys() == names.keys():
            return [values[name] for name in names]
        with operating(self._interface.title):
            if not isinstance(values, Mapping):
                raise ArgumentError(
                    f"{noun}s must be given as a dict by name, not as a {type(values).__name__}"
                )
            faults = [f"there is no {noun} {name!r}" for name in values if name not in names]
            faults += [f"{noun} {name!r} is missing" for name in names if name not in values]
            known = _first(list(map(repr, names)), ", ")
            raise ArgumentError(f"{_first(faults, '; ')} (the {noun}s are {known})")

    def takes_as_they_are(self, arrays: Sequence[Any], out: Any) -> bool:
        """Whether these are plain arrays of the right types, which leaves only shapes to check."""
        if out is not None:
            arrays = (*arrays, *out) if type(out) is tuple else (*arrays, out)
        kinds = [each.dtype if type(each) is np.ndarray else "" for each in arrays]
        return (
            all(map(operator.is_, kinds, self._plain_types))
            and len(kinds) == self._plain_counts[out is not None]
        )

    def arguments(self, values: Sequence[Any], convert: Callable[[Any, str], AnyArray]) -> list[Any]:
        inputs = self._interface.inputs
        if len(values) == 1 and isinstance(values[0], dict):
            raise ArgumentError("a call takes arrays in order; give a dict by name to run()")
        if len(values) != len(inputs):
            raise ArgumentError(
                f"it takes {len(inputs)} inputs ({', '.join(inputs)}), and was given {len(values)}"
            )
        return [self._argument(value, name, convert) for name, value in zip(inputs, values, strict=True)]

    def _argument(self, value: Any, name: str, convert: Callable[[Any, str], AnyArray]) -> Any:
        description, label = self._interface.inputs[name], f"input {name!r}"
        if name in self._interface.numbers:
            kind = type(self._interface.numbers[name])
            if not isinstance(value, _NUMBERS[kind]):
                raise DTypeError(
                    f"{label} was compiled as a Python {kind.__name__}; compile it as a 0-d array to pass one"
                )
            return kind(value)
        is_lazy = convert is as_argument and is_dask_array(value)
        is_kept = (is_lazy or isinstance(value, Variable)) and description.strides is None
        array = typed_array(value, description, label, None if is_kept else convert)
        return array if description.strides is None else strided_view(array, description, label)

    def strided_buffers(self, arguments: Sequence[Any]) -> Any:
        buffers: tuple[Any, ...] = tuple(
            np.zeros(tuple(map(int, each.shape)) if each.strides is None else buffer_length(each), each.dtype)
            for each in self._outputs.values()
        )
        if devices := [each.memory.device for each in arguments if isinstance(each, DeviceArray)]:
            buffers = tuple(for_caller(transfers.send(devices[0], each), True) for each in buffers)
        return buffers[0] if len(buffers) == 1 else buffers

    def outputs(self, out: Any, adapter: Adapter) -> list[Any] | None:
        if out is None:
            return None
        outs = list(out) if isinstance(out, tuple | list) else [out]
        views = adapter.views_of(outs)
        if len(views) != len(self._outputs):
            raise ArgumentError(f"out= has {len(views)} arrays for {len(self._outputs)} outputs")
        for number, (name, description) in enumerate(self._outputs.items()):
            if views[number].dtype != description.dtype:
                raise DTypeError(f"output {name!r} must be {description.dtype}, not {views[number].dtype}")
            if isinstance(views[number], DeviceArray):
                outs[number] = views[number]
            if description.strides is not None:
                flat = as_buffer(outs[number], f"output {name!r}")
                outs[number] = strided_view(flat, description, f"output {name!r}")
        return outs

    def operands(self, values: Sequence[Any]) -> list[Any]:
        """For a call inside a trace."""
        if len(values) != len(self._interface.inputs):
            raise ArgumentError(f"it takes {len(self._interface.inputs)} inputs, and was given {len(values)}")
        if self.is_strided:
            raise UnsupportedError(
                "a program with strides takes flat buffers, and cannot be called on traced tensors"
            )
        operands = dict(zip(self._interface.inputs, map(as_operand, values), strict=True))
        tensors = {
            name: as_tensor(operands[name], each.dtype if is_number(operands[name]) else None)
            for name, each in self._arrays.items()
        }
        operands.update(tensors)
        sizes: dict[Symbol, Integer] = {}
        shapes = self._interface.shapes_for(each.sizes for each in tensors.values())
        for (name, description), shape in zip(self._arrays.items(), shapes, strict=True):
            tensor = tensors[name]
            if tensor.dtype != description.dtype:
                raise DTypeError(f"input {name!r} must be {description.dtype}, not {tensor.dtype}")
            if tensor.ndim != len(shape) or not all(
                guards.must_equal(
                    actual, sizes.setdefault(size, actual) if isinstance(size, Symbol) else size
                )
                for size, actual in zip(shape, tensor.sizes, strict=True)
            ):
                raise ShapeError(
                    f"input {name!r} must have shape {description.shape}, not {guards.spell(tensor.sizes)}"
                )
        return list(operands.values())


def _first(parts: Sequence[str], separator: str) -> str:
    """A decoder has dozens of inputs."""
    more = len(parts) - _LISTED
    return separator.join([*parts[:_LISTED], f"and {more} more"] if more > 1 else parts)


def describe(interface: Interface, arrays: Sequence[AnyArray]) -> tuple[list[ArrayType], dict[Symbol, int]]:
    """The types to trace for a call's arrays, and the values of their symbols."""
    sizes: dict[Symbol, int] = {}
    shapes = interface.shapes_for(each.shape for each in arrays)
    for (name, description), shape, array in zip(interface.arrays.items(), shapes, arrays, strict=True):
        fits = len(shape) == array.ndim and all(
            actual == (sizes.setdefault(size, actual) if isinstance(size, Symbol) else size)
            for size, actual in zip(shape, array.shape, strict=True)
        )
        if not fits:
            known = "".join(
                f", {size} = {sizes[size]}"
                for size in dict.fromkeys(shape)
                if isinstance(size, Symbol) and size in sizes and interface.names_bind
            )
            raise ShapeError(f"input {name!r} must have shape {description.shape}{known}, not {array.shape}")
    # A symbol is at least 1, but for that of a past, so an empty axis is a variant of its own.
    sizes = {symbol: size for symbol, size in sizes.items() if size or symbol.low == 0}
    types = [
        ArrayType(array.dtype, tuple(size if isinstance(size, int) or size in sizes else 0 for size in shape))
        for shape, array in zip(shapes, arrays, strict=True)
    ]
    return types, sizes


def typed_array(
    value: Any, description: TensorDesc, label: str, convert: Callable[[Any, str], AnyArray] | None
) -> Any:
    """Without `convert`, the value is only checked."""
    if is_number(value) or (convert is as_argument and isinstance(value, list | tuple)):
        value = _converted(value, description, label)
    elif convert is not None:
        value = convert(value, label)
    if value.dtype != description.dtype:
        raise DTypeError(f"{label} must be {description.dtype}, not {value.dtype}")
    return value


def _converted(value: Any, description: TensorDesc, label: str) -> Array:
    """Python numbers, alone or in lists, have no type yet, and take the input's if they fit it."""
    array, dtype = as_input(value, label), description.dtype
    if array.size and not (dtypes.is_integer(dtype) and dtypes.is_integer(array.dtype)):
        if not dtypes.can_cast_same_kind(array.dtype, dtype):
            raise DTypeError(f"{label} must be {dtype}, not {array.dtype}")
    elif array.size:
        scalar_array(int(array.min()), dtype)
        scalar_array(int(array.max()), dtype)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    converted.flags.writeable = False
    return converted
