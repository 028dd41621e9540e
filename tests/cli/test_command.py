"""The `inloco` command."""

import errno
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import inloco as il
from tests.helpers.commands import BIAS, X, folder_contents, lines_of, save
from tests.helpers.onnx_models import parse


@pytest.mark.parametrize(
    "inputs",
    [
        "--input x=x.npy --input bias=bias.npy",
        "--input both.npz --threads 1",
        "--input x=both.npz --input bias=only.npz",
        "--input x=fortran.npy --input bias=big=endian.npy",
    ],
)
def test_run(inloco, inputs):
    np.savez_compressed("only.npz", BIAS)
    np.save("fortran.npy", np.asfortranarray(X))
    np.save("big=endian.npy", BIAS.astype(">f4"))
    status, output, errors = inloco(f"run model.onnx {inputs} --output out.npz")
    assert (status, errors) == (0, "")
    assert " ".join(output.splitlines()[1].split()) == "y float32 (2, 3) 11 to 36"
    with np.load("out.npz") as saved:
        assert saved.files == ["y"]
        np.testing.assert_array_equal(saved["y"], X + BIAS + 1, strict=True)


def test_one_unnamed_array_is_for_the_only_input(inloco):
    np.savez("only.npz", X)
    assert "say which input only.npz is for" in inloco("run model.onnx --input only.npz")[2]
    save(parse("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"))
    assert inloco("run model.onnx --input only.npz --output out.npz")[0] == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], -X)


def test_without_an_output_nothing_is_written(inloco):
    before = folder_contents()
    assert inloco("run model.onnx --input both.npz")[0] == 0
    assert folder_contents() == before


@pytest.mark.parametrize(
    ("values", "text"), [([], "empty"), ([np.nan], "all NaN"), ([np.nan, 1, -np.inf], "-inf to 1, and 1 NaN")]
)
def test_ranges(inloco, values, text):
    save(parse("(float[N] x) => (float[N] y) { y = Identity(x) }"))
    np.save("x.npy", np.float32(values))
    assert inloco("run model.onnx --input x.npy")[1].strip().endswith(text)


def test_bfloat16_is_read_as_numpy_saves_it_and_written_as_float32(inloco):
    save(parse("(bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"))
    np.save("x.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    assert "bfloat16" in inloco("run model.onnx --input x.npy --output out.npz")[1]
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], np.float32([-1.5, 2]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx --input both.npz", "cannot read absent.onnx"),
        ("cut.onnx --input both.npz", "truncated"),
        ("model.onnx --input z=x.npy", "there is no input 'z'"),
        ("model.onnx --input x=x.npy", "input 'bias' is missing, of float32 (3); give"),
        ("model.onnx", "--input x=FILE. `inloco info` lists the 1 other to give"),
        (". --input both.npz", "name a model in it, such as cut.onnx"),
        ("both.npz --input both.npz", "It is an archive"),
        ("model.onnx --input x.npy", "say which input"),
        ("model.onnx --input both.npz --input x=x.npy", "given twice"),
        ("model.onnx --input x=absent.npy", "cannot read absent.npy"),
        ("model.onnx --input x=cut.npy", "cannot read cut.npy"),
        ("model.onnx --input cut.npz", "cannot read cut.npz"),
        ("model.onnx --input x=model.onnx", "not a .npy or .npz file"),
        ("model.onnx --input x=pickle.npy", "cannot read pickle.npy"),
        ("model.onnx --input x=others.npz", "has no array 'x'"),
        ("model.onnx --input x=double.npy --input bias=bias.npy", "must be float32, not float64"),
        ("model.onnx --input x=text.npy --input bias=bias.npy", "not supported"),
        ("model.onnx --input x=bias.npy --input bias=bias.npy", "must have shape ('N', 3), not (3,)"),
        ("model.onnx --input both.npz --threads 0", "threads"),
        ("model.onnx --input both.npz --output absent/out.npz", "there is no folder"),
        ("model.onnx --input both.npz --output folder.npz", "not a regular file"),
        ("model.onnx --input both.npz --output ./both.npz", "one of the inputs"),
        ("model.onnx --input both.npz --output model.onnx", "it is the model"),
        ("model.onnx --input both.npz --output out.txt", "must end in .npz"),
    ],
)
def test_a_fault_gives_one_line_and_writes_nothing(inloco, arguments, message):
    for name in ("model.onnx", "x.npy", "both.npz"):
        Path(name).with_stem("cut").write_bytes(Path(name).read_bytes()[:-9])
    np.save("pickle.npy", np.array([{}]))
    np.save("double.npy", X.astype(np.float64))
    np.save("text.npy", X.astype(str))
    np.savez("others.npz", a=X, b=X)
    Path("folder.npz").mkdir()
    before = folder_contents()
    status, output, errors = inloco(f"run --output out.npz {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert folder_contents() == before


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ([1, -1], "", None),
        ([1, 2], "--check-numerics", None),
        ([1, -1], "--check-numerics", r"Log.*logarithm.* made NaN at index \(1,\) from -1.0"),
        ([1, -1], "--check-nan", "Log.*logarithm.* made NaN"),
        ([0, 2], "--check-numerics", "Log.*logarithm.* made -Inf"),
        ([np.inf, 2], "--check-nan", None),
        ([0, 2], "--check-nan", "Sqrt.* made NaN.* from -inf"),
        ([0, 2], "--check-nan --check-numerics", "made -Inf"),
        ([1, np.nan], "--check-numerics", "input 'x' holds NaN"),
        ([1, np.nan], "--check-numerics --unchecked x", None),
        ([1, -1], "--check-numerics --unchecked logarithm", None),
        ([1, -1], "--check-numerics --unchecked Log", None),
        ([0.5, -1], "--check-numerics --unchecked Log", r"Sqrt.* made NaN at index \(0,\)"),
        ([0.5, -1], "--check-numerics --unchecked Log --unchecked Sqrt", None),
        ([1, 2], "--check-numerics --unchecked nowhere", "'nowhere', which is no input, node or operator"),
    ],
)
def test_checked_runs(inloco, values, flags, message):
    save(parse("(float[N] x) => (float[N] y) { logarithm = Log(x) y = Sqrt(logarithm) }"))
    np.save("x.npy", np.float32(values))
    status, output, errors = inloco(f"run model.onnx --input x.npy --output out.npz {flags}")
    assert Path("out.npz").exists() == (message is None)
    if message is None:
        assert (status, errors) == (0, "")
    else:
        assert (status, output, errors.count("\n")) == (1, "", 1)
        assert re.search(message, errors), errors


def test_a_failed_write_keeps_the_old_output(inloco, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.npz").write_text("earlier")
    before = folder_contents()
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    status, _, errors = inloco("run model.onnx --input both.npz --output out.npz")
    assert (status, errors) == (1, "inloco: cannot write out.npz: No space left on device\n")
    assert folder_contents() == before


def test_names_stay_text(inloco):
    names = ["file", "allow_pickle", "/a/../b", "..", "[bold]c[/red]:smile:", "\x1b[2Jd\ne"]
    model = parse("(float[3] x) => () {}")
    model.graph.input[0].name = "in=put"
    for name in names:
        model.graph.node.add(op_type="Neg", input=["in=put"], output=[name])
        model.graph.output.add(name=name)
    save(model)
    for command in ("run model.onnx --input in=put=bias.npy --output out.npz", "info model.onnx"):
        status, output, _ = inloco(command)
        assert status == 0
        assert "[bold]c[/red]:smile:" in output and r"\x1b[2Jd\ne" in output and "\x1b" not in output
    with np.load("out.npz") as saved:
        assert saved.files == names
        assert all(saved[name].tolist() == [-10, -20, -30] for name in names)


def test_info(inloco):
    status, output, _ = inloco("info model.onnx")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and "opset 18" in lines[0]
    assert {"x float32 (N, 3)", "y float32 (N, 3)", "Sum 1", "float32 1 1 4 bytes"} <= set(lines)
    assert lines[-1] == "Every operator and type is supported."


def test_info_on_a_model_that_cannot_run(inloco):
    save(parse("(string[2] x) => (seq(float[]) y) { a = local.Parse(x) y = SequenceConstruct(a) }"))
    status, output, _ = inloco("info model.onnx")
    assert status == 0
    for part in ("operator local.Parse", "type string", "sequence"):
        assert part in output


def test_info_on_a_model_that_was_saved_for_one_processor(inloco):
    save(parse("(float[1,8,2,2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }"))
    assert "Load the original model" in inloco("info model.onnx")[1]


def test_a_model_that_gives_a_sequence_is_refused(inloco):
    save(parse("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"))
    status, _, errors = inloco("run model.onnx")
    assert status
    assert "'y' is a sequence" in errors


def test_as_a_process(tmp_path):
    def run(*arguments):
        return subprocess.run([sys.executable, "-m", "inloco", *arguments], capture_output=True, text=True)

    assert run("--version").stdout == f"inloco {il.__version__}\n"
    failure = run("info", tmp_path / "absent.onnx")
    assert (failure.returncode, failure.stdout, failure.stderr.count("\n")) == (1, "", 1)


def test_narrow_types_travel_as_wider_numbers(inloco):
    save(parse("(int4[3] x) => (float8e5m2[3] y) { y = Cast<to=19>(x) }", 21))
    for values in (np.int8([-8, 0, 7]), np.array([-8, 0, 7], "int4")):
        np.save("x.npy", values)
        status, output, _ = inloco("run model.onnx --input x.npy --output y.npz")
        assert (status, np.load("y.npz")["y"].tolist()) == (0, [-8, 0, 7])
        assert "y float8_e5m2 (3) -8 to 7" in lines_of(output)
    np.save("x.npy", np.int8([8, 0, 7]))
    assert "int4 cannot hold" in inloco("run model.onnx --input x.npy")[2]
    assert "cannot be filled" in inloco("bench model.onnx --fill x=8")[2]


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>", "a web page"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pklFB", "a PyTorch checkpoint"),
        (b'\x10\x01\0\0\0\0\0\0{"__metadata__"', "a safetensors file"),
        (b"", "empty"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(inloco, name, start, kind):
    Path(name).write_bytes(start)
    status, _, errors = inloco(f"info {name}")
    assert status == 1 and f"model. It is {kind}" in errors


def test_help_has_a_short_option_and_whole_summaries(inloco):
    status, printed, _ = inloco("-h")
    assert status == 0 and "shape and range." in " ".join(printed.split())
    assert inloco("run -h")[:2] == inloco("run --help")[:2]
