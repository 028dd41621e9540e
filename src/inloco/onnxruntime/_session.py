"""`InferenceSession`."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inloco._base.errors import InlocoError, ModelError, ShapeError, UnsupportedError
from inloco._dispatch.descriptions import TensorDesc
from inloco._dispatch.entries import header_of
from inloco._dispatch.header import Header, Port
from inloco._dispatch.program import Program
from inloco._load import load
from inloco._tracing.options import OptionKeywords
from inloco._tracing.trace import hide_own_frames
from inloco.onnxruntime import _environment
from inloco.onnxruntime._environment import PROVIDER
from inloco.onnxruntime._errors import InvalidProtobuf, load_error, unsupported
from inloco.onnxruntime._feeds import Feeds, Inputs
from inloco.onnxruntime._installing import installed_checks
from inloco.onnxruntime._io_binding import IOBinding
from inloco.onnxruntime._metadata import ModelMetadata, NodeArg
from inloco.onnxruntime._options import RunOptions, SessionOptions
from inloco.onnxruntime._runner import Names, Runner
from inloco.onnxruntime._types import tensor_type
from inloco.onnxruntime._values import OrtValue

Providers = Sequence[str | tuple[str, dict[Any, Any]]]


class InferenceSession:
    """A model, by its path or as bytes. Any number of threads may run it at once.

    The keywords `check_numerics`, `unchecked`, `device` and `threads` are those of `inloco.load`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not a {type(sess_options).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        options = self._sess_options = copy.deepcopy(sess_options or SessionOptions())
        if options.optimized_model_filepath:
            raise unsupported("optimized_model_filepath: it makes no ONNX file, and has a cache of its own")
        _check_providers(providers, provider_options)
        # Libraries read these three, though ONNX Runtime has them as private.
        self._providers, self._provider_options = [PROVIDER], {PROVIDER: dict[str, str]()}
        self._model_path = None if isinstance(source, bytes) else source
        keywords = {"threads": options._threads(), "check_numerics": installed_checks()} | {
            name: value for name, value in kwargs.items() if name in OptionKeywords.__annotations__
        }
        program, header = _loaded(source, keywords)

        inputs, initializers, outputs = (
            list(map(options._overridden, each))
            for each in (header.inputs, header.initializers, header.outputs)
        )
        outputs = [_typed(each, program.outputs[each.name]) for each in outputs]
        self._sess = Runner(Inputs(program, inputs, initializers, inputs != header.inputs), outputs)
        self._inputs_meta, self._overridable_initializers, self._outputs_meta = (
            list(map(NodeArg, each)) for each in (inputs, initializers, outputs)
        )
        self._model_meta = ModelMetadata(header, dict(program.metadata))

    def run(self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        """New arrays for the named outputs, or for all."""
        try:
            return self._sess.run(output_names, input_feed, run_options)
        except InlocoError as error:
            hide_own_frames(error)
            raise

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names, types = self._sess.checked_names(output_names), self._sess.output_types
        results = self._sess.results(input_dict_ort_values, run_options)
        return [OrtValue(results[name], types[name]) for name in names]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`. The error is "" if all went well."""
        self._sess.inputs.require(input_feed)
        names, feeds = output_names and list(output_names), dict(input_feed)

        def work() -> None:
            try:
                results, reason = self._sess.run(names, feeds, run_options), ""
            except Exception as error:
                results, reason = [], getattr(error, "reason", None) or f"{type(error).__name__}: {error}"
            callback(results, user_data, reason)

        threading.Thread(target=work, name="inloco run_async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._runner is not self._sess:
            raise ValueError("this IOBinding belongs to another session")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        _check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        if self._sess_options.enable_profiling:
            raise unsupported("ONNX Runtime's profiles; use the command `inloco profile`")
        return ""


def _loaded(source: str | bytes, keywords: Any) -> tuple[Program, Header]:
    try:
        program = load(source, **keywords)
    except (ModelError, UnsupportedError, ShapeError) as error:
        raise load_error(error, None if isinstance(source, bytes) else source) from error
    if (header := header_of(program)) is None:
        raise InvalidProtobuf("this is a TFLite model, which inloco.load reads")
    if header.has_unseeded_draws and _environment.is_seeded:
        raise unsupported("set_seed for a model that draws at random; give its nodes a seed attribute")
    return program, header


def _check_providers(providers: Providers | None, provider_options: Sequence[dict[Any, Any]] | None) -> None:
    """Warns of any but the CPU's, as ONNX Runtime's package for the CPU does."""
    if providers is None:
        return
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a sequence, not a {type(providers).__name__}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    for each in providers:
        name = each[0] if isinstance(each, tuple) and len(each) == 2 else each
        if not isinstance(name, str):
            raise ValueError(f"a provider is a name, or a tuple of a name and a dict, not {each!r}")
        if name != PROVIDER:
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names; inloco has {PROVIDER}",
                stacklevel=3,
            )


def _typed(port: Port, description: TensorDesc) -> Port:
    """The program knows a tensor's type better than the file, which may leave it out."""
    if not port.type.startswith(("seq", "optional")):
        return port._replace(type=tensor_type(description.dtype))
    return port
