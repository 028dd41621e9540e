"""NumPy's own parameters, for its functions and methods when they are called on traced tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError, UnsupportedError
from inloco._base.symbolic import product
from inloco._operators import (
    arithmetic,
    borders,
    functions,
    indexing,
    joining,
    logic,
    matmuls,
    padding,
    reductions,
    scans,
    sorting,
    types,
    ufuncs,
    views,
)
from inloco._operators.definition import Operator
from inloco._operators.einsum import einsum
from inloco._operators.masked_reductions import masked
from inloco._operators.validation import as_mask
from inloco._tracing.number import Number, size_number
from inloco._tracing.operands import (
    as_operand,
    as_tensor,
    check_same_kind,
    float_type,
    is_number,
    some_axes,
    write_out,
)
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, operating
from inloco._tracing.variable import Variable

_RENAMED = {
    **dict.fromkeys(("a", "arr", "array", "ary", "m", "A"), "x"),
    "a_min": "min",
    "a_max": "max",
    "newshape": "shape",
    "correction": "ddof",
}
# Parameters that our operators lack, and the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "device": (None, "cpu"),
    "reflect_type": ("even",),
    "subok": (True, False),
}
# The layout of a new tensor is ours to choose, while the order of a reshape decides its values.
_ANY_LAYOUT = {"order": ("K", "A", "C", "F", None)}
_ROW_MAJOR = {"order": ("C", None)}
# A stable sort serves for any.
_ANY_SORT: dict[str, tuple[Any, ...]] = {
    "kind": (None, "quicksort", "mergesort", "heapsort", "stable"),
    "order": (None,),
    "stable": (None, True, False),
}
_REDUCTIONS = {
    "sum prod": "x axis dtype out keepdims initial where",
    "mean": "x axis dtype out keepdims",
    "var std": "x axis dtype out ddof keepdims",
    "max min": "x axis out keepdims initial where",
    "any all": "x axis out keepdims",
}
_GIVING_BOOLS = frozenset(
    {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite", "signbit"}
)


def _spell(
    operator: Operator | str,
    positional: str,
    function: Callable[..., Any] | None = None,
    **neutral: tuple[Any, ...],
) -> None:
    """Registers `function`, by default the operator itself, under NumPy's `positional` parameters."""
    names, neutral = positional.split(), _NEUTRAL | neutral
    title, target = (
        (operator, function) if isinstance(operator, str) else (operator.__name__, function or operator)
    )
    assert target is not None

    def spelled(*arguments: Any, **keywords: Any) -> Any:
        with operating(title):
            if len(arguments) > len(names):
                raise ArgumentError(
                    f"it takes at most {len(names)} arguments by position ({', '.join(names)})"
                )
            given = {}
            for name, value in [*zip(names, arguments, strict=False), *keywords.items()]:
                name = _RENAMED.get(name, name) if names[0] == "x" else name
                if name in given:
                    raise ArgumentError(f"{name} is given twice")
                if name not in neutral:
                    given[name] = value
                elif not (isinstance(value, str | bool | None) and value in neutral[name]):
                    raise UnsupportedError(f"{name}={value!r} is not supported on traced tensors")
            return target(**given)

    OPERATORS[title] = spelled


def _astype(x: Tensor, order: str = "K", casting: str = "unsafe", copy: bool = True, **given: Any) -> Tensor:
    result: Tensor = types.cast(x, **given)
    if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
        raise ArgumentError(f"{casting!r} is not a casting rule")
    if not {
        "unsafe": True,
        "same_kind": dtypes.can_cast_same_kind(x.dtype, result.dtype),
        "safe": casting == "safe" and dtypes.promote(x.dtype, result.dtype) == result.dtype,
    }.get(casting, x.dtype == result.dtype):
        raise DTypeError(f"{x.dtype} cannot be cast to {result.dtype} under the rule {casting!r}")
    return result if copy else _asarray(x, result.dtype, order)


def _asarray(x: Tensor, dtype: Any = None, order: str | None = None, copy: bool | None = None) -> Tensor:
    copy = None if copy is np._CopyMode.IF_NEEDED else copy  # type: ignore[comparison-overlap]
    if dtype is None or dtypes.as_dtype(dtype) == x.dtype:
        if not copy and order in (None, "K", "A"):
            return x
        if not copy and order == "C":
            return x.reshaped(x.sizes, needs_packed=True)
        if not copy and order == "F":
            return x.T.reshaped(x.T.sizes, needs_packed=True).T
    return types.cast(x, x.dtype if dtype is None else dtype)


def _ascontiguousarray(x: Tensor, dtype: Any = None) -> Tensor:
    return _asarray(x if x.ndim else x[None], dtype, "C")


def _typed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For NumPy's functions that look only at their operands' types."""

    def example(value: Any) -> Any:
        if isinstance(value, Tensor | Variable):
            return np.empty((0,) * value.ndim, value.dtype)
        return value.example if isinstance(value, Number) else value

    return function(*map(example, arguments), **{name: example(each) for name, each in keywords.items()})


def _size(a: Any, axis: Any = None) -> Any:
    with operating("size"):
        x = as_tensor(a)
        return size_number(product(x.sizes[each] for each in some_axes(axis, x.ndim)))


def _reshape(copy: bool | None = None, **given: Any) -> Any:
    result = views.reshape(**given)
    if copy is False and not result.is_view():
        raise ArgumentError("these strides allow no view of that shape, and copy=False forbids a copy")
    return types.copy(result) if copy else result


def _fabs(x: Any, **given: Any) -> Any:
    with operating("fabs"):
        x = as_tensor(x)
        return OPERATORS["absolute"](as_tensor(x, float_type(x.dtype)), **given)


def _einsum(subscripts: Any, *operands: Any, out: Any = None, optimize: Any = False, **others: Any) -> Any:
    with operating("einsum"):
        if others:
            raise UnsupportedError(f"{next(iter(others))}= is not supported on traced tensors")
        return einsum(subscripts, *operands, out=out)


def _in_type(operands: Any, dtype: Any) -> list[Tensor]:
    """The operands of a function that is asked to compute in `dtype`."""
    dtype, operands = dtypes.as_dtype(dtype), list(map(as_operand, operands))
    for operand in operands:
        source = as_tensor(operand).dtype
        is_weak_int = is_number(operand) and dtypes.is_integer(source) and dtypes.is_integer(dtype)
        if not is_weak_int and not dtypes.can_cast_same_kind(source, dtype):
            raise DTypeError(f"a {source} operand cannot be taken as {dtype}; cast it first")
    return [as_tensor(operand, dtype) for operand in operands]


def _joining(operator: Operator) -> Callable[..., Any]:
    def join(arrays: Any, dtype: Any = None, **given: Any) -> Any:
        return operator(arrays if dtype is None else _in_type(arrays, dtype), **given)

    return join


def _written(result: Tensor, out: Any, mask: Any) -> Any:
    """Where NumPy leaves a new array's memory as it was, we give 0."""
    if mask is not True and out is not None:
        check_same_kind(result.dtype, out.dtype)
        result = logic.where(as_mask(mask), as_tensor(result, out.dtype), out)
    elif mask is not True:
        result = logic.where(as_mask(mask), result, as_tensor(0, result.dtype))
    return result if out is None else write_out(result, out)


def _spell_ufunc(name: str, operator: Operator) -> None:
    count = vars(np)[name].nout

    def spelled(
        *operands: Any, out: Any = None, where: Any = True, dtype: Any = None, **keywords: Any
    ) -> Any:
        with operating(name):
            for keyword, values in (_NEUTRAL | _ANY_LAYOUT | {"casting": ("same_kind",)}).items():
                value = keywords.pop(keyword, values)
                if value is not values and not (isinstance(value, str | bool | None) and value in values):
                    raise UnsupportedError(f"{keyword}={value!r} is not supported on traced tensors")
            if where is True and dtype is None and count == 1:
                return operator(*operands, out=out, **keywords)
            if active_trace.get() is None and (where is not True or count > 1):
                raise UnsupportedError("such a call can write to a Variable only inside a jitted function")
            # The type that is asked of a comparison is that of its result alone.
            if dtype is not None and not (name in _GIVING_BOOLS and dtypes.as_dtype(dtype) == dtypes.BOOL):
                operands = tuple(_in_type(operands, dtype))
            results = operator(*operands, **keywords)
            first = results[0] if count > 1 else results
            if dtype is not None and first.dtype != dtypes.as_dtype(dtype):
                raise DTypeError(f"it cannot compute in {dtypes.as_dtype(dtype)}")
            if count == 1:
                return _written(results, out, where)
            return tuple(map(_written, results, out or [None] * count, [where] * count))

    OPERATORS[name] = spelled


def register() -> None:
    for module in (arithmetic, functions, logic, matmuls, ufuncs):
        for name, member in vars(module).items():
            if getattr(member, "__module__", None) == module.__name__ and isinstance(
                vars(np).get(name), np.ufunc
            ):
                _spell_ufunc(name, member)
    _spell_ufunc("radians", ufuncs.deg2rad)
    _spell_ufunc("degrees", ufuncs.rad2deg)
    OPERATORS["fabs"] = _fabs
    for names, positional in _REDUCTIONS.items():
        for operator in (vars(reductions)[name] for name in names.split()):
            _spell(operator, positional, partial(masked, operator))
    for operator in (reductions.argmax, reductions.argmin):
        _spell(operator, "x axis out keepdims")
    for operator in (scans.cumsum, scans.cumprod):
        _spell(operator, "x axis dtype out")
    for operator in (sorting.sort, sorting.argsort):
        _spell(operator, "x axis kind order", None, **_ANY_SORT)
    OPERATORS.update(einsum=_einsum, size=_size)
    for function in (np.result_type, np.can_cast):
        OPERATORS[function.__name__] = partial(_typed, function)
    _spell("asarray", "x dtype order", _asarray)
    _spell("array", "x dtype", partial(_asarray, copy=True))
    _spell("ascontiguousarray", "x dtype", _ascontiguousarray)
    _spell(arithmetic.clip, "x min max out")
    _spell(arithmetic.round, "x decimals out")
    _spell(matmuls.dot, "a b out")
    _spell(indexing.take, "x indices axis out mode", mode=("raise",))
    _spell(indexing.take_along_axis, "x indices axis")
    _spell(padding.pad, "x pad_width mode", borders.pad)
    _spell(joining.split, "x indices_or_sections axis")
    for operator in (joining.concatenate, joining.stack):
        _spell(operator, "arrays axis out", _joining(operator), casting=("same_kind",))
    _spell(types.copy, "x order subok", None, **_ANY_LAYOUT)
    _spell(types.full_like, "x fill_value dtype order subok shape", None, shape=(None,), **_ANY_LAYOUT)
    for operator in (types.zeros_like, types.ones_like):
        _spell(operator, "x dtype order subok shape", None, shape=(None,), **_ANY_LAYOUT)
    _spell(views.reshape, "x shape order", _reshape, **_ROW_MAJOR)
    _spell(views.ravel, "x order", None, **_ROW_MAJOR)
    _spell(views.broadcast_to, "x shape subok")
    _spell(views.transpose, "x axes")
    _spell(views.tile, "x reps")
    _spell(views.swapaxes, "x axis1 axis2")
    _spell(views.moveaxis, "x source destination")
    for operator in (views.squeeze, views.expand_dims, views.flip):
        _spell(operator, "x axis")
    _spell(types.cast, "x dtype order casting subok copy", _astype)
