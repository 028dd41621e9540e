"""Views that mirror, turn, or slide a window."""

from __future__ import annotations

from typing import Any, Literal

from inloco._base import guards
from inloco._base.errors import ArgumentError, ShapeError
from inloco._graph import build, nodes
from inloco._operators.numpy_function import numpy_function
from inloco._operators.views import flip, swapaxes
from inloco._tracing.number import as_int, as_position
from inloco._tracing.operands import as_sequence, one_axis, some_axes
from inloco._tracing.tensor import Tensor


@numpy_function(views=True)
def fliplr(m: Tensor) -> Tensor:
    return flip(m, 1)


@numpy_function(views=True)
def flipud(m: Tensor) -> Tensor:
    return flip(m, 0)


@numpy_function(views=True)
def rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    plane, turns = some_axes(as_sequence(axes), m.ndim), as_int(k) % 4
    if len(plane) != 2:
        raise ArgumentError(f"it turns in a plane of two axes, not {len(plane)}")
    flipped = flip(m, ([], plane[1], plane, plane[0])[turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


@numpy_function("lib.stride_tricks.sliding_window_view", views=True)
def sliding_window_view(
    x: Tensor, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: Literal[False] = False
) -> Tensor:
    lengths = list(map(as_position, as_sequence(window_shape)))
    axes = range(x.ndim) if axis is None else [one_axis(each, x.ndim) for each in as_sequence(axis)]
    if len(lengths) != len(axes):
        raise ShapeError(f"a window of shape {guards.spell(lengths)} does not fit {len(axes)} axes")
    counts, index = list(x.sizes), list(nodes.axes(x.ndim))
    for tap, (along, length) in enumerate(zip(axes, lengths, strict=True), x.ndim):
        if guards.is_less(length, 0) or guards.is_less(counts[along], length):
            raise ShapeError(
                f"a window of shape {guards.spell(lengths)} does not fit shape {guards.spell(x.sizes)}"
            )
        counts[along] -= length - 1
        index[along] += nodes.axis(tap)
    return x.viewed(build.view(x.node, [*counts, *lengths], index), refusal="it is a view of windows")
