"""Operators that rearrange, cut or join elements. They work on a quantised tensor's stored integers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from inloco._base import guards
from inloco._base.errors import ModelError, ShapeError
from inloco._base.symbolic import Integer, product, total
from inloco._dispatch.descriptions import Quantization
from inloco._models.arguments import Converter, checked_axes, checked_axis, chosen, scalar, size_numbers
from inloco._operators import joining, padding, views
from inloco._operators.indexing import range_along
from inloco._operators.pixel_shuffle import depth_to_space, space_to_depth
from inloco._operators.strided import strided_slice
from inloco._tflite.converters.elementwise import check_one_type
from inloco._tflite.converters.layers import check_rank
from inloco._tflite.converters.quantised import real_values, stored_values
from inloco._tflite.converters.settings import fixed_integers, integers, one_integer
from inloco._tracing.tensor import Tensor


def _shaped(x: Tensor, shape: Sequence[Integer]) -> Tensor:
    return views.reshape(x, size_numbers(shape))


def _reshape(x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int] = ()) -> Tensor:
    if shape is not None and shape.ndim == 1:
        return _shaped(x, integers(shape))
    # Old converters wrote a scalar's shape so.
    return _shaped(x, () if list(new_shape) == [0] else new_shape)


def _squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return views.squeeze(x, sorted({checked_axis(axis, x.ndim) for axis in squeeze_dims}) or None)


def _concatenate(
    *operands: Tensor,
    axis: int = 0,
    fused_activation_function: int = 0,
    quantizations: Sequence[Quantization | None],
    quantization: Quantization | None,
) -> Tensor:
    if fused_activation_function:
        raise ModelError("it cannot have a fused activation")
    check_one_type(*operands)
    parts = [
        x
        if own is None or quantization is None or own == quantization
        else stored_values(real_values(x, own), quantization, x.dtype)
        for x, own in zip(operands, quantizations, strict=True)
    ]
    result: Tensor = joining.concatenate(parts, checked_axis(axis, parts[0].ndim))
    return result


def _pack(*operands: Tensor, axis: int = 0) -> Tensor:
    check_one_type(*operands)
    result: Tensor = joining.stack(operands, checked_axis(axis, operands[0].ndim + 1))
    return result


def _unpack(x: Tensor, *, axis: int = 0, output_count: int) -> list[Tensor]:
    axis = checked_axis(axis, x.ndim)
    return [views.squeeze(each, axis) for each in joining.split_into(x, axis, [1] * output_count)]


def _split(axis: Tensor, x: Tensor, *, output_count: int) -> list[Tensor]:
    along = checked_axis(one_integer(axis), x.ndim)
    return joining.split_into(x, along, [x.sizes[along] // output_count] * output_count)


def _split_unevenly(x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    along, parts = checked_axis(one_integer(axis), x.ndim), integers(sizes)
    if -1 in parts:
        parts[parts.index(-1)] = x.sizes[along] - total(parts) - 1
    return joining.split_into(x, along, parts)


def _slice(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, lengths = integers(begin), integers(size)
    if not len(starts) == len(lengths) == x.ndim:
        raise ModelError(f"it needs a begin and a size for each of {x.ndim} axes")
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        stop = x.sizes[axis] if guards.is_equal(length, -1) else start + length
        if any(guards.is_less(b, a) for a, b in pairwise([0, start, stop, x.sizes[axis]])):
            raise ShapeError(
                f"{guards.spell((start, stop))} is no range on axis {axis} of {guards.spell(x.sizes)}"
            )
        x = range_along(x, axis, start, stop)
    return x


def _strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    starts, stops, steps = integers(begin), integers(end), fixed_integers(strides)
    if offset and len(starts) == len(stops):
        stops = [start + length for start, length in zip(starts, stops, strict=True)]
    result: Tensor = strided_slice(
        x,
        size_numbers(starts),
        size_numbers(stops),
        # TFLite ignores the stride of an axis that is dropped.
        [1 if shrink_axis_mask >> number & 1 else step for number, step in enumerate(steps)],
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    return result


def _pairs(amounts: Tensor, count: int) -> list[list[Integer]]:
    flat = integers(amounts)
    if len(flat) != 2 * count or any(guards.is_less(each, 0) for each in flat):
        raise ModelError(f"it needs two amounts for each of {count} axes, none negative")
    return [flat[at : at + 2] for at in range(0, len(flat), 2)]


def _widths(amounts: Tensor, count: int, first: int = 0) -> dict[int, list[Any]]:
    return dict(enumerate(map(size_numbers, _pairs(amounts, count)), first))


def _zero(quantization: Quantization | None) -> int:
    zero_point = 0 if quantization is None else quantization.zero_point
    if not isinstance(zero_point, int):
        raise ModelError("it cannot pad a tensor that has a scale for each channel")
    return zero_point


def _pad(
    x: Tensor, amounts: Tensor, value: Tensor | None = None, *, quantization: Quantization | None
) -> Tensor:
    filling = _zero(quantization) if value is None else scalar(value, "the value")
    return padding.pad(x, _widths(amounts, x.ndim), "constant", filling)


def _mirror_pad(x: Tensor, amounts: Tensor, *, mode: int = 0) -> Tensor:
    return padding.pad(x, _widths(amounts, x.ndim), chosen("mode", mode, {0: "reflect", 1: "symmetric"}))


def _tile(x: Tensor, multiples: Tensor) -> Tensor:
    counts = integers(multiples)
    if len(counts) != x.ndim:
        raise ModelError(f"it has {len(counts)} multiples for {x.ndim} axes")
    return views.tile(x, size_numbers(counts))


def _regrouped(x: Tensor, parts: Sequence[Integer], order: Sequence[int], shape: Sequence[Integer]) -> Tensor:
    return _shaped(views.transpose(_shaped(x, parts), order), shape)


def _divided(x: Tensor, axis: int, divisor: int) -> Integer:
    if divisor < 1 or not guards.must_equal(x.sizes[axis] % divisor, 0):
        raise ShapeError(f"axis {axis} of shape {guards.spell(x.sizes)} has no blocks of {divisor}")
    return x.sizes[axis] // divisor


def _depth_to_space(x: Tensor, *, block_size: int) -> Tensor:
    check_rank(4, input=x)
    _divided(x, 3, block_size * abs(block_size))
    return views.moveaxis(depth_to_space(views.moveaxis(x, -1, 1), block_size, channels_first=False), 1, -1)


def _space_to_depth(x: Tensor, *, block_size: int) -> Tensor:
    check_rank(4, input=x)
    for axis in (1, 2):
        _divided(x, axis, block_size)
    return views.moveaxis(space_to_depth(views.moveaxis(x, -1, 1), block_size, channels_first=False), 1, -1)


def _blocks(x: Tensor, block_shape: Tensor) -> list[int]:
    blocks = fixed_integers(block_shape)
    if len(blocks) != x.ndim - 2 or min(blocks, default=0) < 1:
        raise ModelError(f"its block shape {tuple(blocks)} does not suit {x.ndim} axes")
    return blocks


def _space_to_batch(
    x: Tensor, block_shape: Tensor, amounts: Tensor, *, quantization: Quantization | None
) -> Tensor:
    blocks = _blocks(x, block_shape)
    rank = len(blocks)
    x = padding.pad(x, _widths(amounts, rank, 1), "constant", _zero(quantization))
    space = [_divided(x, axis, block) for axis, block in enumerate(blocks, 1)]
    parts = [x.sizes[0], *(each for pair in zip(space, blocks, strict=True) for each in pair), x.sizes[-1]]
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)]
    return _regrouped(x, parts, order, [x.sizes[0] * product(blocks), *space, x.sizes[-1]])


def _batch_to_space(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = _blocks(x, block_shape)
    rank, batch = len(blocks), _divided(x, 0, guards.specialise(product(blocks)))
    order = [rank, *(each for axis in range(rank) for each in (rank + 1 + axis, axis)), 2 * rank + 1]
    space = [size * block for size, block in zip(x.sizes[1:], blocks, strict=False)]
    x = _regrouped(x, [*blocks, batch, *x.sizes[1:]], order, [batch, *space, x.sizes[-1]])
    for axis, (before, after) in enumerate(_pairs(crops, rank), 1):
        x = joining.split_into(x, axis, [before, x.sizes[axis] - before - after, after])[1]
    return x


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda x, shape: views.broadcast_to(x, size_numbers(integers(shape))),
    "CONCATENATION": _concatenate,
    "DENSIFY": lambda x: x,
    "DEPTH_TO_SPACE": _depth_to_space,
    "EXPAND_DIMS": lambda x, axis: views.expand_dims(x, checked_axis(one_integer(axis), x.ndim + 1)),
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda x, axes: views.flip(x, checked_axes(fixed_integers(axes), x.ndim)),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TRANSPOSE": lambda x, order: views.transpose(x, checked_axes(fixed_integers(order), x.ndim)),
    "UNPACK": _unpack,
}
