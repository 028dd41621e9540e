"""DirectML's reductions, scans and top-k."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
