"""`load`, which imports a front end, and its heavy parser, only for a model that is not in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from inloco._base import debug
from inloco._base.errors import ArgumentError
from inloco._base.forks import no_fork
from inloco._base.target import Target, current_target
from inloco._dispatch.entries import Entry, Reopen
from inloco._dispatch.model_files import HashedFile
from inloco._dispatch.models import Model
from inloco._dispatch.program import Program
from inloco._tflite.identify import is_tflite
from inloco._tracing.options import OptionKeywords, Options
from inloco._tracing.trace import hide_own_frames
from inloco._tracing.variable import Variable

if TYPE_CHECKING:
    import os

    import onnx

Read = Callable[[Any], Model]


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto,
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
    settings = Options.of(options, ["outputs", "signature"])
    names = None if outputs is None else _names(outputs)
    try:
        program, _ = cached_program(source, names, signature, settings, current_target())
        program._prepare_fixed()
    except Exception as error:
        hide_own_frames(error)
        raise
    return program


def _names(outputs: Iterable[str]) -> list[str]:
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"outputs= must be a list of one or more tensor names, not {outputs!r}")
    return list(map(str, names))


def cached_program(
    source: Any, outputs: list[str] | None, signature: str | None, options: Options, target: Target
) -> tuple[Program, Entry | None]:
    """With the entry that keeps what it compiles for `target`, if `source` names an ordinary file."""
    read = partial(read_model, outputs=outputs, signature=signature, options=options)
    return stored_program(source, (outputs, signature), options, target, read, _reopened)


def stored_program(
    source: Any, settings: tuple[Any, ...], options: Options, target: Target, read: Read, reopen: Reopen
) -> tuple[Program, Entry | None]:
    """The same for any way to `read` a file. The `settings` are all that it depends on besides."""
    # What comes from the cache has no steps to show.
    file = None if debug.steps() else HashedFile.open(source)
    if file is None:
        return read(source).program(), None
    with file:
        entry = Entry(file, (*settings, options.check_numerics, options.unchecked), target)
        found = entry.find(options, reopen)
        return found or entry.start(read(file)), entry


def read_model(source: Any, outputs: list[str] | None, signature: str | None, options: Options) -> Model:
    if is_tflite(source):
        with no_fork:
            from inloco._tflite.loading import read_tflite

        return read_tflite(source, outputs, signature, options)
    if signature is not None:
        raise ArgumentError("signature= is for TFLite models, and this is not one")
    with no_fork:
        from inloco._onnx.loading import read_onnx

    return read_onnx(source, outputs, options)


def _reopened(recipe: tuple[Any, ...], variables: Mapping[str, Variable]) -> Model:
    kind, *fields = recipe
    if kind == "TFLite":
        with no_fork:
            from inloco._tflite.loading import reopen_tflite

        return reopen_tflite(variables, *fields)
    with no_fork:
        from inloco._onnx.loading import reopen_onnx

    return reopen_onnx(*fields)
