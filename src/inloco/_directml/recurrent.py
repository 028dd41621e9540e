"""DirectML's recurrent layers."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
