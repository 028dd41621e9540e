"""Reading an image at positions that are data, between its pixels too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import NamedTuple

from inloco._base import dtypes, guards
from inloco._base.dtypes import DType
from inloco._base.errors import DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build, nodes
from inloco._operators.arithmetic import absolute, add, clip, floor, minimum, remainder, rint
from inloco._operators.convolution import conv
from inloco._operators.definition import operator
from inloco._operators.formulas import formula
from inloco._operators.logic import logical_and, where
from inloco._operators.resizing import cubic_weight, index_of, interpolated_type, rounded_to
from inloco._operators.validation import as_count, as_flag, check_choice, check_shape, has_shape
from inloco._operators.windows import WindowAxis, space_of
from inloco._tracing.operands import as_tensor, stretch, widened
from inloco._tracing.tensor import Tensor

# Each neighbour is a term of the kernel's code.
_NEIGHBOUR_LIMIT = 256


class Tap(NamedTuple):
    """A neighbour along one axis. `position` is always in range; where `is_inside` is false it reads 0."""

    position: Tensor
    weight: Tensor | None
    is_inside: Tensor | None = None


def interpolate(
    x: Tensor,
    leading: Sequence[Integer | Tensor],
    taps: Sequence[Sequence[Tap]],
    shape: Shape,
    combine: Callable[[Tensor, Tensor], Tensor] = add,
) -> Tensor:
    """Combines the weighted neighbours along the last axes of `x`. `leading` indexes the other axes."""
    if math.prod(map(len, taps)) > _NEIGHBOUR_LIMIT:
        raise UnsupportedError(
            f"in {len(taps)} dimensions a point has more than {_NEIGHBOUR_LIMIT} neighbours"
        )

    def over(chosen: list[Tap]) -> Tensor:
        if len(chosen) < len(taps):
            terms = ((over([*chosen, tap]), tap.weight) for tap in taps[len(chosen)])
            return fold(combine, (value if weight is None else value * weight for value, weight in terms))
        entries = (*leading, *(tap.position for tap in chosen))
        index = [stretch(each, shape) if isinstance(each, Tensor) else each for each in entries]
        value = Tensor(build.gather(x.node, index, shape))
        masks = [tap.is_inside for tap in chosen if tap.is_inside is not None]
        return where(fold(logical_and, masks), value, as_tensor(0, x.dtype)) if masks else value

    return over([])


def _mirrored(place: Tensor, size: Integer, align_corners: bool) -> Tensor:
    """Whole positions folded into the axis, about its outer pixels' centres or else about its edges."""
    if align_corners and guards.is_equal(size, 1):
        return place
    period = formula(2 * (size - align_corners), (), place.dtype)
    phase = remainder(place, period)
    return minimum(phase, period - (not align_corners) - phase)


def _taps(
    place: Tensor, size: Integer, mode: str, padding: str, align_corners: bool, dtype: DType
) -> list[Tap]:
    last = formula(size - 1, (), place.dtype)
    if padding != "reflection":
        # From here on every neighbour is outside, and an infinite place would spoil the weights.
        place = clip(place, -3, last + 3)
    neighbours: list[tuple[Tensor, Tensor | None]]
    if mode == "nearest":
        neighbours = [(rint(place), None)]
    else:
        base = floor(place)
        part = as_tensor(place - base, dtype)
        neighbours = [(base, 1 - part), (base + 1, part)]
        if mode == "cubic":
            neighbours = [(base + step, cubic_weight(absolute(part - step), -0.75)) for step in (-1, 0, 1, 2)]
    return [
        Tap(
            index_of(_mirrored(at, size, align_corners) if padding == "reflection" else at, size),
            weight,
            (at >= 0) & (at <= last) if padding == "zeros" else None,
        )
        for at, weight in neighbours
    ]


@operator
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """(batch, channels, *space) at the points of (batch, *places, coordinates), in `mode` as for `resize`.

    Coordinates run from -1 to 1, and name the last axis first. Beyond them lie "zeros", the "border", or
    a "reflection".
    """
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    space, align_corners = space_of(x), as_flag("align_corners", align_corners)
    if not dtypes.is_float(grid.dtype):
        raise DTypeError(f"the grid must hold floats, not {grid.dtype}")
    if grid.ndim != x.ndim or not all(
        map(guards.must_equal, grid.sizes[:: x.ndim - 1], (x.sizes[0], len(space)))
    ):
        raise ShapeError(
            f"a grid of shape {guards.spell(grid.sizes)} does not fit shape {guards.spell(x.sizes)}"
        )
    shape = build.settle((*x.sizes[:2], *grid.sizes[1:-1]))
    if build.is_empty(shape):
        return Tensor(build.full(shape, 0, x.dtype))
    if build.is_empty(space):
        raise ShapeError(f"shape {guards.spell(x.sizes)} has no pixel to sample")
    source = x if mode == "nearest" else as_tensor(x, interpolated_type(x.dtype))
    points, taps = widened(grid)[:, None], []
    for axis, size in enumerate(space):
        shifted = points[..., len(space) - 1 - axis] + 1
        length = formula(size - align_corners, (), points.dtype)
        place = shifted / 2 * length if align_corners else (shifted * length - 1) / 2
        taps.append(_taps(place, size, mode, padding_mode, align_corners, source.dtype))
    return rounded_to(interpolate(source, nodes.axes(2), taps, shape), x.dtype)


def affine_grid(theta: Tensor, shape: Shape, align_corners: bool) -> Tensor:
    """The grid that samples an image of `shape` through the matrices `theta`."""
    rank = len(shape) - 2
    if rank not in (2, 3) or not has_shape(theta, (shape[0], rank, rank + 1)):
        raise ShapeError(
            f"theta of shape {guards.spell(theta.sizes)} is no 2-D or 3-D transform "
            f"for size {guards.spell(shape)}"
        )
    matrices = widened(theta)[:, *[None] * rank]
    result = matrices[..., rank]
    for column, size in enumerate(reversed(shape[2:])):
        # From -1 to 1 at the outer pixels' centres, or else at their edges; a lone centre lies at -1.
        is_lone = align_corners and guards.is_equal(size, 1)
        doubled = formula(2 * nodes.axis(0) + 1 - size - is_lone, (size, *[1] * (column + 1)), result.dtype)
        divisor = formula(size - align_corners + is_lone, (), result.dtype)
        result = result + matrices[..., column] * (doubled / divisor)
    return as_tensor(result, theta.dtype)


def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    geometry: Sequence[WindowAxis],
    group: int,
    offset_group: int,
) -> Tensor:
    """A convolution whose taps move by `offset` and are scaled by `mask`, anew at each position."""
    (batch, channels), rank = x.sizes[:2], len(geometry)
    window, places = [each.length for each in geometry], [each.count for each in geometry]
    groups, count = as_count("offset_group", offset_group), math.prod(window)
    if guards.specialise(channels) % groups:
        raise ShapeError(f"{guards.example(channels)} channels do not divide into {groups} offset groups")
    wide = dtypes.widened(x.dtype)

    def by_tap(name: str, given: Tensor, parts: int) -> Tensor:
        check_shape(name, given, (batch, groups * count * parts, *places))
        return Tensor(build.reshape(as_tensor(given, wide).node, (batch, groups, 1, count, parts, *places)))

    offsets, taps = by_tap("offset", offset, rank), []
    for axis, each in enumerate(geometry):
        tap = nodes.axis(0) // math.prod(window[axis + 1 :]) % each.length
        regular = formula(each.position(nodes.axis(1 + axis), tap), (count, *places), wide)
        taps.append(_taps(regular + offsets[:, :, :, :, axis], each.size, "linear", "zeros", True, wide))
    grouped = (batch, groups, guards.specialise(channels) // groups)
    source = Tensor(build.reshape(as_tensor(x, wide).node, (*grouped, *x.sizes[2:])))
    columns = interpolate(source, nodes.axes(3), taps, build.settle((*grouped, count, *places)))
    if mask is not None:
        columns = columns * by_tap("mask", mask, 1)[:, :, :, :, 0]
    stacked = Tensor(build.reshape(columns.node, (batch, channels * count, *places)))
    weights = Tensor(build.reshape(w.node, (w.sizes[0], w.sizes[1] * count, *[1] * rank)))
    return as_tensor(conv(stacked, weights, bias, group=group), x.dtype)
