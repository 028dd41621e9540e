"""Finding the processor's target without LLVM, and the portable forms."""

import runpy

import llvmlite.binding as llvm
import numpy as np
import pytest

import inloco as il
from inloco._base import processor, target
from inloco._base.target import current_target, portable_target
from inloco._llvm import codegen
from tests.helpers.kernels import pretend_target
from tests.helpers.processes import run_fresh


@pytest.mark.skipif(current_target().name == "neon", reason="asks an x86 processor")
def test_the_features_are_those_that_llvm_finds():
    present = llvm.get_host_cpu_features()
    assert processor.host_processor().features == {name for name in processor._FEATURE_BITS if present[name]}


def test_the_target_is_the_same_on_every_core_and_needs_no_llvm():
    script = """
        import sys
        from inloco._base import processor, target
        for core in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else [None]:
            if core is not None:
                os.sched_setaffinity(0, {core})
            print("host", processor.host_processor.__wrapped__().identity == target.current_target().host)
        print("llvm", "llvmlite" not in sys.modules)
    """
    assert set(run_fresh(script, INLOCO_TARGET="")) == {"host", "llvm", "True"}


@pytest.mark.parametrize(
    ("last_leaf", "state", "expected"),
    [(13, 0xE7, {"avx2", "avx512f"}), (13, 0x03, set()), (4, 0xE7, set())],
)
def test_a_feature_needs_its_leaf_and_the_system_to_keep_its_registers(last_leaf, state, expected):
    found = processor.x86_processor(
        lambda leaf, _: [0xFFFF_FFFF if leaf else last_leaf, *[0xFFFF_FFFF] * 3], lambda *_: [state, 0, 0, 0]
    )
    assert found.features & {"avx2", "avx512f"} == expected


def test_the_portable_target_gives_the_bits_of_the_hosts_own(monkeypatch):
    generator = np.random.default_rng(0)
    x, weights = (generator.standard_normal(shape, np.float32) for shape in [(33, 300), (300, 70)])

    def function(x):
        return il.softmax(il.gelu(x @ weights)), il.sin(x).sum(0), x.var()

    expected = il.jit(function)(x)
    pretend_target(monkeypatch, portable_target(current_target().name))
    for one, wanted in zip(il.jit(lambda x: function(x))(x), expected, strict=True):
        assert one.tobytes() == wanted.tobytes()


def test_an_unknown_portable_target_is_refused():
    with pytest.raises(il.ArgumentError, match=r"avx512, avx2, baseline, neon .*, not 'sse9'"):
        portable_target("sse9")


@pytest.mark.parametrize(("system", "is_used"), [("linux", True), ("darwin", False), ("win32", False)])
def test_arm_code_leaves_x18_to_the_systems_that_keep_it(monkeypatch, system, is_used):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        neon = runpy.run_path(target.__file__)["TARGETS"]["neon"]
    loads = [f"%v{number} = load volatile i64, ptr %place" for number in range(40)]
    stores = [f"store volatile i64 %v{number}, ptr %place" for number in range(40)]
    text = "\n".join(["define void @kernel(ptr %place) {", *loads, *stores, "ret void", "}"])
    assert ("x18" in codegen.assembly(text, neon)) == is_used
