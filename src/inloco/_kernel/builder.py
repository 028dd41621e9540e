"""Writing kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

from inloco._artifact.checks import REPORT_DETAILS
from inloco._base.dtypes import BOOL, INT16, INT32, INT64, Array, DType, signed_like
from inloco._base.target import AVX512, Machine
from inloco._kernel.ir import (
    Branch,
    Buffer,
    Instruction,
    Kernel,
    Loop,
    Operand,
    Statement,
    Value,
    Variable,
)


class Builder:
    def __init__(self, machine: Machine, is_routine: bool = False) -> None:
        self.machine = machine
        self._numbers = count()
        self.kernel = Kernel(self._fresh(INT64, 1), self._fresh(INT64, 1), is_routine=is_routine)
        self._block = self.kernel.body

    def _fresh(self, dtype: DType, lanes: int, constant: Any = None) -> Value:
        return Value(self, next(self._numbers), dtype, lanes, constant)

    def emit(self, operation: str, dtype: DType, lanes: int, *operands: Value, detail: Any = None) -> Value:
        result = self._fresh(dtype, lanes)
        self._block.append(Instruction(operation, result, operands, detail))
        return result

    def effect(self, operation: str, *operands: Value, detail: Any = None) -> None:
        self._block.append(Instruction(operation, None, operands, detail))

    # Declarations

    def integer_parameter(self) -> Value:
        value = self._fresh(INT64, 1)
        self.kernel.parameters.append(value)
        return value

    def buffer_parameter(self) -> Buffer:
        buffer = Buffer(next(self._numbers))
        self.kernel.parameters.append(buffer)
        return buffer

    def arguments(self) -> Buffer:
        """The words of all parameters. On a processor only."""
        result = Buffer(next(self._numbers))
        self.effect("arguments", detail=result)
        return result

    def scratch(self, size: int) -> Buffer:
        """`size` bytes on the thread's stack, aligned to 64."""
        self.kernel.local_buffers.append(Buffer(next(self._numbers), scratch_bytes=size))
        return self.kernel.local_buffers[-1]

    def table(self, contents: Array) -> Buffer:
        self.kernel.local_buffers.append(Buffer(next(self._numbers), table=contents))
        return self.kernel.local_buffers[-1]

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, next(self._numbers), initial.dtype, initial.lanes)
        self.kernel.variables.append(variable)
        variable.set(initial)
        return variable

    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Value:
        return self._fresh(dtype, lanes, number)

    def sequence(self, numbers: Sequence[float], dtype: DType = INT64) -> Value:
        """A constant vector with one number in each lane."""
        return self._fresh(dtype, len(numbers), tuple(numbers) if len(numbers) > 1 else numbers[0])

    # Arithmetic

    def coerce(self, operand: Operand, dtype: DType, lanes: int = 1) -> Value:
        """`operand` as a value of `dtype`, repeated to `lanes` if it is a scalar."""
        if not isinstance(operand, Value):
            return self.constant(operand, dtype, lanes)
        assert operand.dtype == dtype, f"{operand.dtype} where {dtype} is needed"
        if operand.lanes == lanes:
            return operand
        assert operand.lanes == 1, f"{operand.lanes} lanes where {lanes} are needed"
        if operand.constant is not None:
            return self.constant(operand.constant, dtype, lanes)
        return self.emit("splat", dtype, lanes, operand)

    def align(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(lanes, *(value.lanes for value in values))
        return [self.coerce(operand, values[0].dtype, lanes) for operand in operands]

    def unary(self, operation: str, operand: Value) -> Value:
        """Besides Value's operators: sqrt, count_ones, and floor, ceil, trunc and rint
        where the machine has rounding."""
        return self.emit(operation, operand.dtype, operand.lanes, operand)

    def binary(self, operation: str, left: Operand, right: Operand) -> Value:
        left, right = self.align(left, right)
        if left.dtype == INT64 and (folded := self._folded(operation, left, right)) is not None:
            return folded
        return self.emit(operation, left.dtype, left.lanes, left, right)

    def _folded(self, operation: str, left: Value, right: Value) -> Value | None:
        """Addresses are full of zeros and ones, which are cheaper to drop here than to print and parse."""
        if operation not in ("add", "multiply"):
            return None
        if isinstance(left.constant, int):
            left, right = right, left
        if not isinstance(right.constant, int):
            return None
        if isinstance(left.constant, int):
            result = left.constant + right.constant if operation == "add" else left.constant * right.constant
            return self.constant(result, INT64, left.lanes) if abs(result) < 1 << 63 else None
        if operation == "multiply" and right.constant == 0:
            return right
        return left if right.constant == (operation == "multiply") else None

    def compare(self, operation: str, left: Operand, right: Operand) -> Value:
        left, right = self.align(left, right)
        return self.emit(operation, BOOL, left.lanes, left, right)

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """`left * right + addend`, rounded once if the machine has the instruction."""
        left, right, addend = self.align(left, right, addend)
        if self.machine.has_fma and left.dtype.kind == "f":
            return self.emit("fma", left.dtype, left.lanes, left, right, addend)
        return left * right + addend

    def is_not_finite(self, value: Value) -> Value:
        if value.lanes * value.dtype.itemsize == self.machine.vector_bytes == AVX512.vector_bytes:
            return self.emit("is_not_finite", BOOL, value.lanes, value)
        # The difference has no bit set unless it is NaN, and testing bits saves a comparison.
        return (value - value).bitcast(signed_like(value.dtype)).differs(0)

    def pair_products(self, left: Value, right: Value) -> Value:
        """The int32 sums of the products of neighbouring int16 lanes: one instruction on most processors."""
        products = left.convert(INT32) * right.convert(INT32)
        even, odd = (self.shuffle([products], range(first, left.lanes, 2)) for first in (0, 1))
        return even + odd

    def int8_matmul(self, left: Value, right: Value, total: Value) -> Value:
        """`total` plus the products of each four bytes, by the machine's instruction for that."""
        kind = self.machine.int8_matmul
        if kind == "saturating":
            return total + self.pair_sums(self.byte_pair_products(left, right))
        return self.emit("int8_matmul", INT32, total.lanes, total, left, right, detail=kind)

    def byte_pair_products(self, left: Value, right: Value) -> Value:
        """The first half of a saturating `int8_matmul`: int16 sums of two products of uint8 and int8."""
        return self.emit("multiply_pairs", INT16, left.lanes // 2, left, right)

    def pair_sums(self, value: Value) -> Value:
        """Its second half: the int32 sums of neighbouring int16 lanes."""
        return self.emit(
            "multiply_pairs", INT32, value.lanes // 2, value, self.constant(1, INT16, value.lanes)
        )

    def pinned(self, value: Value) -> Value:
        """The same register, at no cost. Pins and accesses keep their order, and no sum is regrouped across
        one, so an unrolled tile needs no more registers than it was written for. On a processor only."""
        return self.emit("pin", value.dtype, value.lanes, value, detail=self.machine.register_class)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        """The same bits as more or fewer lanes of another type."""
        return self.emit("bitcast", dtype, value.lanes * value.dtype.itemsize // dtype.itemsize, value)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        if_true, if_false = self.align(if_true, if_false, lanes=condition.lanes)
        return self.emit("select", if_true.dtype, if_true.lanes, condition, if_true, if_false)

    def lesser(self, left: Operand, right: Operand) -> Value:
        """The minimum in one instruction; `right` if either is NaN."""
        left, right = self.align(left, right)
        return self.select(left < right, left, right)

    def greater(self, left: Operand, right: Operand) -> Value:
        """The maximum in one instruction; `right` if either is NaN."""
        left, right = self.align(left, right)
        return self.select(left > right, left, right)

    # Lanes

    def any(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self.emit("any", BOOL, 1, mask)

    def mask_bits(self, mask: Value) -> Value:
        """An int64 with a bit for each of fewer than 64 lanes. On a processor only."""
        return self.emit("mask_bits", INT64, 1, mask)

    def compress(self, vector: Value, mask: Value, rest: Value) -> Value:
        """The lanes of the mask, moved to the front of `rest`. See `Machine.lane_moves`."""
        return self.emit("compress", vector.dtype, vector.lanes, vector, rest, mask)

    def permute(self, vector: Value, lanes: Value) -> Value:
        """The given lanes of a register of int32. See `Machine.lane_moves`."""
        return self.emit("permute", vector.dtype, vector.lanes, vector, lanes)

    def extract(self, vector: Value, lane: Operand) -> Value:
        if vector.lanes == 1:
            return vector
        return self.emit("extract", vector.dtype, 1, vector, self.coerce(lane, INT64))

    def insert(self, vector: Value, lane: Operand, scalar: Value) -> Value:
        if vector.lanes == 1:
            return scalar
        return self.emit("insert", vector.dtype, vector.lanes, vector, scalar, self.coerce(lane, INT64))

    def shuffle(self, vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
        """The given lanes of equally long vectors laid end to end."""
        width = vectors[0].lanes
        if len(lanes) == 1:
            return self.extract(vectors[lanes[0] // width], lanes[0] % width)
        if len(vectors) <= 2:
            return self.emit("shuffle", vectors[0].dtype, len(lanes), vectors[0], vectors[-1], detail=lanes)
        pairs = [vectors[start : start + 2] for start in range(0, len(vectors), 2)]
        return self.shuffle([self.shuffle(pair, range(2 * width)) for pair in pairs], lanes)

    def fold(self, vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """All lanes combined into one, or into so many."""
        while vector.lanes > lanes:
            half = vector.lanes // 2
            vector = combine(*(self.shuffle([vector], range(start, start + half)) for start in (0, half)))
        return vector

    def lane_sums(self, vectors: Sequence[Value]) -> Value:
        """The sum of each vector, in a lane of its own. There are as many vectors as lanes."""
        lanes = len(vectors)
        # Each round adds the two halves of every run of lanes, and packs two vectors' runs into one.
        while len(vectors) > 1:
            half = len(vectors) // 2
            picks = [lane // half * 2 * half + lane % half for lane in range(lanes)]
            vectors = [
                self.shuffle(pair, picks) + self.shuffle(pair, [pick + half for pick in picks])
                for pair in (vectors[first : first + 2] for first in range(0, len(vectors), 2))
            ]
        return vectors[0]

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square. Each round swaps the blocks beside the diagonal, at half the size."""
        rows, lanes = list(rows), len(rows)
        size = lanes // 2
        while size:
            low = [lane if not lane & size else lanes + lane - size for lane in range(lanes)]
            for first in (each for each in range(lanes) if not each & size):
                pair = [rows[first], rows[first + size]]
                rows[first] = self.shuffle(pair, low)
                rows[first + size] = self.shuffle(pair, [lane + size for lane in low])
            size //= 2
        return rows

    def first_lanes(self, active: Value, lanes: int, dtype: DType) -> Value:
        """A mask of the first `active` lanes, compared at the width of `dtype` to suit its registers."""
        counter = signed_like(dtype)
        return self.sequence(range(lanes), counter) < active.convert(counter)

    # Memory

    def load(
        self, buffer: Buffer, offset: Operand, dtype: DType, lanes: int = 1, active: Value | None = None
    ) -> Value:
        """Adjacent elements. Lanes from `active` on are 0, and not read. Without masks it is at least 1."""
        offset = self.coerce(offset, INT64)
        if active is None or lanes == 1:
            return self.emit("load", dtype, lanes, offset, detail=buffer)
        if dtype.itemsize in self.machine.masked_sizes:
            mask = self.first_lanes(active, lanes, dtype)
            return self.emit("masked_load", dtype, lanes, offset, mask, detail=buffer)
        result = self.variable(self.constant(0, dtype, lanes))
        with self.when(active.equals(lanes)):
            result.set(self.load(buffer, offset, dtype, lanes))
        with self.otherwise():
            staging = self.scratch(lanes * dtype.itemsize)
            self.store(staging, 0, result.get())
            with self.loop(0, active * dtype.itemsize, dtype.itemsize) as position:
                self.store(staging, position, self.load(buffer, offset + position, dtype))
            result.set(self.load(staging, 0, dtype, lanes))
        return result.get()

    def store(self, buffer: Buffer, offset: Operand, value: Value, active: Value | None = None) -> None:
        offset, dtype = self.coerce(offset, INT64), value.dtype
        if active is None or value.lanes == 1:
            self.effect("store", offset, value, detail=buffer)
            return
        # A masked store costs dozens of cycles on some processors, whatever its mask.
        with self.when(active.equals(value.lanes)):
            self.store(buffer, offset, value)
        with self.otherwise():
            if dtype.itemsize in self.machine.masked_sizes:
                self.effect(
                    "masked_store", offset, value, self.first_lanes(active, value.lanes, dtype), detail=buffer
                )
                return
            staging = self.scratch(value.lanes * dtype.itemsize)
            self.store(staging, 0, value)
            with self.loop(0, active * dtype.itemsize, dtype.itemsize) as position:
                self.store(buffer, offset + position, self.load(staging, position, dtype))

    def moved(self, buffer: Buffer, offset: Operand) -> Buffer:
        """`buffer` from `offset` on. Fixed distances from it cost no register and no instruction."""
        result = Buffer(next(self._numbers))
        self.effect("move", self.coerce(offset, INT64), detail=(buffer, result))
        return result

    def either(self, condition: Value, if_true: Buffer, if_false: Buffer) -> Buffer:
        result = Buffer(next(self._numbers))
        self.effect("either", condition, detail=(if_true, if_false, result))
        return result

    def address(self, buffer: Buffer) -> Value:
        return self.emit("address", INT64, 1, detail=buffer)

    def stream(self, buffer: Buffer, offset: Value, value: Value, alignment: int) -> None:
        """A store past the caches, to an aligned address. Other threads see it after a `fence`."""
        lanes = min(alignment // value.dtype.itemsize, value.lanes)
        for first in range(0, value.lanes, lanes):
            piece = self.shuffle([value], range(first, first + lanes))
            self.effect("stream", offset + first * value.dtype.itemsize, piece, detail=buffer)

    def barrier(self) -> None:
        """No load after it is merged with one before. It costs no instruction."""
        self.effect("barrier")

    def fence(self) -> None:
        self.effect("fence")

    def gather(self, buffer: Buffer, offsets: Value, dtype: DType) -> Value:
        """One element from each lane's offset; all of them must be valid."""
        if offsets.lanes == 1:
            return self.load(buffer, offsets, dtype)
        return self.emit("gather", dtype, offsets.lanes, offsets, detail=buffer)

    def scatter(self, buffer: Buffer, offsets: Value, value: Value, active: Value | None = None) -> None:
        if active is None:
            for lane in range(value.lanes):
                self.store(buffer, self.extract(offsets, lane), self.extract(value, lane))
            return
        with self.loop(0, active) as position:
            self.store(buffer, self.extract(offsets, position), self.extract(value, position))

    def prefetch(self, buffer: Buffer, offset: Value, level: int = 1, writes: bool = False) -> None:
        """Ask for a line in the cache of that level. Any offset is harmless."""
        self.effect("prefetch", offset, detail=(buffer, level, writes))

    def report(self, status: Buffer, site: Value, index: Value, *more: Value) -> None:
        """Records a failure unless a lower site, or index, has one. `more` is what was seen, then details."""
        padding = [self.constant(0)] * (1 + REPORT_DETAILS - len(more))
        self.effect("report", site, index, *more, *padding, detail=status)

    # Groups of threads, on a GPU

    def place_in_grid(self, group_size: int) -> tuple[Value, Value]:
        """The number of this group, and that of this thread within it."""
        self.kernel.group_size = group_size
        return self.emit("group", INT64, 1), self.emit("thread", INT64, 1)

    def shared(self, size: int) -> Buffer:
        """`size` bytes that a group's threads have in common. Every GPU has 32 KB of these."""
        self.kernel.local_buffers.append(Buffer(next(self._numbers), scratch_bytes=size, is_shared=True))
        return self.kernel.local_buffers[-1]

    def synchronise(self, all_memory: bool = False) -> None:
        """Waits for the group, and for its use of shared or of all memory.

        It may stand in no branch, and only in loops that all threads go through alike, and at least once.
        PoCL miscompiles a wait that can be skipped, even if the whole group skips it.
        """
        self.effect("synchronise", detail=all_memory)

    # Control

    def call(self, routine: Kernel, arguments: Sequence[Buffer | Value]) -> None:
        """On a processor only. The call may overwrite every register."""
        assert list(map(type, arguments)) == list(map(type, routine.parameters))
        if routine not in self.kernel.routines:
            self.kernel.routines.append(routine)
        self.effect("call", detail=(self.kernel.routines.index(routine), arguments))

    @contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        start, stop, step = (self.coerce(bound, INT64) for bound in (start, stop, step))
        loop = Loop(self._fresh(INT64, 1), start, stop, step)
        self._block.append(loop)
        with self._inside(loop.body):
            yield loop.counter

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """On a processor only."""
        with self.loop(0, 1 << 62):
            self.effect("leave_unless", condition())
            yield

    def leave_loop(self) -> None:
        """Ends the innermost loop. On a processor only."""
        self.effect("leave_unless", self.constant(False, BOOL))

    def when(self, condition: Value, rare: bool = False) -> AbstractContextManager[None]:
        assert condition.lanes == 1
        branch = Branch(condition, rare)
        self._block.append(branch)
        return self._inside(branch.taken)

    def otherwise(self) -> AbstractContextManager[None]:
        """The other arm of the `when` that has just ended."""
        branch = self._block[-1]
        assert isinstance(branch, Branch)
        return self._inside(branch.otherwise)
