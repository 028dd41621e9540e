"""The published all-MiniLM-L6-v2, which is downloaded on first use."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_onnx_support import compiled, reference

import inloco as il

pytestmark = pytest.mark.skipif(
    os.environ.get("INLOCO_TEST_MODELS") != "1", reason="set INLOCO_TEST_MODELS=1 to download and run models"
)


@pytest.fixture(scope="module")
def minilm():
    """The model's path, and real sentences tokenised for it."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "embed_sentences.py"))
    path = example["hf_hub_download"](example["REPOSITORY"], "onnx/model.onnx")
    return path, example["tokenise"](example["SENTENCES"])


def assert_matches(states, path, feeds):
    np.testing.assert_allclose(states, reference(path, feeds)["last_hidden_state"], 0, 1e-4, strict=True)


def test_the_command_matches_onnx_runtime(minilm, tmp_path):
    path, feeds = minilm
    np.savez(tmp_path / "tokens.npz", **feeds)
    command = ["run", path, "--input", tmp_path / "tokens.npz", "--output", tmp_path / "states.npz"]
    subprocess.run([sys.executable, "-m", "inloco", *command], check=True)
    with np.load(tmp_path / "states.npz") as saved:
        assert_matches(saved["last_hidden_state"], path, feeds)


@pytest.mark.parametrize("first", [(1, 1), (3, 9)])
def test_new_sizes_compile_nothing(minilm, first):
    path, tokens = minilm

    def feeds(batch, length):
        return {name: np.tile(each, (3, 12))[:batch, :length].copy() for name, each in tokens.items()}

    program = il.load(path)
    program.run(feeds(*first))
    before = compiled(), il.stats()["traces"]
    for sizes in [(1, 1), (1, 128), (2, 1), (8, 17)]:
        assert_matches(program.run(feeds(*sizes))["last_hidden_state"], path, feeds(*sizes))
    assert (compiled(), il.stats()["traces"]) == before
