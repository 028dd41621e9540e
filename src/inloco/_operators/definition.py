"""`@operator`, which turns a function over tensors into a public operator.

Its parameters' annotations say what they take. `Tensor` is an array, `Operand` an array or a Python
number, and `Sequence[Operand]` several of those. Anything else is fixed when compiling.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, overload

from numpy import ndarray

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError, InlocoError
from inloco._devices.device import on_host
from inloco._dispatch.dispatcher import Dispatcher
from inloco._graph.origin import current_origin, forbidden_now, kinds_in
from inloco._operators.complex_rules import for_operands
from inloco._runtime.arrays import as_argument, as_buffer, is_dask_array, is_on_device
from inloco._tracing.arguments import is_dynamic
from inloco._tracing.operands import Operand, as_operand, as_tensor, float_type, is_traced, type_of, write_out
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import active_trace, hide_own_frames, operating
from inloco._tracing.traced import Static
from inloco._tracing.variable import Variable

# `power` has shortcuts for these exponents, which a run-time number could not take.
SHORTCUT_EXPONENTS = (2, 3, 1, 0.5, -1)
Exponent = Operand
# What a traced call does to an argument, by its parameter's annotation.
CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "Tensor": as_tensor,
    "Operand": as_operand,
    "Exponent": as_operand,
    "Sequence[Operand]": lambda value: [as_operand(each) for each in _members_of(value)],
}
# The operators that take the narrow types: they only move elements, or convert them.
_TAKING_NARROW = frozenset(
    {"cast", "bitcast", "copy", "quantize", "dequantize", "full_like", "zeros_like", "ones_like", "where"}
    | {"reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to"}
    | {"flip", "tile", "pad", "concatenate", "stack", "split", "take", "gather", "take_along_axis"}
    | {"clamping_cast"}
)
_PLAIN = frozenset((ndarray, float, int, complex))


class Operator(Protocol):
    """Gives a traced tensor for traced operands, and for arrays an array where they are."""

    __name__: str

    @overload
    def __call__(self, first: Tensor, /, *arguments: Any, **keywords: Any) -> Tensor: ...
    @overload
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...


class _Definition:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self.signature = inspect.signature(function)
        self.kinds = {
            name: kind
            for name, parameter in self.signature.parameters.items()
            if (kind := str(parameter.annotation).removesuffix(" | None")) in CONVERSIONS
        }
        self._forms: dict[tuple[Any, ...], list[str]] = {}
        self._dispatchers: dict[tuple[Any, ...], Dispatcher] = {}
        # Those for calls with nothing but operands, whose arguments need no sorting out.
        self._plain: dict[tuple[Any, ...], Dispatcher] = {}

    def names(self, form: tuple[Any, ...]) -> list[str]:
        """The parameters that a call fills; `form` counts its positional arguments, then names the rest."""
        if form not in self._forms:
            try:
                self.signature.bind(*range(form[0]), **dict.fromkeys(form[1:]))
            except TypeError as error:
                with operating(self.name):
                    raise ArgumentError(
                        f"{error}; its parameters are {', '.join(self.signature.parameters)}"
                    ) from None
            self._forms[form] = [*list(self.signature.parameters)[: form[0]], *form[1:]]
        return self._forms[form]

    def trace(self, names: Sequence[str], values: Sequence[Any], out: Any) -> Any:
        with operating(self.name):
            given = dict(zip(names, values, strict=True))
            for name, kind in self.kinds.items():
                if (
                    given.get(name) is None
                    and self.signature.parameters[name].default is not inspect.Parameter.empty
                ):
                    given.pop(name, None)
                else:
                    given[name] = CONVERSIONS[kind](given[name])
            refuse_narrow(self.name, given.values())
            result = for_operands(self.name, self.function, given)(**given)
            refuse_narrow(self.name, [result])
            if out is not None and not isinstance(result, Tensor):
                raise ArgumentError("it has no single result, and so takes no out=")
            if out is not None:
                return write_out(result, out)
            return apart(result, given.values()) if isinstance(result, Tensor) else result

    def run(self, form: tuple[Any, ...], values: Sequence[Any], out: Any) -> Any:
        """Runs at once on arrays, as a jitted function whose last argument is `out`."""
        dispatcher = self._plain.get((form, out is None))
        if (
            dispatcher is not None
            and _PLAIN.issuperset(map(type, values))
            and (out is None or type(out) is ndarray)
        ):
            if out is None:
                return dispatcher(values)
            dispatcher((*values, out))
            return out
        names = self.names(form)
        flat: list[Any] = []
        members = None
        for name, value in zip(names, values, strict=True):
            kind = self.kinds.get(name)
            if (
                kind is None
                or (value is None and kind != "Sequence[Operand]")
                or (kind == "Exponent" and type(value) in (int, float) and value in SHORTCUT_EXPONENTS)
            ):
                flat.append(Static(value))
            elif kind == "Sequence[Operand]":
                with operating(self.name):
                    flat += [self._operand(each, name) for each in _members_of(value)]
                members = len(value)
            else:
                flat.append(value if type(value) in _PLAIN else self._operand(value, name))
        if is_dynamic(out):
            return self._dispatcher_for(form, members, False)(flat, out)
        if out is not None:
            flat.append(out if type(out) is ndarray else self._operand(out, "out=", as_buffer))
        result = self._dispatcher_for(form, members, out is not None)(flat)
        return result if out is None else out

    def _dispatcher_for(self, form: tuple[Any, ...], members: int | None, has_out: bool) -> Dispatcher:
        key = (form, members, has_out)
        if key not in self._dispatchers:
            self._dispatchers[key] = self._dispatcher(self.names(form), members, has_out)
            if all(self.kinds.get(name) in ("Tensor", "Operand") for name in self.names(form)):
                self._plain[form, not has_out] = self._dispatchers[key]
        return self._dispatchers[key]

    def _operand(self, value: Any, name: str, convert: Callable[[Any, str], Any] = as_argument) -> Any:
        if isinstance(value, Variable):
            return value
        if convert is as_argument and (type(value) in (bool, int, float, complex) or is_dask_array(value)):
            return value
        try:
            return convert(value, name)
        except InlocoError:
            # Finding the caller's line is slow, so only a refusal pays for it.
            with operating(self.name):
                raise

    def _dispatcher(self, names: Sequence[str], members: int | None, has_out: bool) -> Dispatcher:
        def function(*flat: Any) -> Any:
            values = list(flat[:-1] if has_out else flat)
            if members is not None:
                first = next(
                    number for number, name in enumerate(names) if self.kinds.get(name) == "Sequence[Operand]"
                )
                values[first : first + members] = [values[first : first + members]]
            result = self.trace(names, values, flat[-1] if has_out else None)
            return None if has_out else result

        labels = [
            name
            for name in names
            for _ in range(members or 0 if self.kinds.get(name) == "Sequence[Operand]" else 1)
        ]
        return Dispatcher(function, self.name, labels + ["out="] * has_out, is_direct=True)


# Reading signatures is left to the first call, to keep `import inloco` quick.
definition_of = functools.cache(_Definition)


def _tensors(operands: Iterable[Any]) -> Iterator[Tensor]:
    members = (each for value in operands for each in (value if type(value) is list else [value]))
    return (each for each in members if isinstance(each, Tensor))


def refuse_narrow(name: str, values: Iterable[Any]) -> None:
    for each in _tensors(values):
        if dtypes.is_narrow(each.dtype) and name not in _TAKING_NARROW:
            wide = dtypes.widened(each.dtype)
            raise DTypeError(f"{each.dtype} can only be moved and converted; cast it to {wide} first")


def apart(result: Tensor, operands: Iterable[Any]) -> Tensor:
    """A view of what an operator made for itself is, to its caller, a new array."""
    owners = (
        part if part.owner is None else part.owner for each in _tensors(operands) for part in each.parts
    )
    return (
        result if result.owner is None or any(each is result.owner for each in owners) else result.detached()
    )


def _members_of(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple | ndarray | Tensor):
        raise DTypeError(f"it takes a list of arrays, not a {type(value).__name__}")
    return list(value)


def operator(function: Callable[..., Any]) -> Operator:
    @functools.wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        definition = definition_of(function)
        form, values = (len(arguments), *keywords), (*arguments, *keywords.values())
        # Inside a traced function an operator on plain arrays runs at once, as NumPy's would.
        if active_trace.get() is not None and (current_origin() is not None or is_traced((values, out))):
            return definition.trace(definition.names(form), values, out)
        try:
            result = definition.run(form, values, out)
        except InlocoError as error:
            hide_own_frames(error)
            raise
        # But a checked run must learn who made a NaN or Inf, so then it is traced after all.
        if (
            active_trace.get() is not None
            and out is None
            and forbidden_now()
            and (type(result) is ndarray or is_on_device(result))
            and kinds_in(on_host(as_argument(result, "its result"))) & forbidden_now()
        ):
            return definition.trace(definition.names(form), values, out)
        return result

    OPERATORS[function.__name__] = call
    return call


def float_operator(function: Callable[..., Tensor]) -> Operator:
    """An operator whose first operand is made a float. 16-bit ones are widened, and rounded once."""
    first = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def widened(**given: Any) -> Tensor:
        others = [value for value in given.values() if isinstance(value, Tensor)]
        dtype = float_type(type_of(others))
        given[first] = as_tensor(given[first], dtypes.widened(dtype))
        return as_tensor(function(**given), dtype)

    return operator(widened)
