"""The runner and its pool, driven by a C program with no Python in it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import inloco as il
from inloco._artifact.image import KERNEL_ENTRY
from inloco._artifact.instructions import Outcome
from inloco._compiler import bands, runner
from tests.helpers.onnx_models import parse, reference

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs cc")

WIDTH = 64
# With a limit of 0 it never ends, and a negative one has no root.
MODEL = """(float[N,64] x, float limit) => (float[?,64] y) <bool go = {1}, float zero = {0},
    int64[1] back = {-1}, int64[1] far = {-99},
    int64[1] second = {1}, int64[1] third = {2}, int64[1] first_axis = {0}> {
    row = Slice(x, second, third, first_axis)
    [root] end = Sqrt(limit)
    z = Loop("", go, x) <body = g (int64 i, bool c, float[?,64] s) => (bool d, float[?,64] t) {
        p = MatMul(s, w) q = Add(p, row) t = Tanh(q)
        f = Cast<to=1>(i) early = Less(f, end) endless = Equal(end, zero) d = Or(early, endless) }>
    e = Exp(z) mirrored = Slice(e, back, far, second, back) y = Add(e, mirrored)
}"""


def header_of(artifact):
    def blob(data, entry=0):
        return f"{{(const unsigned char[]){{{','.join(map(str, bytes(data)))}}}, {len(data)}, {entry}}}"

    (rows,) = artifact.parameters.values()
    kernels = [blob(each.code, each.entries[KERNEL_ENTRY]) for each in artifact.kernels]
    entries = artifact.runner.entries
    return f"""
        enum {{ ROWS = {rows}, WIDTH = {WIDTH} }};
        enum {{ SET_SIZES = {entries["inloco_set_sizes"]}, RUN = {entries["inloco_run"]} }};
        blob runner = {blob(artifact.runner.code)}, first_table = {blob(artifact.table)};
        blob instructions = {blob(artifact.instructions)};
        blob kernels[] = {{{",".join(kernels)}}};
        blob constants[] = {{{",".join(blob(each.tobytes()) for each in artifact.constants)}}};
    """


def feeds(rows, limit):
    x = (np.arange(rows * WIDTH) % 7).astype(np.float32).reshape(rows, WIDTH)
    return {"x": x, "limit": np.array(limit, np.float32)}


@pytest.mark.cpu_only
def test_a_c_program_runs_an_artifact(tmp_path, monkeypatch):
    monkeypatch.setattr(bands.Chain, "saving", lambda _: 1)
    monkeypatch.setattr(bands.Chain, "_lowest", lambda _: 1)
    model, weights = parse(MODEL), np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 16
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    program = il.load(model, check_numerics=True)
    program.run(feeds(5, 4))
    assert "band by band" in program.explain()
    artifact = program._executables()[0].artifact
    (tmp_path / "artifact.h").write_text(header_of(artifact))
    folders = ["-I", tmp_path, "-I", Path(runner.__file__).parent]
    source = Path(__file__).with_name("from_c.c")
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-pthread"]
    subprocess.run(["cc", *flags, *folders, source, "-o", tmp_path / "run"], check=True)

    sound = [(5, 4), (2, 30), (3000, 9), (77, 1), (3001, 2)]
    cases = [*sound, (9, -1), (9, 0), (1, 4), (2**60, 4)]
    lines = "".join(f"{rows} {limit}\n" for rows, limit in cases)
    printed = subprocess.check_output(tmp_path / "run", input=lines, text=True, cwd=tmp_path, timeout=60)
    outcomes, sites, _, started = np.loadtxt(printed.splitlines(), int).T.tolist()

    failures = [Outcome.FAILED_CHECK, Outcome.INTERRUPTED, Outcome.FAILED_GUARD, Outcome.OVERFLOW]
    assert outcomes == [Outcome.DONE] * len(sound) + failures
    assert artifact.checks[sites[len(sound)] - 1].origin.name == "root"
    assert started[: len(sound)] == [0, 0, 2, 2, 2]
    results = np.fromfile(tmp_path / "results", np.float32).reshape(-1, WIDTH)
    np.testing.assert_array_equal(results, np.concatenate([program.run(feeds(*each))["y"] for each in sound]))
    expected = np.concatenate([reference(model, feeds(*each))["y"] for each in sound])
    np.testing.assert_allclose(results, expected, atol=1e-4)
