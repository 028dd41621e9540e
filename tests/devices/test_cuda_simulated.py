"""The CUDA back end on a simulated driver, which needs a process of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
    reason="the simulator needs g++, on Linux for x86-64",
)


def run_simulated(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "tests.simulated_cuda"]
    ended = subprocess.run(
        [*command, "-W", "error::pytest.PytestUnraisableExceptionWarning", *arguments],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "skipped" not in ended.stdout


def test_the_device_keeps_the_drivers_rules():
    run_simulated("tests/simulated_cuda/driver_cases.py", "tests/simulated_cuda/program_cases.py")
