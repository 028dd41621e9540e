"""Python numbers whose value differs from call to call: arguments, and the sizes of tensors.

Arithmetic among them stays in Python, and is repeated for each call. Only when one meets a tensor
does it become an input of the kernel, in that tensor's type.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import FLOAT64, DType
from inloco._base.errors import ArgumentError, NumericsError, UnsupportedError
from inloco._base.symbolic import Integer, Symbol, evaluate, is_nonnegative, symbols_of
from inloco._graph import reals
from inloco._graph.nodes import Node
from inloco._graph.origin import INF, NAN, Origin, current_origin, forbidden_now
from inloco._runtime.arrays import refuse_lazy
from inloco._tracing.protocols import OPERATORS, call_numpy
from inloco._tracing.trace import OtherNumber, active_trace, check_is_current, current_trace, operating

_PLACEHOLDER = re.compile(r"<(size|run-time number), now ")
# These uses meet few values, so an argument gets a trace for each. Any other could need one in every call.
_COUNT, _CONDITION = "an axis or a count", "a condition"


def _binary(function: Callable[[Any, Any], Any], name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        operands: tuple[Any, ...] = (other, self) if is_reflected else (self, other)
        # A size that meets one of NumPy's integers takes its type, and can still serve as a size.
        if isinstance(other, np.integer) and self.is_size:
            return _combine(function, *operands)
        if isinstance(other, np.generic | np.ndarray):
            return OPERATORS[name](*operands)
        return (
            _combine(function, *operands)
            if isinstance(other, Number | int | float | complex)
            else NotImplemented
        )

    return method


class Number:
    """`is_size` if only tensors' sizes went into it. Python may then look at it, under a guard."""

    def __init__(
        self,
        example: Any,
        symbolic: Integer | None,
        symbols: frozenset[Symbol],
        is_size: bool,
        slot: int | None = None,
    ) -> None:
        self.trace = current_trace()
        self.example, self.symbolic, self.symbols, self.is_size = example, symbolic, symbols, is_size
        self._slot = slot
        # Whether it comes from captured numbers, and perhaps sizes. Python may look at such a one too.
        self.is_captured = False
        # Whether it comes from `len` or `math`, whose callers may need a plain number, and then get one.
        self.is_length = False
        # For a float that is linear in a size: what makes it, so that rounding gives a size again.
        self.linear: reals.Real | None = None
        # For one that kernels compute from data: its bool, int64 or float64, and the types it was used in.
        self.data: Node | None = None
        self.types: set[DType] = set()
        # Those of a complex one that varies.
        self.parts: tuple[Any, ...] = ()

    @property
    def varies(self) -> bool:
        """Whether only the compiled code knows it, as it comes from data or from a loop's index."""
        is_counted = self.symbolic is not None and guards.has_counts(self.symbolic)
        return is_counted or self.data is not None or bool(self.parts)

    @property
    def is_visible(self) -> bool:
        return self.is_size or self.is_captured

    def slot(self) -> int:
        check_is_current(self.trace)
        if self._slot is None:
            if self.varies:
                _refuse_varying("a plain number")
            symbolic = self.symbolic
            assert symbolic is not None
            self._slot = self.trace.new_step(lambda _, sizes: evaluate(symbolic, sizes))
        return self._slot

    def node(self, dtype: DType) -> Node:
        if self.varies:
            check_is_current(self.trace)
            self.types.add(dtype)
            node: Node = OPERATORS["node of number"](self, dtype)
            return node
        return self.trace.scalar_input(self.slot(), self.example, dtype, self.symbols)

    def fixed(self, use: str) -> Any:
        """Its value. The trace then serves only the calls in which it has that."""
        check_is_current(self.trace)
        if self.varies:
            _refuse_varying(use)
        is_discrete = use == _CONDITION or (use == _COUNT and isinstance(self.example, int | np.integer))
        if self.is_captured or (is_discrete and not self.is_size):
            self.trace.require(self.slot(), self.example)
            return self.example
        if not self.is_size:
            with operating("a run-time number"):
                raise ArgumentError(
                    f"it is used as {use}, which must be known when compiling; name it in static="
                )
        for value in self.symbols if self.symbolic is None else [self.symbolic]:
            guards.specialise(value)
        return self.example

    @property
    def real(self) -> Any:
        if self.parts:
            return self.parts[0]
        return lift(_part, self, "real") if is_complex_number(self) else self

    @property
    def imag(self) -> Any:
        if self.parts:
            return self.parts[1]
        return lift(_part, self, "imag") if is_complex_number(self) else self.example.imag

    def conjugate(self) -> Any:
        if self.varies:
            return complex_number(self.real, -self.imag) if self.parts else self
        return lift(lambda value: value.conjugate(), self)

    def bit_length(self) -> Any:
        return lift(int.bit_length, self)

    def is_integer(self) -> Any:
        return self % 1 == 0 if self.varies else lift(lambda value: value.is_integer(), self)

    def __complex__(self) -> complex:
        return complex(self.fixed("a plain complex number"))

    def __index__(self) -> int:
        return operator.index(self.fixed(_COUNT))

    def __int__(self) -> int:
        return int(self.fixed("a plain int"))

    def __float__(self) -> float:
        return float(self.fixed("a plain float"))

    def __bool__(self) -> bool:
        if self.varies and self.symbolic is not None and isinstance(truth := self != 0, bool):
            return truth
        if self.is_size and self.symbolic is not None:
            return not guards.is_equal(self.symbolic, 0)
        return bool((self if self.is_size or self.varies else lift(bool, self)).fixed(_CONDITION))

    def __hash__(self) -> int:
        return hash(self.fixed("a key"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed("an element of a NumPy array"), dtype)

    def __format__(self, spec: str) -> str:
        return format(self.fixed("formatted text"), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if (self.is_captured or self.is_length) and active_trace.get() is self.trace:
            return repr(self.fixed("text"))
        if self.data is not None or (active_trace.get() is self.trace and self.varies):
            return "<run-time number, now unknown>"
        return f"<{'size' if self.is_size else 'run-time number'}, now {self.example}>"

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return call_numpy(ufunc, arguments, keywords, method)

    def __neg__(self) -> Any:
        return lift(operator.neg, self) if is_complex_number(self) else self * -1

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return lift(abs, self)

    def __round__(self, digits: int | None = None) -> Any:
        return lift(round, self) if digits is None else lift(round, self, digits)

    def __invert__(self) -> Any:
        return lift(operator.invert, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __trunc__(self) -> Any:
        return lift(math.trunc, self)

    def __floor__(self) -> Any:
        return lift(math.floor, self)

    def __ceil__(self) -> Any:
        return lift(math.ceil, self)

    __add__, __radd__ = _binary(operator.add, "add"), _binary(operator.add, "add", True)
    __sub__, __rsub__ = _binary(operator.sub, "subtract"), _binary(operator.sub, "subtract", True)
    __mul__, __rmul__ = _binary(operator.mul, "multiply"), _binary(operator.mul, "multiply", True)
    __truediv__, __rtruediv__ = _binary(operator.truediv, "divide"), _binary(operator.truediv, "divide", True)
    __floordiv__ = _binary(operator.floordiv, "floor_divide")
    __rfloordiv__ = _binary(operator.floordiv, "floor_divide", True)
    __mod__, __rmod__ = _binary(operator.mod, "remainder"), _binary(operator.mod, "remainder", True)
    __pow__, __rpow__ = _binary(operator.pow, "power"), _binary(operator.pow, "power", True)
    __and__, __rand__ = _binary(operator.and_, "bitwise_and"), _binary(operator.and_, "bitwise_and", True)
    __or__, __ror__ = _binary(operator.or_, "bitwise_or"), _binary(operator.or_, "bitwise_or", True)
    __xor__, __rxor__ = _binary(operator.xor, "bitwise_xor"), _binary(operator.xor, "bitwise_xor", True)
    __lshift__, __rlshift__ = (
        _binary(operator.lshift, "left_shift"),
        _binary(operator.lshift, "left_shift", True),
    )
    __rshift__, __rrshift__ = (
        _binary(operator.rshift, "right_shift"),
        _binary(operator.rshift, "right_shift", True),
    )
    __lt__, __le__ = _binary(operator.lt, "less"), _binary(operator.le, "less_equal")
    __gt__, __ge__ = _binary(operator.gt, "greater"), _binary(operator.ge, "greater_equal")
    __eq__, __ne__ = _binary(operator.eq, "equal"), _binary(operator.ne, "not_equal")


_NAMES = {operator.add: "add", operator.sub: "subtract", operator.mul: "multiply", operator.truediv: "divide"}
_LINEAR: dict[Any, str] = {**_NAMES, float: "cast"}
ROUNDINGS = {int: "trunc", math.trunc: "trunc", math.floor: "floor", math.ceil: "ceil", round: "rint"}
_SIZE_COMPARISONS: dict[Any, Callable[[Integer, Integer], bool]] = {
    operator.lt: guards.is_less,
    operator.le: guards.is_at_most,
    operator.gt: lambda left, right: guards.is_less(right, left),
    operator.ge: lambda left, right: guards.is_at_most(right, left),
    operator.eq: guards.is_equal,
    operator.ne: lambda left, right: not guards.is_equal(left, right),
}


def example_of(value: Any) -> Any:
    """A stand-in's number in the call being traced. Anything else is its own."""
    return value.example if isinstance(value, Number) else value


def is_complex_number(value: Any) -> bool:
    return isinstance(example_of(value), complex | np.complexfloating)


def _part(value: Any, name: str) -> Any:
    # A power of Python's is complex or real by the sign of its base.
    if not is_complex_number(value):
        raise OtherNumber
    return getattr(value, name)


def size_number(size: Integer) -> Any:
    """A size as the user's function sees it: an int if it is fixed."""
    size = guards.resolve(size)
    if isinstance(size, int):
        return size
    return Number(guards.example(size), size, size.symbols, not guards.has_counts(size))


def data_number(node: Node) -> Number:
    """The Python number that a single bool, int64 or float64 holds."""
    number = Number(node.dtype.type(1).item(), None, frozenset(), False)
    number.data = node
    return number


def complex_number(real: Any, imaginary: Any) -> Any:
    if not (varies(real) or varies(imaginary)):
        return lift(complex, real, imaginary)
    number = Number(1j, None, frozenset(), False)
    number.parts = real, imaginary
    return number


def varies(value: Any) -> bool:
    return isinstance(value, Number) and value.varies


def _refuse_varying(use: str) -> NoReturn:
    remedy = (
        "use np.where, il.cond or il.while_loop"
        if use == _CONDITION
        else "index an array, or loop with il.range"
    )
    with operating("a run-time number"):
        raise UnsupportedError(f"it depends on data or on a compiled loop, so it cannot be {use}; {remedy}")


def as_length(size: Any) -> Any:
    if isinstance(size, Number) and not size.varies:
        size.is_length = True
    return size


def _has_length(*values: Any) -> bool:
    return any(isinstance(each, Number) and each.is_length for each in values)


def _origin_of(function: Callable[..., Any]) -> Origin | None:
    with operating(_NAMES.get(function, getattr(function, "__name__", "a function"))):
        return current_origin()


def check_finite(
    function: Callable[..., Any], operands: Sequence[Any], result: Any, origin: Origin | None = None
) -> None:
    """For a checked run, since Python's floats overflow, and make NaN, in silence."""
    if not isinstance(result, float) or math.isfinite(result):
        return
    origin = origin or _origin_of(function)
    kind, is_such = (NAN, math.isnan) if math.isnan(result) else (INF, math.isinf)
    are_numbers = all(isinstance(each, int | float) for each in operands)
    is_made = are_numbers and not any(isinstance(each, float) and is_such(each) for each in operands)
    if is_made and origin is not None and origin.forbidden & kind:
        made = "NaN" if kind == NAN else "+Inf" if result > 0 else "-Inf"
        message = f"{origin} made {made} from the Python numbers {', '.join(map(str, operands))}"
        raise NumericsError(message, origin.operator, origin.place, (), made[-3:].lower(), tuple(operands))


def _checked(function: Callable[..., Any], origin: Origin | None, *operands: Any) -> Any:
    result = function(*operands)
    check_finite(function, operands, result, origin)
    return result


def lift(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of Python numbers, evaluated anew in each call if any of them is a `Number`."""
    if any(map(varies, operands)):
        return OPERATORS["function of numbers"](function, *operands)
    numbers = [each for each in operands if isinstance(each, Number)]
    real = numbers[0].linear if len(operands) == len(numbers) == 1 else None
    if real and function in ROUNDINGS and (whole := reals.rounded(real, ROUNDINGS[function])) is not None:
        return as_length(size_number(whole))
    name = _LINEAR.get(function)
    if forbidden_now():
        function = partial(_checked, function, _origin_of(function))
    if not numbers:
        return function(*operands)
    sources = [(each.slot(), None) if isinstance(each, Number) else (None, each) for each in operands]

    def step(values: Sequence[Any], _: Any) -> Any:
        return function(*(fixed if source is None else values[source] for source, fixed in sources))

    try:
        example = function(*map(example_of, operands))
    except (ArithmeticError, ValueError) as error:
        # The function may handle it, and then the trace holds only for numbers that fail alike.
        current_trace().require_failure(step, type(error))
        raise
    slot = current_trace().new_step(step)
    symbols = frozenset().union(*(each.symbols for each in numbers))
    result = Number(example, None, symbols, all(each.is_size for each in numbers), slot)
    result.is_length = result.is_size and _has_length(*numbers)
    result.is_captured = not result.is_size and all(each.is_visible for each in numbers)
    if name and result.is_size and type(example) is float:
        parts: list[Any] = [
            (each.linear or each.symbolic) if isinstance(each, Number) else each for each in operands
        ]
        if not any(each is None for each in parts):
            result.linear = reals.combined(name, FLOAT64, parts)
    return result


def refuse_placeholder(text: Any) -> None:
    """The `repr` of a number serves for printing, where it costs no trace, but must decide nothing."""
    if type(text) is str and _PLACEHOLDER.search(text):
        with operating("a run-time number"):
            raise ArgumentError(
                "text is made of it and then looked at or returned; use int() of a size, or name the "
                "argument in static="
            )


def is_typed(value: Any) -> bool:
    """Whether it is one of NumPy's scalars, or stands for one."""
    return isinstance(example_of(value), np.generic)


def _symbolic(value: Any) -> Integer | None:
    """None also for NumPy's narrow integers, whose arithmetic wraps."""
    if isinstance(value, Number):
        return value.symbolic
    return int(value) if isinstance(value, int | np.int64) else None


def _combine(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if varies(left) or varies(right):
        return lift(function, left, right)
    first, second = map(_symbolic, (left, right))
    is_size = all(each.is_size for each in (left, right) if isinstance(each, Number))
    symbolic = None
    if first is not None and second is not None:
        if is_size and function in _SIZE_COMPARISONS:
            return _SIZE_COMPARISONS[function](first, second)
        divides = function in (operator.floordiv, operator.mod) and is_nonnegative(second - 1)
        if divides or function in (operator.add, operator.sub, operator.mul):
            symbolic = function(first, second)
    if is_size and symbolic is not None and not (is_typed(left) or is_typed(right)):
        return as_length(size_number(symbolic)) if _has_length(left, right) else size_number(symbolic)
    result = lift(function, left, right)
    result.symbolic = symbolic
    return result


def as_size(value: Any) -> Integer:
    """An int or a size that an operator is given as a count."""
    if varies(value):
        return as_position(value)
    if isinstance(value, Number) and value.is_size and value.symbolic is not None:
        return guards.resolve(value.symbolic)
    return as_int(value)


def as_position(value: Any) -> Integer:
    """Like `as_size`, but an index may also be an int argument, whose new values compile nothing."""
    if isinstance(value, Number) and value.symbolic is not None:
        value.trace.index_symbols.update(symbols_of(value.symbolic))
        return guards.resolve(value.symbolic)
    return as_int(value)


def as_int(value: Any) -> int:
    if isinstance(value, Number):
        value = value.fixed(_COUNT)
    refuse_lazy(value, _COUNT)
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{value!r} is not a whole number") from None
