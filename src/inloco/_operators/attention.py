"""Attention over (batch, heads, positions, features), and the cache of keys and values."""

from __future__ import annotations

import math

from inloco._base import dtypes
from inloco._base.dtypes import INT64
from inloco._base.symbolic import Integer
from inloco._graph import build, nodes
from inloco._operators.logic import where
from inloco._operators.matmuls import matmul
from inloco._operators.normalisations import softmax
from inloco._operators.sampling import number
from inloco._operators.scattering import scatter
from inloco._operators.views import swapaxes
from inloco._tracing.operands import as_tensor, stretch
from inloco._tracing.tensor import Tensor


def positions(count: Integer, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on, followed by `trailing` axes of size 1."""
    return number(nodes.axis(0), INT64, (count, *[1] * trailing))


def for_each_sequence(values: Tensor) -> Tensor:
    """A vector with an entry for each of the batch, shaped to broadcast."""
    return Tensor(build.reshape(as_tensor(values, INT64).node, (values.sizes[0], 1, 1, 1)))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    *biases: Tensor,
    past_lengths: Tensor | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + biases) @ value`. Runs of heads of `query` may share one of `key`.

    With `past_lengths`, the queries follow that many keys, and each sees the keys up to its own position.
    """
    (batch, heads, length, _), (_, groups, total, _) = query.sizes, key.sizes

    def grouped(x: Tensor) -> Tensor:
        return Tensor(build.reshape(x.node, (batch, groups, heads // groups * length, x.sizes[3])))

    def ungrouped(x: Tensor) -> Tensor:
        return Tensor(build.reshape(x.node, (batch, heads, length, x.sizes[3])))

    scores = sum(biases, ungrouped(matmul(grouped(query), swapaxes(key, 2, 3))) * scale)
    if past_lengths is not None:
        past = for_each_sequence(past_lengths)
        scores = where(positions(total) <= past + positions(length, 1), scores, -math.inf)
        # What a cache holds beyond its end may be NaN, which a weight of 0 would not hide.
        value = where(positions(total, 1) < past + length, value, 0)
    return ungrouped(matmul(grouped(softmax(scores)), value))


def append_to_cache(cache: Tensor, new: Tensor, lengths: Tensor) -> Tensor:
    """`cache` with `new` after the first `lengths` positions. The run fails if that does not fit."""
    past = for_each_sequence(lengths)
    # A negative length must not count from the end.
    places = where(past < 0, dtypes.integer_range(INT64)[0], past + positions(new.sizes[2], 1))
    batch, head, _, feature = nodes.axes(4)
    return scatter(cache, [batch, head, stretch(places, new.sizes), feature], new)
