"""A model's inputs, from files or made up."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.errors import ArgumentError
from inloco._base.forks import cached_property
from inloco._cli.arrays import holds_arrays, narrowed, read_arrays
from inloco._cli.images import ImageOptions, read_image
from inloco._cli.terminal import counted, print_table, printable, spell_shape
from inloco._dispatch.boundary import refuse_containers
from inloco._dispatch.descriptions import ANY_SHAPE, TensorDesc
from inloco._dispatch.program import Program
from inloco._tflite.identify import is_tflite
from inloco._tracing.trace import scalar_array

Source = tuple[str | None, Path]


@dataclass(frozen=True)
class Wishes:
    """The values of `--input`, `--shape` and `--fill`, and the options for images."""

    inputs: Sequence[str]
    shapes: Sequence[str]
    fills: Sequence[str]
    images: ImageOptions = field(default_factory=ImageOptions)


@dataclass(frozen=True)
class ModelInputs:
    """What a model takes. An optional input is fed only if an option names it."""

    required: Mapping[str, TensorDesc]
    optional: Mapping[str, TensorDesc] = field(default_factory=dict)
    # Whether the fixed sizes that they declare may change.
    are_resizable: bool = False

    @cached_property
    def all(self) -> dict[str, TensorDesc]:
        return {**self.required, **self.optional}

    @property
    def sole(self) -> str | None:
        """The input that an option means if it names none."""
        names = list(self.required or self.optional)
        return names[0] if len(names) == 1 else None


def inputs_of(program: Program, model: Path) -> ModelInputs:
    refuse_containers({**program.inputs, **program.outputs}, "this command")
    return ModelInputs(program.inputs, program.optional_inputs, is_tflite(model))


@dataclass(frozen=True)
class Feeds:
    arrays: dict[str, Array] = field(default_factory=dict)
    # What is in each input that was made up.
    made_up: dict[str, str] = field(default_factory=dict)
    # What was done to each input that was an image.
    images: dict[str, list[str]] = field(default_factory=dict)


def _split(argument: str, inputs: ModelInputs) -> tuple[str | None, str]:
    """Both a name and a value may contain "=", so the model's own names decide."""
    name = max((name for name in inputs.all if argument.startswith(f"{name}=")), key=len, default=None)
    return name, argument if name is None else argument[len(name) + 1 :]


def _no_such_input(argument: str, inputs: ModelInputs) -> ArgumentError:
    known = ", ".join(map(repr, inputs.required or inputs.optional))
    # Some exporters list every weight as an optional input.
    others = "; `inloco info` lists the optional ones" if inputs.required and inputs.optional else ""
    return ArgumentError(f"there is no input {argument.partition('=')[0]!r} (the inputs are {known}{others})")


def sources_of(arguments: Sequence[str], inputs: ModelInputs) -> list[Source]:
    sources = []
    for argument in arguments:
        name, path = _split(argument, inputs)
        if name is None and "=" in argument and not os.path.exists(argument):
            raise _no_such_input(argument, inputs)
        if not path:
            # As a `Path` it would be the current folder.
            raise ArgumentError(f"--input {argument!r} names no file")
        sources.append((name, Path(path)))
    return sources


def read_feeds(wishes: Wishes, inputs: ModelInputs) -> Feeds:
    """The inputs that come from files."""
    return read_sources(sources_of(wishes.inputs, inputs), wishes, inputs)


def read_sources(sources: Sequence[Source], wishes: Wishes, inputs: ModelInputs) -> Feeds:
    feeds, shapes = Feeds(), _shapes_of(wishes, inputs)
    for wanted, path in sources:
        if holds_arrays(path):
            arrays = _arrays_for(wanted, path, inputs)
        else:
            name = _input_for(wanted, path, inputs)
            description = _with_shape(name, inputs, shapes.get(name))
            array, feeds.images[name] = read_image(path, name, description, wishes.images)
            arrays = {name: array}
        for name, array in arrays.items():
            if name in feeds.arrays:
                raise ArgumentError(f"input {name!r} is given twice")
            is_narrow = name in inputs.all and dtypes.is_narrow(inputs.all[name].dtype)
            feeds.arrays[name] = narrowed(array, inputs.all[name].dtype, path) if is_narrow else array
    shaped = shapes.keys() - feeds.images.keys()
    if both := [name for name in feeds.arrays if name in shaped or name in _fills_of(wishes, inputs)]:
        raise ArgumentError(f"input {both[0]!r} comes from a file, so it takes no --shape or --fill")
    if not feeds.images and wishes.images != ImageOptions():
        raise ArgumentError("--layout, --mean, --std and --bgr are for images, and no --input is one")
    return feeds


def refuse_missing(feeds: Feeds, inputs: ModelInputs) -> None:
    missing = [name for name in inputs.required if name not in feeds.arrays]
    # For a name that the model lacks, the run has the better message.
    if missing and feeds.arrays.keys() <= inputs.all.keys():
        name, more = missing[0], len(missing) - 1
        first = inputs.required[name]
        others = f". `inloco info` lists the {counted(more, 'other')} to give" if more else ""
        raise ArgumentError(
            f"input {name!r} is missing, of {first.dtype} {spell_shape(first.shape)}; give an image or a "
            f".npy or .npz file with --input {'' if inputs.sole else f'{name}='}FILE{others}"
        )


def _with_shape(name: str, inputs: ModelInputs, shape: tuple[int, ...] | None) -> TensorDesc:
    description = inputs.all[name]
    if shape is None:
        return description
    if description.shape == ANY_SHAPE:
        return TensorDesc(shape, description.dtype)
    if len(shape) != len(description.shape) or any(
        isinstance(size, int) and size != given and not inputs.are_resizable
        for size, given in zip(description.shape, shape, strict=True)
    ):
        raise ArgumentError(
            f"input {name!r} has shape {spell_shape(description.shape)}, "
            f"so --shape cannot make it {spell_shape(shape)}"
        )
    return TensorDesc(shape, description.dtype, quantization=description.quantization)


def _input_for(name: str | None, path: Path, inputs: ModelInputs) -> str:
    name = inputs.sole if name is None else name
    if name is None:
        raise ArgumentError(f"say which input {path} is for, with --input NAME={path}")
    return name


def _arrays_for(name: str | None, path: Path, inputs: ModelInputs) -> dict[str, Array]:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        return {_input_for(name, path, inputs): arrays}
    # `numpy.savez` gives this name to an array that has none.
    if name is None and list(arrays) == ["arr_0"] and "arr_0" not in inputs.all:
        name = _input_for(name, path, inputs)
    if name is None:
        return arrays
    if name not in arrays and len(arrays) != 1:
        raise ArgumentError(f"{path} has no array {name!r} (it has {', '.join(map(repr, arrays)) or 'none'})")
    return {name: arrays[name] if name in arrays else next(iter(arrays.values()))}


def complete_feeds(wishes: Wishes, inputs: ModelInputs) -> Feeds:
    """Those from files, and the rest made up."""
    feeds = read_feeds(wishes, inputs)
    shapes, fills = _shapes_of(wishes, inputs), _fills_of(wishes, inputs)
    shapes |= {name: array.shape for name, array in feeds.arrays.items() if name in inputs.all}
    # A size that one input has been given holds for the others that name it.
    named = {
        size: actual
        for name, shape in shapes.items()
        for size, actual in zip(inputs.all[name].shape, shape, strict=False)
        if isinstance(size, str)
    }
    generator = np.random.default_rng(0)
    for name, description in inputs.all.items():
        if name not in feeds.arrays and (name in inputs.required or name in shapes or name in fills):
            shape = shapes[name] if name in shapes else _default_shape(name, description, named)
            if len(shape) > 64 or math.prod(size or 1 for size in shape) >= 1 << 56:
                raise ArgumentError(f"shape {spell_shape(shape)} of input {name!r} is too large")
            feeds.arrays[name], feeds.made_up[name] = _made_up(
                name, shape, description.dtype, fills.get(name), generator
            )
    return feeds


def _shapes_of(wishes: Wishes, inputs: ModelInputs) -> dict[str, tuple[int, ...]]:
    texts = by_input(wishes.shapes, inputs, "--shape", "1x3x224x224")
    return {name: _parse_shape(name, text) for name, text in texts.items()}


def _fills_of(wishes: Wishes, inputs: ModelInputs) -> dict[str, str]:
    return by_input(wishes.fills, inputs, "--fill", "1")


def by_input(arguments: Sequence[str], inputs: ModelInputs, option: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for argument in arguments:
        name, text = _split(argument, inputs)
        if name is None and "=" in argument:
            raise _no_such_input(argument, inputs)
        name = inputs.sole if name is None else name
        if name is None:
            raise ArgumentError(f"say which input {argument!r} is for, as in {option} NAME={example}")
        if name in found:
            raise ArgumentError(f"{option} is given twice for input {name!r}")
        found[name] = text
    return found


def _parse_shape(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([0-9]{1,18}([x,][0-9]{1,18})*)?", text):
        raise ArgumentError(f"the shape of input {name!r} must be written like 1x3x224x224, not {text!r}")
    return tuple(map(int, re.findall("[0-9]+", text)))


def _default_shape(name: str, description: TensorDesc, named: Mapping[str, int]) -> tuple[int, ...]:
    """An open size is guessed only if it is a batch: any other decides what is being measured."""
    shape: list[int | str] = []
    for axis, size in enumerate(description.shape):
        if isinstance(size, str):
            is_batch = "batch" in size.lower() or (axis == 0 and len(description.shape) > 1)
            size = named.get(size, 1 if is_batch else size)
        shape.append(size)
    if any(isinstance(size, str) for size in shape):
        pattern = "x".join("N" if isinstance(size, str) else str(size) for size in shape)
        raise ArgumentError(
            f"input {name!r} has shape {spell_shape(description.shape)}; "
            f"give its sizes with --shape {name}={pattern}"
        )
    return tuple(map(int, shape))


def _made_up(
    name: str, shape: tuple[int, ...], dtype: DType, fill: str | None, generator: np.random.Generator
) -> tuple[Array, str]:
    if fill is not None:
        return np.full(shape, _parse_value(name, fill, dtype), dtype), f"all {fill}"
    if dtypes.is_float(dtype):
        return np.asarray(generator.random(shape, np.float32)).astype(dtype), "random in 0 to 1"
    if dtype == np.uint8:
        return generator.integers(256, size=shape, dtype=np.uint8), "random in 0 to 255"
    # One is a valid token, token type, mask entry, count and length.
    return np.ones(shape, dtype), "all 1"


def _parse_value(name: str, text: str, dtype: DType) -> Array:
    try:
        if dtype == np.bool_:
            return np.array(("0", "false", "1", "true").index(text.lower()) > 1)
        if dtypes.is_integer(dtype):
            return scalar_array(int(text), dtype)
        with np.errstate(over="raise"):
            return np.array(float(text), dtype)
    except (ValueError, ArithmeticError, ArgumentError):
        raise ArgumentError(f"input {name!r} is {dtype}, and cannot be filled with {text!r}") from None


def describe_inputs(feeds: Feeds) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": str(array.dtype),
            "shape": array.shape,
            "made_up": feeds.made_up.get(name),
            "image": feeds.images.get(name),
        }
        for name, array in feeds.arrays.items()
    ]


def print_images(images: Mapping[str, Sequence[str]]) -> None:
    for name, steps in images.items():
        print(printable(f"{name}: {'; '.join(steps)}"), end="\n\n")


def print_inputs(inputs: Sequence[Mapping[str, Any]]) -> None:
    print_images({each["name"]: each["image"] for each in inputs if each["image"]})
    rows = []
    for each in inputs:
        values = "from a file" if each["made_up"] is None else f"made up: {each['made_up']}"
        rows.append([each["name"], each["type"], spell_shape(each["shape"]), values])
    if rows:
        print_table(["input", "type", "shape", "values"], rows)
        print()
