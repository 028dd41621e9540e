"""Printing names that come from a file, which must stay plain text."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Output that goes to a file or a pipe is never wrapped.
_UNLIMITED_WIDTH = 1 << 20


def printable(text: str) -> str:
    """With control characters, and those that the terminal cannot encode, spelled as escapes."""
    escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def spell_shape(shape: Sequence[int | str] | None) -> str:
    return "any shape" if shape is None else f"({', '.join(map(str, shape))})"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)
