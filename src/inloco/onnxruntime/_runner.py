"""What a session and its bindings run. It is an object apart, so that a subclass's names cannot meet ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from inloco._base.errors import InlocoError, NumericsError
from inloco._dispatch.header import Port
from inloco._tracing.trace import hide_own_frames
from inloco.onnxruntime._errors import Fail, InvalidArgument, run_error
from inloco.onnxruntime._feeds import Feeds, Inputs
from inloco.onnxruntime._options import RunOptions

Names = Iterable[str] | None


class Runner:
    def __init__(self, inputs: Inputs, outputs: Sequence[Port]) -> None:
        self.inputs, self._output_names = inputs, [each.name for each in outputs]
        self.output_types = {each.name: each.type for each in outputs}
        self.gives_tensors = all(each.type.startswith("tensor") for each in outputs)

    def checked_names(self, names: Names) -> list[str]:
        """Those of outputs. None, or none, stands for all."""
        if not names:
            return self._output_names
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names, not {names!r}")
        names = list(names)
        for name in names:
            if name not in self.output_types:
                raise InvalidArgument(f"Invalid output name:{name}")
        return names

    def run(self, names: Names, feeds: Feeds, run_options: RunOptions | None) -> list[Any]:
        names = self.checked_names(names)
        results = self.results(feeds, run_options)
        return [results[name] for name in names]

    def results(
        self, feeds: Feeds, run_options: RunOptions | None, out: Feeds | None = None
    ) -> dict[str, Any]:
        """All outputs, as ONNX Runtime too computes all. So one program serves every list of them."""
        program, taken = self.inputs.adapted(feeds)
        if run_options is not None:
            if not isinstance(run_options, RunOptions):
                raise TypeError(f"run_options must be RunOptions, not a {type(run_options).__name__}")
            if run_options.terminate:
                raise Fail("Exiting due to terminate flag being set to true.")
        try:
            results = program.run(taken, out)
        except NumericsError:
            raise
        except InlocoError as error:
            hide_own_frames(error)
            self.inputs.checked(feeds)
            raise run_error(error) from error
        if run_options is not None and run_options._releases_memory():
            program.release()
        return results
