"""`load`, which leaves importing a front end, and its heavy parser, until a model is opened."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack, cast

from inloco._base.errors import ArgumentError
from inloco._dispatch.program import Program
from inloco._tflite.identify import is_tflite
from inloco._tracing.options import OptionKeywords, Options

if TYPE_CHECKING:
    from inloco._onnx.files import Source


def load(
    source: Source,
    *,
    outputs: Iterable[str] | None = None,
    signature: str | None = None,
    **options: Unpack[OptionKeywords],
) -> Program:
    """An ONNX or TFLite model, given as a path, bytes or an `onnx.ModelProto`, as a program.

    `outputs` names the tensors to compute in place of the model's own outputs; inner ones are allowed.
    `signature` picks one of a TFLite model's entry points, which then names the inputs and outputs.
    The other options are those of `jit`; `unchecked` takes the names of nodes and weights too.
    """
    if is_tflite(source):
        from inloco._tflite.loading import load_tflite

        return load_tflite(cast(Any, source), outputs, signature, Options.of(options))
    if signature is not None:
        raise ArgumentError("signature= is for TFLite models, and this is not one")
    from inloco._onnx.loading import load_onnx

    return load_onnx(source, outputs, Options.of(options))
