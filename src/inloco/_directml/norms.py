"""DirectML's normalisations."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
