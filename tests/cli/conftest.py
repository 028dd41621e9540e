"""The command as a fixture."""

import sys

import numpy as np
import pytest

from inloco._cli import main
from tests.helpers.commands import BIAS, X, save
from tests.helpers.onnx_models import parse


@pytest.fixture
def inloco(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has a model and inputs for it; gives the status and both streams."""
    monkeypatch.chdir(tmp_path)
    save(parse("(float[N,3] x, float[3] bias) => (float[N,3] y) <float w = {1}> { y = Sum(x, bias, w) }"))
    np.save("x.npy", X)
    np.save("bias.npy", BIAS)
    np.savez("both.npz", x=X, bias=BIAS)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["inloco", *command.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
