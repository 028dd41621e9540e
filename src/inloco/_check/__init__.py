"""`check`: each node's range, what goes wrong in 16-bit floats, and a model that mends it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from inloco._base.errors import UnsupportedError
from inloco._check.results import CheckResult

if TYPE_CHECKING:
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
    """Runs an ONNX or TFLite model node by node, and reports each node's range and faults."""
    raise UnsupportedError("check is being written")
