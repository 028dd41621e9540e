"""DirectML's gathers and scatters."""

from inloco._directml.rows import Row

ROWS: dict[str, Row] = {}
