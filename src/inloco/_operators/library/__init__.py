"""NumPy's functions beyond the array API standard, for traced tensors. Importing them registers them."""

from inloco._operators.library import (  # noqa: F401
    calculus,
    choosing,
    closeness,
    correlation,
    diagonals,
    editing,
    histograms,
    linear_algebra,
    nan_reductions,
    quantiles,
    special,
    stacking,
    statistics,
    views,
)
