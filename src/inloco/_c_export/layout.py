"""The words of the structures that the object's functions, its prologues and its header share."""

from dataclasses import dataclass

from inloco._base.threads import THREAD_LIMIT
from inloco._graph.build import RANK_LIMIT

WORD_BYTES = 8
MESSAGE_BYTES = 1024
# The name of the source, which the object keeps among its symbols.
OBJECT_MARK = "inloco export"
# The host of the pool needs its lines on this boundary.
_LINE_WORDS = 16


# These three mirror `model.h`.
class Status:
    OK, BAD_ARGUMENT, BAD_SHAPE, BAD_WEIGHTS, BAD_PROCESSOR, NO_MEMORY, NOT_FINITE, BAD_DATA = range(8)


class Tensor:
    DATA, BYTES, RANK, SHAPE = range(4)
    WORDS = SHAPE + RANK_LIMIT


class Declaration:
    NAME, TYPE, ITEM_BYTES, STRIDED_BYTES, IS_WRITTEN, IS_STEERING, RANK, SIZES = range(8)
    WORDS = SIZES + 3 * RANK_LIMIT


class Variant:
    # The table's `MODEL_WORD` takes the model's address. `CHECKS` is null if it cannot fail.
    INSTRUCTIONS, TABLE, TABLE_WORDS, MODEL_WORD, HIDDEN, ARRAYS, CHECKS, WORDS = range(8)


class Model:
    """It starts with the pool's host. `VARIANT` is the one whose table is ready, or null."""

    _FIRST = (4 + THREAD_LIMIT) * _LINE_WORDS
    KERNELS, WEIGHTS, THREADS, VARIANT, BUSY, KNOWN = range(_FIRST, _FIRST + 6)


def in_whole_lines(words: int) -> int:
    return words + -words % _LINE_WORDS


@dataclass(frozen=True)
class Layout:
    """Where the parts of a model start that follow its known tensors. Each has room for any variant's."""

    tensors: int
    most_hidden: int
    most_counts: int
    state_bytes: int

    def array_count(self, hidden: int) -> int:
        """With the arena, the counts and the list of outputs."""
        return self.tensors + hidden + 3

    @property
    def arrays(self) -> int:
        return Model.KNOWN + self.tensors * Tensor.WORDS

    @property
    def counts(self) -> int:
        return self.arrays + self.array_count(self.most_hidden)

    @property
    def draws(self) -> int:
        """A word for each hidden number, which is used if that is the number of a random draw."""
        return self.counts + self.most_counts

    @property
    def state(self) -> int:
        return in_whole_lines(self.draws + self.most_hidden)

    @property
    def saved_state(self) -> int:
        return self.state + self.state_bytes // WORD_BYTES

    @property
    def table(self) -> int:
        return self.saved_state + self.state_bytes // WORD_BYTES
