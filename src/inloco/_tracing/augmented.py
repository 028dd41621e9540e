"""`v[3] += 1` as one update.

Python runs it as a read, an addition and a write. The read gives a copy, so another thread could update the
variable before the write, and that update would be lost. The read is therefore put off until the write.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partialmethod
from types import CodeType, FrameType
from typing import Any, Self

from inloco._tracing.capture.bytecode import instructions
from inloco._tracing.protocols import ARITHMETIC


def is_augmenting(frame: FrameType) -> bool:
    """Whether the subscript that `frame` is evaluating is the target of an augmented assignment."""
    return frame.f_lasti in _targets(frame.f_code)


@lru_cache(maxsize=256)
def _targets(code: CodeType) -> frozenset[int]:
    # Only such a statement duplicates both the container and the key, which it needs again for the write.
    steps = instructions(code)
    return frozenset(
        offset
        for first, second, subscript in zip(steps, steps[1:], steps[2:], strict=False)
        if (first.name, first.argument) == (second.name, second.argument) == ("COPY", 2)
        for offset in range(second.end, subscript.end)
    )


class Augmentation:
    """Stands for the elements in the middle of the statement, and notes what is to be done to them."""

    function: Callable[[Any, Any], Any]
    operand: Any

    def _note(self, function: Callable[[Any, Any], Any], operand: Any) -> Self:
        self.function, self.operand = function, operand
        return self


for _name in ARITHMETIC.values():
    setattr(Augmentation, f"__i{_name}__", partialmethod(Augmentation._note, getattr(operator, f"i{_name}")))
