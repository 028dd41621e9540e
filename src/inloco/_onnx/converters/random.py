"""Operators that draw at random. ONNX leaves the stream to each runtime, also for a given seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from inloco._base.errors import ArgumentError, ModelError, ShapeError, UnsupportedError
from inloco._base.symbolic import Shape
from inloco._graph import build
from inloco._models.arguments import Converter, scalar_value
from inloco._models.blocks import Block
from inloco._onnx.tensors import element_type
from inloco._operators import random, reductions, scans, types
from inloco._operators.functions import exp
from inloco._tracing.draws import Stream
from inloco._tracing.operands import as_sizes, as_tensor, widened
from inloco._tracing.tensor import Tensor
from inloco._tracing.variable import Variable

_Seed = Stream | float | None
_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)


@contextmanager
def refusing_draws(reason: str | None) -> Iterator[None]:
    """While a reason is given, tracing a node that really draws raises `UnsupportedError`."""
    token = _refusal.set(reason)
    try:
        yield
    finally:
        _refusal.reset(token)


def start_streams(block: Block) -> dict[str, Variable]:
    """Gives each seeded node a sequence of its own. The result has their counts of draws, by name.

    Without this, as when `check` runs a node again and again, a seed always gives its first draw.
    """
    counts: dict[str, Variable] = {}
    for node in block.all_nodes:
        attributes = vars(node)["attributes"]
        if node.operator in CONVERTERS and "seed" in attributes:
            name = f"draws_{len(counts)}"
            counts[name] = Variable(np.uint64(0))
            attributes["seed"] = Stream(_bits(attributes["seed"]), counts[name])
    return counts


def _bits(seed: float) -> int:
    return (int(np.float64(seed).view(INT64)) if isinstance(seed, float) else seed) % 2**64


def _key(seed: _Seed) -> Tensor:
    if reason := _refusal.get():
        raise UnsupportedError(reason)
    if isinstance(seed, int | float):
        return random.key_at(_bits(seed), as_tensor(0, UINT64))
    stream = seed or Stream()
    return random.key_at(stream.seed, Tensor(stream.hidden_count()))


def _float_type(code: int | None, default: DType = FLOAT32) -> DType:
    dtype = default if code is None else element_type(code)
    if not dtypes.is_float(dtype):
        raise ModelError(f"it draws floats, not {dtype}")
    return dtype


def _uniform(shape: Shape, dtype: DType, seed: _Seed, low: float, high: float) -> Tensor:
    unit = as_tensor(random.uniform(_key(seed), shape, dtype), dtypes.widened(dtype))
    return as_tensor(unit if (low, high) == (0, 1) else (1 - unit) * low + unit * high, dtype)


def _normal(shape: Shape, dtype: DType, seed: _Seed, mean: float, scale: float) -> Tensor:
    return as_tensor(random.normal(_key(seed), shape, dtype) * scale + mean, dtype)


def _bernoulli(chance: Tensor, *, dtype: int | None = None, seed: _Seed = None) -> Tensor:
    draws = random.uniform(_key(seed), chance.sizes, dtypes.widened(chance.dtype))
    return as_tensor(draws < chance, chance.dtype if dtype is None else element_type(dtype))


def _multinomial(logits: Tensor, *, dtype: int, sample_size: int, seed: _Seed = None) -> Tensor:
    if element_type(dtype) not in (INT32, INT64) or sample_size < 0:
        raise ModelError(f"it cannot draw {sample_size} samples of {element_type(dtype)}")
    if logits.ndim != 2 or logits.sizes[1] == 0:
        raise ShapeError(f"it needs a row of classes for each member, not shape {guards.spell(logits.sizes)}")
    logits = as_tensor(logits, FLOAT64)
    totals = scans.scan("add", exp(logits - reductions.reduce("maximum", logits, 1)), 1)
    draws = random.uniform(_key(seed), build.settle([logits.sizes[0], sample_size]), FLOAT64) * totals[:, -1:]
    return reductions.sum(totals[:, None, :-1] <= draws[:, :, None], 2, element_type(dtype))


def _dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    opset: int,
    seed: _Seed = None,
) -> tuple[Tensor, Tensor]:
    share = 0.0
    if training is not None and scalar_value(training, "training_mode"):
        share = scalar_value(ratio, "ratio") if isinstance(ratio, Tensor) else 0.5
    if not 0 <= share < 1:
        raise ArgumentError(f"ratio must be at least 0 and less than 1, not {share}")
    if not share:
        return x, types.ones_like(x, BOOL if opset >= 10 else x.dtype)
    is_kept = random.uniform(_key(seed), x.sizes, FLOAT32) >= share
    return as_tensor(widened(x) * is_kept / (1 - share), x.dtype), is_kept


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": lambda shape, dtype, mean, scale, seed=None: _normal(
        as_sizes(shape), _float_type(dtype), seed, mean, scale
    ),
    "RandomNormalLike": lambda x, mean, scale, dtype=None, seed=None: _normal(
        x.sizes, _float_type(dtype, x.dtype), seed, mean, scale
    ),
    "RandomUniform": lambda shape, dtype, low, high, seed=None: _uniform(
        as_sizes(shape), _float_type(dtype), seed, low, high
    ),
    "RandomUniformLike": lambda x, low, high, dtype=None, seed=None: _uniform(
        x.sizes, _float_type(dtype, x.dtype), seed, low, high
    ),
}
