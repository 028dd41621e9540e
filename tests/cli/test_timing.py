"""`inloco bench` and `inloco profile`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from inloco._cli import peer, terminal
from inloco._cli.feeds import ModelInputs, Wishes, complete_feeds
from inloco._dispatch.descriptions import TensorDesc
from tests.helpers.commands import LAYER, as_json, folder_contents, lines_of, save
from tests.helpers.onnx_models import parse

each_command = pytest.mark.parametrize("command", ["bench", "profile"])


def test_profile_counts_work_and_names_nodes(inloco):
    save(parse(LAYER))
    found = as_json(inloco, "profile model.onnx --shape x=10x32")
    product, total = found["kernels"]
    assert found["runs"] == 3 and product["seconds"] > 0
    assert product["nodes"] == [{"name": "product", "operator": "MatMul"}, {"name": "y", "operator": "Relu"}]
    assert (product["kind"], product["calls"]) == ("matmul", 1)
    assert product["operations"] == 2 * 10 * 32 * 16 + 10 * 16
    assert product["bytes"] == 4 * (10 * 32 + 32 * 16 + 10 * 16)
    assert (total["kind"], total["operations"], total["bytes"]) == ("reduction", 160, 4 * 161)


def test_profile_bounds_a_kernel_by_the_measured_limits(inloco):
    save(parse("(float[8000,3] x) => (float[8000,3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }"))
    found = as_json(inloco, "profile model.onnx --threads 1")
    (product,) = found["kernels"]
    assert product["arithmetic_seconds"] == pytest.approx(product["operations"] / found["peaks"]["float32"])
    # The weights take the rate of the smallest block, and 192,000 bytes of activations that of 128 KiB.
    rates = found["bandwidths"]
    assert product["memory_seconds"] == pytest.approx(12 / rates["4096"] + 192_000 / rates["131072"])


@pytest.mark.parametrize(
    ("graph", "name"),
    [
        ("(double[9,8] x, double[8,7] w) => (double[9,7] y) { y = MatMul(x, w) }", "float64"),
        ("(uint8[9,8] x, int8[8,7] w) => (int32[9,7] y) { y = MatMulInteger(x, w) }", "int8"),
    ],
)
def test_profile_measures_the_peak_of_a_kernels_type(inloco, target, graph, name):
    save(parse(graph))
    assert name in as_json(inloco, "profile model.onnx")["peaks"]


def test_profile_counts_only_the_rows_that_a_gather_reads(inloco):
    save(parse("(float[1000,8] table, int64[5] ids) => (float[5,8] y) { y = Gather(table, ids) }"))
    (kernel,) = as_json(inloco, "profile model.onnx")["kernels"]
    assert kernel["bytes"] == 8 * 5 + 2 * 4 * 5 * 8


def test_profile_counts_a_convolution(inloco):
    save(parse("(float[1,8,9,9] x, float[16,8,3,3] w) => (float[1,16,7,7] y) { y = Conv(x, w) }"))
    kernels = as_json(inloco, "profile model.onnx")["kernels"]
    assert sum(each["operations"] for each in kernels) == 2 * 16 * 7 * 7 * 8 * 3 * 3


def test_profile_adds_up_the_turns_of_a_loop(inloco):
    graph = """(int64 count, float[40] x) => (float[40] y) {
        y = Loop(count, , x) <body = turn (int64 i, bool go, float[40] a) => (bool again, float[40] b) {
            again = Identity(go)
            b = Sin(a)
        }>
    }"""
    save(parse(graph))
    kernels = as_json(inloco, "profile model.onnx --fill count=300")["kernels"]
    (sine,) = (each for each in kernels if {"name": "b", "operator": "Sin"} in each["nodes"])
    assert (sine["kind"], sine["operations"]) == ("loop", 300 * 40)


@pytest.mark.cpu_only
def test_profile_shows_a_chain_as_one_row(inloco):
    graph = "(float[20000,8] x) => (float[20000,8] y) { h = MatMul(x, up) r = Relu(h) y = MatMul(r, down) }"
    model = parse(graph)
    for name, shape in ("up", (8, 256)), ("down", (256, 8)):
        model.graph.initializer.append(from_array(np.ones(shape, np.float32), name))
    save(model)
    (chain,) = as_json(inloco, "profile model.onnx")["kernels"]
    assert (chain["kind"], [each["name"] for each in chain["nodes"]]) == ("chain", ["h", "r", "y"])
    assert chain["operations"] == 20_000 * 256 * (4 * 8 + 1)
    assert chain["bytes"] == 2 * 4 * 8 * (20_000 + 256)


def test_profile_follows_sizes_that_depend_on_data(inloco):
    save(parse("(float[50] x) => (float[1,N] y) { at = NonZero(x) z = Cast<to=1>(at) y = Cos(z) }"))
    kernels = as_json(inloco, "profile model.onnx --fill 1")["kernels"]
    assert {"NonZero", "Cos"} <= {node["operator"] for each in kernels for node in each["nodes"]}


def test_profile_as_tables_and_a_trace(inloco):
    save(parse(LAYER))
    status, output, _ = inloco("profile model.onnx --runs 2 --rows 1 --in-order --trace trace.json")
    lines = lines_of(output)
    assert status == 0 and "x float32 (1, 32) made up: random in 0 to 1" in lines
    assert any(line.startswith("1 ") and line.endswith("matmul MatMul, Relu product, y") for line in lines)
    assert "and 1 more; --rows 0 lists all" in lines and any(line.startswith("all 2 ") for line in lines)
    first, second = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (first["name"], first["ph"], first["args"]["nodes"]) == ("MatMul, Relu", "X", ["product", "y"])
    assert first["ts"] + first["dur"] <= second["ts"]


@each_command
def test_a_model_with_nothing_to_do(inloco, command):
    assert inloco(f"{command} model.onnx --shape x=0x3 --runs 1")[::2] == (0, "")


def test_bench(inloco):
    found = as_json(inloco, "bench model.onnx --input x=x.npy --threads 1")
    assert [(each["shape"], each["made_up"]) for each in found["inputs"]] == [
        ([2, 3], None),
        ([3], "random in 0 to 1"),
    ]
    (figures,) = found["runtimes"].values()
    latency = list(figures["latency_seconds"].values())
    assert (found["threads"], figures["runs"], len(latency)) == (1, 3, 5) and latency == sorted(latency)


def test_bench_against_onnx_runtime(inloco):
    graph = """(float[N] x) => (float[N] same, float[N] nan, float[N] noise) {
        same = Neg(x)
        nan = Sqrt(same)
        noise = RandomUniformLike(x)
    }"""
    save(parse(graph))
    Path("onnxruntime.py").write_text("raise SystemExit('the working folder was imported')")
    status, output, _ = inloco("bench model.onnx --shape 50 --runs 2 --against onnxruntime")
    lines = lines_of(output)
    assert status == 0 and {"same none", "nan none"} <= set(lines)
    for start in ("inloco ", "onnxruntime ", "noise at most 0.", "At the median, onnxruntime takes"):
        assert any(line.startswith(start) for line in lines)


def test_a_peer_that_fails_or_is_absent(inloco, monkeypatch):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node.add(op_type="Unknown", input=["x"], output=["unused"])
    save(model)
    status, _, errors = inloco("bench model.onnx --runs 1 --against onnxruntime")
    assert (status, errors.count("\n")) == (1, 1) and "onnxruntime could not run the model" in errors
    monkeypatch.setattr(peer, "find_spec", lambda _: None)
    assert "onnxruntime is not installed" in inloco("bench model.onnx --against onnxruntime")[2]


def test_made_up_inputs():
    inputs = {
        "ids": TensorDesc(("batch", "length"), "int64"),
        "mask": TensorDesc(("batch", "length"), "bool"),
        "state": TensorDesc((2, "batch", 4), "float16"),
        "photo": TensorDesc(("count", 64, 3), "uint8"),
        "rate": TensorDesc((), "int64"),
        "gain": TensorDesc((), "float32"),
    }
    found = complete_feeds(Wishes([], ["ids=3x7"], ["rate=16000", "mask=false"]), ModelInputs(inputs))
    feeds, notes = found.arrays, found.made_up
    assert [each.shape for each in feeds.values()] == [(3, 7), (3, 7), (2, 3, 4), (1, 64, 3), (), ()]
    assert [each.dtype for each in feeds.values()] == [each.dtype for each in inputs.values()]
    assert (feeds["ids"] == 1).all() and not feeds["mask"].any() and feeds["rate"] == 16000
    assert np.ptp(feeds["photo"]) > 200 and notes["rate"] == "all 16000"


@each_command
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give its sizes with --shape x=1xN"),
        ("--shape 2x3", "say which input"),
        ("--shape z=2x3", "there is no input 'z'"),
        ("--shape x=2x-3", "must be written like"),
        ("--shape x=6", "must have shape"),
        ("--shape x=2x3 --shape x=2x3", "given twice"),
        ("--shape x=999999999999x999999999999", "too large"),
        ("--shape x=2x3 --input x=x.npy", "comes from a file"),
        ("--shape x=2x3 --fill i=1.5", "cannot be filled"),
        ("--shape x=2x3 --fill i=99999999999", "cannot be filled"),
        ("--shape x=2x3 --fill x=1e99", "cannot be filled"),
        ("--shape x=2x3 --fill i=2", "out of"),
        ("--shape x=2x3 --fill x=-1 --check-numerics", "made NaN"),
    ],
)
def test_a_fault_gives_one_line(inloco, command, arguments, message):
    save(parse("(float[N,M] x, int32 i) => (float[M] y) { root = Sqrt(x) y = Gather(root, i) }"))
    status, output, errors = inloco(f"{command} model.onnx --runs 1 {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


@pytest.mark.parametrize("trace", ["model.onnx", "trace.txt", "absent/trace.json"])
def test_a_trace_goes_only_where_it_may(inloco, trace):
    before = folder_contents()
    status, _, errors = inloco(f"profile model.onnx --trace {trace}")
    assert status == 1 and "cannot write" in errors and folder_contents() == before


@each_command
def test_names_stay_text(inloco, command):
    name = "[bold]a[/red]\x1b[2J"
    model = parse("(float[3] x) => (float[3] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    save(model)
    status, output, _ = inloco(f"{command} model.onnx --runs 1")
    assert status == 0 and r"[bold]a[/red]\x1b[2J" in output and "\x1b" not in output


def test_progress_shows_on_a_terminal_and_is_wiped(inloco, monkeypatch):
    monkeypatch.setattr(terminal, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    save(parse(LAYER))
    status, _, errors = inloco("bench model.onnx --runs 1")
    assert status == 0 and "\rcompiling kernel 2 of 2\r" in errors and errors.endswith("    \r")


SCALED = "(float[N,3] x, float[3] gain = {2, 2, 2}) => (float[N,3] y) { y = Mul(x, gain) }"


@pytest.mark.parametrize("command", ["bench", "profile"])
@pytest.mark.parametrize(
    ("flags", "gain"),
    [
        ("", []),
        ("--fill gain=4", ["all 4"]),
        ("--shape gain=3", ["random in 0 to 1"]),
        ("--input gain=bias.npy", [None]),
    ],
)
def test_an_optional_input_is_fed_only_if_named(inloco, command, flags, gain):
    save(parse(SCALED))
    found = as_json(inloco, f"{command} model.onnx --shape 2x3 {flags} --runs 1")["inputs"]
    assert [each["made_up"] for each in found if each["name"] != "x"] == gain


def test_the_other_commands_know_optional_inputs(inloco):
    save(parse(SCALED))
    x, gain = np.load("x.npy"), np.load("bias.npy")
    for flags, factor in (("", 2), ("--input gain=bias.npy", gain)):
        assert inloco(f"run model.onnx --input x.npy {flags} --output out.npz")[0] == 0
        with np.load("out.npz") as saved:
            np.testing.assert_array_equal(saved["y"], x * factor)
    Path("sets/first").mkdir(parents=True)
    np.save("sets/first/x.npy", x)
    np.save("sets/first/gain.npy", gain)
    for flags in ("--input x.npy --input gain=bias.npy", "--input sets"):
        (output,) = json.loads(inloco(f"check model.onnx {flags} --json")[1])["outputs"]
        assert output["statistics"]["maximum"] == (x * gain).max()
    assert "optional input type shape gain float32 (3)" in " ".join(inloco("info model.onnx")[1].split())
    assert "lists the optional ones" in inloco("run model.onnx --input other=x.npy")[2]
