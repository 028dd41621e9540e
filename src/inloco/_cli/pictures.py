"""Reading image files, through Pillow."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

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

# Pillow logs some faults as well as raising them, which would add a line to our message.
logging.getLogger("PIL").addHandler(logging.NullHandler())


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
                    turn = _TURNS.get(image.getexif().get(_Tag.Orientation, 1))
                    has_frames = getattr(image, "is_animated", False)
                    self._image = ImageOps.exif_transpose(image) or image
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
        is_deep = self._image.mode.startswith(("I", "F"))
        image = self._deep_grey() if is_deep else self._in_mode(_MODES[channels])
        if image.size != (width, height):
            is_stretched = abs(width * self.height - height * self.width) > max(self.width, self.height)
            self.steps.append(
                f"{'stretched' if is_stretched else 'resized'} to {width} wide and {height} high"
            )
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        values = np.asarray(image, np.float32).reshape(height, width, -1)
        if not is_deep:
            return values / np.float32(255)
        if channels > 1:
            self.steps.append(f"grey to {_MODES[channels]}")
        return np.concatenate([*[values] * min(channels, 3), *[np.ones_like(values)] * (channels == 4)], 2)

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

    def _without_white(self, contents: str) -> ArgumentError:
        return ArgumentError(
            f"image {self._path} holds {contents}, and does not say which value is white; "
            "save it with 8 or 16 unsigned bits, or give a .npy file"
        )
