"""`check`: each node's range, what goes wrong in 16-bit floats, and a model that mends it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

from inloco._base import dtypes
from inloco._base.errors import ArgumentError, DTypeError, UnsupportedError
from inloco._check.results import CheckResult as CheckResult
from inloco._tflite.identify import is_tflite
from inloco._tracing.options import Options
from inloco._tracing.trace import active_trace

if TYPE_CHECKING:
    from inloco._models.outline import Outline
    from inloco._onnx.files import Source

DEFAULT_TOLERANCE = 0.01


def check(
    model: Source,
    inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    dtype: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
    fix: str | os.PathLike[str] | None = None,
    signature: str | None = None,
    threads: int | None = None,
    progress: Callable[[str, int, int | None], None] | None = None,
) -> CheckResult:
    """Runs an ONNX or TFLite model node by node on the CPU, and reports each node's range and faults.

    `inputs` is a dict of arrays by name, or an iterable of such dicts, which are taken one at a time.
    With `dtype`, "float16" or "bfloat16", the model also runs as if its float32 tensors had that type.
    An output's error, which `tolerance` bounds, is the root mean square of its difference from the float32
    result, on the worst input set, over that of the result. For integers it is the share that differs.
    `fix` is a path for a mixed-precision ONNX model that meets the tolerance on these inputs.
    `progress` is told the stage ("checking", "searching" or "verifying"), the steps done, and their number.
    """
    if active_trace.get() is not None:
        raise UnsupportedError("check cannot run inside a jitted function")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if dtype is not None and not dtypes.is_half(dtype):
        raise DTypeError(f"dtype must be float16 or bfloat16, not {dtype}")
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise ArgumentError(f"tolerance must be a finite number that is not negative, not {tolerance!r}")
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise ArgumentError(f"inputs must be a dict by name, or several, not a {type(inputs).__name__}")
    if progress is not None and not callable(progress):
        raise ArgumentError(f"progress must be a function, not {progress!r}")
    if fix is not None and dtype is None:
        raise ArgumentError("a fix needs a dtype, float16 or bfloat16")
    if fix is not None and is_tflite(model):
        raise UnsupportedError("only an ONNX model can be fixed; a TFLite model can be checked")
    from inloco._check.examination import Examination

    sets = cast(Iterable[Mapping[str, Any]], [inputs] if isinstance(inputs, Mapping) else inputs)
    tell, options = progress or (lambda *_: None), Options(threads, "cpu")
    remaining = iter(sets)
    # The first set tells which initializers are replaced.
    pending = list(islice(remaining, 1))
    fed = set(pending[0]) if pending and isinstance(pending[0], Mapping) else set()
    examination = Examination(_outline(model, signature, options, fed), dtype, float(tolerance), options)
    fixer = None
    if fix is not None:
        from inloco._check.fixing import Fixer

        fixer = Fixer(examination, fix, sets if isinstance(sets, Sequence) else None, tell)
    done, total = 0, len(sets) if isinstance(sets, Sized) else None
    tell("checking", 0, total)
    while pending:
        arrays = examination.arrays(pending.pop())
        expected = examination.add(arrays)
        if fixer:
            fixer.add(arrays, expected)
        del arrays, expected
        tell("checking", done := done + 1, total)
        pending += islice(remaining, 1)
    if not done:
        raise ArgumentError("there are no input sets")
    result = examination.result()
    return replace(result, fix=fixer.fix()) if fixer else result


def _outline(model: Source, signature: str | None, options: Options, fed: set[str]) -> Outline:
    if is_tflite(model):
        from inloco._tflite import outline as tflite

        return tflite.outline_of(cast(Any, model), signature, options)
    if signature is not None:
        raise ArgumentError("signature= is for TFLite models, and this is not one")
    from inloco._onnx import outline as onnx

    return onnx.outline_of(model, fed)
