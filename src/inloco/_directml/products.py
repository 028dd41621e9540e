"""DirectML's matrix product and convolution."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
