"""The graph's element-wise operations in kernel IR, with a defined result for every operand."""

import operator
from collections.abc import Callable, Sequence

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from inloco._kernel import conversion
from inloco._kernel.elementary import FUNCTIONS
from inloco._kernel.ir import Value


def _extreme(pick: str) -> Callable[[Value, Value], Value]:
    def extreme(left: Value, right: Value) -> Value:
        builder = left.builder
        result: Value = getattr(builder, pick)(right, left)
        # The test folds away where `right` is a constant.
        return builder.select(right.differs(right), right, result) if left.dtype.kind == "f" else result

    return extreme


def _safe_divisor(divisor: Value) -> Value:
    traps = divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)
    return divisor.builder.select(traps, 1, divisor)


def _times_reciprocal(left: Value, divisor: int) -> Value:
    """Granlund and Montgomery's division, with the upper half of the product made from four small ones."""
    shift, mask = (divisor - 1).bit_length(), (1 << 32) - 1
    upper, lower = divmod(-(-(1 << 63 + shift) // divisor), 1 << 32)
    magnitude = abs(left).bitcast(UINT64)
    high, low = magnitude >> 32, magnitude & mask
    middle = high * lower + (low * lower >> 32)
    top = high * upper + (middle >> 32) + (low * upper + (middle & mask) >> 32)
    quotient = (top >> shift - 1).bitcast(INT64)
    return left.builder.select(left < 0, -quotient, quotient)


def _quotient(left: Value, divisor: Value) -> Value:
    """Processors divide integers one by one, and floats in vectors. A float of twice the width is exact
    enough. LLVM multiplies in place of dividing by a constant, but has no vectors for that in 64 bits."""
    size, is_vector = left.dtype.itemsize, left.lanes > 1 and not left.builder.machine.is_gpu
    if is_vector and left.dtype == INT64 and isinstance(divisor.constant, int) and divisor.constant > 1:
        return _times_reciprocal(left, divisor.constant)
    if not is_vector or size == 8 or divisor.constant is not None:
        return left / _safe_divisor(divisor)
    real, whole = (FLOAT64, left.dtype) if size == 4 else (FLOAT32, INT32)
    return (left.convert(real) / _safe_divisor(divisor).convert(real)).convert(whole).convert(left.dtype)


def _remainder(left: Value, right: Value) -> Value:
    return left - _quotient(left, right) * _safe_divisor(right)


def _truncating_divide(left: Value, right: Value) -> Value:
    select = left.builder.select
    quotient = _quotient(left, right)
    if left.dtype.kind == "i":
        quotient = select(right.equals(-1), -left, quotient)
    return select(right.equals(0), 0, quotient)


def _integer_power(base: Value, exponent: Value) -> Value:
    builder = base.builder
    bits = exponent.bitcast(dtypes.unsigned_like(exponent.dtype))
    result, square, rest = (
        builder.variable(value) for value in (builder.constant(1, base.dtype, base.lanes), base, bits)
    )
    with builder.loop(0, 8 * base.dtype.itemsize), builder.when(builder.any(rest.get().differs(0))):
        result.set(builder.select((rest.get() & 1).equals(1), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    if base.dtype.kind == "u":
        return result.get()
    return builder.select((exponent < 0) & abs(base).differs(1), 0, result.get())


def _greatest_common_divisor(left: Value, right: Value) -> Value:
    """Stein's algorithm, for unsigned integers. "Odd" is meant in units of their lowest bit."""
    builder, either = left.builder, left | right
    unit = either & -either
    is_odd = (left & unit).differs(0)
    odd = builder.variable(builder.select(is_odd, left, right))
    rest = builder.variable(builder.select(is_odd, right, left))
    # Each step takes a bit from one of the two, and changes nothing once `rest` is 0.
    with (
        builder.loop(0, 4 * left.dtype.itemsize),
        builder.when(builder.any(rest.get().differs(0))),
        builder.loop(0, 4),
    ):
        is_odd, lesser = (rest.get() & unit).differs(0), builder.lesser(odd.get(), rest.get())
        rest.set(builder.select(is_odd, builder.greater(odd.get(), rest.get()) - lesser, rest.get()) >> 1)
        odd.set(builder.select(is_odd, lesser, odd.get()))
    return odd.get()


def _fits_width(count: Value) -> Value:
    return count.bitcast(dtypes.unsigned_like(count.dtype)) < 8 * count.dtype.itemsize


def _shift_left(value: Value, count: Value) -> Value:
    return value.builder.select(_fits_width(count), value << (count & (8 * count.dtype.itemsize - 1)), 0)


def _shift_right(value: Value, count: Value) -> Value:
    select, last = value.builder.select, 8 * count.dtype.itemsize - 1
    if value.dtype.kind == "i":
        return value >> select(_fits_width(count), count, last)
    return select(_fits_width(count), value >> (count & last), 0)


_ANY_TYPE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "truncating_divide": _truncating_divide,
    "fmod": _remainder,
    "gcd": _greatest_common_divisor,
    "power": _integer_power,
    "negative": operator.neg,
    "absolute": lambda value: value if value.dtype.kind == "u" else abs(value),
    "sqrt": lambda value: value.builder.unary("sqrt", value),
    "maximum": _extreme("greater"),
    "minimum": _extreme("lesser"),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "count_ones": lambda value: value.builder.unary("count_ones", value),
}


def compute(operation: str, operands: Sequence[Value], source: DType, result: DType) -> Value:
    """`operation` on operands of the element type `source`, rounded to the type `result`."""
    builder = operands[0].builder
    match operation:
        case "copy":
            return operands[0]
        case "where" | "gate" | "candidate" | "seldom":
            return builder.select(*operands)
        case "cast":
            return conversion.cast(operands[0], source, result)
        case "bitcast":
            stored = conversion.to_memory(operands[0]).bitcast(conversion.memory_type(result))
            return conversion.from_memory(stored, result)
    values = builder.align(*(conversion.widen(operand, source) for operand in operands))
    table = FUNCTIONS if dtypes.is_float(source) and operation in FUNCTIONS else _ANY_TYPE
    value = table[operation](*values)
    return value if result == BOOL else conversion.narrow(value, result)
