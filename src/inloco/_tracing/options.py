"""The options that `jit` and `load` share."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from inloco._base.errors import ArgumentError
from inloco._base.threads import check_threads
from inloco._devices.finding import device_named
from inloco._graph.origin import INF, NAN, Checking, checked_as
from inloco._tracing.protocols import OPERATORS, register_operators

# Where a call runs if it names no device and its arrays are on the host. Read when a call is prepared.
DEFAULT_DEVICE = "cpu"


class OptionKeywords(TypedDict, total=False):
    threads: int | None
    device: str | None
    check_numerics: bool | Literal["nan"]
    unchecked: Iterable[str]


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    device: str | None = None
    check_numerics: bool | Literal["nan"] = False
    unchecked: Iterable[str] = ()

    def __post_init__(self) -> None:
        check_threads(self.threads)
        if self.device is not None:
            device_named(self.device)
        if not isinstance(self.check_numerics, bool | str) or self.check_numerics not in (False, True, "nan"):
            raise ArgumentError(f'check_numerics must be True, False or "nan", not {self.check_numerics!r}')
        is_list = isinstance(self.unchecked, Iterable) and not isinstance(self.unchecked, str)
        names = tuple(self.unchecked) if is_list else (self.unchecked,)
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"unchecked must be a list of names, not {self.unchecked!r}")
        object.__setattr__(self, "unchecked", names)

    @staticmethod
    def of(keywords: OptionKeywords, others: Iterable[str] = ()) -> "Options":
        """`others` are options that the caller has taken out, for the message to list too."""
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in keywords if name not in known]:
            listed = ", ".join([*known, *others])
            raise ArgumentError(f"there is no option {unknown[0]!r}; the options are {listed}")
        return Options(**keywords)

    def keywords(self) -> dict[str, Any]:
        """Those that are not defaults."""
        return {
            each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default
        }

    @property
    def checking(self) -> Checking | None:
        """None for a function that, called inside another, is checked as that one is."""
        if not self.check_numerics:
            return None
        return Checking(NAN if self.check_numerics == "nan" else NAN | INF, frozenset(self.unchecked))

    def refuse_unknown(self, known: Collection[str]) -> None:
        """`known` are the names that `unchecked` may have, besides those of our operators."""
        register_operators()
        if unknown := [name for name in self.unchecked if name not in known and name not in OPERATORS]:
            raise ArgumentError(
                f"unchecked= names {', '.join(map(repr, unknown))}, which is no input, node or operator"
            )


def unchecked() -> AbstractContextManager[None]:
    """Inside a jitted function, exempts the operators of a `with` block from a checked run."""
    return checked_as(Checking())
