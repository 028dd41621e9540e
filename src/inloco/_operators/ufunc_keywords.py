"""The keywords that all of NumPy's ufuncs take: `out`, `where`, `dtype` and `casting`."""

from collections.abc import Callable, Sequence
from typing import Any

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, DType
from inloco._base.errors import DTypeError
from inloco._operators import logic
from inloco._operators.validation import as_mask, check_choice, refuse_keywords, require_trace
from inloco._tracing.operands import as_operand, as_tensor, is_number, type_of, write_out
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating

# For these, `dtype` is the type of the result alone.
_GIVING_BOOLS = frozenset(
    {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite", "signbit"}
)


def check_casting(source: DType, target: DType, casting: str) -> None:
    check_choice("casting", casting, ("no", "equiv", "safe", "same_kind", "unsafe"))
    if not {
        "unsafe": True,
        "same_kind": dtypes.can_cast_same_kind(source, target),
        "safe": casting == "safe" and dtypes.promote(source, target) == target,
    }.get(casting, source == target):
        raise DTypeError(f"{source} cannot be cast to {target} under the rule {casting!r}")


def cast_by_rule(value: Any, dtype: DType, casting: str = "same_kind") -> Tensor:
    """A Python number passes every rule, if the type is of its kind or a wider one."""
    operand = as_operand(value)
    source = type_of([operand, as_tensor(0, dtype)]) if is_number(operand) else type_of([operand])
    check_casting(source, dtype, casting)
    return as_tensor(operand, dtype)


def written(result: Any, out: Any, mask: Any, casting: str) -> Any:
    """Where NumPy would leave a new array's memory as it was, we give 0."""
    result = as_tensor(result) if out is None else cast_by_rule(result, as_tensor(out).dtype, casting)
    if mask is not True:
        result = logic.where(as_mask(mask), result, as_tensor(0, result.dtype) if out is None else out)
    return result if out is None else write_out(result, out)


def _computed(
    name: str, operator: Callable[..., Any], operands: Sequence[Any], dtype: Any, casting: str
) -> tuple[Tensor, ...]:
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if dtype is not None and not (name in _GIVING_BOOLS and dtype == BOOL):
        operands = [each if each is None else cast_by_rule(each, dtype, casting) for each in operands]
    results = results if isinstance(results := operator(*operands), tuple) else (results,)
    if dtype is not None and results[0].dtype != dtype:
        raise DTypeError(f"it cannot compute in {dtype}")
    if casting not in ("same_kind", "unsafe"):
        given = [as_operand(each) for each in operands if each is not None]
        for each in given:
            cast_by_rule(each, type_of([*given, results[0]]), casting)
    return results


def as_ufunc(name: str, operator: Callable[..., Any], count: int = 1) -> Callable[..., Any]:
    """`operator`, which has `count` results, with a ufunc's keywords."""

    def spelled(
        *operands: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
        order: Any = "K",
        subok: Any = True,
        **others: Any,
    ) -> Any:
        with operating(name):
            refuse_keywords(others)
            check_choice("order", order or "K", ("K", "A", "C", "F"))
            if where is True and dtype is None and casting == "same_kind" and (count == 1 or out is None):
                return operator(*operands, out=out)
            require_trace()
            results = _computed(name, operator, operands, dtype, casting)
            # The mask may be among the outputs.
            where = where if where is True else Tensor(as_mask(where).node)
            pairs = zip(results, [out] if count == 1 else out or [None] * count, strict=True)
            made = tuple(written(result, each, where, casting) for result, each in pairs)
            return made if count > 1 else made[0]

    return spelled
