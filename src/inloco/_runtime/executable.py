"""An artifact, loaded for the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.instructions import (
    ARITHMETIC,
    BRIEF_WORK,
    WORD_LIMIT,
    Header,
    Opcode,
    Outcome,
    decoded,
)
from inloco._base.dtypes import INT32, INT64, UINT8, Array
from inloco._base.errors import ShapeError
from inloco._base.memory import address_of, aligned_empty
from inloco._base.symbolic import Symbol
from inloco._runtime import native
from inloco._runtime.aliasing import Distance
from inloco._runtime.code import Code


def new_arena(size: int) -> Array:
    try:
        return aligned_empty((size,), UINT8)
    except MemoryError:
        raise _too_large(size) from None


def _too_large(size: int) -> ShapeError:
    return ShapeError(f"there is not enough memory for the {size} bytes of its intermediate values")


def exact_table(artifact: Artifact, sizes: Mapping[Symbol, int], table: list[int]) -> list[int] | None:
    """The table after the prologue, by Python's arithmetic, which never overflows; None if a guard fails."""
    for parameter, word in artifact.parameters.items():
        table[word] = int(sizes[parameter])
    prologue = decoded(memoryview(artifact.instructions).cast("i"), 0, table[Header.BODY])
    for opcode, target, immediate, operands, _ in prologue:
        values = [table[word] for _, word in operands]
        if opcode == Opcode.GUARD:
            if values[0] != immediate:
                return None
        elif opcode == Opcode.DIVIDE and not values[1]:
            # The divisor is a size that a later guard requires to be positive.
            return None
        else:
            table[target] = ARITHMETIC[opcode](*values)
    return table


class Table(NamedTuple):
    # On a GPU, a `Script`.
    words: Any
    scratch_bytes: int
    # Whether a run cannot fail, and is one native call that keeps the GIL.
    is_atomic: bool = False


class Runnable(ABC):
    """An artifact that is ready for the sizes of a call, on the CPU or on a GPU."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact, self.checks = artifact, artifact.checks

    @abstractmethod
    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table | None:
        """None if a guard does not hold for these sizes."""

    @abstractmethod
    def resized(self, words: Any, sizes: Mapping[Symbol, int]) -> Table | None:
        """As `table`, with the threads and the distances of an earlier one."""

    def _evaluated(self, sizes: Mapping[Symbol, int], start: Array) -> list[int] | None:
        if (table := exact_table(self.artifact, sizes, start.tolist())) is None:
            return None
        if table[Header.SCRATCH_BYTES] >= WORD_LIMIT:
            raise _too_large(table[Header.SCRATCH_BYTES])
        return [max(-2 * WORD_LIMIT, min(each, WORD_LIMIT)) for each in table]


class Executable(Runnable):
    """`run(table.words, arena, *arrays)` runs it, for as long as this object lives."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        assert artifact.runner is not None
        self._set_sizes, self.run = native.runner(artifact.runner)
        images: Any = artifact.kernels
        self._code = Code(images)
        self._start = start = np.frombuffer(artifact.table, INT64).copy()
        start[Header.INSTRUCTIONS] = address_of(np.frombuffer(artifact.instructions, INT32))
        addresses = [*map(self._code.address, images), *map(address_of, artifact.constants)]
        start[Header.WORDS : Header.WORDS + len(addresses)] = addresses

    def table(self, sizes: Mapping[Symbol, int], threads: int, distances: Sequence[Distance]) -> Table | None:
        tail = [word for each in distances for word in each]
        words = np.concatenate([self._start, np.array(tail, INT64)])
        words[Header.THREADS] = threads
        words[Header.DISTANCES], words[Header.DISTANCES_END] = len(self._start), len(words)
        return self.resized(words, sizes)

    def resized(self, words: Array, sizes: Mapping[Symbol, int]) -> Table | None:
        words = words.copy()
        view = words.data
        for parameter, word in self.artifact.parameters.items():
            value = sizes[parameter]
            if abs(value) > WORD_LIMIT:
                outcome = Outcome.OVERFLOW
                break
            view[word] = value
        else:
            outcome = self._set_sizes(words)
        if outcome == Outcome.FAILED_GUARD:
            return None
        if outcome == Outcome.OVERFLOW or view[Header.SCRATCH_BYTES] >= WORD_LIMIT:
            if (exact := self._evaluated(sizes, words[: len(self._start)])) is None:
                return None
            words[: len(exact)] = exact
        is_atomic = view[Header.WORK] < BRIEF_WORK and not self.checks
        return Table(words, view[Header.SCRATCH_BYTES], is_atomic)
