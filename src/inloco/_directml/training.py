"""DirectML's operators for training."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
