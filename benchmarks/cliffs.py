"""A sweep that finds slow cases by itself: one thread, beside NumPy or ONNX Runtime, the worst first."""

import argparse
import os
import re
import time
from collections.abc import Callable, Sequence

# Before NumPy starts its threads.
os.environ |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "INLOCO_NUM_THREADS"), "1")

import numpy as np
import onnx

import inloco as il
from benchmarks.cliff_cases import CASES, Case, Operand
from benchmarks.libraries.onnxruntime import open_session
from benchmarks.tables import figure, table, verdict

_NAMES = "xyz"
_TURN_SECONDS = 0.01
# A case that comes out over its limit is measured again, with this many times the rounds.
_SECOND_ROUNDS = 5

Contestants = tuple[Callable[[], np.ndarray], Callable[[], np.ndarray]]


def _functions(case: Case, arrays: Sequence[np.ndarray]) -> Contestants:
    function = eval(f"lambda {', '.join(_NAMES[: len(arrays)])}: {case.work}", {"np": np})
    jitted = il.jit(function)
    return lambda: jitted(*arrays), lambda: function(*arrays)


def _models(case: Case, arrays: Sequence[np.ndarray], random: np.random.Generator) -> Contestants:
    feeds = dict(zip(_NAMES, arrays, strict=False))
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(f"{header} case ({inputs}) => (float[] out) {{ {case.work} }}")
    for name, value in case.weights:
        array = value.made(random) if isinstance(value, Operand) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    program, session = il.load(model), open_session(model.SerializeToString())
    return lambda: program(*arrays), lambda: session.run(None, feeds)[0]


def _turn(run: Callable[[], object]) -> float:
    """The best of some runs, by the wall clock. In a virtual machine a thread's own clock can stand still."""
    samples = []
    while len(samples) < 2 or sum(samples) < _TURN_SECONDS:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return min(samples)


def measure(case: Case, rounds: int) -> tuple[float, float]:
    """inloco's seconds and the peer's."""
    random = np.random.default_rng(0)
    arrays = [each.made(random) for each in case.operands]
    own, peer = _models(case, arrays, random) if case.is_model else _functions(case, arrays)
    # NumPy adds up a column one row after another, and so strays by this much.
    np.testing.assert_allclose(own(), peer(), rtol=2e-3, atol=1e-4, strict=True, err_msg=str(case))
    own_seconds, peer_seconds = np.min([[_turn(own), _turn(peer)] for _ in range(rounds)], axis=0)
    return own_seconds, peer_seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for families or cases")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contestant")
    parser.add_argument("--rows", type=int, default=20, help="list at least this many")
    arguments = parser.parse_args()
    cases = [case for case in CASES if re.search(arguments.pattern, f"{case.family}: {case}")]
    if not cases:
        parser.error(f"no case matches {arguments.pattern!r}")
    timed = [(case, *measure(case, arguments.rounds)) for case in cases]
    # Only now, when any noisy moment has passed.
    for number, (case, own, peer) in enumerate(timed):
        if own > case.limit * peer:
            timed[number] = case, *measure(case, _SECOND_ROUNDS * arguments.rounds)
    timed.sort(key=lambda each: each[2] * each[0].limit / each[1])
    misses = sum(own > case.limit * peer for case, own, peer in timed)
    lines = [
        {"Family": case.family, "Case": str(case), "inloco": figure(own * 1e3, "ms")}
        | {
            "Peer": figure(peer * 1e3, "ms"),
            "Multiple": f"{own / peer:.2f}x",
            "Met": verdict(own <= case.limit * peer),
        }
        for case, own, peer in timed[: max(misses, arguments.rows)]
    ]
    print(table(f"{misses} of {len(cases)} cases are over their limit", lines))


if __name__ == "__main__":
    main()
