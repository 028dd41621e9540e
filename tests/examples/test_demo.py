"""The examples that need no download, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder):
    return subprocess.check_output([sys.executable, EXAMPLES / name], cwd=folder, text=True)


def test_the_demo_matches_numpy_prints_both_times_and_catches_a_nan(tmp_path):
    photo, network, checked = run("demo.py", tmp_path).split("\n\n")
    assert "uint8 (1080, 1920, 3) -> float32 (3, 1096, 1936)" in photo
    assert re.search(r"kernels +1\n", photo)
    assert "largest difference 0\n" in photo
    assert "float32 (512, 256) -> float32 (512, 100)" in network
    for part in (photo, network):
        assert "matches NumPy" in part
        assert re.search(r"inloco +[\d.]+ ms, [\d.]+x NumPy's speed\n +NumPy +[\d.]+ ms", part)
    source = (EXAMPLES / "demo.py").read_text(encoding="utf-8").splitlines()
    line = source.index("    logarithms = il.log(probabilities)") + 1
    assert re.search(r"unchecked +\[[\d.]+ +nan\]", checked)
    assert f"multiply at demo.py:{line + 1} made NaN at index (1, 2) from 0.0, -inf\n" in checked
    assert f"log at demo.py:{line} made -Inf at index (1, 2) from 0.0\n" in checked


def test_the_decoder_neither_compiles_nor_copies_its_cache_at_each_step(tmp_path):
    output = run("decoder_cache.py", tmp_path)
    assert "matches NumPy" in output
    assert " 0 traces and 0 kernels after the first 2 steps" in output
    assert "the caches moved in 0 steps" in output
    allocated, cache = re.search(r"at most (\d+) bytes in a step; a cache has (\d+)", output).groups()
    assert int(allocated) < int(cache) / 8
