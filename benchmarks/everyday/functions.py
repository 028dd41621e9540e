"""Everyday kernels, as a NumPy user would write them.

Outside `jit`, `il.range` is `range` and `il.while_loop` a plain loop, so NumPy runs the same text.
"""

import numpy as np

import inloco as il

TIME_STEP, SOFTENING = 0.01, 0.1
FRAME, HOP = 512, 160


def cholesky(matrix):
    a = matrix.copy()
    for i in il.range(len(a)):
        for j in il.range(i):
            a[i, j] -= a[i, :j] @ a[j, :j]
            a[i, j] /= a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
    return np.tril(a)


def lu(matrix):
    a, n = matrix.copy(), matrix.shape[0]
    for i in il.range(n):
        for j in il.range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in il.range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def gram_schmidt(matrix):
    a, n = matrix.copy(), matrix.shape[1]
    q, r = np.zeros_like(a), np.zeros((n, n))
    for k in il.range(n):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in il.range(k + 1, n):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


def triangular_solve(lower, b):
    x = np.zeros(b.shape)
    for i in il.range(b.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def gauss_seidel(grid, sweeps):
    a = grid.copy()
    for _ in il.range(sweeps):
        for i in il.range(1, a.shape[0] - 1):
            for j in il.range(1, a.shape[1] - 1):
                a[i, j] = (a[i - 1, j] + a[i, j - 1] + a[i, j] + a[i, j + 1] + a[i + 1, j]) / 5
    return a


def floyd_warshall(edges):
    paths = edges.copy()
    for k in il.range(paths.shape[0]):
        paths = np.minimum(paths, paths[:, k : k + 1] + paths[k])
    return paths


def heat_stencil(start, steps):
    u = start.copy()
    for _ in il.range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u


def n_bodies(start, masses, steps):
    positions, velocities = start.copy(), np.zeros_like(start)
    for _ in il.range(steps):
        x, y, z = positions[:, 0:1], positions[:, 1:2], positions[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        pull = dx**2 + dy**2 + dz**2
        is_other = pull > 0
        pull[is_other] = (pull[is_other] + SOFTENING**2) ** -1.5
        velocities += TIME_STEP * np.hstack(
            ((dx * pull) @ masses, (dy * pull) @ masses, (dz * pull) @ masses)
        )
        positions += TIME_STEP * velocities
    return positions


def escape_time(c, limit):
    def goes_on(state):
        z, count = state
        return (z.real**2 + z.imag**2 < 4) & (count < limit)

    def step(state):
        z, count = state
        return z * z + c, count + 1

    return il.while_loop(goes_on, step, (c, 0))[1]


def mandelbrot(reals, imaginaries, limit):
    counts = np.zeros((imaginaries.shape[0], reals.shape[0]), np.int64)
    for i in il.range(imaginaries.shape[0]):
        for j in il.range(reals.shape[0]):
            counts[i, j] = escape_time(reals[j] + 1j * imaginaries[i], limit)
    return counts


def k_means(points, start, steps):
    centres = start.copy()
    for _ in il.range(steps):
        labels = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
        for k in il.range(centres.shape[0]):
            centres[k] = points[labels == k].mean(axis=0)
    return centres


def histogram(samples):
    counts, edges = np.histogram(samples, 256)
    return counts / (samples.size * np.diff(edges))


def convolution(image, weights):
    out = np.empty((image.shape[0] - weights.shape[0] + 1, image.shape[1] - weights.shape[1] + 1))
    for i in il.range(out.shape[0]):
        for j in il.range(out.shape[1]):
            total = 0.0
            for row in il.range(weights.shape[0]):
                for column in il.range(weights.shape[1]):
                    total += image[i + row, j + column] * weights[row, column]
            out[i, j] = total
    return out


def log_mel(audio, filters):
    frames = np.lib.stride_tricks.sliding_window_view(audio, FRAME)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME))) ** 2
    return np.log10(np.maximum(power @ filters, 1e-10))
