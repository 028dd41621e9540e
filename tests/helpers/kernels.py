"""The text of kernels, also for a target that this processor cannot run."""

from types import SimpleNamespace

import inloco as il
from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._base.recent import Recent
from inloco._base.target import current_target
from inloco._compiler import assembly, kernels, profiling
from inloco._compiler.runner import runner_image
from inloco._llvm import engine

_NO_CACHE = SimpleNamespace(key_of=lambda *_: "", read=lambda *_: None, write=lambda *_: None)
_NO_CODE = Image(b"\0", {KERNEL_ENTRY: 0}, 1)


def pretend_target(monkeypatch, target):
    monkeypatch.setattr("inloco._base.target._host_target", lambda _: target)


def kernel_texts(monkeypatch, target, function, *descriptions, **options):
    """The LLVM text of each kernel that `function` has on `target`, each followed by its routines."""
    texts, host = [], current_target()
    with monkeypatch.context() as patch:
        pretend_target(patch, target)
        patch.setattr(kernels, "_recent", Recent(256))
        patch.setattr(kernels, "joined", lambda *_: _NO_CODE)
        patch.setattr(kernels, "cache", _NO_CACHE)
        patch.setattr(engine.Batch, "add", lambda _, text, *__, **___: texts.append(text) or "")
        patch.setattr(engine.Batch, "finds", lambda *_, **__: True)
        patch.setattr(engine.Batch, "image", lambda *_: _NO_CODE)
        # The first runner to be loaded serves the process, so it must not be another processor's.
        patch.setattr(assembly, "runner_image", lambda _: runner_image(host))
        il.jit(function, **options).compile(*descriptions)
    return texts


def templates(run):
    """The schedule of each opaque operator in the plans that `run` makes."""
    with profiling.keeping_plans() as plans:
        run()
    opaques = (report.stage.opaque() for plan in plans.values() for report in plan.reports)
    return [each.detail.name for each in opaques if each]
