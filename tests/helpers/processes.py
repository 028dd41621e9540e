"""Running a script in a process of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, threading, time
import numpy as np
import inloco as il

def threads():
    return len(os.listdir("/proc/self/task"))

x = np.linspace(0, 1, 2_000_000, dtype=np.float32)
"""


def run_fresh(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()
