"""Matrix products."""

from collections.abc import Callable
from typing import Any

from inloco._operators.matmuls import matmul

CONVERTERS: dict[str, Callable[..., Any]] = {"mm": matmul}
