"""DirectML's reductions, scans and top-k."""

from collections.abc import Callable
from functools import partial

from inloco._base.errors import DTypeError, ShapeError
from inloco._directml.rows import FLOATS, INDICES, NUMBERS, UNSIGNED, Fields, Row, Types
from inloco._operators import arithmetic, functions, pooling, reductions, scans, sorting
from inloco._tracing.tensor import Tensor

_SUMMABLE = (*FLOATS, *INDICES)
_sum = partial(reductions.reduce, "add")

# For each Function, its operator and the types that it takes.
_FUNCTIONS: dict[str, tuple[Callable[[Tensor, list[int]], Tensor], Types]] = {
    "ARGMAX": (partial(reductions.position_of_extreme, "maximum"), NUMBERS),
    "ARGMIN": (partial(reductions.position_of_extreme, "minimum"), NUMBERS),
    "AVERAGE": (partial(reductions.mean, keepdims=True), FLOATS),
    "L1": (lambda x, axes: _sum(arithmetic.absolute(x), axes), _SUMMABLE),
    "L2": (lambda x, axes: pooling.p_norm(x, 2, axes), FLOATS),
    "LOG_SUM": (lambda x, axes: functions.log(_sum(x, axes)), FLOATS),
    "LOG_SUM_EXP": (partial(reductions.logsumexp, keepdims=True), FLOATS),
    "MAX": (partial(reductions.reduce, "maximum"), NUMBERS),
    "MIN": (partial(reductions.reduce, "minimum"), NUMBERS),
    "MULTIPLY": (partial(reductions.reduce, "multiply"), _SUMMABLE),
    "SUM": (_sum, _SUMMABLE),
    "SUM_SQUARE": (lambda x, axes: _sum(arithmetic.square(x), axes), _SUMMABLE),
}


def _reduce(fields: Fields) -> Tensor:
    operator, types = _FUNCTIONS[fields.Function]
    results = INDICES if fields.Function.startswith("ARG") else (fields.declared["InputTensor"].dtype,)
    for name, allowed in (("InputTensor", types), ("OutputTensor", results)):
        if fields.declared[name].dtype not in allowed:
            raise DTypeError(
                f"{name} must be one of {', '.join(map(str, allowed))} for Function {fields.Function}, "
                f"not {fields.declared[name].dtype}"
            )
    return operator(fields.InputTensor, fields.Axes)


def _position(operation: str, fields: Fields) -> Tensor:
    is_last = fields.AxisDirection == "DECREASING"
    return reductions.position_of_extreme(operation, fields.InputTensor, fields.Axes, is_last=is_last)


def _scan(operation: str, flag: str, fields: Fields) -> Tensor:
    is_reversed = fields.AxisDirection == "DECREASING"
    return scans.directed_scan(operation, fields.InputTensor, fields.Axis, fields.values[flag], is_reversed)


def _top_k(fields: Fields) -> tuple[Tensor, Tensor]:
    size = fields.sizes("InputTensor")[fields.Axis]
    if size < fields.K:
        raise ShapeError(f"K must be at most {size}, the size of InputTensor along Axis, not {fields.K}")
    largest = fields.values.get("AxisDirection") != "INCREASING"
    values, positions = sorting.top_k(fields.InputTensor, fields.K, fields.Axis, largest)
    return values, positions


ROWS: dict[str, Row] = {
    "REDUCE": Row(
        _reduce,
        parameters="Function Axes:axes",
        types=NUMBERS,
        own_types={"OutputTensor": NUMBERS},
        operators=("sum", "prod", "mean", "max", "min", "logsumexp", "argmax", "argmin"),
    ),
    **{
        name: Row(
            partial(_position, operation),
            parameters="Axes:axes AxisDirection",
            types=NUMBERS,
            own_types={"OutputTensor": INDICES},
            operators=(name.lower(),),
        )
        for name, operation in (("ARGMAX", "maximum"), ("ARGMIN", "minimum"))
    },
    **{
        name: Row(
            partial(_scan, operation, flag),
            parameters=f"Axis:axis AxisDirection {flag}:bool",
            types=(*_SUMMABLE, UNSIGNED[1]),
            same_sizes=True,
            operators=(operator,),
        )
        for name, operation, flag, operator in (
            ("CUMULATIVE_SUMMATION", "add", "HasExclusiveSum", "cumsum"),
            ("CUMULATIVE_PRODUCT", "multiply", "HasExclusiveProduct", "cumprod"),
        )
    },
    **{
        name: Row(
            _top_k,
            outputs="OutputValueTensor OutputIndexTensor",
            parameters=f"Axis:axis K:count {direction}",
            types=NUMBERS,
            own_types={"OutputIndexTensor": UNSIGNED[2:]},
            operators=("top_k",),
        )
        for name, direction in (("TOP_K", ""), ("TOP_K1", "AxisDirection"))
    },
}
