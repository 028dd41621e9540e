"""NumPy's `where=`, `initial=` and `mean=` for the reductions, and the precision that `out=` gives them."""

from __future__ import annotations

from typing import Any

from inloco._base import dtypes
from inloco._operators import logic, reductions
from inloco._operators.arithmetic import maximum, sqrt, square
from inloco._operators.definition import Operator
from inloco._operators.validation import as_mask
from inloco._tracing.operands import as_operand, as_tensor, stretch, summed_for, type_of, write_out
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor

_UFUNCS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_UFUNCS |= {"any": "logical_or", "all": "logical_and"}


def _moment(
    name: str,
    x: Tensor,
    where: Any = True,
    mean: Any = None,
    axis: Any = None,
    dtype: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Tensor:
    squares = None
    if mean is not None:
        x = as_tensor(x, type_of([x, as_operand(mean)]))
        if not (dtypes.is_float(x.dtype) or dtypes.is_complex(x.dtype)):
            # NumPy squares these deviations as integers, which may wrap round.
            squares = square(x - as_tensor(mean, x.dtype))
    x, dtype = reductions.for_averaging(x, dtype)
    mask = Tensor(stretch(as_mask(where), x.sizes))

    def average(terms: Tensor, lost: Any, keepdims: Any) -> Tensor:
        count = as_tensor(reductions.sum(mask, axis, keepdims=keepdims), dtypes.part_type(x.dtype))
        total = reductions.sum(logic.where(mask, terms, 0), axis, keepdims=keepdims)
        return as_tensor(total / maximum(count - lost, 0))

    if name == "mean":
        return as_tensor(average(x, 0, keepdims), dtype)
    if squares is None:
        centre = average(x, 0, True) if mean is None else as_tensor(mean, x.dtype)
        # What is left out must not overflow, as a checked run would see that.
        first, *others = map(square, (logic.where(mask, x, centre) - centre).parts)
        squares = sum(others, first)
    variance = average(as_tensor(squares, dtypes.part_type(x.dtype)), ddof, keepdims)
    return as_tensor(sqrt(variance) if name == "std" else variance, dtypes.part_type(dtype))


def with_numpy_keywords(operator: Operator, x: Any, out: Any = None, **given: Any) -> Any:
    """The reduction `operator`, with the parameters that only NumPy's has."""
    name = operator.__name__
    if given.get("dtype") is None:
        x = summed_for(out, x)
    if given.keys().isdisjoint(("where", "initial", "mean")):
        return operator(x, out=out, **given)
    if name in _UFUNCS:
        result = OPERATORS[f"{_UFUNCS[name]}.reduce"](x, **{"axis": None} | given)
    else:
        result = _moment(name, as_tensor(x), **given)
    return result if out is None else write_out(result, out)
