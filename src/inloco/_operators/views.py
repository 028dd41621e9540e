"""Operators that show a tensor in another shape. Inside `jit` they are views, and cost nothing."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, product
from inloco._graph import build, nodes
from inloco._operators.definition import operator
from inloco._tracing.counts import require_at_most
from inloco._tracing.number import as_size
from inloco._tracing.operands import as_sequence, as_sizes, one_axis, some_axes, stretch
from inloco._tracing.tensor import Tensor


@operator
def reshape(x: Tensor, shape: Any) -> Tensor:
    """The same elements, in row-major order, in `shape`; one size may be -1."""
    sizes: list[Integer] = [as_size(size) for size in as_sequence(shape)]
    error = ShapeError(f"shape {guards.spell(x.sizes)} cannot become {guards.spell(sizes)}")
    open_axes = [axis for axis, size in enumerate(sizes) if guards.is_less(size, 0)]
    if len(open_axes) > 1 or not all(guards.is_equal(sizes[axis], -1) for axis in open_axes):
        raise error
    for axis in open_axes:
        rest = product(sizes[:axis] + sizes[axis + 1 :])
        if guards.has_counts(rest):
            require_at_most(1, rest, "the size for -1 is open where another is 0")
        elif guards.is_equal(rest, 0):
            raise error
        if guards.resolve(product(x.sizes) % guards.resolve(rest)) != 0:
            guards.equate_namesakes(product(x.sizes), rest)
        sizes[axis] = product(x.sizes) // guards.resolve(rest)
    excess = product(x.sizes) - product(sizes)
    if guards.has_counts(excess) and (open_axes or guards.is_always_at_most(0, excess)):
        require_at_most(excess, 0, "it has more elements than the new shape takes")
        x = x.reshaped([product(x.sizes)])
        x = x.viewed(build.view(x.node, [product(sizes)], nodes.axes(1)))
    if not guards.must_equal(product(sizes), product(x.sizes)):
        raise error
    return x.reshaped(sizes)


@operator
def ravel(x: Tensor) -> Tensor:
    """All elements along one axis."""
    return x.reshaped([product(x.sizes)], needs_packed=True)


@operator
def transpose(x: Tensor, axes: Any = None) -> Tensor:
    """The axes in the given order, by default reversed."""
    order = list(reversed(range(x.ndim))) if axes is None else some_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {tuple(order)} are not an order of all {x.ndim} axes")
    return x.viewed(build.transpose(x.node, order))


@operator
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    order, first, second = list(range(x.ndim)), one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


@operator
def moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    """Some axes moved; the others keep their order."""
    sources, destinations = some_axes(source, x.ndim), some_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"{len(sources)} axes cannot move to {len(destinations)} places")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@operator
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    """Without the given axes of size 1, by default all of them."""
    sizes = x.sizes
    if axis is None:
        dropped = [number for number, size in enumerate(sizes) if guards.is_equal(size, 1)]
    else:
        dropped = some_axes(axis, x.ndim)
        if not all(guards.must_equal(sizes[number], 1) for number in dropped):
            raise ShapeError(f"axes {tuple(dropped)} of shape {guards.spell(sizes)} are not all of size 1")
    return x.viewed(
        build.reshape(x.node, [size for number, size in enumerate(sizes) if number not in dropped])
    )


@operator
def expand_dims(x: Tensor, axis: Any) -> Tensor:
    """With new axes of size 1 at the given places of the result."""
    sizes = list(x.sizes)
    for place in sorted(some_axes(as_sequence(axis), x.ndim + len(as_sequence(axis)))):
        sizes.insert(place, 1)
    return x.viewed(build.reshape(x.node, sizes))


@operator
def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """`x` repeated along new axes and those of size 1."""
    return x.viewed(stretch(x, as_sizes(shape)), refusal="it is a broadcast view")


@operator
def flip(x: Tensor, axis: Any = None) -> Tensor:
    """Reversed along the given axes, by default all."""
    flipped = some_axes(axis, x.ndim)
    if not x.ndim:
        return Tensor(x.node)
    index = [
        size - 1 - nodes.axis(number) if number in flipped else nodes.axis(number)
        for number, size in enumerate(x.sizes)
    ]
    return x.viewed(build.view(x.node, x.sizes, index))


@operator
def tile(x: Tensor, reps: Any) -> Tensor:
    """`x` repeated `reps` times along each axis."""
    counts = as_sizes(reps)
    rank = max(len(counts), x.ndim)
    counts, sizes = (1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.sizes
    shape = build.settle([count * size for count, size in zip(counts, sizes, strict=True)])
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, x.dtype))
    index = [
        position if count == 1 else position % size
        for position, count, size in zip(nodes.axes(rank), counts, sizes, strict=True)
    ]
    return Tensor(build.view(x.node, shape, index[rank - x.ndim :]))


def axis_or_flat(x: Tensor, axis: Any, takes_scalars: bool = False) -> tuple[Tensor, int]:
    """`x` and one of its axes; for None, the flattened `x`. If it `takes_scalars`, rank 0 counts as 1."""
    if axis is None or (takes_scalars and not x.ndim):
        x = ravel(x)
    return x, 0 if axis is None else one_axis(axis, x.ndim)
