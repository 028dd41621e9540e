"""The everyday functions under `numba.njit`. Some are rewritten, as far as Numba needs or for `prange`."""

import warnings
from functools import partial
from types import FunctionType, ModuleType

import numba
import numpy as np

from benchmarks.everyday import functions
from benchmarks.everyday.functions import FRAME, HOP, SOFTENING, TIME_STEP
from benchmarks.libraries import Forms, Task

# The others have steps too small to share, or broadcast, which Numba's parallel loops refuse.
PARALLEL = ("heat_stencil", "mandelbrot", "convolution", "log_mel")
njit = partial(numba.njit, error_model="numpy")


def heat_stencil(start, steps):
    """A parallel `+=` would read what it has just written."""
    u, new = start.copy(), start.copy()
    for _ in range(steps):
        inner = u[1:-1, 1:-1]
        new[1:-1, 1:-1] = inner + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
        u, new = new, u
    return u


def n_bodies(start, masses, steps):
    """A mask may have only one axis."""
    positions, velocities = start.copy(), np.zeros_like(start)
    for _ in range(steps):
        x, y, z = positions[:, 0:1], positions[:, 1:2], positions[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        pull = dx**2 + dy**2 + dz**2
        pull = np.where(pull > 0, (pull + SOFTENING**2) ** -1.5, pull)
        velocities += TIME_STEP * np.hstack(
            ((dx * pull) @ masses, (dy * pull) @ masses, (dz * pull) @ masses)
        )
        positions += TIME_STEP * velocities
    return positions


def mandelbrot(reals, imaginaries, limit):
    counts = np.zeros((imaginaries.shape[0], reals.shape[0]), np.int64)
    for i in numba.prange(imaginaries.shape[0]):
        for j in range(reals.shape[0]):
            z = c = reals[j] + 1j * imaginaries[i]
            count = 0
            while z.real**2 + z.imag**2 < 4 and count < limit:
                z, count = z * z + c, count + 1
            counts[i, j] = count
    return counts


def k_means(points, start, steps):
    """`mean` takes no axis."""
    centres = start.copy()
    for _ in range(steps):
        labels = ((np.expand_dims(points, 1) - centres) ** 2).sum(axis=2).argmin(axis=1)
        for k in range(centres.shape[0]):
            members = points[labels == k]
            centres[k] = members.sum(axis=0) / len(members)
    return centres


def convolution(image, weights):
    out = np.empty((image.shape[0] - weights.shape[0] + 1, image.shape[1] - weights.shape[1] + 1))
    for i in numba.prange(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for row in range(weights.shape[0]):
                for column in range(weights.shape[1]):
                    total += image[i + row, j + column] * weights[row, column]
            out[i, j] = total
    return out


@njit
def rfft(frames):
    """Numba has none, so this calls NumPy's."""
    with numba.objmode(spectra="complex128[:, ::1]"):
        spectra = np.fft.rfft(frames)
    return spectra


def log_mel(audio, filters):
    frames = np.lib.stride_tricks.sliding_window_view(audio, FRAME)[::HOP]
    power = np.abs(rfft(frames * np.hanning(FRAME))) ** 2
    return np.log10(np.maximum(power @ filters, 1e-10))


def _with_plain_range(function: FunctionType) -> FunctionType:
    plain = ModuleType("plain")
    plain.range = range
    return FunctionType(function.__code__, function.__globals__ | {"il": plain})


def forms(task: Task) -> Forms:
    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    function = globals().get(task.work) or _with_plain_range(getattr(functions, task.work))
    ways = (False, True) if task.work in PARALLEL else (False,)
    return {f"parallel={each}": partial(njit(function, parallel=each), *task.arguments) for each in ways}
