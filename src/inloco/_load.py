"""`load`, which leaves importing a front end, and its heavy parser, until a model is opened."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from inloco._tracing.options import Options
from inloco._tracing.program import Program

if TYPE_CHECKING:
    from inloco._onnx.files import Source


def load(
    source: Source, *, outputs: Iterable[str] | None = None, threads: int | None = None, device: str = "cpu"
) -> Program:
    """An ONNX model, given as a path, bytes or an `onnx.ModelProto`, as a program.

    `outputs` names the tensors to compute in place of the model's own outputs; inner ones are allowed.
    """
    from inloco._onnx.loading import load_onnx

    return load_onnx(source, outputs, Options(threads=threads, device=device))
