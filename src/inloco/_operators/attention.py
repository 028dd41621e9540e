"""Attention, for the front ends. Tensors have the axes (batch, heads, positions, features)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from inloco._base import dtypes, guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer
from inloco._graph import build, nodes
from inloco._graph.attention import HEAD_LIMIT, Attention, Role
from inloco._graph.nodes import Node
from inloco._operators.arithmetic import maximum, minimum, sqrt
from inloco._operators.formulas import formula, iota
from inloco._operators.functions import exp, tanh
from inloco._operators.indexing import range_along
from inloco._operators.joining import concatenate, stack
from inloco._operators.logic import where
from inloco._operators.matmuls import matmul
from inloco._operators.reductions import reduce
from inloco._operators.validation import check_shape
from inloco._operators.views import swapaxes
from inloco._tracing.operands import as_tensor, stretch, widened
from inloco._tracing.sharing import once_per_trace
from inloco._tracing.tensor import Tensor


@dataclass(frozen=True)
class Weighting:
    """How the products of queries and keys become weights. Each tensor broadcasts to their shape."""

    # By default, 1 over the root of the head size.
    scale: float | None = None
    # If positive, scaled products are brought within it by a tanh.
    softcap: float = 0
    bias: Tensor | None = None
    # For each query, as int64: the first key that it sees, and the one after its last.
    starts: Tensor | None = None
    stops: Tensor | None = None
    # For each query: the score of one more key, whose value is 0.
    sinks: Tensor | None = None
    # Whether a query whose keys are all masked gives 0, and not NaN.
    zeroes_masked_rows: bool = False

    def scaled(self, products: Tensor, query: Tensor) -> Tensor:
        if self.scale is None:
            return products * (1 / sqrt(formula(query.sizes[3], dtype=products.dtype)))
        return products * self.scale if self.scale != 1 else products

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """In at least float32, and also for the keys that a query does not see."""
        scores = self.scaled(matmul(widened(query), swapaxes(for_each_head(key, query), 2, 3)), query)
        if self.softcap > 0:
            scores = tanh(scores / self.softcap) * self.softcap
        if self.bias is not None:
            scores = scores + Tensor(stretch(as_tensor(self.bias, scores.dtype), scores.sizes))
        return scores

    def hiding(self, scores: Tensor, filler: float = -math.inf) -> Tensor:
        """With `filler` for the keys that a query does not see."""
        keys = iota(scores.sizes[3:])
        if self.starts is not None:
            scores = where(keys >= self.starts, scores, filler)
        return scores if self.stops is None else where(keys < self.stops, scores, filler)

    def weights(self, query: Tensor, key: Tensor) -> Tensor:
        scores = self.hiding(self.scores(query, self.without_unused(key)))
        sinks = as_tensor(-math.inf if self.sinks is None else self.sinks, scores.dtype)
        peak = maximum(reduce("maximum", scores, 3), sinks)
        shift = where(peak == -math.inf, 0, peak)
        powers = exp(scores - shift)
        total = reduce("add", powers, 3) + exp(sinks - shift)
        result: Tensor = powers / (where(total == 0, 1, total) if self.zeroes_masked_rows else total)
        return result

    def without_unused(self, cache: Tensor) -> Tensor:
        """The last row in use stands in for those after it, which may hold NaN."""
        if self.stops is None or build.is_empty((*cache.sizes, *self.stops.sizes)):
            return cache
        used = reduce("maximum", self.stops, range(max(self.stops.ndim - 3, 0), self.stops.ndim))
        rows = minimum(iota((cache.sizes[2], 1)), maximum(used - 1, 0))
        batch, head, _, feature = nodes.axes(4)
        return Tensor(
            build.gather(cache.node, [batch, head, stretch(rows, cache.sizes), feature], cache.sizes)
        )


def attention(query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
    """The weighted sums of the values, in at least float32. Runs of query heads may share a head of keys."""
    (batch, heads, length, depth), (_, groups, total, _) = query.sizes, key.sizes
    check_shape("the keys", key, (batch, groups, total, depth))
    check_shape("the values", value, (batch, groups, total, value.sizes[3]))
    shape = (batch, heads, length, value.sizes[3])
    fits = all(guards.is_at_most(each.sizes[3], HEAD_LIMIT) for each in (key, value))
    if not fits or build.is_empty((*shape, total, depth)):
        weights = weighting.weights(query, key)
        return as_tensor(
            matmul(weights, for_each_head(weighting.without_unused(value), query)), weights.dtype
        )
    given: dict[Role, Tensor] = {}
    if weighting.starts is not None or weighting.stops is not None:
        given["starts"], given["stops"] = _within(weighting.starts, weighting.stops, total)
    scores = weighting.scores(query, key)
    if weighting.sinks is not None:
        given["sinks"] = as_tensor(weighting.sinks, scores.dtype)
    others = (stretch(each, (*shape[:3], 1)) for each in given.values())
    operands = (scores.node, for_each_head(value, query).node, *others)
    zeroes = weighting.zeroes_masked_rows
    return Tensor(Attention(scores.dtype, shape, operands, tuple(given), "masked" if zeroes else "none"))


@once_per_trace
def _within(starts: Tensor | None, stops: Tensor | None, total: Integer) -> list[Tensor]:
    """Whatever data says, the kernel reads no key that is not there."""
    keys = formula(total)
    return [
        default if given is None else minimum(maximum(given, 0), keys)
        for given, default in ((starts, formula(0)), (stops, keys))
    ]


def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """A view of the keys or values that each head of `query` has."""
    heads, groups = query.sizes[1], x.sizes[1]
    if guards.is_equal(heads, groups):
        return x
    if groups == 0 or not guards.must_equal(heads % groups, 0):
        counts = " and ".join(str(guards.example(each)) for each in (heads, groups))
        raise ShapeError(f"the heads of the queries must be a multiple of those of the keys, not {counts}")
    batch, head, *inner = nodes.axes(4)
    shape = (x.sizes[0], heads, *x.sizes[2:])
    return Tensor(build.view(x.node, shape, (batch, head // guards.resolve(heads // groups), *inner)))


def split_heads(name: str, x: Tensor, heads: Integer) -> Tensor:
    """From the axes (batch, positions, heads * features)."""
    if x.ndim != 3 or not guards.must_equal(x.sizes[2] % heads, 0):
        raise ShapeError(
            f"{name} must have 3 axes, the last a multiple of its {guards.example(heads)} heads, "
            f"not shape {guards.spell(x.sizes)}"
        )
    return swapaxes(Tensor(build.reshape(x.node, (*x.sizes[:2], heads, x.sizes[2] // heads))), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, features = x.sizes
    return Tensor(build.reshape(swapaxes(x, 1, 2).node, (batch, length, heads * features)))


def for_each_sequence(values: Tensor) -> Tensor:
    """An integer for each of the batch, as int64, and shaped to broadcast."""
    return Tensor(build.reshape(as_tensor(values, dtypes.INT64).node, (values.sizes[0], 1, 1, 1)))


@once_per_trace
def _rows_at(table: Tensor, positions: Tensor) -> Tensor:
    shape = (*positions.sizes[:3], table.sizes[1])
    return widened(Tensor(build.gather(table.node, [stretch(positions, shape), nodes.axis(3)], shape)))


def rotated(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: bool) -> Tensor:
    """Rotary embedding, in at least float32. Each of `positions`, of shape (batch, 1, positions, 1), picks a
    row of the tables. These turn as many pairs of features as they have columns, and the rest stay."""
    pairs, features, x = cosines.sizes[1], x.sizes[3], widened(x)
    cosine, sine = (_rows_at(each, positions) for each in (cosines, sines))
    if is_interleaved:
        first, second = (range_along(x, 3, each, 2 * pairs + each, 2) for each in (0, 1))
    else:
        first, second = (range_along(x, 3, each, each + pairs) for each in (0, pairs))
    parts = [first * cosine - second * sine, second * cosine + first * sine]
    if is_interleaved:
        parts = [Tensor(build.reshape(stack(parts, 4).node, (*x.sizes[:3], 2 * pairs)))]
    result: Tensor = concatenate([*parts, range_along(x, 3, 2 * pairs, features)], 3)
    return result


def past_length(**pasts: tuple[Tensor, Tensor]) -> Integer:
    """The rows that each named past must have, as it must fit the new rows that it is paired with."""
    first, _ = next(iter(pasts.values()))
    length = guards.as_first_namesake(first.sizes[-2]) if first.ndim > 1 else 0
    for name, (past, new) in pasts.items():
        check_shape(name, past, (*new.sizes[:-2], length, new.sizes[-1]))
    return length


def carried_over(cache: Tensor, used: Tensor | None = None) -> Node:
    """The copy of a cache that an update needs, with zeros after the rows that are `used`.

    It is skipped if the caller gives one array for both.
    """
    copy = build.apply("copy", cache.node)
    if used is not None:
        # `build` would ask whether the cache is empty, and a past may be so within one trace.
        shape, zero = cache.sizes, build.full((), 0, cache.dtype)
        rows = nodes.Formula(dtypes.INT64, shape, (), nodes.axis(2))
        ends = nodes.View(dtypes.INT64, shape, (used.node,), (0 if shape[0] == 1 else nodes.axis(0), 0, 0, 0))
        zeros = nodes.View(cache.dtype, shape, (zero,), ())
        copy = build.apply("where", build.apply("less", rows, ends), cache.node, zeros)
    if isinstance(cache.node, nodes.Input) and isinstance(copy, nodes.Map):
        return nodes.Carried(copy.dtype, copy.shape, copy.operands, copy.operation)
    return copy


def written_at(
    cache: Tensor, new: Tensor, positions: Tensor, length: Integer = 0, used: Tensor | None = None
) -> Tensor:
    """`cache`, carried over, with the rows of `new` at `positions`. Zeros lengthen it to `length`."""
    (batch, heads, held, features), base = cache.sizes, carried_over(cache, used)
    sequence, head, row, feature, looked_up = nodes.axes(5)
    if guards.is_less(held, length):
        zeros = build.full((batch, heads, length - held, features), 0, cache.dtype)
        blank = nodes.Blank(cache.dtype, (batch, heads, length, features), ())
        base = build.update(blank, base, (sequence, head, row, feature))
        base = build.update(base, zeros, (sequence, head, row + held, feature))
    rows, index = as_tensor(new, cache.dtype).node, (sequence, head, looked_up, feature)
    return Tensor(build.update(base, rows, index, [stretch(positions, new.sizes)], base.shape[2:3]))
