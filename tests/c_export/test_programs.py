"""The files of an export, and the programs that compilers make of them."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import inloco as il
from inloco._base.target import runnable_targets
from tests.helpers.exported import build_sample, needs, needs_cc, run_sample
from tests.helpers.onnx_models import parse, reference

pytestmark = [needs_cc, pytest.mark.cpu_only]
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
LAYER = """(float[N,M] x, float[M,16] w) => (float[N,16] y, int64[N,1] best) {
    p = MatMul(x, w) y = Softmax(p) best = ArgMax<axis=1>(y) }"""
GENERATOR = np.random.default_rng(0)
FEEDS = {
    "x": GENERATOR.standard_normal((900, 40), np.float32),
    "w": GENERATOR.standard_normal((40, 16), np.float32),
}
SHAPES = {"x": (range(2, 1000), 40)}


def layer(folder, **options):
    il.export(program := il.load(parse(LAYER)), folder, SHAPES, **options)
    return program


def assert_is_right(results):
    for actual, expected in zip(results, reference(parse(LAYER), FEEDS).values(), strict=True):
        np.testing.assert_allclose(np.frombuffer(actual, expected.dtype), expected.ravel(), atol=1e-5)


def test_the_sample_runs_on_raw_files(tmp_path):
    program = layer(tmp_path)
    build_sample(tmp_path, "-std=c99", *STRICT)
    results, printed = run_sample(tmp_path, FEEDS.values(), 2)
    assert results == [each.tobytes() for each in program.run(FEEDS).values()]
    assert printed == "y float32 (900, 16)\nbest int64 (900, 1)\n"
    assert_is_right(results)
    (tmp_path / "short").write_bytes(bytes(330))
    for arguments, message in [
        ("", "  input x, float32\n  input w, float32\n  output y, float32"),
        ("none 1.in y best", "none: No such file"),
        ("short 1.in y best", "short: it has 330 bytes, and input 'x', of type float32, needs 320"),
        ("0.in:9x4000 1.in y best", "(2:999, 40), and its axis 1 has size 4000"),
        ("0.in:x 1.in y best", "write its shape like"),
        ("0.in:900x40 1.in y none/best", "none/best: No such file"),
    ]:
        ended = subprocess.run(
            ["./a.out", *arguments.split()], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert ended.returncode in (1, 2) and message in ended.stderr


def test_a_shape_serves_the_like_inputs_after_it(tmp_path):
    x, matrix = np.arange(6, dtype=np.float32), il.TensorDesc(("n", "m"), "float32")
    il.export(il.jit(lambda a, b: (a * b).T).compile(matrix, matrix), tmp_path, {"a": (range(2, 4),) * 2})
    build_sample(tmp_path)
    x.tofile(tmp_path / "x")
    subprocess.run(["./a.out", "x:2x3", "x", "y"], cwd=tmp_path, check=True)
    assert (tmp_path / "y").read_bytes() == (x * x).reshape(2, 3).T.tobytes()
    with pytest.raises(AssertionError, match="several of its sizes may vary"):
        run_sample(tmp_path, [x, x], 1)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_an_export_for_aarch64_matches(tmp_path):
    layer(tmp_path, target="neon")
    build_sample(tmp_path, "-static", compiler="aarch64-linux-gnu-gcc")
    assert_is_right(run_sample(tmp_path, FEEDS.values(), 2, "qemu-aarch64")[0])


@needs_x86
@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline"])
def test_a_target_runs_only_where_its_instructions_are(tmp_path, name, use_target):
    il.export(il.jit(lambda x: np.exp(x) * x).compile(FEEDS["w"]), tmp_path, target=name)
    build_sample(tmp_path)
    emulators = [["qemu-x86_64", "-cpu", "core2duo"]] if shutil.which("qemu-x86_64") else []
    for emulator in [[], *emulators]:
        if name in (["baseline"] if emulator else runnable_targets()):
            use_target(name)
            expected = il.jit(lambda x: np.exp(x) * x)(FEEDS["w"])
            assert run_sample(tmp_path, [FEEDS["w"]], 1, *emulator)[0] == [expected.tobytes()]
        else:
            with pytest.raises(AssertionError, match="this processor lacks"):
                run_sample(tmp_path, [FEEDS["w"]], 1, *emulator)


@needs("c++")
def test_two_models_link_into_a_program_whose_runs_allocate_nothing(tmp_path):
    vector = il.TensorDesc((300_000,), "float32")
    il.export(il.jit(lambda x: x * 2).compile(vector), tmp_path, name="first")
    il.export(il.jit(lambda x: np.tanh(x).sum()).compile(vector), tmp_path, name="second")
    wrapped = [f"-Wl,--wrap={each}" for each in ("malloc", "aligned_alloc", "mmap", "pthread_create")]
    source = Path(__file__).with_name("two_models.cpp")
    command = ["c++", "-std=c++11", *STRICT, *wrapped, "-I.", source, "first.o", "second.o", "-pthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    total, while_creating, while_running = subprocess.check_output("./a.out", cwd=tmp_path).split()
    assert float(total) == pytest.approx(np.tanh(np.arange(300_000) % 5 * 2).sum(), rel=1e-5)
    assert int(while_creating) > 0 and int(while_running) == 0


def test_names_stay_text(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = '*/ "é"\n#error x %s \x1b[2J\u202e ??/'
    model.graph.output[0].name = model.graph.node[0].output[0] = "$y\\"
    (path := tmp_path / "2 ways $.onnx").write_bytes(model.SerializeToString())
    written = il.export(il.load(path), tmp_path / "out")
    assert [each.name for each in written] == [
        *(f"model_2_ways.{it}" for it in ("h", "o", "weights")),
        "main.c",
    ]
    build_sample(tmp_path / "out", "-std=c99", *STRICT)
    usage = subprocess.run(
        "./a.out", cwd=tmp_path / "out", capture_output=True, text=True, check=False
    ).stderr
    assert r'*/ "é"\n#error x %s \x1b[2J\u202e ??/' in usage
    assert run_sample(tmp_path / "out", [np.float32([1, 2])], 1) == (
        [np.float32([-1, -2]).tobytes()],
        "$y\\ float32 (2)\n",
    )


def test_the_users_files_are_kept(tmp_path):
    program, main = il.jit(lambda x: -x).compile(np.float32([1])), tmp_path / "main.c"
    il.export(program, tmp_path, name="one")
    assert main in il.export(program, tmp_path, name="two") and "two_run" in main.read_text()
    main.write_text(edited := main.read_text() + "// mine\n")
    assert main not in il.export(program, tmp_path, name="two") and main.read_text() == edited
    subprocess.run(["cc", "-c", "main.c"], cwd=tmp_path, check=True)
    compiled = (tmp_path / "main.o").read_bytes()
    for name, contents in {"a.h": b"// Written", "b.weights": b"mine", "c.o": compiled}.items():
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(il.ArgumentError, match=f"{name} is from no export"):
            il.export(program, tmp_path, name=name[0])
        assert [each.read_bytes() for each in tmp_path.glob(f"{name[0]}.*")] == [contents]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "a-b"}, "the name must be a letter and then"),
        ({"name": "../a"}, "the name must be a letter and then"),
        ({"name": "pthread"}, "would clash"),
        ({"target": "arm"}, "the target must be one of"),
        ({"shapes": {"y": (1,)}}, "there is no input 'y'"),
        ({"folder": __file__}, "cannot write to .*: File exists"),
        ({"folder": None}, "the folder must be a path"),
        ({"program": "model.onnx"}, "it takes a Program"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    with pytest.raises(il.ArgumentError, match=cause):
        il.export(**{"program": il.jit(lambda x: -x).compile(np.float32([1])), "folder": tmp_path, **options})
