"""The instructions of an artifact, which `_compiler/runner/interpreter.ll` runs natively.

They work on two arrays of 64-bit words. The *table* serves every run at one set of sizes, and no run changes
it. It starts with the words of `Header`; the others are literals, addresses, sizes and what follows from
them. The *variables* belong to one run: those of `Base`, and at negative numbers the ones that instructions
set.

An instruction is 32-bit words: its `Opcode`, a target, an immediate, the number of its operands, and for each
operand a variable and a word of the table, whose sum it is. Jumps count words from the instruction's end.

The list has two parts. The *prologue* is run once for each set of sizes, with the table in place of the
variables: it tests the guards, evaluates size expressions, and lays out the arena. The *body* is the run. It
evaluates the sizes that depend on data, and there its arithmetic wraps round.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

HEAD_WORDS = 4
# No word of a table is larger. Only an estimate of work, or an index far out of range, would be.
WORD_LIMIT = 1 << 62
# A run with less work keeps Python's GIL, since taking it back can cost far more than the run.
BRIEF_WORK = 100_000
# Operations on elements that make a thread worth its hand-over: about 5 µs.
WORK_PER_THREAD = 150_000
# That of the arena's slots on a GPU, and of every block there, in bytes.
DEVICE_ALIGNMENT = 128


# Plain integers, since an Enum takes 0.1 ms to define.
class Opcode:
    # The target becomes this function of two operands. Division rounds down, and comparisons give 0 or 1.
    ADD, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, AT_LEAST, EQUAL = range(7)
    # The artifact does not serve these sizes unless the operand equals the immediate.
    GUARD = 7
    # Operands: a kernel, its units, its work, then its arguments. The target is the number of its piece, and
    # the immediate the lowest site of a check from here on.
    LAUNCH = 8
    # The target becomes the 64-bit integer at the operand's address.
    READ = 9
    # Stores the second operand at the first one's address.
    WRITE = 10
    # Jumps ahead by the immediate if the operand is 0.
    BRANCH = 11
    # The target, a counter, becomes 0. Jumps past the loop's `NEXT` if the operand, its steps, is below 1.
    LOOP = 12
    # Jumps past the loop's `NEXT` if the operand is 0.
    WHILE = 13
    # Unless a check has failed, the counter grows by 1, and jumps to just after `LOOP` if below the steps. So
    # the variables stay as they were in the step that failed.
    NEXT = 14
    # Points the target at a step's memory. Operands: counter, steps, first, odd, even, start and stride.
    # That is `first` in step 0, unless it is 0. Otherwise it is `start + counter * stride` bytes into `odd`
    # if the number of steps left is odd, and else into `even`.
    AIM = 15
    # Runs all up to its jump once for each step, in any order, as tasks of the pool. A task has variables of
    # its own: copies of all above the target, the step in the target, and its number in the one below.
    # Operands: tasks, work, steps (no fewer than tasks), the number after the last array's, and the piece.
    PARALLEL = 16
    # Runs a loop nest that was compiled whole. It has the operands and the target of a launch, and its units
    # are the steps of its outermost loop, or one for them all. On a processor only.
    NEST = 17


class Header:
    ZERO = 0
    # From the compiler: where the body starts and ends, and how many variables are set, and operands taken.
    BODY, END, VARIABLES, MOST_OPERANDS = range(1, 5)
    # From whoever loads it: the address of the instructions, and the most threads to use, from 1 up. The
    # prologue reads those. Unless `TIMES` is 0, it is the address of two words for each piece, which get the
    # time of its end and its most threads.
    INSTRUCTIONS, THREADS, TIMES = range(5, 8)
    # From the prologue: the bytes of the arena, and an estimate of the run's operations on elements.
    SCRATCH_BYTES, WORK = 8, 9
    # For a caller from Python, where the table's `Distance`s start and end.
    DISTANCES, DISTANCES_END = 10, 11
    WORDS = 12


class Base:
    """The first variables: zero, then the addresses of the status words, the arena and the call's arrays."""

    ZERO, STATUS, ARENA, FIRST_ARRAY = range(4)


class Outcome:
    DONE, FAILED_CHECK, INTERRUPTED, FAILED_GUARD, OVERFLOW = range(5)


# A variable, and a word of the table.
Operand = tuple[int, int]


class Instruction(NamedTuple):
    opcode: int
    target: int
    immediate: int
    operands: list[Operand]
    # The number of the word after it.
    end: int


def decoded(words: Sequence[int], start: int, end: int) -> Iterator[Instruction]:
    while start < end:
        opcode, target, immediate, count = words[start : start + HEAD_WORDS]
        first, start = start + HEAD_WORDS, start + HEAD_WORDS + 2 * count
        operands = list(zip(words[first:start:2], words[first + 1 : start : 2], strict=True))
        yield Instruction(opcode, target, immediate, operands, start)


ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Opcode.ADD: int.__add__,
    Opcode.MULTIPLY: int.__mul__,
    Opcode.DIVIDE: int.__floordiv__,
    Opcode.MAXIMUM: max,
    Opcode.MINIMUM: min,
    Opcode.AT_LEAST: lambda left, right: int(left >= right),
    Opcode.EQUAL: lambda left, right: int(left == right),
}
