"""The everyday rows: a function of `functions.py` each, with its arguments. All are in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.everyday import functions

TOLERANCE = 1e-9


class Case(NamedTuple):
    function: Callable[..., Any]
    # With a place for the size.
    title: str
    size: int
    inputs: Callable[[np.random.Generator, int], tuple[Any, ...]]

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    def arguments(self, size: int) -> tuple[Any, ...]:
        return self.inputs(np.random.default_rng(0), size)


def _definite(random: np.random.Generator, size: int) -> tuple[np.ndarray]:
    noise = random.random((size, size))
    return (noise + noise.T + size * np.eye(size),)


def _triangular(random: np.random.Generator, size: int) -> tuple[np.ndarray, ...]:
    return np.tril(*_definite(random, size)), random.random(size)


def _clusters(random: np.random.Generator, size: int) -> tuple[Any, ...]:
    centres = random.uniform(-3, 3, (8, 16))
    points = centres[np.arange(size) % len(centres)] + random.normal(size=(size, centres.shape[1]))
    return points, points[: len(centres)].copy(), 10


def _speech(random: np.random.Generator, size: int) -> tuple[np.ndarray, ...]:
    """Noise at 16 kHz, and 80 triangular filters that are evenly spaced in mels."""
    edges = np.geomspace(700, 8700, 82) - 700
    hertz = np.linspace(0, 8000, functions.FRAME // 2 + 1)
    filters = [np.interp(hertz, edges[first : first + 3], [0, 1, 0]) for first in range(80)]
    return random.normal(size=functions.FRAME + functions.HOP * (size - 1)), np.stack(filters, axis=1)


CASES = (
    Case(functions.cholesky, "{0} x {0}", 300, _definite),
    Case(functions.lu, "{0} x {0}", 250, _definite),
    Case(functions.gram_schmidt, "{0} x {0}", 200, _definite),
    Case(functions.triangular_solve, "{0} x {0}", 3000, _triangular),
    Case(functions.gauss_seidel, "{0} x {0}, 10 sweeps", 150, lambda random, n: (random.random((n, n)), 10)),
    Case(functions.floyd_warshall, "{} nodes", 350, lambda random, n: (random.random((n, n)),)),
    Case(functions.heat_stencil, "{0} x {0}, 500 steps", 200, lambda random, n: (random.random((n, n)), 500)),
    Case(
        functions.n_bodies,
        "{} bodies, 20 steps",
        300,
        lambda random, n: (random.normal(size=(n, 3)), random.random((n, 1)) / n, 20),
    ),
    Case(
        functions.mandelbrot,
        "{0} x {0}, up to 100 steps",
        80,
        lambda _, n: (np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n), 100),
    ),
    Case(functions.k_means, "{} x 16, 8 centres, 10 steps", 20_000, _clusters),
    Case(functions.histogram, "{} samples, 256 bins", 2_000_000, lambda random, n: (random.normal(size=n),)),
    Case(
        functions.convolution,
        "{0} x {0} by 5 x 5",
        150,
        lambda random, n: (random.random((n, n)), random.random((5, 5))),
    ),
    Case(functions.log_mel, "{} frames of 512, 80 bands", 6000, _speech),
)
