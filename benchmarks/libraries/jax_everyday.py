"""The everyday functions under `jax.jit`. Masks take the place of slices whose lengths vary."""

import jax
import numpy as np
from jax import numpy as jnp
from jax.lax import dynamic_slice, fori_loop, while_loop

from benchmarks.everyday.functions import FRAME, HOP, SOFTENING, TIME_STEP
from benchmarks.libraries import Forms, Task


def _dot(left, right, length):
    return jnp.where(jnp.arange(len(left)) < length, left, 0) @ right


def cholesky(a):
    def row(i, a):
        a = fori_loop(0, i, lambda j, a: a.at[i, j].set((a[i, j] - _dot(a[i], a[j], j)) / a[j, j]), a)
        return a.at[i, i].set(jnp.sqrt(a[i, i] - _dot(a[i], a[i], i)))

    return jnp.tril(fori_loop(0, len(a), row, a))


def lu(a):
    def row(i, a):
        a = fori_loop(0, i, lambda j, a: a.at[i, j].set((a[i, j] - _dot(a[i], a[:, j], j)) / a[j, j]), a)
        return fori_loop(i, len(a), lambda j, a: a.at[i, j].add(-_dot(a[i], a[:, j], i)), a)

    return fori_loop(0, len(a), row, a)


def gram_schmidt(a):
    n = a.shape[1]

    def column(k, state):
        a, q, r = state
        length = jnp.linalg.norm(a[:, k])
        unit = a[:, k] / length

        def project(j, state):
            a, r = state
            share = unit @ a[:, j]
            return a.at[:, j].add(-unit * share), r.at[k, j].set(share)

        a, r = fori_loop(k + 1, n, project, (a, r.at[k, k].set(length)))
        return a, q.at[:, k].set(unit), r

    return fori_loop(0, n, column, (a, jnp.zeros_like(a), jnp.zeros((n, n))))[1:]


def triangular_solve(lower, b):
    # What is not yet solved is 0, so this needs no mask.
    return fori_loop(
        0, len(b), lambda i, x: x.at[i].set((b[i] - lower[i] @ x) / lower[i, i]), jnp.zeros_like(b)
    )


def gauss_seidel(a, sweeps):
    def row(i, a):
        def cell(j, a):
            return a.at[i, j].set((a[i - 1, j] + a[i, j - 1] + a[i, j] + a[i, j + 1] + a[i + 1, j]) / 5)

        return fori_loop(1, a.shape[1] - 1, cell, a)

    return fori_loop(0, sweeps, lambda _, a: fori_loop(1, len(a) - 1, row, a), a)


def floyd_warshall(edges):
    return fori_loop(0, len(edges), lambda k, paths: jnp.minimum(paths, paths[:, k, None] + paths[k]), edges)


def heat_stencil(start, steps):
    def step(_, u):
        inner = u[1:-1, 1:-1]
        change = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
        return u.at[1:-1, 1:-1].set(inner + change)

    return fori_loop(0, steps, step, start)


def n_bodies(start, masses, steps):
    def step(_, state):
        positions, velocities = state
        dx, dy, dz = (positions[:, axis] - positions[:, axis, None] for axis in range(3))
        pull = dx**2 + dy**2 + dz**2
        pull = jnp.where(pull > 0, (pull + SOFTENING**2) ** -1.5, pull)
        velocities += TIME_STEP * jnp.hstack([(each * pull) @ masses for each in (dx, dy, dz)])
        return positions + TIME_STEP * velocities, velocities

    return fori_loop(0, steps, step, (start, jnp.zeros_like(start)))[0]


def _escape_time(c, limit):
    def goes_on(state):
        z, count = state
        return (z.real**2 + z.imag**2 < 4) & (count < limit)

    return while_loop(goes_on, lambda state: (state[0] * state[0] + c, state[1] + 1), (c, jnp.int64(0)))[1]


def mandelbrot(reals, imaginaries, limit):
    return jax.lax.map(lambda y: jax.lax.map(lambda x: _escape_time(x + 1j * y, limit), reals), imaginaries)


def mandelbrot_by_rows(reals, imaginaries, limit):
    return jax.lax.map(lambda y: jax.vmap(lambda x: _escape_time(x + 1j * y, limit))(reals), imaginaries)


def k_means(points, start, steps):
    def step(_, centres):
        labels = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
        members = (labels == jnp.arange(len(centres))[:, None]).astype(points.dtype)
        return members @ points / members.sum(axis=1, keepdims=True)

    return fori_loop(0, steps, step, start)


def histogram(samples):
    counts, edges = jnp.histogram(samples, 256)
    return counts / (samples.size * jnp.diff(edges))


def convolution(image, weights):
    out = jnp.empty((image.shape[0] - weights.shape[0] + 1, image.shape[1] - weights.shape[1] + 1))

    def row(i, out):
        def cell(j, out):
            return out.at[i, j].set((dynamic_slice(image, (i, j), weights.shape) * weights).sum())

        return fori_loop(0, out.shape[1], cell, out)

    return fori_loop(0, len(out), row, out)


def log_mel(audio, filters):
    frames = audio[jnp.arange(0, len(audio) - FRAME + 1, HOP)[:, None] + jnp.arange(FRAME)]
    power = jnp.abs(jnp.fft.rfft(frames * np.hanning(FRAME))) ** 2
    return jnp.log10(jnp.maximum(power @ filters, 1e-10))


def forms(task: Task) -> Forms:
    """One for each function whose name starts with the work's."""
    jax.config.update("jax_enable_x64", True)
    arguments = [jnp.array(each) for each in task.arguments]
    found = {name: jax.jit(each) for name, each in globals().items() if name.startswith(task.work)}
    return {name: lambda each=each: jax.block_until_ready(each(*arguments)) for name, each in found.items()}
