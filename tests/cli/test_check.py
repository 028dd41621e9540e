"""The `inloco check` command. The analysis behind it has its own tests."""

import errno
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from inloco._cli import terminal
from tests.helpers.check_models import LARGE, SPELLED, hostile_model
from tests.helpers.commands import folder_contents, save
from tests.helpers.onnx_models import parse

# The squares of values over 256 do not fit float16.
NORM = """(float[N,3] x) => (float[N,3] y) {
    [square] squares = Mul(x, x)
    [mean] means = ReduceMean(squares)
    [root] size = Sqrt(means)
    [divide] y = Div(x, size)
}"""


@pytest.fixture(autouse=True)
def _norm(inloco):
    save(parse(NORM), "norm.onnx")
    np.save("large.npy", LARGE)


def put(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, Image.Image):
        content.save(path)
    else:
        with path.open("wb") as file:
            np.savez(file, **content) if isinstance(content, dict) else np.save(file, content)


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def statistics(inloco, command):
    """The number of sets, and the range of the output."""
    status, output, _ = inloco(f"check {command} --json")
    result = strictly(output)
    found = result["outputs"][0]["statistics"]
    assert status == 0
    return result["input_sets"], found["minimum"], found["maximum"]


def test_the_cause_comes_first_then_the_output_and_the_next_step(inloco):
    before = folder_contents()
    status, output, errors = inloco("check norm.onnx --input large.npy --dtype float16")
    lines = output.splitlines()
    assert (status, errors, folder_contents()) == (1, "", before)
    assert lines[0].startswith("norm.onnx: ") and lines[0].endswith("in float16, on 1 input set")
    assert lines[3].startswith("overflow") and "square" in lines[3]
    assert "3 later nodes only carry the damage." in lines
    assert any(line.startswith("y ") and line.endswith("over 0.01") for line in lines)
    assert "--fix" in lines[-1]


@pytest.mark.parametrize("options", ["large.npy", "large.npy --dtype bfloat16", "x.npy --dtype float16"])
def test_a_sound_model_gives_status_0(inloco, options):
    status, output, errors = inloco(f"check norm.onnx --input {options} --tolerance 0.05")
    assert (status, errors) == (0, "") and output.startswith("norm.onnx: no faults")


def test_all_lists_every_tensor(inloco):
    output = inloco("check norm.onnx --input large.npy --dtype float16 --all")[1]
    rows = [line.split() for line in output.split("\n\n")[0].splitlines()[1:]]
    assert [row[0] for row in rows] == ["x", "square", "mean", "root", "divide"]
    assert " ".join(rows[1]).startswith(
        "square Mul cause: overflow float32 84100 96100 84100 0 0 0 0.682 0 3 3"
    )


def test_a_cause_that_does_no_harm_is_marked_so(inloco):
    save(parse("(float[N,3] x) => (float[N,3] y) <float tiny = {1e-12}> { y = Add(x, tiny) }"))
    status, output, _ = inloco("check model.onnx --input large.npy --dtype float16 --all")
    assert status == 0 and "harmless: underflow" in output.splitlines()[2] and "cause" not in output


def test_json_is_strict_and_alone(inloco):
    status, output, errors = inloco(
        "check norm.onnx -i large.npy --dtype float16 --json --report report.html"
    )
    result = strictly(output)
    assert (status, errors) == (1, "") and Path("report.html").read_text("ascii").startswith(
        "<!DOCTYPE html>"
    )
    assert (result["faults"][0]["name"], result["nodes"][0]["error"]) == ("square", "inf")


def test_the_result_is_printed_though_the_disk_is_full(inloco, monkeypatch):
    before = folder_contents()
    monkeypatch.setattr(Path, "write_text", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    status, output, errors = inloco("check norm.onnx --input large.npy --report report.html")
    assert (status, errors) == (2, "inloco: cannot write report.html: No space left\n")
    assert "no faults" in output and "report.html" not in output and folder_contents() == before


def test_the_report_is_written_though_the_pipe_is_closed(inloco, monkeypatch):
    monkeypatch.setattr("inloco._cli.check.print_result", mock.Mock(side_effect=BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        inloco("check norm.onnx --input large.npy --report report.html")
    assert Path("report.html").read_text("ascii").endswith("</html>\n")


def test_a_fix_gives_status_0_and_a_model_that_works(inloco):
    status, output, _ = inloco("check norm.onnx --input large.npy --dtype float16 --fix mixed.onnx")
    assert status == 0 and "Wrote mixed.onnx" in output and "square (Mul)" in output
    (result,) = onnxruntime.InferenceSession("mixed.onnx").run(None, {"x": LARGE})
    np.testing.assert_allclose(result, LARGE / np.sqrt(np.mean(LARGE**2)), atol=0.01)


@pytest.mark.parametrize("options", ["", "--dtype float16 --fix mixed.onnx"])
def test_a_nan_of_the_model_itself_stays_a_fault(inloco, options):
    np.save("zeros.npy", LARGE * 0)
    status, output, _ = inloco(f"check norm.onnx --input zeros.npy {options}")
    assert status == 1 and "divide" in output.splitlines()[3] and "mend that" in output


def test_a_folder_as_people_keep_one(inloco):
    put("sets/b.npy", np.float32([[1, 2, 3]]))
    put("sets/old ones/caf\u00e9.NPZ", {"x": np.float32([[-7, 0, 0], [0, 0, 0]])})
    put("sets/old ones/v1.2/b.npy", np.float32([[0, 0, 9]]))
    for name in (
        ".DS_Store",
        "._b.npy",
        "Thumbs.db",
        "desktop.ini",
        "__MACOSX/b.npy",
        ".git/a.npy",
        "b.npy~",
    ):
        put(f"sets/{name}", b"\0\5\26\7 litter")
    save(parse("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"))
    assert statistics(inloco, "model.onnx --input sets") == (3, -9, 7)
    assert inloco("check model.onnx --input sets")[2] == ""
    put("sets/labels.csv", b"b,cat")
    assert statistics(inloco, "model.onnx --input x=sets/") == (3, -9, 7)
    assert "passed over 1 file" in (errors := inloco("check model.onnx --input sets")[2])
    assert "labels.csv" in errors


def test_a_fault_names_the_file_that_shows_it(inloco):
    for name, scale in (("1", 0.01), ("2", 1), ("10", 0.01), ("11", 0)):
        put(f"sets/{name}.npy", LARGE * np.float32(scale))
    lines = inloco("check norm.onnx --input sets --dtype float16")[1].splitlines()
    assert lines[3].startswith("nan") and lines[3].endswith(f"First on {Path('sets/11.npy')}.")
    assert lines[4].startswith("overflow") and lines[4].endswith(f"First on {Path('sets/2.npy')}.")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
def test_links_are_followed_once_and_a_pipe_is_not_read(inloco):
    put("sets/a.npy", LARGE)
    put("elsewhere/b.npy", LARGE)
    os.symlink("../elsewhere", "sets/more")
    os.symlink("../sets", "elsewhere/back")
    os.mkfifo("sets/pipe.npy")
    assert statistics(inloco, "norm.onnx --input sets")[0] == 2
    os.symlink("gone.npy", "sets/broken.npy")
    status, _, errors = inloco("check norm.onnx --input sets")
    assert status == 2 and "broken.npy: No such file" in errors


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("-i archives", (2, 12, 23)),
        ("-i cases", (2, 12, 23)),
        ("-i x=xs -i bias=biases", (2, 12, 23)),
        ("-i x=xs -i bias=bias.npy", (2, 12, 33)),
    ],
)
def test_folders_for_several_inputs(inloco, inputs, expected):
    for number in (1, 2):
        x, bias = np.full((1, 3), number, np.float32), np.full(3, 10 * number, np.float32)
        put(f"archives/{number}.npz", {"x": x, "bias": bias})
        put(f"cases/{number}/x.npy", x)
        put(f"cases/{number}/bias.npy", bias)
        put(f"xs/{number}.npy", x)
        put(f"biases/{number}.npz", {"bias": bias})
    assert statistics(inloco, f"model.onnx {inputs}") == expected


def test_images_beside_arrays(inloco):
    save(parse("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Neg(x) }"))
    put("sets/black.PNG", Image.new("RGB", (5, 4), "black"))
    put("sets/grey.jpeg", Image.new("L", (8, 8), 128))
    put("sets/ready.npy", np.full((1, 3, 2, 2), 5, np.float32))
    options = "model.onnx --input sets --mean 0.5 --std 0.25 --shape 1x3x6x6"
    assert statistics(inloco, options) == (3, -5, 2)
    assert inloco(f"check {options}")[1].startswith("x, the first image: PNG 5 wide")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("absent.onnx -i large.npy", "cannot read absent.onnx"),
        ("norm.onnx", "inloco: input 'x' is missing"),
        ("norm.onnx -i x=", "names no file"),
        ("norm.onnx -i absent", "cannot read absent"),
        (
            "norm.onnx -i empty",
            "folder empty has no .npy, .npz or image files, only others such as notes.txt",
        ),
        ("norm.onnx -i damaged", "2.npy"),
        ("norm.onnx -i doubles", "10.npy: "),
        ("norm.onnx -i doubles --dtype float16 --fix mixed.onnx", "10.npy: "),
        ("model.onnx -i doubles", "say which input"),
        ("model.onnx -i x=doubles -i bias=damaged", "folder damaged has nothing to go with"),
        ("norm.onnx -i large.npy --tolerance nan", "tolerance"),
        ("norm.onnx -i large.npy --fix mixed.onnx", "add --dtype"),
    ],
)
def test_bad_input_gives_status_2_and_one_line(inloco, command, message):
    put("empty/notes.txt", b"")
    put("damaged/1.npy", LARGE)
    put("damaged/2.npy", Path("large.npy").read_bytes()[:-1])
    put("doubles/9.npy", LARGE)
    put("doubles/10.npy", LARGE.astype(np.float64))
    put("doubles/11.npy", LARGE)
    before = folder_contents()
    status, output, errors = inloco(f"check {command}")
    assert (status, output, errors.count("\n"), folder_contents()) == (2, "", 1, before)
    assert message in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fix kept.onnx", "it is the model"),
        ("--fix ./folder.onnx/../kept.onnx", "it is the model"),
        ("--report weights.html", "it is the model"),
        ("--report input.html", "one of the inputs"),
        ("--report report.txt", "must end in .html"),
        ("--fix folder.onnx", "not a regular file"),
        ("--report absent/report.html", "there is no folder absent"),
    ],
)
def test_destinations_are_refused_before_the_run(inloco, monkeypatch, options, message):
    monkeypatch.setattr("inloco._cli.check.check", pytest.fail)
    model = parse("(float[1,3] x) => (float[1,3] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(LARGE, "w"))
    onnx.save(model, "kept.onnx", save_as_external_data=True, location="weights.html", size_threshold=0)
    put("input.html", LARGE)
    Path("folder.onnx").mkdir()
    before = folder_contents()
    status, _, errors = inloco(f"check kept.onnx --input input.html --dtype float16 {options}")
    assert (status, folder_contents()) == (2, before) and message in errors


def test_names_stay_text(inloco, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    save(hostile_model())
    output = inloco("check model.onnx --input large.npy --dtype float16 --all --fix mixed.onnx")[1]
    everything, _, faults, *_ = output.replace("\x1b[1m", "").replace("\x1b[0m", "").split("\n\n")
    assert all(name in everything and name in faults for name in SPELLED)
    assert not any(each in output for each in ("\x1b[31m", "\r", "\u202e"))


@pytest.mark.skipif(sys.platform == "win32", reason="no file can have such a name")
def test_progress_names_each_file_as_text_on_one_line_and_is_wiped(inloco, monkeypatch):
    monkeypatch.setattr(terminal, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    for name in ("1[red]", "2\x1b[31m", "10<script>", "w" * 100):
        put(f"sets/{name}.npy", LARGE)
    status, output, errors = inloco("check norm.onnx --input sets --json")
    lines = [line.rstrip() for line in errors.split("\r")]
    assert (status, strictly(output)["input_sets"], lines[-2]) == (0, 4, "")
    assert {"checking 1 of 4: 1[red].npy", "checking 2 of 4: 2\\x1b[31m.npy"} <= set(lines)
    assert "checking 3 of 4: 10<script>.npy" in lines and max(map(len, lines)) == 59 and "\x1b" not in errors
