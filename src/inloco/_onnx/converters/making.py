"""Operators that make a tensor from attributes and sizes."""

import math
from collections.abc import Sequence
from functools import wraps
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT32, FLOAT64, INT64, Array
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._graph.weight import Weight
from inloco._models.arguments import Converter, integers, scalar, scalar_value, size_numbers
from inloco._onnx.tensors import element_type
from inloco._operators.arithmetic import ceil
from inloco._operators.formulas import formula, integer_range, iota, size_vector
from inloco._tracing.operands import as_sizes, as_tensor, constant
from inloco._tracing.tensor import Tensor

_ENDLESS = 1 << 62


def constant_value(
    *,
    value: Array | Weight | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Array | Weight:
    given = [] if value is None else [value]
    given += [np.array(each, FLOAT32) for each in (value_float, value_floats) if each is not None]
    given += [np.array(each, INT64) for each in (value_int, value_ints) if each is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value attribute, and has {len(given)}")
    return given[0]


@wraps(constant_value, assigned=())
def _constant(**attributes: Any) -> Tensor:
    return constant(constant_value(**attributes))


def _constant_of_shape(
    shape: Tensor, *, value: Array | None = None, joined_along: int | None = None
) -> Tensor:
    """If only a Concat reads it, it may be as long as a past along that node's axis."""
    value = np.zeros((), FLOAT32) if value is None else value
    if value.size != 1:
        raise ModelError(f"attribute 'value' must have one element, and has {value.size}")
    sizes, source = integers(shape), build.constant(value.reshape(()))
    for axis, length in enumerate(sizes):
        if joined_along in (axis, axis - len(sizes)) and build.may_be_zero(length):
            before, after = (as_sizes(size_numbers(each)) for each in (sizes[:axis], sizes[axis + 1 :]))
            return Tensor(
                nodes.View(source.dtype, build.within_limits((*before, length, *after)), (source,), ())
            )
    return Tensor(build.broadcast(source, as_sizes(size_numbers(sizes))))


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return size_vector(x.sizes[start:end])


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if dtypes.is_float(start.dtype):
        wide = element_type(stash_type) if dtypes.is_half(start.dtype) else start.dtype
        return as_tensor(iota([_float_count(start, limit, delta)], 0, wide) * delta + start, start.dtype)
    (low,), (high,), step = integers(start), integers(limit), guards.specialise(integers(delta)[0])
    if not step:
        raise ShapeError("a range in steps of 0 has no end")
    return as_tensor(integer_range(low, high, step), start.dtype)


def _float_count(*bounds: Tensor) -> Integer:
    if all(isinstance(nodes.beneath_views(each.node), nodes.Constant) for each in bounds):
        first, last, stride = (scalar_value(each, "a bound") for each in bounds)
        if not stride or not math.isfinite((last - first) / stride):
            raise ShapeError(f"the range from {first} to {last} in steps of {stride} has no end")
        return math.ceil((last - first) / stride)
    start, limit, delta = (as_tensor(each, FLOAT64) for each in bounds)
    (count,) = integers(as_tensor(ceil((limit - start) / delta), INT64))
    # An infinite count saturates.
    if guards.is_less(_ENDLESS, count) or guards.is_less(count, -_ENDLESS):
        raise ShapeError("the range has no end")
    return count


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda x: formula(product(x.sizes)),
}
