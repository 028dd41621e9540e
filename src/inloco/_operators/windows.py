"""Windows that slide over (batch, channels, *space): the geometry that convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from inloco._base import guards
from inloco._base.errors import ArgumentError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, Shape, ceiling_divide, clamp, lies_inside, product, step
from inloco._graph import build, nodes
from inloco._graph.nodes import Node
from inloco._operators.validation import as_flag, check_choice, check_shape, per_axis
from inloco._tracing.tensor import Tensor

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
# A larger window must be mostly input, or a tiny model could spend hours on padding.
_TAP_LIMIT = 1 << 16


@dataclass(frozen=True)
class WindowAxis:
    """Along one axis of `size`, `count` windows of `length` taps each."""

    size: Integer
    count: Integer
    length: int
    stride: int
    dilation: int
    before: Integer
    after: Integer

    @property
    def extent(self) -> int:
        return (self.length - 1) * self.dilation + 1

    @property
    def overhang(self) -> Integer:
        """How far the last window reaches past the end of the axis."""
        return self.position(self.count - 1, self.length - 1) + 1 - self.size

    def position(self, window: Integer, tap: Integer) -> Integer:
        return window * self.stride + tap * self.dilation - self.before


def space_of(x: Tensor) -> Shape:
    if x.ndim < 3:
        raise ShapeError(f"it takes a shape (batch, channels, *space), not {guards.spell(x.sizes)}")
    return x.sizes[2:]


def per_channel(name: str, values: Tensor, channels: Integer, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of a tensor of `rank`."""
    check_shape(name, values, [channels])
    return Tensor(build.reshape(values.node, (channels, *[1] * (rank - 2))))


def explicit_pads(pads: Any, auto_pad: str, rank: int) -> list[tuple[int, int]]:
    check_choice("auto_pad", auto_pad, _AUTO_PADS)
    amounts = per_axis("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(amounts):
        raise ArgumentError(f"pads {tuple(amounts)} cannot be combined with auto_pad {auto_pad}")
    return list(zip(amounts[:rank], amounts[rank:], strict=True))


def window_axes(
    space: Shape,
    window: Any,
    strides: Any,
    pads: Any,
    dilations: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> list[WindowAxis]:
    """ONNX's attributes, checked and worked out for each axis."""
    rank, rounds_up = len(space), as_flag("ceil_mode", ceil_mode) and auto_pad == "NOTSET"
    lengths = per_axis("the kernel's shape", window, rank)
    found = []
    before: Integer
    after: Integer
    for size, length, stride, dilation, (before, after) in zip(
        space,
        lengths,
        per_axis("strides", strides, rank),
        per_axis("dilations", dilations, rank),
        explicit_pads(pads, auto_pad, rank),
        strict=True,
    ):
        extent = (length - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = ceiling_divide(size, stride)
            missing = (count - 1) * stride + extent - size
            missing = missing if extent >= stride else missing * step(missing)
            before = (missing + (auto_pad == "SAME_LOWER")) // 2
            after = missing - before
        else:
            slack = after - extent + (stride - 1) * rounds_up
            # Rounding up adds no window that starts beyond the input.
            slack = -1 if rounds_up and guards.is_at_most(0, slack) else slack
            if guards.is_less(size + before + slack, 0) and size != 0:
                raise ShapeError(
                    f"a window that spans {extent} does not fit an axis of {guards.spell(space)} "
                    f"with pads {guards.spell((before, after))}"
                )
            count = (size + before + slack) // stride + 1
        found.append(WindowAxis(size, count, length, stride, dilation, before, after))
    return found


def window_positions(geometry: Sequence[WindowAxis]) -> list[Integer]:
    """Where each element of (batch, channels, *windows, *taps) lies along each axis of the space."""
    rank = len(geometry)
    return [
        each.position(nodes.axis(2 + number), nodes.axis(2 + rank + number))
        for number, each in enumerate(geometry)
    ]


def windows(x: Tensor, geometry: Sequence[WindowAxis], border: float | None) -> Tensor:
    """`x` seen as (batch, channels, *windows, *taps), with `border` outside it; None repeats the edge."""
    shape = build.settle(
        (*x.sizes[:2], *(each.count for each in geometry), *(each.length for each in geometry))
    )
    if build.is_empty(x.sizes):
        return Tensor(build.full(shape, border or 0, x.dtype))
    taps = math.prod(each.length for each in geometry)
    if taps > _TAP_LIMIT and guards.is_less(product(space_of(x)), taps // 64):
        raise UnsupportedError(
            f"a window of {taps} elements is far larger than shape {guards.spell(x.sizes)}"
        )
    index = list(nodes.axes(2))
    inside: Integer = 1
    for position, each in zip(window_positions(geometry), geometry, strict=True):
        is_within = each.before == 0 and _is_never_positive(each.overhang)
        index.append(position if is_within else clamp(position, each.size))
        if not is_within:
            inside = inside * lies_inside(position, each.size)
    seen: Node = build.view(x.node, shape, index)
    return Tensor(seen if border is None else build.choose(inside, seen, build.full(shape, border, x.dtype)))


def _is_never_positive(value: Integer) -> bool:
    # A proof and no guard, so that odd and even sizes share their kernels.
    return step(-guards.resolve(value)) == 1
