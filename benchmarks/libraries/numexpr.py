"""numexpr, with each expression compiled beforehand."""

from collections.abc import Callable
from typing import Any

import numexpr
import numpy as np

from benchmarks import constants
from benchmarks.libraries import Forms, Spellings, Task


def expression(text: str, **values: Any) -> Callable[..., np.ndarray]:
    """Constants go in as float32 arguments, because a literal would make the work float64."""
    operands = [np.array(value, np.float32) for value in values.values()]
    # To numexpr, Python's float stands for float32.
    compiled = {
        np.dtype(dtype): numexpr.NumExpr(text, [("x", kind), *((name, float) for name in values)])
        for dtype, kind in ((np.float32, float), (np.float64, np.double))
    }
    return lambda x, out: compiled[x.dtype](
        x, *operands, out=out, casting="same_kind", ex_uses_vml=numexpr.use_vml
    )


normalise = expression(
    "(x - means) * scales",
    means=np.reshape(constants.CHANNEL_MEANS, (3, 1, 1)),
    scales=np.reshape(constants.CHANNEL_SCALES, (3, 1, 1)),
)


def photo(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """numexpr has neither padding nor bytes, so NumPy does those."""
    out[...] = np.pad(x.transpose(2, 0, 1), constants.PADDING, mode="reflect")
    return normalise(out, out)


SPELLINGS: Spellings = {
    "chain": [
        expression(
            text.format(y="(x * scale + bias)"),
            scale=constants.SCALE,
            bias=constants.BIAS,
            slope=constants.SLOPE,
            lowest=constants.LOWEST,
            highest=constants.HIGHEST,
        )
        for text in (
            "minimum(maximum(maximum({y}, {y} * slope), lowest), highest)",
            "where({y} < 0, where({y} * slope < lowest, lowest, {y} * slope), "
            "where({y} > highest, highest, {y}))",
        )
    ],
    "softplus": [expression("alpha * log1p(exp(beta * x))", alpha=constants.ALPHA, beta=constants.BETA)],
    **{name: [expression(f"{name}(x)")] for name in ("tan", "exp", "log", "tanh", "sin")},
    "photo": [photo],
}


def forms(task: Task) -> Forms:
    out = np.empty(task.expected.shape, task.expected.dtype)
    return {
        str(number): lambda spelling=spelling: spelling(*task.arguments, out)
        for number, spelling in enumerate(SPELLINGS.get(task.work, []))
    }
