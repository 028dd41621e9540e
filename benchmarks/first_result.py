"""From a new process with an empty cache to its first jitted result, imports included."""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.constants import BIAS, HIGHEST, LOWEST, SCALE, SLOPE
from benchmarks.contest import Contest, alternating
from benchmarks.libraries.numpy import chain
from benchmarks.tables import figure, rating, table

ROWS = ("first-result",)
TARGET = 3
COUNT = 1024
SCRIPT = """
import numpy, {package}
chain = {package}.jit(lambda x: {clip}({leaky_relu}(x * {scale} + {bias}, {slope}), {lowest}, {highest}))
print(chain(numpy.linspace(-4, 4, {count}, dtype="float32")).tolist(), flush=True)
"""
NAMES = {
    "inloco": {"package": "inloco", "clip": "inloco.clip", "leaky_relu": "inloco.leaky_relu"},
    "jax.jit": {"package": "jax", "clip": "jax.numpy.clip", "leaky_relu": "jax.nn.leaky_relu"},
}


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    contestants = ["inloco", *["jax.jit"] * contest.has("jax", "jax.jit")]
    # A round that is not counted brings the libraries' files into memory.
    for name in contestants:
        _seconds(name, contest)
    samples = defaultdict(list)
    for name in alternating(contestants, min(contest.settings.rounds, 5)):
        samples[name].append(_seconds(name, contest))
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    line = {"Work": "new process to first jitted result, empty cache"}
    line |= {name: figure(seconds, "s") for name, seconds in medians.items()}
    own = medians.pop("inloco")
    yield table("First result", [line | rating(own, medians.values(), TARGET)])


def _seconds(name: str, contest: Contest) -> float:
    script = SCRIPT.format(
        scale=SCALE, bias=BIAS, slope=SLOPE, lowest=LOWEST, highest=HIGHEST, count=COUNT, **NAMES[name]
    )
    environment = contest.environment()
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        # The clock stops at the result, not at the end of the interpreter's shutdown.
        printed = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{name}'s process ended with status {process.returncode}")
    expected = chain(np.linspace(-4, 4, COUNT, dtype=np.float32), out=None)
    np.testing.assert_allclose(json.loads(printed), expected, 1e-5, 1e-5, err_msg=name)
    return seconds
