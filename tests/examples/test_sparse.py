"""The sparse example, run as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "graph_network.py"


def test_the_graph_network_matches_scipy_and_compiles_nothing_for_other_graphs(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, text=True)
    fewest, most = map(int, re.search(r"entries +(\d+) to (\d+)", output).groups())
    assert most > 2 * fewest
    assert "matches SciPy" in output
    assert re.search(r"inloco +[\d.]+ ms, [\d.]+x SciPy's speed\n +SciPy +[\d.]+ ms", output)
    assert "0 traces and 0 kernels compiled" in output
