"""The error that a run's status words stand for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inloco._artifact.artifact import Artifact
from inloco._artifact.checks import (
    NO_ROOM,
    SAW_MINUS_INF,
    SAW_NAN,
    SAW_PLUS_INF,
    STATUS_WORDS,
    UNKNOWN_LINE,
    IndexCheck,
    NumericsCheck,
    Origin,
    index_error,
)
from inloco._base import dtypes, errors
from inloco._base.errors import InlocoError, NumericsError, locate
from inloco._base.guards import at_limits
from inloco._base.symbolic import Symbol, evaluate

SPELLINGS = {SAW_MINUS_INF: "-Inf", SAW_PLUS_INF: "+Inf", SAW_NAN: "NaN"}
UNKNOWN_ORIGIN = Origin("a copy", UNKNOWN_LINE)
# For a run on a part of the caller's arrays: gives an index into the whole, and a remark for the message.
Relocate = Callable[[NumericsCheck, tuple[int, ...]], tuple[tuple[int, ...], str]]


def lacking_room(status: bytes, artifact: Artifact) -> int:
    """The spare room that the run failed for want of, or 0."""
    site, index = np.frombuffer(status, np.int64, 2).tolist()
    origin = artifact.checks[site - 1].origin
    return int(index) if origin and origin.refusal == NO_ROOM else 0


def error_of(
    status: bytes,
    artifact: Artifact,
    sizes: Mapping[Symbol, int],
    place: str | None,
    relocate: Relocate | None = None,
) -> InlocoError:
    """`place` replaces the traced source line, for an operator that many lines share.

    The run's variables follow the status words, so that their negative numbers index the whole.
    """
    words = np.frombuffer(status, np.int64).tolist()
    site, index, seen, _, *details = words[:STATUS_WORDS]
    counts = {count: words[variable] for count, variable in artifact.count_variables.items()}
    check, sizes = artifact.checks[site - 1], at_limits({**sizes, **counts}, artifact.derived_counts)
    loops = artifact.iterations.get(site, ())
    iterations = tuple(int(evaluate(each.value, sizes)) for each in loops)
    places = [f"the loop at {each.place} is at {at}" for each, at in zip(loops, iterations, strict=True)]
    when = f", in the iteration where {' and '.join(places)}" if places else ""
    origin = check.origin or UNKNOWN_ORIGIN
    origin = replace(origin, place=place) if place else origin
    if isinstance(check, IndexCheck):
        size = evaluate(check.size, sizes)
        refusal = getattr(errors, origin.refusal_kind)
        error = refusal(origin.refusal) if origin.refusal else index_error(index, size)
        error.args = (f"{error}{when}",)
        locate(error, str(origin))
        return error
    assert isinstance(check, NumericsCheck)
    position = tuple(map(int, np.unravel_index(index, [evaluate(size, sizes) for size in check.shape])))
    position, remark = relocate(check, position) if relocate else (position, "")
    operands = tuple(
        _number(bits, dtype) for bits, dtype in zip(details[1:], check.operand_types, strict=False)
    )
    found = f"{SPELLINGS[details[0]]} at index {position}"
    if check.role == "message":
        text = (
            f"{check.message} : Tensor had {_kinds(seen, check.is_signed)} values ({origin}: first {found})"
        )
    else:
        has_operands = operands and check.role == "operator"
        text = f"{culprit(check, origin)} {found}" + (
            f" from {', '.join(map(str, operands))}" if has_operands else ""
        )
    operator = origin.alias or origin.operator if check.role in ("operator", "message") else check.role
    kind = "nan" if details[0] == SAW_NAN else "inf"
    numbers = tuple(each.item() for each in operands)
    failure = NumericsError(
        text + when + remark, operator, origin.name or origin.place, position, kind, numbers
    )
    failure.iterations = iterations
    return failure


def culprit(check: NumericsCheck, origin: Origin) -> str:
    """The start of a message, which the kind of value follows."""
    if check.role == "operator":
        return f"{origin} made"
    is_named = origin.operator == check.role
    return f"{check.role} {origin.name!r} holds" if is_named else f"{origin}: its {check.role} holds"


def _number(bits: int, dtype: dtypes.DType) -> Any:
    return np.array(bits).astype(dtypes.unsigned_like(dtype)).view(dtype)[()]


def _kinds(seen: int, is_signed: bool) -> str:
    """As TensorFlow words it."""
    names = [name if is_signed else name.lstrip("+-") for bit, name in SPELLINGS.items() if seen & bit]
    names = list(dict.fromkeys(names))
    return "{}, {}, and {}".format(*names) if len(names) == 3 else " and ".join(names)
