"""The text of kernels, also for a target that this processor cannot run."""

import inloco as il
from inloco._compiler import kernels
from inloco._dispatch import variants
from inloco._llvm import engine
from inloco._llvm.render import render


def kernel_texts(monkeypatch, target, function, *descriptions):
    """The LLVM text of each kernel that `function` has on `target`."""
    texts = []
    with monkeypatch.context() as patch:
        patch.setattr(variants, "current_target", lambda: target)
        patch.setattr(kernels, "_recent", type(kernels._recent)())
        patch.setattr(engine, "load_kernel", lambda kernel, _: texts.append(render(kernel)))
        patch.setattr(kernels.Launch, "address", 0)
        il.jit(function).compile(*descriptions)
    return texts
