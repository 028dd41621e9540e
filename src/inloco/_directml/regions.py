"""DirectML's operators on regions of interest."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
