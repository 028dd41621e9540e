"""The sparse rows.

A row's first argument is a list of SciPy matrices, with one member unless it is a batch. The rest are dense.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ROW_LENGTH = 20


@dataclass(frozen=True)
class SparseCase:
    name: str
    title: str
    # "product" or "attention".
    work: str
    # Makes the arguments, given a factor on the count of entries.
    inputs: Callable[[np.random.Generator, float], tuple[Any, ...]]
    target: float | None
    tolerance: float = 1e-5
    # Whether inloco is also timed on one thread.
    also_alone: bool = False


def _scaled(count: int, size: float) -> int:
    return max(1, round(count * size))


def _dense(generator: np.random.Generator, *shape: int) -> np.ndarray:
    return generator.uniform(-1, 1, shape).astype(np.float32)


def _matrix(generator: np.random.Generator, lengths: np.ndarray, width: int) -> "csr_array":
    """Rows of about these lengths, with uniformly random columns, sorted and in int32."""
    from scipy.sparse import csr_array

    lengths = np.minimum(lengths, width)
    pointers = np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)
    columns = generator.integers(width, size=pointers[-1], dtype=np.int32)
    # Independent draws would lose much of a crowded row to duplicates.
    for row in np.flatnonzero(lengths * 50 > width):
        columns[pointers[row] : pointers[row + 1]] = generator.choice(width, lengths[row], replace=False)
    # Every result is then near 1 in size, so that one tolerance suits short and long rows.
    values = _dense(generator, columns.size) / np.sqrt(lengths.repeat(lengths), dtype=np.float32)
    matrix = csr_array((values, columns, pointers), (lengths.size, width))
    matrix.sum_duplicates()
    return matrix


def _square(generator: np.random.Generator, side: int, mean_length: float = ROW_LENGTH) -> "csr_array":
    return _matrix(generator, generator.poisson(mean_length, side), side)


def vector(generator: np.random.Generator, size: float) -> tuple[Any, ...]:
    side = _scaled(200_000, size)
    return [_square(generator, side)], _dense(generator, side)


def columns(generator: np.random.Generator, size: float) -> tuple[Any, ...]:
    side = _scaled(20_000, size)
    return [_square(generator, side)], _dense(generator, side, 64)


def batch(generator: np.random.Generator, size: float) -> tuple[Any, ...]:
    count = max(2, _scaled(64, size))
    mean_lengths = generator.permutation(np.linspace(0.2, 1.8, count) * ROW_LENGTH)
    return [_square(generator, 512, each) for each in mean_lengths], _dense(generator, count, 512, 32)


def skewed(generator: np.random.Generator, size: float) -> tuple[Any, ...]:
    """The n-th longest row has 1 / n**2 of the entries of the longest, which so has 58% of them all."""
    height, width = _scaled(200_000, size), _scaled(4_000_000, size)
    lengths = np.ceil(0.6 * width / np.arange(1, height + 1) ** 2).astype(np.int32)
    return [_matrix(generator, generator.permutation(lengths), width)], _dense(generator, width)


def attention(generator: np.random.Generator, size: float) -> tuple[Any, ...]:
    """One pattern for all heads, then queries, keys and values."""
    tokens = _scaled(2048, size)
    return [_square(generator, tokens)], *_dense(generator, 3, 8, tokens, 64)


SPARSE_CASES = (
    SparseCase("csr-vector", "times a vector", "product", vector, 1.3),
    SparseCase("csr-columns", "times 64 columns", "product", columns, 2),
    SparseCase("csr-batch", "unequal counts, times 32 columns", "product", batch, 2),
    SparseCase("csr-skewed", "power-law rows, times a vector", "product", skewed, 1.1, 1e-3, also_alone=True),
    SparseCase("csr-attention", "attention, 8 heads of 64", "attention", attention, None),
)
