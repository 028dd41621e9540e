"""An image file as a model's input."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inloco._base import dtypes
from inloco._base.capacity import capacity
from inloco._base.dtypes import Array, DType
from inloco._base.errors import ArgumentError
from inloco._cli.image_axes import Shape, layout_of
from inloco._cli.terminal import spell_shape
from inloco._dispatch.descriptions import Quantization, TensorDesc

# The most that preparing an element holds at once.
_WORKING_BYTES = 32


@dataclass(frozen=True)
class ImageOptions:
    """The values of `--layout`, `--mean`, `--std` and `--bgr`."""

    layout: str | None = None
    mean: str | None = None
    std: str | None = None
    bgr: bool = False

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None


def read_image(
    path: Path, name: str, description: TensorDesc, options: ImageOptions
) -> tuple[Array, list[str]]:
    """The input's array, and what was done to make it."""
    from inloco._cli.pictures import Picture

    picture = Picture(path)
    layout = layout_of(name, description.shape, options.layout)
    shape = _shape_for(description.shape, layout, picture.height, picture.width)
    if 0 in shape or max(shape) >= 1 << 24 or math.prod(shape) * _WORKING_BYTES > capacity():
        raise ArgumentError(
            f"shape {spell_shape(shape)} of input {name!r} is empty, or too large for an image"
        )
    sizes = {"C": 1} | dict(zip(layout, shape, strict=True))
    pixels, steps = picture.pixels(sizes["H"], sizes["W"], sizes["C"]), picture.steps
    if options.bgr and sizes["C"] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: sizes["C"]]]
        steps.append("blue first")

    def arranged(values: Array) -> Array:
        order = [each for each in layout if each != "N"] + ["C"] * ("C" not in layout)
        ones = [1 if letter == "N" else size for letter, size in zip(layout, shape, strict=True)]
        return np.broadcast_to(values.transpose(["HWC".index(each) for each in order]).reshape(ones), shape)

    dtype, quantization = description.dtype, description.quantization
    if dtypes.is_float(dtype):
        values = arranged(_normalised(pixels, options, steps))
    elif quantization is not None and (options.normalises or dtype.itemsize > 1):
        values = _quantised(arranged(_normalised(pixels, options, steps)), quantization, dtype, steps)
    else:
        values = arranged(_levels(pixels, name, dtype, quantization, options, steps))
    with np.errstate(over="ignore"):
        array = values.astype(dtype, order="C")
    if not np.isfinite(array).all():
        raise ArgumentError(f"--mean and --std take input {name!r} beyond the range of {dtype}")
    if (copies := array.size // pixels.size) > 1:
        steps.append(f"repeated {copies} times")
    steps.append(
        f"{dtype} {spell_shape(shape)} as {layout}, from {float(array.min()):.4g} to {float(array.max()):.4g}"
    )
    return array, steps


def _shape_for(declared: Shape, layout: str, height: int, width: int) -> tuple[int, ...]:
    """An open height or width keeps the image's proportions."""
    fixed = {letter: size for letter, size in zip(layout, declared, strict=True) if isinstance(size, int)}
    scale = fixed["H"] / height if "H" in fixed else fixed.get("W", width) / width
    chosen = {"N": 1, "C": 3, "H": max(1, round(height * scale)), "W": max(1, round(width * scale))}
    return tuple(
        size if isinstance(size, int) else chosen[letter]
        for letter, size in zip(layout, declared, strict=True)
    )


def _normalised(pixels: Array, options: ImageOptions, steps: list[str]) -> Array:
    steps.append("scaled to 0 to 1")
    if not options.normalises:
        return pixels
    mean = _numbers("--mean", "0" if options.mean is None else options.mean, pixels.shape[-1])
    std = _numbers("--std", "1" if options.std is None else options.std, pixels.shape[-1])
    if not std.all():
        raise ArgumentError("--std must be above 0")
    steps.append(f"less {_spell(mean)}, over {_spell(std)}")
    with np.errstate(over="ignore"):
        values: Array = (pixels - mean) / std
    return values


def _spell(values: Array) -> str:
    return " ".join(f"{each:.6g}" for each in values)


def _numbers(option: str, text: str, channels: int) -> Array:
    try:
        parts = [each.partition("/") for each in text.strip("[]() ").split(",")]
        values = [float(above) / float(below if bar else 1) for above, bar, below in parts]
    except (ValueError, ZeroDivisionError):
        raise ArgumentError(
            f"{option} is written like 0.5, 1/255 or 0.485,0.456,0.406, not {text!r}"
        ) from None
    if len(values) not in (1, channels):
        raise ArgumentError(
            f"{option} takes one number, or one for each channel ({channels} here), not {len(values)}"
        )
    for value in values:
        if not 0 <= value <= 1:
            advice = f"; for {value:g} of 255, write {value:g}/255" if 1 < value <= 255 else ""
            raise ArgumentError(
                f"{option} is on the scale of pixels from 0 to 1, so it cannot be {value:g}{advice}"
            )
    return np.array(values, np.float32)


def _quantised(values: Array, quantization: Quantization, dtype: DType, steps: list[str]) -> Array:
    if not np.all(quantization.scale):
        raise ArgumentError("an image cannot be quantised with a scale of 0")
    along = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
    scale, zero_point = (np.reshape(each, along) for each in (quantization.scale, quantization.zero_point))
    levels, limits = np.rint(values / scale.astype(np.float64)) + zero_point, np.iinfo(dtype)
    steps.append(f"quantised with scale {_spell(scale.ravel())} and zero point {_spell(zero_point.ravel())}")
    # The ends of a range are commonly a step short.
    if clipped := np.count_nonzero((levels < limits.min - 1) | (levels > limits.max + 1)):
        steps.append(f"{100 * clipped / levels.size:.3g}% of the values clipped")
    result: Array = levels.clip(limits.min, limits.max)
    return result


def _levels(
    pixels: Array,
    name: str,
    dtype: DType,
    quantization: Quantization | None,
    options: ImageOptions,
    steps: list[str],
) -> Array:
    """Black to white as 256 levels. An 8-bit model's quantisation was chosen to span just that range."""
    if dtype == np.bool_ or (dtype == np.int8 and quantization is None):
        raise ArgumentError(
            f"input {name!r} is {dtype} and not quantised, so it cannot hold pixels of 0 to 255"
        )
    if options.normalises:
        raise ArgumentError(
            f"input {name!r} is plain {dtype}, so it takes pixels as they are, with no --mean or --std"
        )
    black = -128 if dtype == np.int8 else 0
    steps.append(f"black as {black} and white as {black + 255}")
    if quantization is not None:
        scale, zero_point = np.ravel(quantization.scale), np.ravel(quantization.zero_point)
        low, high = (_spell((level - zero_point) * scale) for level in (black, black + 255))
        steps[-1] += f", which the model reads as {low} and {high}"
    levels: Array = np.rint(pixels * 255) + black
    return levels
