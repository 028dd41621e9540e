"""Finding the input files in a folder as people keep one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from inloco._base.errors import ArgumentError

ARRAY_SUFFIXES = (".npy", ".npz")
# What desktops, archivers, file servers and editors leave behind.
_LITTER = re.compile(
    r"\..*|~\$.*|.*~|.*:Zone\.Identifier|Icon\r|(eh)?thumbs\.db|desktop\.ini|__MACOSX|__pycache__|@eaDir"
    r"|\$RECYCLE\.BIN|System Volume Information",
    re.IGNORECASE | re.DOTALL,
)
# Pillow recognises these, but they are not pictures that it decodes.
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    # Those of other kinds, but not the litter.
    passed_over: list[Path]


def list_folder(folder: Path) -> Listing:
    """With its subfolders, in the order of a file manager."""
    from PIL import Image

    kinds = Image.registered_extensions()
    suffixes = {each for each, kind in kinds.items() if kind in Image.OPEN and kind not in _NOT_PICTURES}
    suffixes.update(ARRAY_SUFFIXES)
    listing, seen = Listing([], []), set()
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        # A link may lead back up.
        if (place := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = _wanted(folders)
        for path in (Path(parent, name) for name in _wanted(files)):
            # Reading a pipe would never end. A broken link is kept, so that it is reported.
            is_special = os.path.exists(path) and not os.path.isfile(path)
            is_input = path.suffix.lower() in suffixes and not is_special
            (listing.files if is_input else listing.passed_over).append(path)
    if not listing.files:
        others = f", only others such as {listing.passed_over[0].name}" if listing.passed_over else ""
        raise ArgumentError(f"folder {folder} has no .npy, .npz or image files{others}")
    return listing


def _wanted(names: list[str]) -> list[str]:
    def order(name: str) -> tuple[str, str]:
        return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name

    return sorted((name for name in names if not _LITTER.fullmatch(name)), key=order)


def _refuse(error: OSError) -> NoReturn:
    raise ArgumentError(f"cannot read folder {error.filename}: {error.strerror}") from None
