"""Writing instructions, and the table that they start from."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import islice
from typing import Any

from inloco._artifact.instructions import (
    ARITHMETIC,
    WORD_LIMIT,
    Base,
    Header,
    Instruction,
    Opcode,
    Operand,
    decoded,
)
from inloco._base.symbolic import Integer, Quotient, Shape, Step, Symbol, is_counted


class Assembler:
    """Sizes are named by their words in the table. What is known now is a literal, and the rest is left to
    the prologue. A size that depends on data is named by a variable instead, which the body sets."""

    def __init__(self, addresses: int, derived: Mapping[Symbol, Shape] | None = None) -> None:
        """Each of the `derived` counts is the least of its limits."""
        self._derived = derived or {}
        self.table = [0] * (Header.WORDS + addresses)
        self.parameters: dict[Symbol, int] = {}
        self._prologue: list[int] = []
        self._body: list[int] = []
        self._words: dict[Integer, int] = {0: Header.ZERO}
        self.literals = {Header.ZERO: 0}
        self._results: dict[tuple[int, int, int], int] = {}
        self._variables = 0

    def word(self, size: Integer) -> int:
        if size not in self._words:
            self._words[size] = self._evaluation(size)
        return self._words[size]

    def operand(self, size: Integer) -> Operand:
        return self.holding(self.word(size))

    @staticmethod
    def holding(word: int) -> Operand:
        return (word, Header.ZERO) if word < 0 else (Base.ZERO, word)

    def define(self, symbol: Symbol, word: int) -> None:
        self._words[symbol] = word

    def atom(self, size: Integer) -> Integer:
        """The same as one symbol, which keeps further sizes short."""
        return self.named(self.word(size))

    def named(self, word: int) -> Integer:
        """A size that stands for the word."""
        if word in self.literals:
            return self.literals[word]
        self.define(symbol := Symbol(f"word {word}", None), word)
        return symbol

    def least(self, *sizes: Integer) -> Integer:
        return self._extreme(Opcode.MINIMUM, sizes)

    def greatest(self, *sizes: Integer) -> Integer:
        return self._extreme(Opcode.MAXIMUM, sizes)

    def _extreme(self, opcode: int, sizes: Sequence[Integer]) -> Integer:
        return self.named(reduce(partial(self.apply, opcode), map(self.word, dict.fromkeys(sizes))))

    def _evaluation(self, size: Integer) -> int:
        if isinstance(size, int):
            return self._literal(size)
        if isinstance(size, Quotient):
            numerator, divisor = map(self.word, size.parts)
            # If data makes the divisor 0, the launch that needs the quotient is skipped.
            divisor = self.apply(Opcode.MAXIMUM, divisor, self.word(1)) if divisor < 0 else divisor
            return self.apply(Opcode.DIVIDE, numerator, divisor)
        if isinstance(size, Step):
            return self.apply(Opcode.AT_LEAST, self.word(size.parts[0]), Header.ZERO)
        if isinstance(size, Symbol) and size in self._derived:
            return self.word(self.least(*self._derived[size]))
        if isinstance(size, Symbol):
            return self.parameters.setdefault(size, self._new_word())
        if is_counted(size) and (constant := size.terms.get((), 0)):
            # Neighbouring elements then share the rest, and LLVM sees how far apart they are in a nest.
            return self.apply(Opcode.ADD, self.word(size - constant), self.word(constant))
        summands = (
            reduce(partial(self.apply, Opcode.MULTIPLY), [*map(self.word, monomial), self.word(factor)])
            for monomial, factor in size.terms.items()
        )
        return reduce(partial(self.apply, Opcode.ADD), summands)

    def _literal(self, value: int) -> int:
        if abs(value) > WORD_LIMIT:
            high, low = map(self.word, divmod(value, 1 << 32))
            return self.apply(Opcode.ADD, self.apply(Opcode.MULTIPLY, high, self.word(1 << 32)), low)
        word = self._new_word()
        self.table[word] = self.literals[word] = value
        return word

    def _new_word(self) -> int:
        self.table.append(0)
        return len(self.table) - 1

    def apply(self, opcode: int, left: int, right: int) -> int:
        """The word that holds a function of two others."""
        known = self.literals
        if (opcode, known.get(right)) in ((Opcode.ADD, 0), (Opcode.MULTIPLY, 1)):
            return left
        if left in known and right in known:
            value = ARITHMETIC[opcode](known[left], known[right])
            if abs(value) <= WORD_LIMIT:
                return self.word(value)
        if (key := (opcode, left, right)) not in self._results:
            is_late = min(left, right) < 0
            self._results[key] = self.new_variable() if is_late else self._new_word()
            operands = [self.holding(left), self.holding(right)]
            self._write(self._body if is_late else self._prologue, opcode, self._results[key], 0, operands)
        return self._results[key]

    def guard(self, word: int, answer: bool) -> None:
        self._write(self._prologue, Opcode.GUARD, 0, int(answer), [(0, word)])

    def publish(self, header_word: int, word: int) -> None:
        self._write(self._prologue, Opcode.ADD, header_word, 0, [(0, word), (0, Header.ZERO)])

    @property
    def position(self) -> int:
        return len(self._body)

    def new_variable(self) -> int:
        self._variables += 1
        self.table[Header.VARIABLES] = max(self.table[Header.VARIABLES], self._variables)
        return -self._variables

    def emit(self, opcode: int, target: int, operands: Sequence[Operand], immediate: int = 0) -> None:
        self._write(self._body, opcode, target, immediate, operands)

    @contextmanager
    def skipping(self, opcode: int, target: int, *operands: Operand) -> Iterator[int]:
        """An instruction that may jump past all that is emitted inside. Gives the position after it."""
        immediate = len(self._body) + 2
        self.emit(opcode, target, operands)
        start = len(self._body)
        with self._forgetting():
            yield start
        self._body[immediate] = len(self._body) - start

    @contextmanager
    def diverting(self) -> Iterator[list[Instruction]]:
        """What is emitted inside ends up in the list, and not in the body."""
        start, instructions = len(self._body), list[Instruction]()
        with self._forgetting():
            yield instructions
        instructions += decoded(self._body, start, len(self._body))
        del self._body[start:]

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        """Later instructions cannot rely on the sizes that were evaluated inside."""
        memos: list[tuple[dict[Any, int], int]] = [(each, len(each)) for each in (self._words, self._results)]
        yield
        for memo, length in memos:
            for key, word in list(islice(reversed(memo.items()), len(memo) - length)):
                if word < 0:
                    del memo[key]

    @contextmanager
    def parallel(self, operands: Sequence[Operand]) -> Iterator[tuple[Integer, Integer]]:
        """A parallel loop. Gives the numbers of the step and the task."""
        variables = self._variables
        step, task = self.new_variable(), self.new_variable()
        with self.skipping(Opcode.PARALLEL, step, *operands):
            yield self.named(step), self.named(task)
        # The variables that a task has set end with it.
        self._variables = variables

    def emit_jump_back(self, opcode: int, target: int, operand: Operand, position: int) -> None:
        immediate = len(self._body) + 2
        self.emit(opcode, target, [operand])
        self._body[immediate] = position - len(self._body)

    def _write(
        self, words: list[int], opcode: int, target: int, immediate: int, operands: Sequence[Operand]
    ) -> None:
        words += opcode, target, immediate, len(operands)
        for operand in operands:
            words += operand
        self.table[Header.MOST_OPERANDS] = max(self.table[Header.MOST_OPERANDS], len(operands))

    def finish(self) -> tuple[bytes, bytes]:
        """The instructions, and the table."""
        self.table[Header.BODY] = len(self._prologue)
        self.table[Header.END] = len(self._prologue) + len(self._body)
        return array("i", self._prologue + self._body).tobytes(), array("q", self.table).tobytes()
