"""Every DirectML operator type, gathered from the module of its family."""

from inloco._directml import (
    attention,
    elementwise,
    generators,
    indexing,
    matmuls,
    moving,
    norms,
    pooling,
    quantised,
    recurrent,
    reductions,
    regions,
    resampling,
    training,
)
from inloco._directml.rows import Row

_FAMILIES = (
    attention,
    elementwise,
    generators,
    indexing,
    moving,
    norms,
    pooling,
    matmuls,
    quantised,
    recurrent,
    reductions,
    regions,
    resampling,
    training,
)

TABLE: dict[str, Row] = {name: row for family in _FAMILIES for name, row in family.ROWS.items()}
