"""inloco installed outside the checkout, running a model with no C compiler in reach."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.onnx_models import parse

ROOT = Path(__file__).parents[1]
MODEL = """(float[N,8] x, float[8,5] weights) => (float[N,5] y) {
    product = MatMul(x, weights)
    bounded = Tanh(product)
    y = Softmax(bounded)
}"""

pytestmark = pytest.mark.skipif(
    os.environ.get("INLOCO_TEST_INSTALL") != "1", reason="set INLOCO_TEST_INSTALL=1 to use the package index"
)


def run(*command, cwd, **variables):
    # PYTHONPATH could lead back to the checkout.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment | variables, check=True)


def assert_runs_a_model(scripts, folder):
    folder.mkdir()
    generator = np.random.default_rng(0)
    x, weights = (generator.standard_normal(shape, np.float32) for shape in [(37, 8), (8, 5)])
    (folder / "model.onnx").write_bytes(parse(MODEL).SerializeToString())
    np.savez(folder / "inputs.npz", x=x, weights=weights)
    assert not any(shutil.which(compiler, path=scripts) for compiler in ("cc", "gcc", "clang"))

    command = [scripts / "inloco", "run", "model.onnx", "--input", "inputs.npz", "--output", "outputs.npz"]
    run(*command, cwd=folder, PATH=str(scripts), INLOCO_CACHE_DIR=str(folder / "cache"))

    powers = np.exp(np.tanh(x @ weights))
    with np.load(folder / "outputs.npz") as saved:
        np.testing.assert_allclose(saved["y"], powers / powers.sum(1, keepdims=True), 1e-5, strict=True)
    assert any((folder / "cache").iterdir())


def test_a_wheel_and_a_git_url_each_install_and_run_a_model(tmp_path):
    # This builds the wheel from a source distribution, so that is checked too.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"inloco/py.typed", "inloco/_compiler/runner/pool.ll"} <= set(archive.namelist())

    venv.create(tmp_path / "environment", symlinks=True, with_pip=True)
    scripts = tmp_path / "environment" / "bin"
    install = [scripts / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    run(*install, wheel, cwd=tmp_path)
    assert_runs_a_model(scripts, tmp_path / "from_wheel")

    run(*install, "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert_runs_a_model(scripts, tmp_path / "from_git")
