"""`@numpy_function`, which makes a function over tensors what NumPy's of that name does to traced ones.

It has NumPy's parameters, by NumPy's names and in its order, and their annotations say what they take:

    @numpy_function("linalg.norm")
    def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor: ...

`Tensor`, `Operand` and `Sequence[Operand]` are as for `@operator`. A `Literal` lists the only values that
we honour. Any other value is refused, as is a parameter that the function lacks. A parameter `out` only
holds its place: the function gets None, and its result is written for it. With a parameter `dtype` too,
it is a reduction, and its first operand gets at least the precision of `out`.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._operators.complex_rules import for_operands
from inloco._operators.definition import CONVERSIONS, Operator, apart, refuse_narrow
from inloco._operators.numpy_rules import following_numpy, map_results
from inloco._operators.validation import refuse_keywords, require_trace
from inloco._tracing.operands import summed_for, write_out
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.strides import Order
from inloco._tracing.trace import operating

_signature = functools.cache(inspect.signature)


def numpy_function(
    *names: str, views: bool = False, scalars: bool = True, order: Order | None = None
) -> Callable[[Callable[..., Any]], Operator]:
    """`names` are paths below `numpy`, such as "fft.rfft"; by default, the function's own name.

    Results, also in a tuple or list, are new arrays, unless `views` lets them be or show the operands.
    Those of rank 0 are NumPy's scalars if `scalars`. `order` is that of NumPy's new arrays in memory; by
    default a ufunc's, or else by rows where all operands are.
    """

    def register(function: Callable[..., Any]) -> Operator:
        titles = names or (function.__name__,)
        for name in titles:
            spelled = functools.wraps(function)(functools.partial(_call, name, function, views))
            OPERATORS[name] = following_numpy(name, spelled, scalars, order)
        return OPERATORS[titles[0]]

    return register


def _call(name: str, function: Callable[..., Any], views: bool, /, *arguments: Any, **keywords: Any) -> Any:
    with operating(name):
        require_trace()
        bound = _bound(_signature(function), arguments, keywords)
        out = bound.arguments.get("out")
        if out is not None:
            bound.arguments["out"] = None
            if "dtype" in bound.signature.parameters and bound.arguments.get("dtype") is None:
                bound.arguments[next(iter(bound.arguments))] = summed_for(out, bound.args[0])
        operands = [*bound.args, *bound.kwargs.values()]
        refuse_narrow(name, [] if views else operands)
        result = for_operands(name, function, bound.arguments)(*bound.args, **bound.kwargs)
        if out is not None:
            return write_out(result, out)
        return map_results(result, lambda each: apart(each, operands) if views else each.detached())


def _bound(signature: inspect.Signature, arguments: Any, keywords: Any) -> inspect.BoundArguments:
    parameters = signature.parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        refuse_keywords(keywords.keys() - parameters.keys())
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentError(f"{error}; its parameters are {', '.join(parameters)}") from None
    for name, value in bound.arguments.items():
        convert = functools.partial(_converted, parameters[name])
        is_many = parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        bound.arguments[name] = tuple(map(convert, value)) if is_many else convert(value)
    return bound


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    kind = str(parameter.annotation).removesuffix(" | None")
    if value is None and str(parameter.annotation) != kind:
        return None
    if kind.startswith("Literal["):
        honoured = ast.literal_eval(kind.removeprefix("Literal"))
        if not (isinstance(value, str | int | None) and value in honoured):
            raise UnsupportedError(f"{parameter.name}={value!r} is not supported on traced tensors")
    if kind not in CONVERSIONS or parameter.name == "out":
        return value
    return CONVERSIONS[kind](list(value) if isinstance(value, range) else value)
