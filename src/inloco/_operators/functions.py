"""The elementary functions, within 4 ULP in float32 and float64."""

from __future__ import annotations

from inloco._operators.arithmetic import common_float_type
from inloco._operators.definition import Operator, operator
from inloco._tracing.operands import Operand, apply_in, float_type
from inloco._tracing.tensor import Tensor


def _function(name: str, summary: str) -> Operator:
    def function(x: Tensor) -> Tensor:
        return apply_in(float_type(x.dtype), name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return operator(function)


exp = _function("exp", "e to the power `x`.")
exp2 = _function("exp2", "2 to the power `x`.")
expm1 = _function("expm1", "`exp(x) - 1`, accurate near 0.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "`log(1 + x)`, accurate near 0.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
tan = _function("tan", "The tangent.")
arcsin = _function("arcsin", "The inverse sine.")
arccos = _function("arccos", "The inverse cosine.")
arctan = _function("arctan", "The inverse tangent.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
tanh = _function("tanh", "The hyperbolic tangent.")
arcsinh = _function("arcsinh", "The inverse hyperbolic sine.")
arccosh = _function("arccosh", "The inverse hyperbolic cosine.")
arctanh = _function("arctanh", "The inverse hyperbolic tangent.")
erf = _function("erf", "The error function.")
erfc = _function("erfc", "`1 - erf(x)`, accurate for large `x`.")
sigmoid = _function("sigmoid", "`1 / (1 + exp(-x))`.")


@operator
def arctan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (`x`, `y`), from -pi to pi."""
    return apply_in(common_float_type(y, x), "arctan2", y, x)
