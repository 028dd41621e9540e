"""Machine code for every target, also those that this processor cannot run, and the cache of it."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._base.target import AVX512, NEON, TARGETS, current_target
from inloco._compiler import runner
from inloco._graph.elements import OPERATIONS
from inloco._kernel import arithmetic
from inloco._kernel.elementary import FUNCTIONS
from inloco._llvm import codegen, engine
from inloco.sparse import CSRMatrix
from tests.helpers.buffers import fenced
from tests.helpers.kernels import kernel_texts, pretend_target
from tests.helpers.processes import run_fresh

WEIGHTS = np.linspace(-1, 1, 70 * 75, dtype=np.float32).reshape(70, 75)


def undefined_symbols(code):
    """From the symbol table of a 64-bit ELF object."""
    start, count = int.from_bytes(code[40:48], "little"), int.from_bytes(code[60:62], "little")
    sections = np.frombuffer(code, "u4,u4,u8,u8,u8,u8,u4,u4,u8,u8", count, start).tolist()
    ((*_, offset, size, strings, _, _, _),) = [each for each in sections if each[1] == 2]
    symbols = np.frombuffer(code, "u4,u1,u1,u2,u8,u8", size // 24, offset).tolist()
    names = (
        code[sections[strings][4] + name :].split(b"\0")[0]
        for name, _, _, section, _, _ in symbols
        if not section
    )
    return {name.decode() for name in names if name}


def floats(x):
    unary = [getattr(il, name) for name in FUNCTIONS if name not in ("arctan2", "power", "fmod")]
    kinds = ["bool", "uint8", "int32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
    return (
        *(function(x) for function in unary),
        *(function(x, x[::-1]) for function in (il.arctan2, il.power, il.fmod, il.maximum)),
        *(il.cast(il.cast(x, kind), x.dtype) for kind in kinds),
    )


def integers(x):
    return (
        x // x[::-1],
        x**x,
        x >> x,
        il.bitwise_count(x),
        il.take(x, x),
        il.zeros_like(x[1:]),
        il.copy(x[2:]),
    )


def network(x):
    return il.softmax(il.pad(il.gelu(x @ WEIGHTS), 2, mode="reflect")), x @ x.T, il.argmax(x, 0)


def layers(x):
    image = il.conv(x.T[None], WEIGHTS[:40, :70, None].repeat(3, 2) / 9, pads=(1, 1))
    rows = il.conv(image, WEIGHTS[:40, None, :5], pads=(2, 2), group=40)[0].T / 9
    return il.softmax(rows @ rows.T) @ rows, CSRMatrix.from_dense(np.triu(WEIGHTS.T)) @ x.T


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("function", "shape", "kind"),
    [
        (floats, ("n",), "float32"),
        (floats, ("n",), "float64"),
        (integers, ("n",), "int64"),
        (network, ("n", 70), "float16"),
        (layers, ("n", 70), "float32"),
    ],
)
@pytest.mark.sweep(one_in=8)
def test_no_kernel_needs_a_library(monkeypatch, name, function, shape, kind):
    texts = kernel_texts(monkeypatch, TARGETS[name], function, il.TensorDesc(shape, kind))
    assert texts
    for text in texts:
        assert engine.image_of(text, TARGETS[name], ["kernel"]).code


@pytest.mark.parametrize("name", TARGETS)
def test_the_runner_imports_no_symbol(name):
    needed = undefined_symbols(
        codegen.object_code(runner.source(TARGETS[name]), TARGETS[name], optimises=False)
    )
    assert needed == set()


@pytest.mark.parametrize(
    ("name", "instruction", "count"),
    [
        ("neon", r"fmla\s+v\d+\.4s", 24),
        ("avx512", r"vfmadd\d+ps\s.*%zmm", 24),
        ("avx2", r"vfmadd\d+ps\s.*%ymm", 12),
        ("baseline", r"mulps\s.*%xmm", 10),
    ],
)
def test_kernels_use_the_full_vectors_of_their_target(monkeypatch, name, instruction, count):
    for function in (lambda x: x @ WEIGHTS, lambda x: il.exp(x)):
        *_, text = kernel_texts(monkeypatch, TARGETS[name], function, il.TensorDesc(("n", 70), "float32"))
        assert len(re.findall(instruction, codegen.assembly(text, TARGETS[name]))) >= count


@pytest.mark.parametrize("other", [AVX512, NEON])
@pytest.mark.sweep
def test_the_schedules_of_other_machines_are_right(monkeypatch, other):
    """Their tiles, widths and masks run here too, as LLVM splits vectors to fit this processor."""
    host = current_target()
    shape = replace(
        host.machine,
        vector_bytes=other.vector_bytes,
        registers=other.registers,
        masked_sizes=other.masked_sizes,
    )
    x = fenced(np.random.default_rng(0).standard_normal((45, 70)).astype(np.float32))
    expected, layered = il.jit(network)(x), il.jit(layers)(x)
    pretend_target(monkeypatch, replace(host, name="other", machine=shape))
    for one, wanted in zip(il.jit(network)(x), expected, strict=True):
        assert_allclose(one, wanted, rtol=1e-5, atol=1e-30)
    for one, wanted in zip(il.jit(layers)(x), layered, strict=True):
        assert_allclose(one, wanted, atol=1e-5)


def test_bytes_are_shuffled_without_sse4a(monkeypatch):
    target, pixels = current_target(), il.TensorDesc(("n", 3), "uint8")
    texts = kernel_texts(monkeypatch, target, lambda x: x.sum(1), pixels)
    assert texts and not any(
        re.search(r"\b(insertq|extrq)", codegen.assembly(each, target)) for each in texts
    )


def test_every_element_wise_operation_has_a_lowering():
    lowered = {
        *FUNCTIONS,
        *arithmetic._ANY_TYPE,
        "copy",
        "where",
        "gate",
        "candidate",
        "seldom",
        "masked",
        "cast",
        "bitcast",
    }
    assert set(OPERATIONS) == lowered


@pytest.mark.parametrize("kind", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.sweep
def test_no_access_passes_the_end_of_a_buffer(target, kind, at_end):
    def function(x):
        return x + x[::-1], x.max(), np.pad(x, 2, mode="edge"), x[::3] + 1, np.stack([x, x + 1, x], -1)

    compiled = il.jit(function)
    for length in [*range(1, 140), 4095, 4097]:
        x = fenced((np.arange(length) % 100).astype(kind), at_end)
        expected = [np.asarray(each) for each in function(x)]
        outs = tuple(fenced(np.zeros_like(each), at_end) for each in expected)
        for one, wanted in zip(compiled(x, out=outs), expected, strict=True):
            assert_array_equal(one, wanted)


def test_no_product_passes_the_end_of_a_buffer(target):
    product = il.jit(lambda a, b, c: a @ b + c).compile(
        *(il.TensorDesc(tuple(axes), "float32") for axes in ("mk", "kn", "n"))
    )
    generator = np.random.default_rng(1)
    for rows, depth, columns in generator.integers(1, 70, (60, 3)):
        a, b, c = (
            fenced(generator.integers(0, 9, shape).astype(np.float32))
            for shape in [(rows, depth), (depth, columns), columns]
        )
        assert_array_equal(product(a, b, c, out=fenced(np.zeros((rows, columns), np.float32))), a @ b + c)


@pytest.mark.parametrize("kind", ["uint8", "float32", "float64"])
def test_streamed_stores_are_right_at_any_alignment_and_in_place(monkeypatch, target, kind):
    host = current_target()
    eager = replace(host, name="eager", machine=replace(host.machine, streaming_bytes=1))
    pretend_target(monkeypatch, eager)
    function = il.jit(lambda x: (np.pad(x, 3, mode="edge") + 1, x * 2))
    for length in (300_000, 300_001, 300_010):
        x = fenced((np.arange(length) % 100).astype(kind))
        padded, doubled = np.pad(x, 3, mode="edge") + 1, x * 2
        for out in (np.zeros_like(x), fenced(np.zeros_like(x)), x):
            results = function(x, out=(np.zeros_like(padded), out))
            assert_array_equal(results[0], padded)
            assert_array_equal(results[1], doubled)


def test_a_target_that_cannot_run_is_refused(use_target):
    use_target("avx1024")
    with pytest.raises(il.ArgumentError, match="INLOCO_TARGET is 'avx1024'"):
        il.exp(np.ones(3))


COUNTS = """
    assert il.jit(lambda x: il.exp(x) * 3)(x)[0] == 3
    print(il.stats()["kernels_compiled"], il.stats()["kernels_from_disk"])
"""


def test_a_second_process_reuses_the_cache_and_damage_is_a_miss(tmp_path):
    settings = {"INLOCO_CACHE_DIR": str(tmp_path / "cache"), "PATH": ""}
    assert run_fresh(COUNTS, **settings) == ["1", "0"]
    assert run_fresh(COUNTS, **settings) == ["0", "1"]
    first, *others = (tmp_path / "cache").iterdir()
    first.write_bytes(others[0].read_bytes())
    for each in others:
        each.write_bytes(each.read_bytes()[:-40])
    assert run_fresh(COUNTS, **settings) == ["1", "0"]
    assert run_fresh(COUNTS, **settings) == ["0", "1"]


def test_a_cache_that_cannot_be_written_is_a_miss(tmp_path):
    # Under a file no one can make a folder, not even root.
    (tmp_path / "file").touch()
    assert run_fresh(COUNTS, INLOCO_CACHE_DIR=str(tmp_path / "file" / "cache")) == ["1", "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_memory_stays_flat_over_a_thousand_compiles(tmp_path):
    script = """
        import gc
        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sizes = []
        for number in range(1400):
            assert il.jit(lambda x: x + number)(np.int32(1)) == number + 1
            if number >= 399 and number % 100 == 99:
                sizes.append(resident())
        # A leak shows in every stretch, while the allocator takes a large step now and then.
        print(il.stats()["kernels_compiled"], int(np.median(np.diff(sizes)) / 100))
    """
    compiled, growth = map(int, run_fresh(script, INLOCO_CACHE_DIR=str(tmp_path)))
    assert compiled == 1400
    # Left alone, llvmlite loses 1.5 KB in each run of its passes. A loaded kernel takes 50 KB.
    assert growth < 700


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="preloads a library in C")
def test_compiling_works_where_new_does_not_give_blocks_of_malloc(tmp_path):
    source = """
        #include <stdlib.h>
        void *_Znwm(size_t size) { return (char *)malloc(size + 16) + 16; }
        void _ZdlPv(char *block) { if (block) free(block - 16); }
    """
    library = str(tmp_path / "allocator.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    script = "print(il.jit(lambda x: x * 3 + 1)(np.int32(2)))"
    assert run_fresh(script, LD_PRELOAD=library, INLOCO_CACHE_DIR=str(tmp_path)) == ["7"]


def test_a_large_frame_is_probed_before_any_branch(monkeypatch):
    target, description = TARGETS["avx2"], il.TensorDesc((3, "rows", "depth"), "float32")
    text, *_ = kernel_texts(
        monkeypatch, target, lambda a, b: a @ b, description, il.TensorDesc((3, "depth", 12), "float32")
    )
    assert "%rsp" in re.split(r"\sj[a-z]+\s", codegen.assembly(text, target))[0]


def test_windows_gets_elf_code_that_python_calls_in_its_own_convention(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    text = runner.source(TARGETS["avx2"])
    monkeypatch.undo()
    foreign = [
        line
        for line in text.splitlines()
        if re.search(r"(%(?!function)\w+|@(python_\w+|inloco_\w+|worker))\(", line)
    ]
    assert foreign and all(" win64cc " in line for line in foreign)
    assert codegen.object_code(text, TARGETS["avx2"], optimises=False).startswith(b"\x7fELF")
