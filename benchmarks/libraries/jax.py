"""`jax.jit` on placed arrays, both allocating its result and reusing a donated one."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from benchmarks import constants
from benchmarks.constants import ALPHA, BETA, BIAS, HIGHEST, LOWEST, PADDING, SCALE, SLOPE
from benchmarks.libraries import Forms, Spellings, Task

MEANS = np.float32(constants.CHANNEL_MEANS).reshape(3, 1, 1)
SCALES = np.float32(constants.CHANNEL_SCALES).reshape(3, 1, 1)


def normalise(planes: Array) -> Array:
    return (planes.astype(jnp.float32) - MEANS) * SCALES


SPELLINGS: Spellings = {
    "check": [lambda x: jnp.isfinite(x).all(), lambda x: jnp.isfinite((x * 0).sum())],
    "chain": [lambda x: jnp.clip(jax.nn.leaky_relu(x * SCALE + BIAS, SLOPE), LOWEST, HIGHEST)],
    "softplus": [lambda x: jax.nn.softplus(x * BETA) * ALPHA],
    "tan": [jnp.tan],
    "exp": [jnp.exp],
    "log": [jnp.log],
    "tanh": [jnp.tanh],
    "sin": [jnp.sin],
    "photo": [
        lambda x: jnp.pad(normalise(x.transpose(2, 0, 1)), PADDING, mode="reflect"),
        lambda x: normalise(jnp.pad(x.transpose(2, 0, 1), PADDING, mode="reflect")),
    ],
}


def allocating(spelling: Callable[..., Array], arguments: Sequence[Array]) -> Callable[[], Array]:
    function = jax.jit(spelling)
    return lambda: function(*arguments).block_until_ready()


def donating(spelling: Callable[..., Array], arguments: Sequence[Array], out: Array) -> Callable[[], Array]:
    """`spelling` takes the donated array first."""
    function = jax.jit(spelling, donate_argnums=0, keep_unused=True)

    def call() -> Array:
        nonlocal out
        out = function(out, *arguments).block_until_ready()
        return out

    return call


def _ignoring_first(spelling: Callable[..., Array], _: Array, *values: Array) -> Array:
    return spelling(*values)


def forms(task: Task) -> Forms:
    jax.config.update("jax_enable_x64", task.expected.dtype == np.float64)
    arguments = [jnp.array(each) for each in task.arguments]
    if task.work == "assign":
        return {
            "donating": donating(
                lambda out, values: out.at[constants.SLICE].set(values), arguments[1:], arguments[0]
            )
        }
    result: Forms = {}
    for number, spelling in enumerate(SPELLINGS.get(task.work, [])):
        result[f"allocating {number}"] = allocating(spelling, arguments)
        result[f"donating {number}"] = donating(
            partial(_ignoring_first, spelling), arguments, jnp.zeros_like(task.expected)
        )
    return result
