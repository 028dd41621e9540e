"""Plain operands."""

import numpy as np


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
