"""What NumPy's spellings mean beyond our operators: scalars, the order of new arrays, and refusals.

These hold for the user's function alone. Inside an operator, `a & b` is just `bitwise_and`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError, DTypeError
from inloco._graph.origin import current_origin, originating_from
from inloco._operators import arithmetic, indexing, logic, padding
from inloco._runtime.arrays import is_array_like
from inloco._tracing.number import Number, example_of, lift
from inloco._tracing.operands import as_operand, as_tensor, is_number, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.strides import Given, Layout, Made, Order, Placed
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, operating
from inloco._tracing.variable import Variable

_LIKES = ("copy", "zeros_like", "ones_like", "full_like")
# Of rank 0, these give an array; the others give a scalar.
_GIVING_ARRAYS = (*_LIKES, "where", "broadcast_to", "pad", "tile", "asarray", "array", "from_dlpack")
_ON_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "bitwise_count")
_ORDERS: dict[str, Order] = {
    **dict.fromkeys((*_LIKES, "cast", "sort", "asarray", "array"), "K"),
    **dict.fromkeys(("where", "clip"), "ufunc"),
    **dict.fromkeys(("take", "dot", "ravel", "reshape", "ascontiguousarray"), "C"),
    **dict.fromkeys(("einsum", "take_along_axis"), "unknown"),
}
_NEGATIVE_POWER = "an integer cannot be raised to a negative integer power; make the base a float"


def _kind(value: Any) -> str:
    example = example_of(value)
    dtype = example.dtype if hasattr(example, "dtype") else np.asarray(example).dtype
    return str(dtype.kind) if dtype.kind in "biu" else "f"


def _natural(exponent: Any) -> Any:
    if np.any(np.less(exponent, 0)):
        with operating("power"):
            raise ArgumentError(_NEGATIVE_POWER)
    return exponent


def _checked_exponent(exponent: Any) -> Any:
    if isinstance(exponent, Number) and exponent.varies:
        return OPERATORS["natural number"](exponent, _NEGATIVE_POWER)
    if isinstance(exponent, Number):
        return lift(_natural, exponent)
    if active_trace.get() is None or isinstance(exponent, int | np.ndarray | np.generic):
        return _natural(exponent)
    exponent, origin = as_tensor(exponent), current_origin()
    assert origin is not None
    # A lookup is the one primitive that can fail a run, so a negative exponent looks past this table's end.
    with originating_from(replace(origin, refusal=_NEGATIVE_POWER)):
        zero = indexing.take(np.zeros(1, exponent.dtype), as_tensor(logic.less(exponent, 0), dtypes.INT64))
    return arithmetic.add(exponent, zero)


def _checked(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Sequence[Any]:
    """The arguments, unless NumPy refuses what our operator would take."""
    if name in _ON_BITS or name == "power":
        operands = [as_tensor(each) if isinstance(each, list | tuple) else each for each in arguments]
        kinds = [_kind(each) for each in operands if is_number(each) or is_array_like(each)]
        if name in _ON_BITS and "f" in kinds:
            raise DTypeError(f"it takes integers and bools; inloco.{name} also acts on the bits of floats")
        if name == "power" and kinds[1:] == ["i"] and kinds[0] != "f" and keywords.get("dtype") is None:
            if _widens(operands):
                return operands
            if keywords.get("where", True) is not True:
                exponent = as_tensor(operands[1], type_of(map(as_operand, operands)))
                operands[1] = logic.where(keywords["where"], exponent, 0)
            return operands[0], _checked_exponent(operands[1])
    elif name == "pad" and len(arguments) + ("pad_width" in keywords) > 1:
        widths = keywords["pad_width"] if "pad_width" in keywords else arguments[1]
        if any(
            guards.is_less(each, 0) for pair in padding.amounts_of(widths, arguments[0].ndim) for each in pair
        ):
            raise ArgumentError("amounts cannot be negative; slice instead, or use inloco.pad, which crops")
    return arguments


def _widens(integers: Sequence[Any]) -> bool:
    """Whether they meet in a float, as int64 and uint64 do."""
    return dtypes.is_float(np.result_type(*(each.dtype for each in integers if hasattr(each, "dtype")), bool))


def _layouts(values: Sequence[Any]) -> list[Layout]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value.layout)
        elif isinstance(value, np.ndarray):
            found.append(Given(value.shape, array=Placed.of(value)))
        elif isinstance(value, Variable):
            found.append(Layout(value.shape))
        elif isinstance(value, list | tuple):
            found += _layouts([each for each in value if not isinstance(each, list | tuple)])
    return found


def _order(name: str, values: Sequence[Any]) -> Order:
    named = [each for each in values if isinstance(each, str) and each in ("C", "F", "A")]
    if name == "index":
        # What slices leave in front of the looked-up axes, NumPy stores behind them.
        first = values[1][0] if isinstance(values[1], tuple) and values[1] else values[1]
        return "unknown" if first is None or first is Ellipsis or isinstance(first, slice) else "plain"
    if named and name != "einsum":
        return "C" if named[0] == "C" else "F" if named[0] == "F" else "unknown"
    is_ufunc = isinstance(vars(np).get(name), np.ufunc) and name != "matmul"
    return "ufunc" if is_ufunc else _ORDERS.get(name, "plain")


def _gives_scalar(name: str, arguments: Sequence[Any]) -> bool:
    if name == "index":
        key = arguments[1]
        return not any(each is Ellipsis for each in (key if isinstance(key, tuple) else [key]))
    if name in ("cast", "reshape", "squeeze"):
        return bool(getattr(arguments[0], "is_scalar", False))
    return name not in _GIVING_ARRAYS


def map_results(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Changes each tensor in what a function of NumPy's gives, also in a list or a named tuple."""
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))([map_results(each, change) for each in result])
    return change(result) if isinstance(result, Tensor) else result


def following_numpy(
    name: str, operator: Callable[..., Any], scalars: bool = True, order: Order | None = None
) -> Callable[..., Any]:
    """Without `scalars`, results of rank 0 are arrays. `order` overrides what the name implies."""

    def marked(values: Sequence[Any], result: Tensor) -> Tensor:
        if result.owner is not None:
            return result
        gives_scalar = scalars and _gives_scalar(name, values)
        if any(result is each for each in values):
            if not result.is_scalar or gives_scalar:
                return result
            result = result.detached()
        result.is_scalar = result.ndim == 0 and gives_scalar
        if result.ndim > 1:
            result.layout = Made(result.sizes, tuple(_layouts(values)), order=order or _order(name, values))
        return result

    @functools.wraps(operator)
    def spelled(*arguments: Any, **keywords: Any) -> Any:
        if current_origin() is not None:
            return operator(*arguments, **keywords)
        if name in (*_ON_BITS, "power", "pad"):
            with operating(name):
                arguments = tuple(_checked(name, arguments, keywords))
        values = [*arguments, *keywords.values()]
        return map_results(operator(*arguments, **keywords), functools.partial(marked, values))

    return spelled


def register() -> None:
    OPERATORS.update({name: following_numpy(name, operator) for name, operator in OPERATORS.items()})
