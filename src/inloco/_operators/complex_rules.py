"""How operators take complex operands. A rule turns an operator's real function into its complex one.

An operator without a rule refuses them: a formula for reals may mean something else for complex numbers.
A rule computes any NaN or Inf that it gives. A checked run would report a constant NaN in every call, and
take a constant Inf for a mask, which excuses the operator's overflows.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from inloco._base import dtypes
from inloco._base.dtypes import DType
from inloco._base.errors import DTypeError
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import as_tensor, is_complex, type_of
from inloco._tracing.tensor import Tensor

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)
RULES: dict[str, Callable[[Function], Function]] = {}


def for_operands(name: str, function: Function, given: Mapping[str, Any]) -> Function:
    """The function of operator `name` that takes these arguments."""
    dtype = given.get("dtype")
    wants_complex = dtype is not None and dtypes.is_complex(dtypes.as_dtype(dtype))
    if not wants_complex and not any(map(is_complex, _members(given.values()))):
        return function
    if name not in RULES:
        raise DTypeError("it does not take complex numbers; take .real, .imag or abs() first")
    return RULES[name](function)


def complex_form(*names: str) -> Callable[[_Function], _Function]:
    """Registers a function, with the parameters of the real one, in its place."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names, lambda _: function))
        return function

    return register


def as_written(names: str) -> None:
    """For functions that only call other operators, by formulas that hold for complex numbers too."""
    RULES.update(dict.fromkeys(names.split(), lambda function: function))


def around(names: str, rule: Function) -> None:
    """`rule` gets the real function, and then its arguments."""
    RULES.update(dict.fromkeys(names.split(), lambda function: partial(rule, function)))


def part_by_part(names: str, *data: str, promotes: bool = True) -> None:
    """For functions that are linear in their parameters `data`, by default the first.

    Unless these are promoted, all take the type of the first.
    """
    around(names, partial(_on_parts, data, promotes))


def _on_parts(
    data: tuple[str, ...], promotes: bool, function: Function, /, *arguments: Any, **keywords: Any
) -> Any:
    signature = inspect.signature(function)
    bound = signature.bind(*arguments, **keywords)
    given = bound.arguments
    operands = {name: given[name] for name in data or list(signature.parameters)[:1] if name in given}
    operands = {name: value for name, value in operands.items() if value is not None}
    members = _members(operands.values())
    dtype = type_of(members if promotes else members[:1])
    if given.get("dtype") is not None:
        dtype = dtypes.as_dtype(given["dtype"])
        given["dtype"] = dtypes.part_type(dtype)
    operands = {name: _each(value, partial(as_tensor, dtype=dtype)) for name, value in operands.items()}
    results = []
    for number in range(1 + dtypes.is_complex(dtype)):
        given.update({name: _each(value, partial(_part, number)) for name, value in operands.items()})
        results.append(function(*bound.args, **bound.kwargs))
    return results[0] if len(results) == 1 else _joined(results[0], results[1], members)


def _part(number: int, x: Tensor) -> Tensor:
    return x.parts[number]


def _members(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _each(value: Any, change: Function) -> Any:
    return type(value)(map(change, value)) if isinstance(value, list | tuple) else change(value)


def _joined(real: Any, imaginary: Any, operands: list[Any]) -> Any:
    if isinstance(real, list | tuple):
        return type(real)(_joined(*pair, operands) for pair in zip(real, imaginary, strict=True))
    same = (each for each in operands if isinstance(each, ComplexTensor) and each.parts[0] is real)
    return None if real is None else next(same, ComplexTensor(real, imaginary))


def _on_truth(function: Function, *arguments: Any, **keywords: Any) -> Any:
    truth = {name: value != 0 for name, value in keywords.items() if isinstance(value, Tensor)}
    return function(*(each != 0 for each in arguments[:1]), *arguments[1:], **keywords | truth)


def in_precision(x: Tensor, dtype: DType) -> Tensor:
    """With the precision of `dtype`, which may be complex. A real tensor stays real."""
    return as_tensor(x, dtype if dtypes.is_complex(x.dtype) else dtypes.part_type(dtype))


def times_j(z: Tensor) -> Tensor:
    """`1j * z`, with no product that could make a NaN or lose the sign of a zero."""
    return ComplexTensor(-z.parts[1], z.parts[0])


def bilinear(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A product of real tensors, for complex ones too. A real factor takes no products by zero."""
    dtype = type_of([a, b])
    if not dtypes.is_complex(dtype):
        return function(a, b)
    a, b = in_precision(a, dtype), in_precision(b, dtype)
    terms = [function(left, right) for left in a.parts for right in b.parts]
    return (
        ComplexTensor(*terms) if len(terms) == 2 else ComplexTensor(terms[0] - terms[3], terms[1] + terms[2])
    )


part_by_part("reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to flip tile")
part_by_part("copy concatenate stack split roll take gather take_along_axis")
part_by_part("tril triu diagonal diag lib.stride_tricks.sliding_window_view")
part_by_part("negative positive rint round nan_to_num cumsum gradient")
part_by_part("add.accumulate", "array")
as_written("multiply.reduce multiply.accumulate")
part_by_part("add.reduce", "array", "initial", promotes=False)
part_by_part("add.at subtract.at", "a", "b", promotes=False)
part_by_part("fill_diagonal", "a", "val", promotes=False)
part_by_part("diff", "a", "prepend", "append")
part_by_part("interp", "fp", "left", "right")
part_by_part("add subtract where", "a", "b")
part_by_part("pad", "x", "constant_values", promotes=False)
as_written("zeros_like ones_like full_like isnan any all logical_and logical_or logical_xor logical_not")
as_written("matrix_transpose linalg.matrix_transpose linalg.diagonal fliplr flipud rot90 broadcast_arrays")
as_written("meshgrid atleast_1d atleast_2d atleast_3d hstack vstack dstack column_stack append unstack")
as_written("array_split hsplit vsplit dsplit select copyto isclose allclose array_equal sinc average")
around("count_nonzero nonzero flatnonzero argwhere", _on_truth)
part_by_part("compress", "a")
part_by_part("extract", "arr")
as_written("cumulative_sum cumulative_prod nansum nanprod nancumsum nancumprod nanmean repeat")
