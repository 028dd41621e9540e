"""One way to call a function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inloco._base.errors import DTypeError
from inloco._runtime.arrays import is_array_like, refuse_lazy
from inloco._tracing.capture import kinds
from inloco._tracing.capture.watch import Watch
from inloco._tracing.composites import Composite
from inloco._tracing.options import Options
from inloco._tracing.trace import operating


@dataclass(frozen=True)
class Form:
    """`names` are those of the arguments, of which the last are passed by keyword."""

    title: str
    names: tuple[str, ...]
    keywords: tuple[str, ...]
    static: frozenset[str]
    options: Options

    def run(self, watch: Watch, function: Any, values: Sequence[Any]) -> Any:
        count = len(values) - len(self.keywords)
        return watch.run(function, values[:count], dict(zip(self.keywords, values[count:], strict=True)))

    def is_passed(self, name: str, value: Any) -> bool:
        """Whether the compiled code takes it. Anything else is followed as if it had been captured."""
        if name in self.static or isinstance(value, (*kinds.CONTAINERS, str)):
            return False
        # A masked array is refused later, for a reason of its own.
        if kinds.has_own_arithmetic(value) and not (isinstance(value, np.ndarray) and hasattr(value, "mask")):
            with operating(self.title):
                refuse_lazy(value, name)
                raise DTypeError(
                    f"{name} is a {type(value).__name__}, whose operators and methods mean something else "
                    "than an array's; pass np.asarray() of it"
                )
        is_number = type(value) in (int, float, complex)
        return (
            is_number or isinstance(value, Composite) or hasattr(type(value), "tocsr") or is_array_like(value)
        )
