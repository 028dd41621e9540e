"""NumPy's functions that make an array, for sizes and numbers that are known only at run time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from inloco._base import dtypes, guards, symbolic
from inloco._base.dtypes import FLOAT64, INT64, UINT64, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build
from inloco._operators import joining, logic, reductions, views
from inloco._operators.formulas import diagonals, formula, integer_range, iota
from inloco._tracing.counts import require_at_most
from inloco._tracing.number import Number, as_position, example_of, lift
from inloco._tracing.operands import as_operand, as_sequence, as_tensor, one_axis, stretched, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.strides import Made
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating

_SIZE_FROM_DATA = "its size depends on an array's values; make it as large as it can be, and use a part"


def _own_type(value: Any) -> DType:
    """A Python number has a type of its own in a new array."""
    return value.dtype if isinstance(value, Tensor) else dtypes.as_dtype(np.asarray(example_of(value)).dtype)


def _integer(value: Any) -> Integer:
    """An expression where there is one. Otherwise each new value is traced."""
    trace = current_trace()
    if isinstance(value, Number) and value.data is not None:
        value = Tensor(value.data)
    if isinstance(value, Tensor):
        trace.unfollow([value])
        if value.ndim or not dtypes.is_integer(value.dtype) or (known := trace.known(value.node)) is None:
            raise UnsupportedError(_SIZE_FROM_DATA)
        return known[0]
    if isinstance(value, Number) and value.symbolic is None and not value.is_visible:
        trace.require(value.slot(), value.example)
        value = value.example
    return as_position(value)


def _shape(sizes: Any) -> Shape:
    shape = tuple(map(_integer, as_sequence(sizes)))
    for size in shape:
        if not guards.has_counts(size) and guards.is_less(size, 0):
            raise ShapeError(f"shape {guards.spell(shape)} has a negative size")
    return build.settle(shape)


def _ordered(tensor: Tensor, order: str | None) -> Tensor:
    if order not in ("C", "F", None):
        raise ArgumentError(f"order must be 'C' or 'F', not {order!r}")
    if order == "F":
        tensor.layout = Made(tensor.sizes, order="F")
    return tensor


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str | None = "C") -> Tensor:
    value = array(fill_value, dtype)
    return _ordered(stretched(value, _shape(shape)), order)


def zeros(shape: Any, dtype: Any = None, order: str | None = "C") -> Tensor:
    return full(shape, np.zeros((), dtype), None, order)


def ones(shape: Any, dtype: Any = None, order: str | None = "C") -> Tensor:
    return full(shape, np.ones((), dtype), None, order)


def array(
    object: Any, dtype: Any = None, ndmin: int = 0, order: str | None = None, copy: Any = True
) -> Tensor:
    """Of a number, or of nested lists of numbers and arrays."""
    if copy is False:
        raise ArgumentError("it needs a copy, which copy=False forbids")

    def common_type(value: Any) -> DType:
        if not isinstance(value, list | tuple):
            return _own_type(value)
        return dtypes.as_dtype(np.result_type(*map(common_type, value))) if value else FLOAT64

    def stacked(value: Any) -> Tensor:
        if not (isinstance(value, list | tuple) and value):
            return as_tensor(value, target)
        result: Tensor = joining.stack(list(map(stacked, value)))
        return result

    target = common_type(object) if dtype is None else dtypes.as_dtype(dtype)
    result = stacked(object)
    return _ordered(
        stretched(result, (1,) * (ndmin - result.ndim) + result.sizes), None if order in ("K", "A") else order
    )


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C") -> Tensor:
    flags = diagonals(_shape([N, N if M is None else M])) == formula(_integer(k))
    return _ordered(as_tensor(flags, _float_unless(dtype)), order)


def identity(n: Any, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    flags = diagonals(_shape([N, N if M is None else M])) <= formula(_integer(k))
    return as_tensor(flags, _float_unless(dtype))


def _float_unless(dtype: Any) -> DType:
    return FLOAT64 if dtype is None else dtypes.as_dtype(dtype)


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape, dtype = _shape(dimensions), dtypes.as_dtype(dtype)
    axes = range(len(shape))
    if sparse:
        return tuple(
            iota([shape[axis] if each == axis else 1 for each in axes], axis, dtype) for axis in axes
        )
    return Tensor(joining.stack([iota(shape, axis, dtype) for axis in axes]).node)


def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    if stop is None:
        start, stop = None, start
    given = [0 if start is None else start, stop, 1 if step is None else step]
    natural = np.result_type(INT64, *map(_own_type, given))
    dtype = dtypes.as_dtype(natural if dtype is None else dtype)
    if dtype.kind in "bc" or dtype.itemsize < 4 * dtypes.is_float(dtype):
        raise DTypeError(f"it cannot count in {dtype} up to a run-time number; count in float32, and cast")
    start, stop, step = given
    if all(map(_is_whole, given)):
        stride = guards.specialise(_integer(_whole(step)))
        if not stride:
            raise ArgumentError("the step cannot be 0")
        counted = integer_range(origin := _integer(_whole(start)), _integer(_whole(stop)), stride)
        if dtypes.is_integer(dtype) and dtype != INT64:
            _check_first_two(origin, stride, counted.sizes[0], dtype)
        if dtypes.is_integer(dtype) or dtype == FLOAT64:
            return as_tensor(counted, dtype)
        (count,) = counted.sizes
    else:
        if tensors := [each for each in given if isinstance(each, Tensor)]:
            current_trace().unfollow(tensors)
            raise UnsupportedError(_SIZE_FROM_DATA)
        count = _integer(lift(_count, start, stop, step))
    # NumPy rounds the first two elements, and steps on by their difference.
    first, second = as_tensor(start, dtype), as_tensor(start + step, dtype)
    position = iota([count])
    later = first + as_tensor(position, dtype) * (second - first)
    result: Tensor = logic.where(position > 1, later, logic.where(position == 0, first, second))
    return result


def _check_first_two(start: Integer, stride: int, count: Integer, dtype: DType) -> None:
    """NumPy demands that they fit, and lets the later ones wrap round."""
    low, high = dtypes.integer_range(dtype)
    for number, value in enumerate((start, start + stride)):
        is_above = 0 if dtype == UINT64 else symbolic.step(value - high - 1)
        is_wrong = (symbolic.step(low - 1 - value) + is_above) * symbolic.step(count - 1 - number)
        require_at_most(is_wrong, 0, f"its first two elements must fit {dtype}", ArgumentError)


def _is_whole(value: Any) -> bool:
    if type(value) is float:
        return value.is_integer() and abs(value) < 2**52 and str(value) != "-0.0"
    return _own_type(value).kind in "iu"


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float else value


def _count(start: Any, stop: Any, step: Any) -> int:
    if not step or not math.isfinite(quotient := (stop - start) / step):
        raise ArgumentError(f"there is no number of steps of {step} from {start} to {stop}")
    # A quotient may be too small to tell from 0.
    return max(math.ceil(quotient), int(stop != start and math.copysign(1, quotient) > 0))


def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    (count,) = _shape([num])
    ends = [array(each) if isinstance(each, list | tuple) else as_operand(each) for each in (start, stop)]
    exact = type_of([*ends, 1.0])
    if dtypes.is_complex(exact):
        raise DTypeError("its ends cannot be complex and known only at run time; space each part by itself")
    start, stop = (as_tensor(each, exact) for each in ends)
    delta = stop - start
    position = iota([count, *[1] * delta.ndim])
    steps = formula(count - 1 if endpoint else count)
    divisor = as_tensor(logic.where(steps > 0, steps, 1), exact)
    step = delta / divisor
    # As in NumPy, a step that underflows is applied in two parts.
    is_tiny = reductions.any(step == 0)
    result = as_tensor(position, exact) / logic.where(is_tiny, divisor, 1) * logic.where(is_tiny, delta, step)
    result = result + start
    if endpoint:
        result = logic.where((position == steps) & (steps > 0), stop, result)
    is_by_rows = result.ndim < 2 or (result.ndim == 2 and not one_axis(axis, 2))
    result = views.moveaxis(result, 0, axis)
    if dtype is not None:
        dtype = dtypes.as_dtype(dtype)
        result = as_tensor(OPERATORS["floor"](result) if dtypes.is_integer(dtype) else result, dtype)
    result = result.detached()
    result.layout = Made(result.sizes, order="C" if is_by_rows else "unknown")
    if not retstep:
        return result
    # The NaN is computed, as a checked run would report a constant one in every call.
    step = logic.where(steps > 0, step, abs((divisor - 1) / 0))
    step.is_scalar = not step.ndim
    return result, step


def _register(name: str, function: Callable[..., Any]) -> None:
    def make(*arguments: Any, device: Any = None, like: Any = None, **keywords: Any) -> Any:
        with operating(name.removesuffix(" of items")):
            if device not in (None, "cpu") or not (like is None or isinstance(like, Tensor | np.ndarray)):
                raise UnsupportedError("device= and like= cannot place an array inside a traced function")
            return function(*arguments, **keywords)

    OPERATORS[name] = make


for _function in (full, zeros, ones, eye, identity, tri, indices, arange, linspace):
    _register(_function.__name__, _function)
# Old memory must never show.
_register("empty", zeros)
_register("array of items", array)
