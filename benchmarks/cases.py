"""The kernel rows.

To add one, add a line to `CASES`, and its work to `SPELLINGS` in each library that can do it.
NumPy's first spelling gives the expected result.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.constants import SLICE

# Makes a row's arguments, given a factor on their element count.
Inputs = Callable[[float], tuple[np.ndarray, ...]]
LARGE = 1 << 22


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    work: str
    inputs: Inputs
    target: float
    # Report the time of a call, and rate the slower of inloco's calls with and without `out=`.
    per_call: bool = False
    # How much longer than a threaded copy of the input inloco may take.
    copy_margin: float | None = None
    # Times are for one element of this argument, instead of the result.
    counted_argument: int | None = None
    # For `inloco.jit`.
    options: Mapping[str, Any] = field(default_factory=dict)


def uniform(count: int, dtype: str = "float32", low: float = -4, high: float = 4) -> Inputs:
    def inputs(size: float) -> tuple[np.ndarray, ...]:
        return (np.random.default_rng(0).uniform(low, high, max(1, round(count * size))).astype(dtype),)

    return inputs


def photograph(size: float) -> tuple[np.ndarray, ...]:
    from skimage import data, transform

    shape = [max(16, round(side * size**0.5)) for side in (1080, 1920)]
    return (transform.resize(data.coffee(), shape, order=1, preserve_range=True).astype(np.uint8, order="C"),)


def variable_and_values(size: float) -> tuple[np.ndarray, ...]:
    variable = np.zeros((max(1, round(32 * size)), 512, 1024), np.float32)
    return variable, np.random.default_rng(0).uniform(-4, 4, variable[SLICE].shape).astype(np.float32)


CASES = (
    Case("chain", "scale and bias, leaky ReLU, clip", "chain", uniform(LARGE), 1.2, copy_margin=0.15),
    Case("small", "scale and bias, leaky ReLU, clip", "chain", uniform(1024), 1.5, per_call=True),
    Case("softplus", "parametric softplus", "softplus", uniform(LARGE), 3),
    Case("tan", "tan", "tan", uniform(LARGE), 2),
    Case("exp64", "exp in float64", "exp", uniform(LARGE, "float64"), 1),
    Case("log64", "log in float64", "log", uniform(LARGE, "float64", 0.001, 100), 1),
    Case("tanh64", "tanh in float64", "tanh", uniform(LARGE, "float64"), 1),
    Case("sin64", "sin in float64", "sin", uniform(LARGE, "float64"), 1),
    Case("photo", "uint8 photo: normalise, to planes, reflect pad", "photo", photograph, 2),
    Case("check", "check_numerics", "check", uniform(LARGE), 1, counted_argument=0),
    Case("assign", "assign to v[:, ::2, 1::2]", "assign", variable_and_values, 1.5, counted_argument=1),
)
