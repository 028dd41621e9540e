"""The data of the kernel IR.

A kernel runs the work units `begin` to `end` of one launch. Its body is a tree of instructions,
counted loops and branches. Values are assigned once; state lives in variables and buffers.
Registers hold bool, integers, float32 and float64: 16-bit floats travel as their uint16 bits.
Offsets count bytes, and no access needs alignment unless it says so.

On a GPU every thread of a group runs the body, and a group is one unit of work. There an access must be
aligned to its element, and a load from shared memory to its whole vector, up to 16 bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from inloco._base.dtypes import Array, DType

if TYPE_CHECKING:
    from inloco._kernel.builder import Builder


Operand: TypeAlias = "Value | int | float"


class Value:
    """A scalar (`lanes` is 1) or a vector. Python's operators append instructions to its builder.

    Operands must have one type; a Python number takes the other's, and a scalar is repeated to the
    other's lanes. `/` and `%` on integers truncate, and need a divisor that neither is 0 nor
    overflows. A shift needs a count below the width; `>>` keeps the sign of signed types.
    """

    __slots__ = ("builder", "constant", "dtype", "lanes", "number")

    def __init__(self, builder: Builder, number: int, dtype: DType, lanes: int, constant: Any = None) -> None:
        self.builder = builder
        self.number = number
        self.dtype = dtype
        self.lanes = lanes
        # One number for all lanes, a tuple with one for each, or None if computed.
        self.constant = constant

    def __add__(self, other: Operand) -> Value:
        return self.builder.binary("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.binary("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.binary("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.binary("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.binary("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.binary("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.binary("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.binary("divide", other, self)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.binary("remainder", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.binary("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.binary("shift_right", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.compare("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.compare("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.compare("less_equal", other, self)

    def equals(self, other: Operand) -> Value:
        return self.builder.compare("equal", self, other)

    def differs(self, other: Operand) -> Value:
        """True also where either side is NaN."""
        return self.builder.compare("not_equal", self, other)

    def __neg__(self) -> Value:
        return self.builder.unary("negate", self)

    def __invert__(self) -> Value:
        return self.builder.unary("not", self)

    def __abs__(self) -> Value:
        return self.builder.unary("absolute", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth in Python; use select or when")

    def convert(self, dtype: DType) -> Value:
        """The same number in `dtype`. A float that does not fit an integer gives an arbitrary value."""
        return self if dtype == self.dtype else self.builder.emit("convert", dtype, self.lanes, self)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as a type of the same width."""
        return self if dtype == self.dtype else self.builder.emit("bitcast", dtype, self.lanes, self)


@dataclass(eq=False)
class Buffer:
    """Memory: a parameter, `scratch_bytes` private to the thread, a constant table, or part of one."""

    number: int
    scratch_bytes: int = 0
    table: Array | None = None
    # Whether the scratch belongs to a GPU's whole group instead.
    is_shared: bool = False


@dataclass(eq=False)
class Variable:
    """A register that loops and branches may assign."""

    builder: Builder
    number: int
    dtype: DType
    lanes: int

    def get(self) -> Value:
        return self.builder.emit("get", self.dtype, self.lanes, detail=self)

    def set(self, value: Operand) -> None:
        self.builder.effect("set", self.builder.coerce(value, self.dtype, self.lanes), detail=self)


@dataclass(eq=False, slots=True)
class Instruction:
    operation: str
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any = None


@dataclass(eq=False)
class Loop:
    """`for counter in range(start, stop, step)`, with a positive step."""

    counter: Value
    start: Value
    stop: Value
    step: Value
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    condition: Value
    # Marks `taken` as so rare that it should be moved out of the way.
    rare: bool
    taken: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


Statement: TypeAlias = Instruction | Loop | Branch


@dataclass(eq=False)
class Kernel:
    begin: Value
    end: Value
    # Each takes one 64-bit word of the launch's arguments.
    parameters: list[Buffer | Value] = field(default_factory=list)
    local_buffers: list[Buffer] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    group_size: int = 1
    body: list[Statement] = field(default_factory=list)
    # A routine is called by kernels, and has no units of work. It is compiled once for them all.
    is_routine: bool = False
    routines: list[Kernel] = field(default_factory=list)
    # Whether its time goes to routines, or to blocks that the schedule has unrolled, so that work on its
    # loops would only make it slower to compile.
    needs_few_passes: bool = False
