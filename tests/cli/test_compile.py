import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import inloco as il
from inloco._base.target import TARGETS, runnable_targets
from tests.helpers.commands import BIAS, X, save
from tests.helpers.onnx_models import parse
from tests.helpers.processes import run_fresh


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INLOCO_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("target", ["", *TARGETS])
def test_it_fills_the_cache_for_a_target(inloco, use_target, target):
    status, output, errors = inloco(f"compile model.onnx --shape x=0:8:2x3 {target and '--target'} {target}")
    assert (status, errors) == (0, "")
    assert f"2 variants of model.onnx for {f'the target {target}' if target else 'this'}" in output
    is_served = target in ("", *runnable_targets())
    use_target(target if is_served else "")
    before = il.stats()
    for x in (X, X[:0]):
        np.testing.assert_array_equal(il.load("model.onnx")(x, BIAS), x + BIAS + 1)
    assert (il.stats() == before) == is_served


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can become another user")
def test_what_root_compiled_serves_another_user(inloco, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        monkeypatch.setenv("INLOCO_CACHE_DIR", f"{name}/cache")
        path = shutil.copy("model.onnx", name)
        os.chmod(path, 0o600)
        assert "read the model" in inloco(f"compile {path} --target {runnable_targets()[0]}")[1]
        os.chmod(path, 0o644)
        assert "Only this user" not in inloco(f"compile {path} --target {runnable_targets()[0]}")[1]
        script = f"""
            import resource  # Python itself may lie where only root can read.
            from inloco import stats
            os.setgid(12345)
            os.setuid(12345)
            print(il.load({path!r})(np.ones((7, 3), "f4"), np.ones(3, "f4")).sum(), sum(stats().values()))
        """
        assert run_fresh(script) == ["63.0", "0"]
        os.chmod(f"{name}/cache", 0o700)
        assert "enter that folder" in inloco(f"compile {path}")[1]


def test_it_serves_a_machine_that_has_already_loaded_the_model(inloco):
    il.load("model.onnx")
    assert inloco(f"compile model.onnx --target {runnable_targets()[0]}")[0] == 0
    before = il.stats()
    np.testing.assert_array_equal(il.load("model.onnx")(X, BIAS), X + BIAS + 1)
    assert il.stats() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx --shape x=1:x3", "must be written like 1:8x3x32:960x32:960"),
        ("model.onnx --shape x=1:8:0x3", "must be written like"),
        ("model.onnx --shape x=8:1x3", "is no size"),
        ("model.onnx --shape y=1x3", "no input 'y'"),
        ("model.onnx --target mips", "the target must be one of"),
        ("none.onnx", "cannot read none.onnx"),
        ("random.onnx", "the cache cannot keep random.onnx: it has random operators with a seed"),
        ("optional.onnx --shape b=2", "optional inputs"),
    ],
)
def test_faults_take_one_line(inloco, arguments, message):
    save(parse("(float[4] x) => (float[4] y) { y = RandomUniformLike<seed=1.0>(x) }"), "random.onnx")
    save(parse("(float[2] b) => (float[2] y) <float[2] b = {1, 2}> { y = Neg(b) }"), "optional.onnx")
    status, output, errors = inloco(f"compile {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_a_cache_that_cannot_be_written_is_a_fault(inloco):
    Path("cache").write_text("a file")
    status, _, errors = inloco("compile model.onnx")
    assert status == 1
    assert "the cache cannot keep model.onnx" in errors


def test_export_writes_files_for_c(inloco):
    command = "export model.onnx --output out/c --shape x=1:8x3 --name sum --target neon --check-numerics"
    status, output, errors = inloco(command)
    assert (status, errors) == (0, "")
    assert [line.split()[0] for line in output.splitlines()[1:]] == [
        str(Path("out/c", each)) for each in ("sum.h", "sum.o", "sum.weights", "main.c")
    ]
    header = Path("out/c/sum.h").read_text()
    assert "AArch64" in header and "// input 0 'x': float32 (1:8, 3)" in header
    assert b"made %s at element" in Path("out/c/sum.o").read_bytes()
    Path("out/c/main.c").write_text("mine")
    assert "main.c is not as an export wrote it, and was kept" in inloco(command)[1]
    status, _, errors = inloco("export model.onnx --output out --shape x=1:8x4")
    assert status == 1 and "must have shape" in errors
