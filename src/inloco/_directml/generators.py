"""DirectML's operators that make a tensor."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
