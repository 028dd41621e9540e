"""Windows laid out as columns, and the way back to the space that they came from."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, Shape, clamp, product, step
from inloco._graph import build, nodes
from inloco._operators.indexing import from_start
from inloco._operators.phases import Phases
from inloco._operators.placing import placed
from inloco._operators.reductions import reduce
from inloco._operators.validation import has_shape
from inloco._operators.windows import WindowAxis, windows
from inloco._tracing.tensor import Tensor


def image_to_columns(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """(batch, channels, *space) as (batch, channels * taps, windows), with zeros for padding."""
    seen = windows(x, geometry, 0)
    moved = build.transpose(seen.node, [0, 1, *range(x.ndim, seen.ndim), *range(2, x.ndim)])
    taps, count = product(seen.sizes[x.ndim :]), product(seen.sizes[2 : x.ndim])
    return Tensor(build.reshape(moved, (x.sizes[0], x.sizes[1] * taps, count)))


def columns_to_image(x: Tensor, geometry: Sequence[WindowAxis]) -> Tensor:
    """(batch, channels * taps, windows) as (batch, channels, *space), adding where windows overlap."""
    lengths, counts = tuple(each.length for each in geometry), tuple(each.count for each in geometry)
    taps, rank = product(lengths), len(geometry)
    if (
        x.ndim != 3
        or guards.specialise(x.sizes[1]) % taps != 0
        or not guards.must_equal(x.sizes[2], product(counts))
    ):
        raise ShapeError(
            f"shape {guards.spell(x.sizes)} is not "
            f"(batch, channels * {taps}, {guards.example(product(counts))})"
        )
    shape = build.settle((x.sizes[0], x.sizes[1] // taps, *(each.size for each in geometry)))
    if build.is_empty(shape) or build.is_empty(x.sizes):
        return Tensor(build.full(shape, 0, x.dtype))
    # Each element of the result gathers from the few windows that cover it, so no two writes meet.
    chosen_taps, chosen_windows, terms = [], [], list(shape)
    exists: Integer = 1
    for number, each in enumerate(geometry):
        phases = Phases.of(each.length, each.stride, each.dilation, each.before, each.size)
        phase, place, is_covered = phases.source(nodes.axis(2 + number))
        turn = nodes.axis(2 + rank + number)
        tap, window = phase + turn * phases.stride, place + phases.first - turn * phases.dilation
        exists = (
            exists * is_covered * step(each.length - 1 - tap) * step(window) * step(each.count - 1 - window)
        )
        chosen_taps.append(clamp(tap, each.length))
        chosen_windows.append(clamp(window, each.count))
        terms.append(phases.taps)
    split = build.reshape(x.node, (*shape[:2], *lengths, *counts))
    seen = build.view(split, terms, (*nodes.axes(2), *chosen_taps, *chosen_windows))
    values = Tensor(build.choose(exists, seen, build.full(terms, 0, x.dtype)))
    return reduce("add", values, list(range(len(shape), len(terms))), keepdims=False)


def max_unpool(x: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """Zeros of `shape`, but for the elements of `x` at their flat `indices`."""
    if not has_shape(x, indices.sizes):
        raise ShapeError(f"indices of shape {guards.spell(indices.sizes)} need shape {guards.spell(x.sizes)}")
    return Tensor(build.reshape(placed(x, from_start(indices), product(shape)).node, shape))
