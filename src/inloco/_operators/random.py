"""Random numbers from a counter: each element is a hash of a key and its own position.

So they fuse like any other element-wise work, and do not depend on the number of threads.
"""

from __future__ import annotations

import math

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from inloco._base.symbolic import Shape, dot, packed_strides
from inloco._graph import nodes
from inloco._operators.arithmetic import sqrt
from inloco._operators.formulas import formula
from inloco._operators.functions import cos, log1p
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor

# The constants of the SplitMix64 generator.
_INCREMENT, _FACTORS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in zip((30, 27), _FACTORS, strict=True):
        bits = (bits ^ (bits >> shift)) * factor
    return bits ^ (bits >> 31)


def key_at(seed: int, count: Tensor) -> Tensor:
    """The key of a seed's draw number `count`, a uint64."""
    return _mixed((count + 1) * _INCREMENT + seed)


def uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """From 0 up to but not including 1, in the finest even steps that the type has."""
    positions = formula(dot(nodes.axes(len(shape)), packed_strides(shape)) + 1, shape, UINT64)
    digits = {FLOAT64: 53, FLOAT32: 24, FLOAT16: 11}.get(dtype, 8)
    bits = _mixed(positions * _INCREMENT + key) >> (64 - digits)
    return as_tensor(as_tensor(bits, INT64 if dtype == FLOAT64 else INT32), dtype) * 2.0**-digits


def normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """By the Box-Muller transform. 16-bit floats are left in float32."""
    radius, angle = (uniform(each, shape, dtypes.widened(dtype)) for each in (key, _mixed(~key)))
    return sqrt(log1p(-radius) * -2) * cos(angle * math.tau)
