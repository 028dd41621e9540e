"""NumPy, in place wherever it can be."""

from functools import cache, partial

import numpy as np

from benchmarks import constants
from benchmarks.libraries import Forms, Spellings, Task, placed

# NumPy takes a 0-d array of the right type faster than a Python number.
SCALE, BIAS, SLOPE, LOWEST, HIGHEST, ALPHA, BETA = (
    np.array(getattr(constants, name), np.float32)
    for name in ("SCALE", "BIAS", "SLOPE", "LOWEST", "HIGHEST", "ALPHA", "BETA")
)
MEANS = np.float32(constants.CHANNEL_MEANS).reshape(3, 1, 1)
SCALES = np.float32(constants.CHANNEL_SCALES).reshape(3, 1, 1)


@cache
def scratch(count: int) -> np.ndarray:
    return np.empty(count, np.float32)


def activate(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    out = np.multiply(x, SCALE, out=out)
    np.add(out, BIAS, out=out)
    return np.maximum(out, np.multiply(out, SLOPE, out=scratch(x.size)), out=out)


def chain(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    out = activate(x, out)
    return out.clip(LOWEST, HIGHEST, out=out)


def chain_without_clip(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    out = activate(x, out)
    return np.minimum(np.maximum(out, LOWEST, out=out), HIGHEST, out=out)


def softplus(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """It overflows for large arguments, which the inputs avoid; `logaddexp` is not vectorised."""
    out = np.multiply(x, BETA, out=out)
    return np.multiply(np.log1p(np.exp(out, out=out), out=out), ALPHA, out=out)


def photo(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """Padding comes first, while a pixel is still a byte."""
    out = np.subtract(np.pad(x.transpose(2, 0, 1), constants.PADDING, mode="reflect"), MEANS, out=out)
    return np.multiply(out, SCALES, out=out)


def assign(variable: np.ndarray, values: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    variable[constants.SLICE] = values
    return variable


def all_finite(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    return np.asarray(np.isfinite(x).all())


def finite_extremes(x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    return np.isfinite(x.max()) & np.isfinite(x.min())


SPELLINGS: Spellings = {
    "check": [all_finite, finite_extremes],
    "assign": [assign],
    "chain": [chain, chain_without_clip],
    "softplus": [softplus],
    "tan": [np.tan],
    "exp": [np.exp],
    "log": [np.log],
    "tanh": [np.tanh],
    "sin": [np.sin],
    "photo": [photo],
}


def forms(task: Task) -> Forms:
    out = placed(np.zeros(task.expected.shape, task.expected.dtype))
    return {
        each.__name__: partial(each, *map(placed, task.arguments), out=out)
        for each in SPELLINGS.get(task.work, [])
    }
