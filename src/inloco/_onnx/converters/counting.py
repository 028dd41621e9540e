"""Counting n-grams of integers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from inloco._base.dtypes import FLOAT32, INT64, Array
from inloco._base.errors import ModelError, UnsupportedError
from inloco._graph import build, nodes
from inloco._models.arguments import Converter, chosen
from inloco._operators import reductions, scattering
from inloco._operators.arithmetic import minimum
from inloco._tracing.operands import as_tensor, constant, stretch
from inloco._tracing.tensor import Tensor

# Pairs of a length and a skip, each of which is a sweep over the input.
_SWEEP_LIMIT = 256


def _pools(
    pool: Sequence[int], starts: Sequence[int], columns: Sequence[int]
) -> Iterator[tuple[Array, Array]]:
    """For each length from 1 on: the n-grams, one to a row, and their columns of the output."""
    passed = 0
    for length, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1):
        count, rest = divmod(stop - start, length)
        if not 0 <= start <= stop <= len(pool) or rest or passed + count > len(columns):
            raise ModelError("its ngram_counts and ngram_indexes do not fit its pool")
        grams = np.array(pool[start:stop], INT64).reshape(count, length)
        yield grams, np.array(columns[passed : passed + count], INT64)
        passed += count


def _occurrences(rows: Tensor, grams: Array, stride: int) -> Tensor:
    (count, length), (row, gram, start, item) = grams.shape, nodes.axes(4)
    shape = (rows.sizes[0], count, rows.sizes[1] - (length - 1) * stride, length)
    windows = Tensor(build.view(rows.node, shape, (row, start + item * stride)))
    pool = Tensor(build.view(build.constant(grams), shape, (gram, item)))
    return reductions.sum(reductions.all(windows == pool, 3), 2)


def _vectorise(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    is_capped, is_weighted = chosen("mode", mode, {"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)})
    if x.ndim not in (1, 2):
        raise ModelError(f"it needs 1 or 2 axes, not {x.ndim}")
    if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0 or min(ngram_indexes, default=-1) < 0:
        raise ModelError("its lengths, skip count or ngram_indexes are out of range")
    if min(max_gram_length, len(ngram_counts) + 1) * (max_skip_count + 1) > _SWEEP_LIMIT:
        raise UnsupportedError(f"it has more than {_SWEEP_LIMIT} pairs of an n-gram length and a skip")
    rows, width = as_tensor(x if x.ndim == 2 else x[None], INT64), max(ngram_indexes) + 1
    counts = Tensor(build.full((rows.sizes[0], width), 0, INT64))
    for length, (grams, columns) in enumerate(_pools(pool_int64s, ngram_counts, ngram_indexes), 1):
        if min_gram_length <= length <= max_gram_length and len(grams):
            strides = range(1, 2 if length == 1 else max_skip_count + 2)
            first, *others = (_occurrences(rows, grams, stride) for stride in strides)
            found = sum(others, first)
            counts = scattering.scatter(
                counts, [nodes.axis(0), stretch(constant(columns), found.sizes)], found, "add"
            )
    result = as_tensor(minimum(counts, 1) if is_capped else counts, FLOAT32)
    if is_weighted and weights:
        if not len(weights) == len(ngram_indexes) == width:
            raise ModelError(
                f"it has {len(weights)} weights for {len(ngram_indexes)} n-grams in {width} columns"
            )
        result = result * np.array(weights, FLOAT32)
    return result if x.ndim == 2 else result[0]


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _vectorise}
