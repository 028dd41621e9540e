"""What a trace has read from outside, as expressions, and the generated function that reads it all again."""

from __future__ import annotations

import hashlib
import keyword
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from inloco._base.fingerprint import fingerprint
from inloco._base.forks import cached_property
from inloco._tracing.capture.kinds import are_identical, contents, holder_of, is_atom, is_followed
from inloco._tracing.traced import Static, carried, frozen

_NAMED = (ModuleType, type, FunctionType)


@dataclass(frozen=True)
class Read:
    """`template` has a `{}` for each operand: another read, an atom, or something `Held`."""

    template: str
    operands: tuple[Any, ...] = ()
    # What messages call it.
    label: str = field(default="", compare=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.template, self.operands))

    def __str__(self) -> str:
        return self.template.format(
            *(each if isinstance(each, Read) else repr(each) for each in self.operands)
        )

    @property
    def is_argument(self) -> bool:
        return self.template.startswith("arguments[")

    @property
    def root(self) -> Read:
        """Where its path starts."""
        first = self.operands[0] if self.operands else None
        return first.root if isinstance(first, Read) else self

    def through(self, template: str, *operands: Any) -> Read:
        return Read(template, (self, *operands), self.label)

    def attribute(self, name: str) -> Read:
        label = self.label if name == "cell_contents" else f"{self.label}.{name}"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return Read("{}." + name, (self,), label)
        return Read("getattr({}, {})", (self, name), label)

    def item(self, key: Any) -> Read:
        return Read("{}[{}]", (self, key), f"{self.label}[{key!r}]" if self.label else str(key))


class Held:
    """An object that no read leads to, such as a module that the function imports."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        value = self.value
        if not isinstance(value, _NAMED):
            return f"<{id(value)}>"
        return value.__name__ if isinstance(value, ModuleType) else f"{value.__module__}.{value.__qualname__}"


FUNCTION = Read("function")


def held(value: Any) -> Read:
    return Read("{}", (Held(value),), value.__name__ if isinstance(value, _NAMED) else "")


def argument(number: int, name: str) -> Read:
    return Read(f"arguments[{number}]", (), name)


class Check(NamedTuple):
    """What a read must give. "same" tells apart what Python finds equal, and "alike" takes a copy too."""

    relation: Literal["is", "==", "same", "alike"]
    value: Any

    def agrees(self, other: Check) -> bool:
        if self.value is other.value or self.relation == "alike":
            return True
        return (
            _is_same(self.value, other.value)
            if self.relation == "same"
            else self.relation == "==" and self.value == other.value
        )


_FAILURES = {
    "is": "{0} is not {1}",
    "==": "{0} is not {1} and {0} != {1}",
    "same": "{0} is not {1} and not is_same({0}, {1})",
    "alike": "{0} is not {1} and not is_alike({0}, {1})",
}


def digest(value: Any) -> str | None:
    """Of all that it holds. A pickle sees less, as it has functions by name, but gets into more."""
    with suppress(Exception):
        return fingerprint(value) or hashlib.sha256(pickle.dumps(value)).hexdigest()
    return None


def _is_same(value: Any, atom: Any) -> bool:
    if type(value) is tuple and type(atom) is tuple and are_identical(value, atom):
        return True
    return is_atom(value) and bool(frozen(value) == frozen(atom))


def _is_alike(one: Any, other: Any) -> bool:
    return type(one) is type(other) and (own := fingerprint(one)) is not None and own == fingerprint(other)


def stored(owner: Any, name: str) -> Any:
    """`getattr`, without the class's `__getattr__` or the user's `__getattribute__`."""
    kind: Any = next(each for each in type(owner).__mro__ if not is_followed(each.__getattribute__))
    is_plain = kind is type(owner) and holder_of(kind.__mro__, "__getattr__") is None
    return getattr(owner, name) if is_plain else kind.__getattribute__(owner, name)


def lacks(owner: Any, name: str) -> bool:
    try:
        stored(owner, name)
    except AttributeError:
        return True
    return False


def _read_only(values: Any) -> Any:
    """A write to a converted copy would be lost."""
    array = np.array(values)
    array.flags.writeable = False
    return array


_NAMES = {
    "Static": Static,
    "array": _read_only,
    "carried": carried,
    "contents": contents,
    "digest": digest,
    "is_same": _is_same,
    "is_alike": _is_alike,
    "is_atom": is_atom,
    "lacks": lacks,
    "stored": stored,
}
Reader = Callable[[Any, Sequence[Any]], Sequence[Any] | None]


def reader(checks: Mapping[Read, Check], results: Sequence[Read], takes_copies: bool = False) -> Reader:
    """A function of the function and its arguments. It gives the `results`, or None if a check fails."""
    namespace: dict[str, Any] = dict(_NAMES)
    names: dict[Read, str] = {}
    lines: list[str] = []

    def name(value: Any) -> str:
        if not isinstance(value, Read):
            namespace[f"c{len(namespace)}"] = value.value if isinstance(value, Held) else value
            return f"c{len(namespace) - 1}"
        if value not in names:
            expression = value.template.format(*map(name, value.operands))
            names[value] = f"v{len(names)}"
            lines.append(f"{names[value]} = {expression}")
        return names[value]

    for read, (relation, expected) in checks.items():
        relation = "is" if relation == "alike" and not takes_copies else relation
        lines.append(f"if {_FAILURES[relation].format(name(read), name(Held(expected)))}: return None")
    lines.append(f"return ({''.join(f'{name(each)}, ' for each in results)})")
    body = "".join(f"  {line}\n" for line in lines)
    # What was there when tracing may be gone, or be of a kind that cannot be read so.
    exec(f"def read(function, arguments):\n try:\n{body} except Exception:\n  return None", namespace)
    return namespace.pop("read")  # type: ignore[no-any-return]
