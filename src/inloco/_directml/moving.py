"""DirectML's operators that move elements: padding, slices, joins, tiles and casts."""

from collections.abc import Callable
from typing import Any

from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import with_entry
from inloco._directml.rows import ALL, UNSIGNED, Fields, Row
from inloco._operators import joining, padding, pixel_shuffle, placing, types, views
from inloco._operators.arithmetic import minimum
from inloco._operators.indexing import as_positions, range_along
from inloco._tracing.tensor import Tensor

_PADDING_MODES = {"REFLECTION": "reflect"}
_AMOUNTS = "StartPadding:uint[] EndPadding:uint[]"


def _pad(fields: Fields) -> Tensor:
    fields.require_length(fields.InputTensor.ndim, "StartPadding", "EndPadding")
    amounts = list(zip(fields.StartPadding, fields.EndPadding, strict=True))
    sizes = fields.sizes("InputTensor")
    fields.require_sizes(
        "OutputTensor", [size + sum(pair) for size, pair in zip(sizes, amounts, strict=True)]
    )
    mode = _PADDING_MODES.get(fields.PaddingMode, fields.PaddingMode.lower())
    x: Tensor = fields.InputTensor
    return padding.pad(x, amounts, mode, fields.PaddingValue)


def _slice(fields: Fields) -> Tensor:
    x: Tensor = fields.InputTensor
    fields.require_length(x.ndim, "Offsets", "Sizes", "Strides")
    entries = zip(fields.sizes("InputTensor"), fields.Offsets, fields.Sizes, fields.Strides, strict=True)
    for axis, (size, start, count, stride) in enumerate(entries):
        last = start + (count - 1) * stride
        if last >= size:
            raise ShapeError(
                f"Offsets, Sizes and Strides reach position {last} of axis {axis}, whose size is {size}"
            )
        x = range_along(x, axis, start, last + 1, stride)
    return x


def window_starts(fields: Fields, whole: str, part: str) -> list[int]:
    """Where in the tensor `whole` the first element of the tensor `part` lies, along each axis."""
    names, starts = ("InputWindowOffsets", "InputWindowSizes", "InputWindowStrides"), []
    fields.require_length(len(fields.sizes(whole)), *names)
    entries = zip(
        fields.sizes(whole), fields.sizes(part), *(fields.values[name] for name in names), strict=True
    )
    for axis, (size, count, offset, extent, stride) in enumerate(entries):
        if not stride:
            raise ArgumentError(f"InputWindowStrides[{axis}] cannot be 0")
        if offset + extent > size:
            raise ShapeError(
                f"InputWindowOffsets and InputWindowSizes end at {offset + extent} on axis {axis}, "
                f"where {whole} has size {size}"
            )
        if (count - 1) * abs(stride) >= extent:
            raise ShapeError(f"{part}'s size {count} on axis {axis} is more than the window holds")
        starts.append(offset if stride > 0 else offset + extent - 1)
    return starts


def _slice_window(fields: Fields) -> Tensor:
    x: Tensor = fields.InputTensor
    for axis, start in enumerate(window_starts(fields, "InputTensor", "OutputTensor")):
        count, stride = fields.sizes("OutputTensor")[axis], fields.InputWindowStrides[axis]
        x = range_along(x, axis, start, start + count * stride, stride)
    return x


def _part_sizes(fields: Fields, parts: str, whole: str) -> list[int]:
    """The sizes along Axis of the tensors that make up another."""
    names, sizes = [f"{parts}[{number}]" for number in range(len(fields.values[parts]))], fields.sizes(whole)
    lengths = [fields.sizes(name)[fields.Axis] for name in names]
    for name, length in zip(names, lengths, strict=True):
        fields.require_sizes(name, with_entry(sizes, fields.Axis, length))
    if sum(lengths) != sizes[fields.Axis]:
        raise ShapeError(
            f"the sizes of {parts} along Axis, {lengths}, must add up to {whole}'s {sizes[fields.Axis]}"
        )
    return lengths


def _split(fields: Fields) -> list[Tensor]:
    lengths = _part_sizes(fields, "OutputTensors", "InputTensor")
    return joining.split_into(fields.InputTensor, fields.Axis, lengths)


def _join(fields: Fields) -> Tensor:
    _part_sizes(fields, "InputTensors", "OutputTensor")
    result: Tensor = joining.concatenate(fields.InputTensors, fields.Axis)
    return result


def _tile(fields: Fields) -> Tensor:
    sizes = fields.sizes("InputTensor")
    fields.require_length(len(sizes), "Repeats")
    fields.require_sizes(
        "OutputTensor", [size * count for size, count in zip(sizes, fields.Repeats, strict=True)]
    )
    x: Tensor = fields.InputTensor
    return views.tile(x, fields.Repeats)


def _depth_to_space(fields: Fields) -> Tensor:
    block, channels = fields.BlockSize, fields.sizes("InputTensor")[1]
    if channels % block**2:
        raise ShapeError(
            f"the square of BlockSize {block} must divide the {channels} channels of InputTensor"
        )
    return pixel_shuffle.depth_to_space(
        fields.InputTensor, block, fields.values.get("Order") == "COLUMN_ROW_DEPTH"
    )


def _space_to_depth(fields: Fields) -> Tensor:
    block, space = fields.BlockSize, fields.sizes("InputTensor")[2:]
    if any(size % block for size in space):
        raise ShapeError(f"BlockSize {block} must divide the height and width of InputTensor, {space}")
    return pixel_shuffle.space_to_depth(
        fields.InputTensor, block, fields.values.get("Order") == "COLUMN_ROW_DEPTH"
    )


def _reverse(fields: Fields) -> Tensor:
    fields.require_sizes("SequenceLengthsTensor", with_entry(fields.sizes("InputTensor"), fields.Axis, 1))
    # Too great a length stands for all.
    lengths = minimum(as_positions(fields.SequenceLengthsTensor), fields.sizes("InputTensor")[fields.Axis])
    return placing.reverse_prefixes(fields.InputTensor, lengths, fields.Axis)


def _moving(function: Callable[[Fields], Any], parameters: str, operator: str = "", **rest: Any) -> Row:
    return Row(
        function, parameters=parameters, types=ALL, keeps_bits=True, operators=tuple(operator.split()), **rest
    )


ROWS: dict[str, Row] = {
    "PADDING": _moving(_pad, f"PaddingMode PaddingValue:element {_AMOUNTS}", "pad"),
    "PADDING1": _moving(_pad, f"PaddingMode PaddingValueDataType:type PaddingValue:scalar {_AMOUNTS}", "pad"),
    "CAST": _moving(
        lambda fields: types.cast(fields.InputTensor, fields.OutputTensor.dtype),
        "",
        "cast",
        own_types={"OutputTensor": ALL},
        same_sizes=True,
    ),
    "SLICE": _moving(_slice, "Offsets:uint[] Sizes:count[] Strides:count[]", "strided_slice"),
    "SLICE1": _moving(
        _slice_window,
        "InputWindowOffsets:uint[] InputWindowSizes:count[] InputWindowStrides:int[]",
        "strided_slice",
    ),
    "SPLIT": _moving(_split, "Axis:axis", "split", outputs="OutputTensors[]"),
    "JOIN": _moving(_join, "Axis:axis", "concatenate", inputs="InputTensors[]"),
    "TILE": _moving(_tile, "Repeats:count[]", "tile"),
    "SPACE_TO_DEPTH": _moving(_space_to_depth, "BlockSize:count", ranks=(4,)),
    "SPACE_TO_DEPTH1": _moving(_space_to_depth, "BlockSize:count Order", ranks=(4,)),
    "DEPTH_TO_SPACE": _moving(_depth_to_space, "BlockSize:count", ranks=(4,)),
    "DEPTH_TO_SPACE1": _moving(_depth_to_space, "BlockSize:count Order", ranks=(4,)),
    "REVERSE_SUBSEQUENCES": _moving(
        _reverse,
        "Axis:axis",
        inputs="InputTensor SequenceLengthsTensor",
        own_types={"SequenceLengthsTensor": UNSIGNED[2:]},
    ),
}
