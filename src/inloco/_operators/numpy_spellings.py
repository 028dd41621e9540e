"""NumPy's own parameters, for its functions and methods when they are called on traced tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, UnsupportedError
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
from inloco._operators.formulas import formula
from inloco._operators.masked_reductions import with_numpy_keywords
from inloco._operators.ufunc_keywords import as_ufunc, cast_by_rule, check_casting, written
from inloco._operators.validation import check_choice, refuse_keywords
from inloco._tracing.number import as_int, as_size, example_of, size_number
from inloco._tracing.operands import (
    as_sequence,
    as_tensor,
    float_type,
    is_number,
    some_axes,
)
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating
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
# The layout of a new tensor is ours to choose.
_ANY_LAYOUT = {"order": ("K", "A", "C", "F", None)}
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
    check_casting(x.dtype, result.dtype, casting)
    return result if copy else _asarray(x, result.dtype, order)


def _asarray(x: Tensor, dtype: Any = None, order: str | None = None, copy: bool | None = None) -> Tensor:
    copy = None if copy is np._CopyMode.IF_NEEDED else copy  # type: ignore[comparison-overlap]
    dtype = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    check_choice("order", order or "K", ("K", "A", "C", "F"))
    if copy or dtype != x.dtype:
        if copy is False:
            raise ArgumentError("another type needs a copy, which copy=False forbids")
        return types.cast(x, dtype)
    if order not in ("C", "F"):
        return x
    rows = x if order == "C" else x.T
    packed = rows.reshaped(rows.sizes, needs_packed=True)
    if copy is False and not packed.is_view():
        raise ArgumentError(f"order={order!r} needs a copy of these strides, which copy=False forbids")
    return packed if order == "C" else packed.T


def _array(x: Tensor, copy: bool | None = True, ndmin: int = 0, **given: Any) -> Tensor:
    missing = as_int(ndmin) - x.ndim
    return _asarray(x[(None,) * missing] if missing > 0 else x, copy=copy, **given)


def _ascontiguousarray(x: Tensor, dtype: Any = None) -> Tensor:
    return _asarray(x if x.ndim else x[None], dtype, "C")


def _typed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For NumPy's functions that look only at their operands' types."""

    def example(value: Any) -> Any:
        if isinstance(value, Tensor | Variable):
            return np.empty((0,) * value.ndim, value.dtype)
        return example_of(value)

    return function(*map(example, arguments), **{name: example(each) for name, each in keywords.items()})


def _size(a: Any, axis: Any = None) -> Any:
    with operating("size"):
        x = as_tensor(a)
        return size_number(product(x.sizes[each] for each in some_axes(axis, x.ndim)))


def _is_by_columns(order: Any) -> bool:
    """The orders "A" and "K" would make values depend on strides."""
    if not isinstance(order, str | None) or order not in ("C", "F", None):
        raise UnsupportedError(f"order={order!r} is not supported on traced tensors")
    return order == "F"


def _ravel(x: Any, order: str | None = "C") -> Any:
    return views.ravel(views.transpose(x) if _is_by_columns(order) else x)


def _reshape(x: Any, shape: Any, order: str | None = "C", copy: bool | None = None) -> Any:
    if _is_by_columns(order):
        return views.transpose(_reshape(views.transpose(x), as_sequence(shape)[::-1], copy=copy))
    result = views.reshape(x, shape)
    if copy is False and not result.is_view():
        raise ArgumentError("these strides allow no view of that shape, and copy=False forbids a copy")
    return types.copy(result) if copy else result


def _fabs(x: Any, **given: Any) -> Any:
    with operating("fabs"):
        x = as_tensor(x)
        return OPERATORS["absolute"](as_tensor(x, float_type(dtypes.part_type(x.dtype))), **given)


def _einsum(subscripts: Any, *operands: Any, out: Any = None, optimize: Any = False, **others: Any) -> Any:
    with operating("einsum"):
        refuse_keywords(others)
        if isinstance(out, Tensor | Variable):
            # NumPy computes in the type in which the operands meet the output.
            least = dtypes.part_type(out.dtype)
            operands = tuple(as_tensor(x, dtypes.promote(x.dtype, least)) for x in map(as_tensor, operands))
        return einsum(subscripts, *operands, out=out)


def _joining(operator: Operator) -> Callable[..., Any]:
    def join(arrays: Any, dtype: Any = None, **given: Any) -> Any:
        if dtype is not None:
            arrays = [cast_by_rule(each, dtypes.as_dtype(dtype)) for each in arrays]
        return operator(arrays, **given)

    return join


def _clip(x: Any, min: Any = None, max: Any = None, **given: Any) -> Any:
    # NumPy makes an array of a Python number here.
    return as_ufunc("clip", arithmetic.clip)(as_tensor(x) if is_number(x) else x, min, max, **given)


def _take(x: Any, indices: Any, axis: Any = None, mode: str = "raise", out: Any = None) -> Any:
    check_choice("mode", mode, ("raise", "wrap", "clip"))
    if mode != "raise":
        size, indices = formula(as_size(_size(x, axis))), indexing.as_positions(as_tensor(indices))
        indices = indices % size if mode == "wrap" else indices.clip(0, size - 1)
    return indexing.take(x, indices, axis, out=out)


def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    written(cast_by_rule(src, as_tensor(dst).dtype, casting), dst, where, casting)


def register() -> None:
    operators = {"radians": ufuncs.deg2rad, "degrees": ufuncs.rad2deg}
    for module in (arithmetic, functions, logic, matmuls, ufuncs):
        own = vars(module).items()
        operators |= {
            name: each for name, each in own if getattr(each, "__module__", None) == module.__name__
        }
    for name, operator in operators.items():
        if isinstance(ufunc := vars(np).get(name), np.ufunc):
            OPERATORS[name] = as_ufunc(name, operator, ufunc.nout)
    OPERATORS["fabs"] = _fabs
    for names, positional in _REDUCTIONS.items():
        for operator in (vars(reductions)[name] for name in names.split()):
            _spell(operator, positional, partial(with_numpy_keywords, operator))
    for operator in (reductions.argmax, reductions.argmin):
        _spell(operator, "x axis out keepdims")
    for operator in (scans.cumsum, scans.cumprod):
        _spell(operator, "x axis dtype out", partial(with_numpy_keywords, operator))
    for operator in (sorting.sort, sorting.argsort):
        _spell(operator, "x axis kind order", None, **_ANY_SORT)
    OPERATORS.update(einsum=_einsum, size=_size)
    for function in (np.result_type, np.can_cast):
        OPERATORS[function.__name__] = partial(_typed, function)
    _spell("asarray", "x dtype order", _asarray)
    _spell("from_dlpack", "x", _asarray)
    _spell("array", "x dtype", _array)
    _spell("ascontiguousarray", "x dtype", _ascontiguousarray)
    _spell(arithmetic.clip, "x min max out", _clip)
    _spell(arithmetic.round, "x decimals out")
    _spell(matmuls.dot, "a b out")
    _spell(indexing.take, "x indices axis out mode", _take)
    _spell("copyto", "dst src casting where", _copyto)
    _spell(indexing.take_along_axis, "x indices axis")
    _spell(padding.pad, "x pad_width mode", borders.pad)
    _spell(joining.split, "x indices_or_sections axis", lambda **given: list(joining.split(**given)))
    for operator in (joining.concatenate, joining.stack):
        _spell(operator, "arrays axis out", _joining(operator), casting=("same_kind",))
    _spell(types.copy, "x order subok", None, **_ANY_LAYOUT)
    _spell(types.full_like, "x fill_value dtype order subok shape", None, shape=(None,), **_ANY_LAYOUT)
    for operator in (types.zeros_like, types.ones_like):
        _spell(operator, "x dtype order subok shape", None, shape=(None,), **_ANY_LAYOUT)
    _spell(views.reshape, "x shape order", _reshape)
    _spell(views.ravel, "x order", _ravel)
    _spell(views.broadcast_to, "x shape subok")
    _spell(views.transpose, "x axes")
    _spell(views.tile, "x reps")
    _spell(views.swapaxes, "x axis1 axis2")
    _spell(views.moveaxis, "x source destination")
    for operator in (views.squeeze, views.expand_dims, views.flip):
        _spell(operator, "x axis")
    _spell(types.cast, "x dtype order casting subok copy", _astype)
