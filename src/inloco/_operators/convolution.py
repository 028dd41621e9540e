"""Convolution and its transpose, over (batch, channels, *space)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import DType
from inloco._base.errors import ArgumentError, ShapeError, UnsupportedError
from inloco._base.symbolic import Integer, dot, packed_strides
from inloco._graph import build, nodes
from inloco._graph.convolution import Convolution, convolution
from inloco._graph.nodes import Node
from inloco._graph.origin import forbidden_now
from inloco._operators.definition import operator
from inloco._operators.phases import Phases
from inloco._operators.validation import as_count, per_axis
from inloco._operators.windows import explicit_pads, per_channel, space_of, window_axes
from inloco._tracing.number import as_size
from inloco._tracing.operands import as_sequence, as_tensor, float_type, type_of
from inloco._tracing.tensor import Tensor


def window_of(x: Tensor, w: Tensor) -> list[int]:
    if len(space_of(x)) > 3:
        raise UnsupportedError(f"it has {x.ndim - 2} axes of space, and at most 3 are supported")
    if w.ndim != x.ndim:
        raise ShapeError(f"weights of shape {guards.spell(w.sizes)} need the rank of {guards.spell(x.sizes)}")
    return [guards.specialise(size) for size in w.sizes[2:]]


def check_channels(x: Tensor, w: Tensor, group: int, wanted: Integer) -> None:
    if guards.specialise(w.sizes[0]) % group or not guards.must_equal(x.sizes[1], wanted):
        raise ShapeError(
            f"weights of shape {guards.spell(w.sizes)} do not fit an input of shape "
            f"{guards.spell(x.sizes)} with group={group}"
        )


def convolve(
    x: Tensor,
    w: Tensor,
    dtype: DType,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
) -> Tensor:
    """The sums, in `dtype`, of operands that already have types which the primitive takes."""
    window, group = window_of(x, w), as_count("group", group)
    check_channels(x, w, group, guards.specialise(w.sizes[1]) * group)
    geometry = window_axes(space_of(x), window, strides, pads, dilations, auto_pad)
    return Tensor(
        convolution(
            x.node,
            w.node,
            [each.count for each in geometry],
            [each.stride for each in geometry],
            [each.dilation for each in geometry],
            [each.before for each in geometry],
            dtype,
        )
    )


def _floats(x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, DType]:
    """The source widened for summing, the weights as they are stored, and the type of the result."""
    dtype = float_type(type_of([x, w] if bias is None else [x, w, bias]))
    wide = dtypes.widened(dtype)
    return as_tensor(x, wide), w if dtypes.is_float(w.dtype) else as_tensor(w, wide), dtype


def with_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    return sums + per_channel("the bias", as_tensor(bias, sums.dtype), sums.sizes[1], sums.ndim)


@operator
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
) -> Tensor:
    """Correlates (batch, channels, *space) with (outputs, channels / group, *window), in 1 to 3 dimensions.

    `pads` lists the zeros before each axis, then those after each. A bare number serves for every axis.
    """
    x, w, dtype = _floats(x, w, bias)
    sums = convolve(
        x, w, x.dtype, strides=strides, pads=pads, dilations=dilations, group=group, auto_pad=auto_pad
    )
    return as_tensor(with_bias(sums, bias), dtype)


def _phase_weights(w: Tensor, group: int, phases: Sequence[Phases]) -> Node:
    """(channels, outputs of a group, *window) as (group * phases * outputs, channels of a group, *taps)."""
    depth, outputs, rank = w.sizes[0] // group, w.sizes[1], len(phases)
    counts, taps = [each.count for each in phases], [each.taps for each in phases]
    at = nodes.axes(2 * rank + 3)
    window = [
        each.skipped + at[1 + number] + (each.taps - 1 - at[rank + 3 + number]) * each.stride
        for number, each in enumerate(phases)
    ]
    arranged = build.view(
        w.node, (group, *counts, outputs, depth, *taps), (at[0] * depth + at[rank + 2], at[rank + 1], *window)
    )
    return build.reshape(arranged, (group * math.prod(counts) * outputs, depth, *taps))


def _destination(outputs: int, phases: Sequence[Phases]) -> nodes.Index:
    """For each sum, its index in the result of `_interleaved`."""
    batch, channel, *space = nodes.axes(2 + len(phases))
    counts = tuple(each.count for each in phases)
    places = (
        each.position(channel // unit % each.count, place)
        for each, place, unit in zip(phases, space, packed_strides(counts, outputs), strict=True)
    )
    return (batch, channel // (math.prod(counts) * outputs) * outputs + channel % outputs, *places)


def _interleaved(sums: Node, group: int, outputs: int, phases: Sequence[Phases]) -> Node:
    """The phases moved from the channels into space. `outputs` are those of one group."""
    batch, channel, *space = nodes.axes(2 + len(phases))
    shape = (sums.shape[0], group * outputs, *(each.size for each in phases))
    counts = tuple(each.count for each in phases)
    chosen, places, exists = zip(*map(Phases.source, phases, space), strict=True)
    steps = packed_strides(counts, outputs)
    block = math.prod(counts) * outputs
    source = channel if group == 1 else channel // outputs * block + channel % outputs
    inverse = None
    if all(each.is_whole for each in phases):
        own = channel % outputs + (0 if group == 1 else channel // block * outputs)
        inverse = (
            batch,
            own,
            *(
                place * count + channel // unit % count
                for place, count, unit in zip(space, counts, steps, strict=True)
            ),
        )
    result = build.view(sums, shape, (batch, source + dot(chosen, steps), *places), inverse)
    return build.choose(math.prod(exists), result, build.full(shape, 0, sums.dtype))


@operator
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Any = None,
    output_shape: Any = None,
) -> Tensor:
    """The transpose of `conv`, with weights (channels, outputs / group, *window). `pads` crop the result.

    `output_padding` extends the end of each axis; `output_shape` gives the sizes of space in place of `pads`.
    """
    x, w, dtype = _floats(x, w, bias)
    window, group, rank = window_of(x, w), as_count("group", group), x.ndim - 2
    check_channels(x, w, group, w.sizes[0])
    wanted = [None] * rank if output_shape is None else list(map(as_size, as_sequence(output_shape)))
    if len(wanted) != rank:
        raise ArgumentError(f"output_shape must have {rank} entries, not {len(wanted)}")
    parts = []
    for size, length, stride, dilation, extra, (before, after), target in zip(
        space_of(x),
        per_axis("the kernel's shape", window, rank),
        per_axis("strides", strides, rank),
        per_axis("dilations", dilations, rank),
        per_axis("output_padding", output_padding, rank, 0),
        explicit_pads(pads, auto_pad, rank),
        wanted,
        strict=True,
    ):
        whole = (size - 1) * stride + (length - 1) * dilation + 1 + extra
        start: Integer = before
        if target is None and not auto_pad.startswith("SAME"):
            target = whole - before - after
        else:
            target = size * stride if target is None else target
            surplus = whole - target
            # A result that is larger than the taps reach grows at its end.
            start = (surplus + (auto_pad != "SAME_UPPER")) // 2 if guards.is_less(0, surplus) else 0
        if guards.is_less(target, int(size != 0)):
            raise ShapeError(f"an axis of the result would have size {guards.example(target)}")
        parts.append(Phases.of(length, stride, dilation, start, target))
    first, *others = transposed_terms(x, w, group, parts)
    if bias is None and not others and forbidden_now():
        # A checked run tests an operator's last sum, which must be one in the result's own shape.
        first = first + -0.0
    return as_tensor(with_bias(sum(others, first), bias), dtype)


def transposed_terms(x: Tensor, w: Tensor, group: int, axes: Sequence[Phases]) -> list[Tensor]:
    """They add up to the transposed convolution."""
    parts = itertools.product(*(each.in_even_parts() for each in axes))
    return [_transposed_sums(x, w, group, phases) for phases in parts]


def _transposed_sums(x: Tensor, w: Tensor, group: int, phases: Sequence[Phases]) -> Tensor:
    outputs = guards.specialise(w.sizes[1])
    shape = build.settle((x.sizes[0], group * outputs, *(each.size for each in phases)))
    if build.is_empty(shape) or build.is_empty(x.sizes):
        return Tensor(build.full(shape, 0, x.dtype))
    sums = convolution(
        x.node,
        _phase_weights(w, group, phases),
        [each.span for each in phases],
        [1] * len(phases),
        [each.dilation for each in phases],
        [(each.taps - 1) * each.dilation - each.first for each in phases],
        x.dtype,
        skips_pads=True,
    )
    if isinstance(sums, Convolution):
        sums = replace(sums, destination=_destination(outputs, phases), final_sizes=shape[1:])
    return Tensor(_interleaved(sums, group, outputs, phases))
