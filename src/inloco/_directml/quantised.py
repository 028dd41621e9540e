"""DirectML's quantised operators."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
