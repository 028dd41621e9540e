"""`load`, which leaves importing a front end, and its heavy parser, until a model is opened."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

from inloco._tracing.options import OptionKeywords, Options
from inloco._tracing.program import Program

if TYPE_CHECKING:
    from inloco._onnx.files import Source


def load(
    source: Source, *, outputs: Iterable[str] | None = None, **options: Unpack[OptionKeywords]
) -> Program:
    """An ONNX model, given as a path, bytes or an `onnx.ModelProto`, as a program.

    `outputs` names the tensors to compute in place of the model's own outputs; inner ones are allowed.
    The other options are those of `jit`; `unchecked` takes the names of nodes and weights too.
    """
    from inloco._onnx.loading import load_onnx

    return load_onnx(source, outputs, Options.of(options))
