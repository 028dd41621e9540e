"""Measures the processor's peak arithmetic and its bandwidth, which bound the speed of every kernel."""

import time
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.image import KERNEL_ENTRY
from inloco._artifact.instructions import WORD_LIMIT, Base, Header, Opcode
from inloco._base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from inloco._base.memory import LINE_BYTES, aligned_empty
from inloco._base.target import Target
from inloco._compiler.assembler import Assembler
from inloco._compiler.runner import runner_image
from inloco._compiler.tally import Tally
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Value
from inloco._llvm import engine
from inloco._llvm.render import render
from inloco._runtime.executable import Executable

_PAGE_BYTES = 4096
# More than this is taken to come from main memory, at the same rate.
_LARGEST_BYTES = 256 << 20
# An attempt takes a fraction of a millisecond, so that some meet no disturbance. The best counts.
_ARITHMETIC_TURNS = 1 << 16
_READ_BYTES = 16 << 20
# How long attempts go on. Woken threads may take a while to spread over the cores.
_PEAK_SECONDS = 0.1
_BANDWIDTH_SECONDS = 0.01
# One stream keeps too few reads in flight.
_STREAMS = 4

# Writes a thread's work, given its share of the memory, the bytes of that, and a number of turns.
_Body = Callable[[Builder, Buffer, Value, Value], None]


class Roofline:
    """Each rate is for all the threads together, and is measured when it is first needed."""

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        # Operations a second, by type.
        self.peaks: dict[DType, float] = {}
        # Bytes read a second, by the size of the working set.
        self.bandwidths: dict[int, float] = {}

    def least_seconds(self, tally: Tally, all_constant_bytes: int) -> tuple[float, float]:
        """For a kernel's arithmetic, and for its memory traffic.

        Its variable data could stay in any cache that has room for it. But a constant is met again only after
        all the other constants of the run.
        """
        variable_bytes = tally.bytes - tally.constant_bytes
        parts = (variable_bytes, variable_bytes), (tally.constant_bytes, all_constant_bytes)
        return (
            tally.operations / self._peak(tally.dtype),
            sum(count / self._bandwidth(working_set) for count, working_set in parts if count),
        )

    def _peak(self, dtype: DType) -> float:
        if dtype not in self.peaks:
            machine = self._target.machine
            sums, factors = machine.registers * 3 // 4, machine.vector_bytes // dtype.itemsize
            factors //= 2 if dtype == INT8 and machine.int8_matmul is None else 1
            turns = self._rate(
                partial(_multiply_add, dtype, sums), _PAGE_BYTES, _ARITHMETIC_TURNS, _PEAK_SECONDS
            )
            self.peaks[dtype] = 2 * sums * factors * turns
        return self.peaks[dtype]

    def _bandwidth(self, working_set: int) -> float:
        pages = max(min(working_set, _LARGEST_BYTES) // self._threads // _PAGE_BYTES, 1)
        # Two leading bits, so that few sizes are measured.
        dropped = max(pages.bit_length() - 2, 0)
        share = (pages >> dropped << dropped) * _PAGE_BYTES
        if (size := share * self._threads) not in self.bandwidths:
            self.bandwidths[size] = share * self._rate(
                _read, share, max(_READ_BYTES // share, 1), _BANDWIDTH_SECONDS
            )
        return self.bandwidths[size]

    def _rate(self, body: _Body, share: int, turns: int, seconds: float) -> float:
        """The turns that all threads make in a second."""
        builder = Builder(self._target.machine)
        memory = builder.buffer_parameter()
        size, count = builder.integer_parameter(), builder.integer_parameter()
        with builder.loop(builder.kernel.begin, builder.kernel.end) as thread:
            body(builder, builder.moved(memory, thread * size), size, count)
        image = engine.image_of(render(builder.kernel), self._target, [KERNEL_ENTRY])
        assembler = Assembler(1)
        units, work, *numbers = map(assembler.operand, (self._threads, WORD_LIMIT, share, turns))
        operands = [(Base.ZERO, Header.WORDS), units, work, (Base.FIRST_ARRAY, Header.ZERO), *numbers]
        assembler.emit(Opcode.LAUNCH, 0, operands, 1)
        runner = runner_image(self._target)
        executable = Executable(
            Artifact(*assembler.finish(), [], {}, [], [image], [], [], runner, False, 1, "")
        )
        table = executable.table({}, self._threads, ())
        assert table is not None
        array: Array = aligned_empty((self._threads * share // FLOAT32.itemsize,), FLOAT32)
        array.fill(0.3)
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            executable.run(table.words, np.empty(0), array)
            times.append(time.perf_counter() - start)
        return self._threads * turns / min(times)


def _multiply_add(dtype: DType, sums: int, builder: Builder, memory: Buffer, _: Value, turns: Value) -> None:
    """Each sum is its own next factor, so that LLVM can spare no product."""
    size, summed = builder.machine.vector_bytes, INT32 if dtype == INT8 else dtype
    factor, *firsts = (
        builder.load(memory, number * size, summed, size // summed.itemsize) for number in range(1 + sums)
    )
    totals = list(map(builder.variable, firsts))

    def advanced(total: Value) -> Value:
        if dtype != INT8:
            return builder.fma(total, factor, factor)
        if builder.machine.int8_matmul is None:
            return total + builder.pair_products(
                *(builder.reinterpret(each, INT16) for each in (total, factor))
            )
        return builder.int8_matmul(
            builder.reinterpret(total, UINT8), builder.reinterpret(factor, INT8), total
        )

    with builder.loop(0, turns):
        for total in totals:
            total.set(advanced(total.get()))
    for number, total in enumerate(totals, 1):
        builder.store(memory, number * size, total.get())


def _read(builder: Builder, memory: Buffer, size: Value, turns: Value) -> None:
    lanes, length = LINE_BYTES // INT32.itemsize, size / _STREAMS
    streams = [builder.moved(memory, length * number) for number in range(_STREAMS)]
    totals = [builder.variable(builder.constant(0, INT32, lanes)) for _ in streams]
    with builder.loop(0, turns), builder.loop(0, length, LINE_BYTES) as place:
        for stream, total in zip(streams, totals, strict=True):
            total.set(total.get() ^ builder.load(stream, place, INT32, lanes))
    builder.store(memory, 0, reduce(Value.__xor__, (total.get() for total in totals)))
