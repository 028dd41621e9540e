"""The demo, run as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_matches_numpy_and_prints_both_times(tmp_path):
    output = subprocess.check_output([sys.executable, DEMO], cwd=tmp_path, text=True)
    photo, network = output.split("\n\n")
    assert "uint8 (1080, 1920, 3) -> float32 (3, 1096, 1936)" in photo
    assert re.search(r"kernels +1\n", photo)
    assert "largest difference 0\n" in photo
    assert "float32 (512, 256) -> float32 (512, 100)" in network
    for part in (photo, network):
        assert "matches NumPy" in part
        assert re.search(r"inloco +[\d.]+ ms, [\d.]+x NumPy's speed\n +NumPy +[\d.]+ ms", part)
