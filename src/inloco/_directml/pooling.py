"""DirectML's pooling operators."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
