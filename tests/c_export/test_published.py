"""Published models from the sample program: the bits of Python, and no fault under Valgrind."""

import numpy as np
import pytest

import inloco as il
from benchmarks.published.catalogue import BLAZEFACE, DETECTOR, MINILM, SILERO
from tests.helpers.environment import needs_models
from tests.helpers.exported import build_sample, needs, needs_cc, run_sample

pytestmark = [needs_cc, needs_models, pytest.mark.cpu_only]
SIDES = range(32, 961, 32)
CASES = [
    pytest.param(BLAZEFACE, None, [(1, 128, 128, 3)], id="blazeface"),
    pytest.param(SILERO, {"input": (range(1, 4), 576)}, [(1, 576), (3, 576)], id="silero"),
    pytest.param(
        MINILM,
        {"input_ids": (range(1, 9), range(1, 257))},
        [(1, 16), (1, 1), (1, 128), (3, 77)],
        id="minilm",
        marks=pytest.mark.slow,
    ),
    pytest.param(
        DETECTOR,
        {"x": (1, 3, SIDES, SIDES)},
        [(1, 3, 64, 96), (1, 3, 480, 640)],
        id="detector",
        marks=pytest.mark.slow,
    ),
]
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]


@needs("valgrind")
@pytest.mark.parametrize(("model", "shapes", "sizes"), CASES)
def test_the_same_bits_and_no_fault(tmp_path, use_target, model, shapes, sizes):
    # Valgrind has neither AVX-512 nor VNNI.
    use_target("avx2")
    program = il.load(model.fetch())
    il.export(program, tmp_path, shapes, target="avx2")
    build_sample(tmp_path)
    assert (tmp_path / "a.out").stat().st_size < 1_000_000
    for number, each in enumerate(sizes):
        feeds = model.feeds(*each)
        expected = [result.tobytes() for result in program.run(feeds).values()]
        inputs, wrapper = [feeds[name] for name in program.inputs], [] if number else VALGRIND
        assert run_sample(tmp_path, inputs, len(expected), *wrapper, has_shapes=True)[0] == expected


@pytest.mark.slow
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize(("model", "shapes", "sizes"), CASES)
def test_aarch64_matches(tmp_path, model, shapes, sizes):
    program, feeds = il.load(model.fetch()), model.feeds(*sizes[0])
    il.export(program, tmp_path, shapes, target="neon")
    build_sample(tmp_path, "-static", compiler="aarch64-linux-gnu-gcc")
    inputs, expected = [feeds[name] for name in program.inputs], program.run(feeds).values()
    results, _ = run_sample(tmp_path, inputs, len(expected), "qemu-aarch64", has_shapes=True)
    for actual, wanted in zip(results, expected, strict=True):
        tolerance = 1e-4 * (np.ptp(wanted) or 1)
        np.testing.assert_allclose(
            np.frombuffer(actual, wanted.dtype), wanted.ravel(), rtol=0, atol=tolerance
        )
