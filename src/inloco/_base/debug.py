"""`INLOCO_DEBUG`, which prints the results of the compiler's steps."""

import os
import sys

from inloco._base.errors import ArgumentError
from inloco._base.log import printable

_STEPS = ("passes", "kernels", "asm")


def steps() -> list[str]:
    """Those whose results are asked for."""
    words = os.environ.get("INLOCO_DEBUG", "").lower().replace(",", " ").split()
    for word in words:
        if word not in _STEPS:
            raise ArgumentError(f"INLOCO_DEBUG takes any of {', '.join(_STEPS)}, and not {word!r}")
    return words


def show(heading: str, text: str) -> None:
    # In one piece, so that the output of threads does not mingle.
    print(f"== {printable(heading)}\n{text.rstrip()}\n", end="", file=sys.stderr, flush=True)
