"""Telling a TFLite model from others, without importing a parser."""

from __future__ import annotations

import os
from pathlib import Path

IDENTIFIER = b"TFL3"


def is_tflite(source: object) -> bool:
    """By the file identifier. The name counts only for a file that is too damaged or odd to tell."""
    if isinstance(source, bytes | bytearray | memoryview):
        view = memoryview(source)
        return (view.cast("B")[4:8] if view.c_contiguous and view.nbytes else bytes(view)[4:8]) == IDENTIFIER
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(os.fsdecode(source))
    is_so_named = path.suffix.lower() == ".tflite"
    try:
        # A look at a pipe would use up its first bytes.
        if not path.is_file():
            return is_so_named
        with path.open("rb") as stream:
            head = stream.read(8)
    except (OSError, ValueError):
        return is_so_named
    # An ONNX model starts with the tag of its version.
    return head[4:] == IDENTIFIER or (is_so_named and head[:1] != b"\x08")
