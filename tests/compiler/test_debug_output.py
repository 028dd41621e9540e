"""`INLOCO_DEBUG`."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from tests.helpers.devices import absence

X = np.arange(20, dtype=np.float32)


@pytest.fixture
def printed(monkeypatch, capsys):
    """Compiles a new function for the CPU, and gives the text under each heading."""

    def run(steps, device="cpu"):
        monkeypatch.setenv("INLOCO_DEBUG", steps)
        assert_array_equal(il.jit(lambda x: il.sqrt(x * 1.375), device=device)(X), np.sqrt(X * 1.375))
        output = capsys.readouterr()
        assert not output.out
        _, *parts = re.split(r"^== (.*)\n", output.err, flags=re.MULTILINE)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    return run


def test_nothing_is_printed_by_default(printed):
    assert printed("") == {}


def test_passes_lists_the_graph(printed):
    sections = printed("passes")
    assert all(heading.startswith("graph ") for heading in sections)
    graph = sections["graph as traced"]
    assert re.search(r"= Map\(%\d, operation='sqrt'\)  # sqrt at .*test_debug_output.py:\d+\nreturn", graph)
    assert "Constant(1.375)" in graph
    assert sections["graph after recognise_attention"] == "unchanged\n"


def test_kernels_that_come_from_a_cache_are_printed(printed):
    printed("")
    before = il.stats()["kernels_compiled"]
    (heading, text), (other, assembly) = printed("kernels, ASM").items()
    assert il.stats()["kernels_compiled"] == before
    assert heading.startswith("kernel for multiply at ") and "@llvm.sqrt" in text
    assert other.startswith("assembly for multiply at ") and "sqrt" in assembly and "@llvm" not in assembly
    assert [each.split()[0] for each in printed("asm")] == ["assembly"]


def test_a_gpu_kernel_is_printed_as_c(printed):
    if reason := absence("opencl"):
        pytest.skip(reason)
    (text,) = printed("kernels,asm", "opencl").values()
    assert "inloco_kernel" in text and "typedef" in text


def test_opaque_operators_are_printed_and_keep_their_results(monkeypatch, capsys):
    generator = np.random.default_rng(0)
    x, weights = (generator.standard_normal(shape).astype(np.float32) for shape in [(9, 8), (8, 8)])
    monkeypatch.setenv("INLOCO_DEBUG", "passes,kernels")
    program = il.jit(lambda x: il.cumsum(x @ weights, axis=0)).compile(x)
    assert_allclose(program(x), np.cumsum(x @ weights, 0), atol=1e-4)
    assert "= Matmul(" in capsys.readouterr().err


def test_an_unknown_step_is_refused(printed):
    with pytest.raises(
        il.ArgumentError, match="INLOCO_DEBUG takes any of passes, kernels, asm, and not 'ir'"
    ):
        printed("asm,ir")
