"""What a name holds after a compiled loop that could not keep its value."""

from __future__ import annotations

from typing import Any

from inloco._base.errors import UnsupportedError


class Lost:
    """The watch refuses any use of it. Most such names are never used again."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    @staticmethod
    def refused(value: Any) -> Any:
        """The value, unless it is lost."""
        if type(value) is Lost:
            raise UnsupportedError(value.reason)
        return value


UNBOUND = Lost("a variable is read before it has a value")
