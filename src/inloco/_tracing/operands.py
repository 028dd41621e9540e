"""What operators do to their operands first: conversion, promotion and broadcasting, all as NumPy 2."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, INT64, UINT64, Array, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._base.symbolic import Integer, Shape
from inloco._devices.device import on_host
from inloco._graph import build
from inloco._graph.nodes import Constant, Node, axis
from inloco._graph.weight import Weight
from inloco._runtime.arrays import as_argument, is_array_like
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.counts import broadcast_size, fail_if, fitted, may_stretch
from inloco._tracing.number import Number, as_int, as_size, example_of, is_complex_number, is_typed
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating, scalar_array
from inloco._tracing.variable import Variable

# A Python number has no type of its own: it takes that of the tensor it meets.
Operand: TypeAlias = Tensor | Number | int | float | complex
# Up to here, float64 holds every integer.
_EXACT_LIMIT = 1 << 53


def is_number(value: object) -> bool:
    return isinstance(value, Number | int | float | complex) and not isinstance(value, np.generic)


def is_complex(value: object) -> bool:
    return isinstance(value, ComplexTensor) or is_complex_number(value)


def is_traced(value: object) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    return isinstance(value, Tensor | Number | Variable) or (
        isinstance(value, list | tuple) and any(map(is_traced, value))
    )


def constant(values: Array | Weight) -> Tensor:
    """A tensor for a packed array that nothing will change."""
    if isinstance(values, np.ndarray) and dtypes.is_complex(values.dtype):
        return ComplexTensor(*(constant(each.copy()) for each in (values.real, values.imag)))
    return Tensor(build.constant(values), refusal="it is a constant")


def _constant_of(value: Any) -> Tensor:
    array = on_host(as_argument(value, "a captured value"))
    if array is value and array.flags.owndata and array.flags.c_contiguous and not array.flags.writeable:
        # A snapshot's own copy.
        return constant(array)
    # A loop that uses one weight many times keeps one copy.
    copies = current_trace().constants
    copy = copies.get(id(value))
    if (
        copy is None
        or (copy.shape, copy.dtype) != (array.shape, array.dtype)
        or copy.tobytes() != array.tobytes()
    ):
        copy = copies[id(value)] = np.array(array, dtypes.as_dtype(array.dtype), order="C")
    return constant(copy)


def _tensor_of(variable: Variable) -> Tensor:
    variables = current_trace().variables
    if id(variable) not in variables:
        # Good enough to finish this trace, which is then repeated with the variable as an input.
        variables[id(variable)] = variable, Tensor(build.full(variable.shape, 0, variable.dtype))
        variables[id(variable)][1].body = None
    tensor: Tensor = variables[id(variable)][1]
    return tensor


def as_operand(value: Any) -> Operand:
    if isinstance(value, Number) and is_typed(value):
        return _number_in(value, dtypes.as_dtype(value.example.dtype))
    if isinstance(value, Tensor) or is_number(value):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Variable):
        return _tensor_of(value)
    if isinstance(value, list | tuple) and is_traced(value):
        result: Tensor = OPERATORS["stack"](value)
        return result
    if not (isinstance(value, tuple) or is_array_like(value)):
        raise DTypeError(f"a {type(value).__name__} is neither an array nor a number")
    tensor = _constant_of(value)
    tensor.is_scalar = isinstance(value, np.generic)
    return tensor


def type_of(operands: Iterable[Operand]) -> DType:
    """The type in which the operands meet."""
    strong, kinds = [], set()
    for operand in operands:
        if isinstance(operand, Tensor):
            strong.append(operand.dtype)
        else:
            kinds.add(type(example_of(operand)))
    dtype = reduce(dtypes.promote, strong, BOOL)
    if any(issubclass(kind, complex) for kind in kinds):
        return dtypes.complex_like(dtype) if dtypes.is_float(dtype) else dtypes.COMPLEX128
    if any(issubclass(kind, float) for kind in kinds) and not dtypes.is_float(dtype):
        return FLOAT64
    return INT64 if dtype == BOOL and kinds - {bool} else dtype


def float_type(dtype: DType) -> DType:
    """The type in which NumPy's elementary functions take `dtype`."""
    return dtype if dtypes.is_float(dtype) else dtypes.promote(dtype, dtypes.FLOAT16)


def total_type(dtype: DType, given: Any = None) -> DType:
    """That of a sum or a product. Unless one is `given`, integers take 64 bits."""
    if given is not None:
        return dtypes.as_dtype(given)
    return dtype if dtypes.is_float(dtype) else UINT64 if dtype.kind == "u" else INT64


def inexact_type(dtype: DType) -> DType:
    """Floats as they are, and float64 for any other type."""
    return dtype if dtypes.is_float(dtype) else FLOAT64


def as_tensor(operand: Any, dtype: DType | None = None) -> Tensor:
    operand = as_operand(operand)
    dtype = dtype if dtype is not None else type_of([operand])
    if is_complex(operand) and not dtypes.is_complex(dtype):
        if dtype != BOOL:
            raise DTypeError(f"a complex value cannot be taken as {dtype}; take .real, .imag or abs() first")
        return as_tensor(operand) != 0
    if not isinstance(operand, Tensor):
        return _number_in(operand, dtype)
    if operand.dtype == dtype:
        return operand
    result = operand.mapped(lambda part: Tensor(build.cast(part.node, dtypes.part_type(dtype))))
    if result.dtype == dtype:
        return result
    return ComplexTensor(result, Tensor(build.full(result.sizes, 0, result.dtype)))


def as_assigned(value: Any, dtype: DType) -> Tensor:
    """`as_tensor`, but as in NumPy's assignments the Python numbers in a list must fit."""
    if isinstance(value, list | tuple) and dtypes.is_integer(dtype):
        if is_traced(value):
            return as_tensor([as_assigned(each, dtype) for each in value], dtype)
        try:
            value = np.array(value, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise ArgumentError(f"the values do not fit {dtype}: {error}") from None
    return as_tensor(value, dtype)


def _number_in(operand: Any, dtype: DType) -> Tensor:
    if dtypes.is_complex(dtype):
        return ComplexTensor(
            *(_number_in(each, dtypes.part_type(dtype)) for each in (operand.real, operand.imag))
        )
    if isinstance(operand, Number):
        return Tensor(operand.node(dtype), refusal="it is a number")
    values = scalar_array(operand, dtype)
    has_overflowed = abs(operand) != math.inf and abs(float(values)) == math.inf
    return Tensor(Constant(dtype, (), (), values, has_overflowed), refusal="it is a number")


def require_exact_as_float(value: Any, is_kept: Any = True) -> None:
    """Where data chooses between an integer and a float, Python would keep all of the integer's digits."""
    is_small = isinstance(value, int) and abs(value) <= _EXACT_LIMIT
    if not is_small and type_of([as_operand(value)]) in (INT64, UINT64):
        whole = as_tensor(value)
        is_rounded = ((whole > _EXACT_LIMIT) | (whole < -_EXACT_LIMIT)) & is_kept
        refusal = "an integer beyond 2**53 would be rounded, as it stands in for a float; make both integers"
        fail_if(is_rounded.node, refusal, ArgumentError)


def _stretches(size: Integer, wanted: Integer) -> bool:
    """Whether `size` is 1 and `wanted` is not. Two sizes of 1 always count as equal, whichever call came
    first, since a trace for a stretched size may sum in another order."""
    if guards.has_counts(size) or guards.has_counts(wanted):
        return not guards.has_counts(size) and guards.example(size) == 1 and guards.is_equal(size, 1)
    is_likely = guards.example(size) == 1 != guards.example(wanted)
    # A length that Dask does not know has no calls to tell apart, and must not be asked about.
    is_unknown = current_trace().guards.invented
    return is_likely and guards.is_equal(size, 1) and (is_unknown or not guards.is_equal(wanted, 1))


def widened(x: Tensor) -> Tensor:
    """16-bit floats and the narrow types, in the type in which they are computed."""
    return as_tensor(x, dtypes.widened(x.dtype))


def as_inexact(x: Tensor) -> Tensor:
    return as_tensor(x, inexact_type(x.dtype))


def broadcast_shape(shapes: Sequence[Shape], will_stretch: bool = False) -> Shape:
    """If the caller `will_stretch` each tensor to it, sizes from data are left for the run to compare."""
    result: list[Integer] = []
    for offset in range(-max(map(len, shapes)), 0):
        size: Integer = 1
        for other in (shape[offset] for shape in shapes if len(shape) >= -offset):
            if size == 1 or other == 1:
                size = other if size == 1 else size
            elif _stretches(size, other):
                size = other
            elif _stretches(other, size):
                continue
            elif will_stretch and (guards.has_counts(size) or guards.has_counts(other)):
                size = broadcast_size(size, other)
            elif not guards.must_equal(size, other):
                guards.note_no_broadcast(size, other)
                raise ShapeError(f"shapes {' and '.join(map(guards.spell, shapes))} do not broadcast")
        result.append(size)
    return tuple(map(guards.resolve, result))


def stretch(tensor: Tensor, shape: Shape) -> Node:
    """The tensor's node broadcast to `shape`."""
    added, node = len(shape) - tensor.ndim, tensor.node
    index: list[Integer] = []
    for number, size in enumerate(tensor.sizes if added >= 0 else ()):
        wanted = shape[added + number]
        if size == 1 or _stretches(size, wanted):
            index.append(0)
        elif may_stretch(size, wanted):
            node = fitted(node, number, wanted, broadcasts=True)
            index.append(axis(added + number))
        else:
            guards.note_no_broadcast(size)
    if len(index) != tensor.ndim:
        raise ShapeError(f"shape {guards.spell(tensor.sizes)} does not broadcast to {guards.spell(shape)}")
    return build.view(node, shape, index)


def stretched(tensor: Tensor, shape: Shape) -> Tensor:
    """A new array, which may be complex."""
    return tensor.mapped(lambda part: Tensor(stretch(part, shape)))


def stretch_assigned(tensor: Tensor, shape: Shape) -> Node:
    """`stretch`, for the value of an assignment, which may have further leading axes of size 1."""
    surplus = tensor.ndim - len(shape)
    if surplus > 0 and all(guards.is_equal(size, 1) for size in tensor.sizes[:surplus]):
        tensor = Tensor(build.reshape(tensor.node, tensor.sizes[surplus:]))
    return stretch(tensor, shape)


def apply(operation: str, *tensors: Tensor, dtype: DType | None = None) -> Tensor:
    """An element-wise primitive on tensors that already have their types."""
    shape = broadcast_shape([tensor.sizes for tensor in tensors], will_stretch=True)
    return Tensor(build.apply(operation, *(stretch(tensor, shape) for tensor in tensors), dtype=dtype))


def apply_in(dtype: DType, operation: str, *operands: Operand) -> Tensor:
    return apply(operation, *(as_tensor(operand, dtype) for operand in operands))


def check_same_kind(source: DType, target: DType) -> None:
    if not dtypes.can_cast_same_kind(source, target):
        raise DTypeError(f"a {source} result cannot be written to an output of {target}; cast it first")


def summed_for(out: Any, x: Any) -> Any:
    """A reduction's operand. Without `dtype=`, NumPy computes in at least the precision of `out`."""
    if not isinstance(out, Tensor | Variable) or not dtypes.is_float(out.dtype):
        return x
    return as_tensor(x, dtypes.promote(as_tensor(x).dtype, dtypes.part_type(out.dtype)))


def write_out(result: Tensor, given: Any) -> Any:
    out = _tensor_of(given) if isinstance(given, Variable) else given
    if not isinstance(out, Tensor):
        raise ArgumentError(
            "inside a traced function, out= must be an argument, a Variable or another traced tensor"
        )
    check_same_kind(result.dtype, out.dtype)
    out.assign(stretched(as_tensor(result, out.dtype), out.sizes))
    return given


def write_results(results: Any, out: Any) -> Any:
    """`out=` for a function or program that is called inside a traced one."""
    if out is None:
        return results
    values, outs = (list(each) if isinstance(each, tuple | list) else [each] for each in (results, out))
    with operating("out="):
        if len(values) != len(outs):
            raise ArgumentError(f"there are {len(outs)} arrays for {len(values)} results")
        # Taken before the first write, as a result may be a view of an output.
        for value, target in zip([as_tensor(value).detached() for value in values], outs, strict=True):
            write_out(value, target)
    return out


def one_axis(number: Any, rank: int) -> int:
    number = as_int(number)
    if not -rank <= number < rank:
        raise ShapeError(f"axis {number} is out of range for rank {rank}")
    return number % rank  # type: ignore[no-any-return]


def as_sequence(value: Any) -> list[Any]:
    """The entries of a shape or a list of axes; a single one may come bare."""
    return (
        list(value) if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1 else [value]
    )


def as_sizes(value: Any) -> Shape:
    sizes = tuple(map(as_size, as_sequence(value)))
    if any(guards.is_less(size, 0) for size in sizes):
        raise ShapeError(f"{guards.spell(sizes)} has a negative entry")
    return build.settle(sizes)


def some_axes(numbers: Any, rank: int) -> list[int]:
    """None means all."""
    if numbers is None:
        return list(range(rank))
    found = [one_axis(number, rank) for number in as_sequence(numbers)]
    if len(set(found)) < len(found):
        raise ArgumentError(f"axes {tuple(found)} name one axis twice")
    return found
