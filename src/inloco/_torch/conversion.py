"""Finds an FX node's converter, and matches the node's arguments to its parameters."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from inloco._base.errors import UnsupportedError
from inloco._torch.aten import CONVERTERS
from inloco._torch.tensors import element_type

_PLAIN_OVERLOADS = ("default", "Tensor", "Scalar")
# A result's strides and device come from the node's example, so these arguments need no converter.
_PLACEMENT = frozenset(("layout", "device", "pin_memory", "memory_format", "non_blocking"))
_signature = cache(inspect.signature)


def key_for(target: Any) -> str | None:
    """The table's entry for an operator, if it has one."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name, overload = target._schema.name.removeprefix("aten::"), target._overloadname
    if f"{name}.{overload}" in CONVERTERS:
        return f"{name}.{overload}"
    return name if overload in _PLAIN_OVERLOADS and name in CONVERTERS else None


def converter_for(target: Any) -> Callable[..., Any] | None:
    key = key_for(target)
    return None if key is None else CONVERTERS[key]


def convert(node: Any, value_of: Callable[[Any], Any], extras: Mapping[str, Callable[[], Any]]) -> Any:
    """Calls the converter. `value_of` gives an operand's value, and `extras` what else it may ask for."""
    converter = converter_for(node.target)
    assert converter is not None
    signature, formals = _signature(converter), node.target._schema.arguments
    bound = {name: extra() for name, extra in extras.items() if name in signature.parameters}
    named = {*bound, *(each.name for each in formals if each.kwarg_only)}
    places = (
        name
        for name, parameter in signature.parameters.items()
        if name not in named and parameter.kind is not parameter.KEYWORD_ONLY
    )
    for number, formal in enumerate(formals):
        default = formal.default_value
        given = node.args[number] if number < len(node.args) else node.kwargs.get(formal.name, default)
        name = formal.name if formal.kwarg_only else next(places, formal.name)
        if name in signature.parameters and name not in bound:
            bound[name] = _argument(given, formal, value_of)
        elif formal.name not in _PLACEMENT and not (formal.has_default_value() and given == default):
            raise UnsupportedError(f"its argument {formal.name} is not supported")
    call = inspect.BoundArguments(signature, bound)
    return converter(*call.args, **call.kwargs)


def _argument(given: Any, formal: Any, value_of: Callable[[Any], Any]) -> Any:
    if isinstance(given, list | tuple):
        return [_argument(each, formal, value_of) for each in given]
    if isinstance(given, int) and "ScalarType" in str(formal.real_type):
        # A schema's only default type is long, which it gives by number.
        given = torch.int64
    if isinstance(given, torch.dtype):
        return element_type(given)
    return value_of(given) if isinstance(given, torch.fx.Node) else given
