"""Reading image files, through Pillow."""

import logging
import re
import sys
import warnings
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError

# Pillow's mode, by the number of channels.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SPELLINGS = {"1": "black and white", "L": "grey", "LA": "grey", "P": "palette", "PA": "palette"}
_TURNS = {
    2: "mirrored",
    3: "turned half way round",
    4: "flipped",
    5: "transposed",
    6: "turned clockwise",
    7: "transposed and turned half way round",
    8: "turned anticlockwise",
}
_Tag = ExifTags.Base
# Values of TIFF's tags.
_WHITE_IS_ZERO, _SIGNED, _UNCOMPRESSED, _IN_PLANES = 0, 2, 1, 2
# Pillow's names for the layouts of 16-bit colour, which end in the order of the bytes.
_DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")
# The shares of red, green and blue in Pillow's grey.
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)

# Pillow logs some faults as well as raising them, which would add a line to our message.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def _low_bytes(image: ImageFile.ImageFile) -> Array | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the opposite byte order, it gives the low ones.

    `image` must not have been loaded yet.
    """
    # libtiff's planes are unpacked in a fixed way.
    is_in_planes = getattr(image, "tag_v2", {}).get(_Tag.PlanarConfiguration) == _IN_PLANES
    if image.format not in ("PNG", "TIFF") or is_in_planes or image.fp is None:
        return None
    tiles = []
    for tile in image.tile:
        layout, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not isinstance(layout, str) or not _DEEP_COLOUR.fullmatch(layout):
            return None
        is_big = layout.endswith("B") or (layout.endswith("N") and sys.byteorder == "big")
        tiles.append(tile._replace(args=(layout[:-1] + "BL"[is_big], *others)))
    image.fp.seek(0)
    with Image.open(BytesIO(image.fp.read()), formats=[image.format]) as again:
        again.tile = tiles
        return np.asarray(ImageOps.exif_transpose(again))


class Picture:
    """The first frame of a file, upright. `steps` tells what has been done to it."""

    def __init__(self, path: Path) -> None:
        Image.init()
        # Pillow would run Ghostscript on an EPS file, which is a program.
        formats = [name for name in Image.ID if name != "EPS"]
        try:
            with warnings.catch_warnings(record=True) as remarks:
                warnings.simplefilter("always")
                # It comes at half the size that Pillow refuses, which cameras reach.
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                with path.open("rb") as file, Image.open(file, formats=formats) as image:
                    self._low_bytes = _low_bytes(image)
                    turn = _TURNS.get(image.getexif().get(_Tag.Orientation, 1))
                    has_frames = getattr(image, "is_animated", False)
                    self._image: Image.Image = ImageOps.exif_transpose(image) or image
        except UnidentifiedImageError:
            raise ArgumentError(
                f"cannot read {path}: it is not a .npy or .npz file, nor an image that Pillow knows"
            ) from None
        # Pillow's decoders raise errors of many types for a damaged file.
        except Exception as error:
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise ArgumentError(f"cannot read image {path}: {reason}") from None
        self._path, self._format = path, image.format
        self._tiff_tags: Mapping[int, Any] = getattr(image, "tag_v2", {})
        self._refuse_misread_tiff()
        self.width, self.height = self._image.size
        self.steps = [f"{image.format} {self.width} wide and {self.height} high"]
        self.steps += dict.fromkeys(f"Pillow warns: {str(each.message).strip()}" for each in remarks)
        if has_frames:
            self.steps.append("first frame")
        if turn:
            self.steps.append(f"{turn} by its orientation tag")

    def _refuse_misread_tiff(self) -> None:
        """Pillow gives wrong pixels for these, and no error."""
        tags = self._tiff_tags
        if _SIGNED in tags.get(_Tag.SampleFormat, ()):
            raise self._without_white("signed integers")
        is_plain = tags.get(_Tag.Compression, _UNCOMPRESSED) != _UNCOMPRESSED or (
            set(tags.get(_Tag.BitsPerSample, [1])) <= {1, 8}
            and tags.get(_Tag.PhotometricInterpretation) != _WHITE_IS_ZERO
        )
        if tags.get(_Tag.PlanarConfiguration) == _IN_PLANES and (self._image.mode == "LA" or not is_plain):
            raise ArgumentError(
                f"cannot read image {self._path}: Pillow misreads this kind of TIFF when it is stored "
                "in planes; save it with each pixel's channels together, or give a .npy file"
            )

    def pixels(self, height: int, width: int, channels: int) -> Array:
        """float32 from 0 to 1, of shape (height, width, channels)."""
        is_deep_grey = self._image.mode.startswith(("I", "F"))
        if self._low_bytes is None and not is_deep_grey:
            (values,) = self._resized([self._in_mode(_MODES[channels])], height, width)
            return values / np.float32(255)
        planes = [self._deep_grey()] if is_deep_grey else self._deep_colour(channels)
        if len(planes) == 4 and self._image.size != (width, height):
            return self._resized_by_opacity(planes, height, width)
        resized = self._resized(planes, height, width)
        if len(resized) == 1 and channels > 1:
            self.steps.append(f"grey to {_MODES[channels]}")
            resized *= 3
        return np.concatenate([*resized, *[np.ones_like(resized[0])] * (channels - len(resized))], 2)

    def _resized(self, images: list[Image.Image], height: int, width: int) -> list[Array]:
        if self._image.size != (width, height):
            is_stretched = abs(width * self.height - height * self.width) > max(self.width, self.height)
            self.steps.append(
                f"{'stretched' if is_stretched else 'resized'} to {width} wide and {height} high"
            )
            images = [each.resize((width, height), Image.Resampling.BILINEAR) for each in images]
        return [np.asarray(each, np.float32).reshape(height, width, -1) for each in images]

    def _resized_by_opacity(self, planes: list[Image.Image], height: int, width: int) -> Array:
        """As Pillow resizes RGBA: the colour of a transparent pixel does not spread."""
        weighted = [Image.fromarray(np.asarray(each) * np.asarray(planes[3])) for each in planes[:3]]
        *colour, alpha = self._resized([*weighted, planes[3]], height, width)
        return np.concatenate([*(each / np.where(alpha > 0, alpha, 1) for each in colour), alpha], 2)

    def _in_mode(self, mode: str) -> Image.Image:
        image = self._image
        source, target = (_SPELLINGS.get(each, each) for each in (image.mode, mode))
        try:
            if image.has_transparency_data and mode != "RGBA":
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
                source = source.removesuffix("A")
                self.steps.append("laid over white")
            # Not every mode converts straight to grey.
            image = image.convert("RGBA" if mode == "RGBA" else "RGB").convert(mode)
        except (ValueError, OSError) as error:
            raise ArgumentError(f"cannot convert image {self._path} to {target}: {error}") from None
        if source != target:
            self.steps.append(f"{source} to {target}")
        return image

    def _deep_grey(self) -> Image.Image:
        """As floats from 0 to 1. Pillow's own conversion would clip them at 255."""
        mode, stored = self._image.mode, np.asarray(self._image)
        if self._format == "FITS" and mode != "F":
            raise self._without_white("signed integers")
        # Pillow widens the 16 bits of these formats to 32.
        if mode.startswith("I;16") or (mode == "I" and self._format in ("PNG", "PPM")):
            bits = self._tiff_tags.get(_Tag.BitsPerSample, [16])[0]
            self.steps.append(f"{bits} bits a pixel")
            values = stored.astype(np.float32) / np.float32(2**bits - 1)
        elif mode == "F" and stored.min() >= 0 and stored.max() <= 1:
            values = stored
        else:
            raise self._without_white(f"{stored.dtype} from {stored.min():g} to {stored.max():g}")
        # Pillow does this only for 8 bits or fewer.
        if self._tiff_tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
            values = 1 - values
            self.steps.append("inverted, as its 0 is white")
        if "transparency" in self._image.info:
            values = np.where(stored == self._image.info["transparency"], 1, values)
            self.steps.append("laid over white")
        return Image.fromarray(values)

    def _deep_colour(self, channels: int) -> list[Image.Image]:
        """A plane of floats from 0 to 1 for each channel. Only an image with transparency gives a fourth."""
        assert self._low_bytes is not None
        stored = np.asarray(self._image, np.uint16) << 8 | self._low_bytes
        self.steps.append("16 bits a channel")
        colour, alpha = np.split(stored / np.float32(65535), [3], 2)
        if (key := self._image.info.get("transparency")) is not None:
            alpha = (stored != key).any(2, keepdims=True).astype(np.float32)
        if alpha.size and channels == 4:
            colour = np.concatenate([colour, alpha], 2)
        elif alpha.size:
            colour = colour * alpha + (1 - alpha)
            self.steps.append("laid over white")
        if channels == 1:
            colour = colour @ _LUMA
            self.steps.append("RGB to grey")
        return [Image.fromarray(plane) for plane in np.moveaxis(colour, 2, 0)]

    def _without_white(self, contents: str) -> ArgumentError:
        return ArgumentError(
            f"image {self._path} holds {contents}, and does not say which value is white; "
            "save it with 8 or 16 unsigned bits, or give a .npy file"
        )
