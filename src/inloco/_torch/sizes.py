"""PyTorch's symbolic numbers, which are SymPy expressions, as Python's numbers or as traced ones."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from typing import Any

from inloco._base.errors import UnsupportedError
from inloco._tracing.number import Number, lift


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


def _lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        is_traced = any(isinstance(each, Number) for each in operands)
        return lift(function, *operands) if is_traced else function(*operands)

    return call


def _extreme(function: Callable[..., Any], *operands: Any) -> Any:
    """Sizes are compared under a guard, so that the result is a size too."""
    are_sizes = all(each.symbolic is not None for each in operands if isinstance(each, Number))
    return function(operands) if are_sizes else lift(function, *operands)


def _power(base: Any, exponent: Any) -> Any:
    """A product, where that keeps a size a size."""
    return math.prod([base] * exponent) if type(exponent) is int and 0 < exponent < 8 else base**exponent


_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
# By the name of SymPy's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Max": partial(_extreme, max),
    "Min": partial(_extreme, min),
    "Abs": abs,
    "Identity": lambda value: value,
    "ToFloat": _lifted(float),
    "TruncToFloat": _lifted(lambda value: float(math.trunc(value))),
    "RoundDecimal": _lifted(round),
    "RoundToInt": round,
    "TruncToInt": math.trunc,
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **{f"OpaqueUnaryFn_{name}": _lifted(getattr(math, name)) for name in _MATH},
}


def expression(number: Any) -> Any:
    """That of a SymInt, SymFloat or SymBool. A plain number is its own."""
    return number if isinstance(number, int | float) else number.node.expr


def symbols_in(number: Any) -> set[Any]:
    return set(getattr(expression(number), "free_symbols", ()))


def can_evaluate(number: Any) -> bool:
    return isinstance(number, int | float) or _is_known(number.node.expr)


@lru_cache(maxsize=1024)
def _is_known(term: Any) -> bool:
    is_leaf = term.is_Symbol or term.is_Number
    return bool(is_leaf) or (type(term).__name__ in _FUNCTIONS and all(map(_is_known, term.args)))


def evaluate(number: Any, values: Mapping[Any, Any]) -> Any:
    """`values` are those of symbols, and of expressions whose symbols are not all known."""
    return number if isinstance(number, int | float) else evaluate_term(number.node.expr, values)


def evaluate_term(term: Any, values: Mapping[Any, Any]) -> Any:
    if term in values:
        return values[term]
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    if (function := _FUNCTIONS.get(type(term).__name__)) is None:
        raise UnsupportedError(f"the symbolic number {term} is not supported")
    return function(*(evaluate_term(each, values) for each in term.args))


def memory_order(tensor: Any) -> list[int] | None:
    """A fake tensor's axes from the outermost, if its elements fill a block of memory."""
    shape, strides = (list(map(expression, each)) for each in (tensor.shape, tensor.stride()))
    left, span = [axis for axis, size in enumerate(shape) if size != 1], 1
    order: list[int] = []
    while inner := [axis for axis in left if strides[axis] == span]:
        left.remove(inner[0])
        order.insert(0, inner[0])
        span *= shape[inner[0]]
    return None if left else [axis for axis in range(len(shape)) if axis not in order] + order
