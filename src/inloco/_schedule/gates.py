"""What a reduction may skip: the rows that need no sum, and the elements beside the one that decides."""

from typing import NamedTuple

from inloco._base.dtypes import BOOL
from inloco._schedule.stage import Term, term, walk


def gate_of(reduction: Term) -> Term | None:
    """For a sum of `gate(condition, value, 0)`, the condition, if it is the same for all the terms."""
    if reduction.kind != "reduce" or reduction.detail != "add":
        return None
    body = reduction.operands[0]
    # A sum in pieces pads the last with zeros.
    while body.kind == "check" or (body.kind == "choose" and _is_zero(body.operands[1])):
        body = body.operands[0]
    if body.detail != "gate" or not _is_zero(body.operands[2]):
        return None
    gate = body.operands[0]
    return gate if gate.free.isdisjoint(reduction.bound) else None


class Sought(NamedTuple):
    """The first element to meet `condition` decides a reduction, unless `extreme` is NaN."""

    condition: Term
    extreme: Term | None = None


def sought_by(reduction: Term) -> Sought | None:
    """For such as `argmax` and `any`."""
    body = reduction.operands[0]
    if body.kind != "map" or reduction.detail not in ("maximum", "minimum"):
        return None
    condition = body.operands[0]
    if body.detail == "candidate":
        match condition.plain:
            # Without its test for NaN, the search takes half the comparisons.
            case Term(kind="map", detail="or", operands=(Term(kind="map", detail="equal") as equal, _)):
                return Sought(equal, equal.operands[1])
        return Sought(condition.plain)
    can_fail = any(each.kind in ("check", "lookup") for each in walk([condition]))
    if body.detail != "cast" or condition.dtype != BOOL or can_fail:
        return None
    return Sought(condition if reduction.detail == "maximum" else term("map", BOOL, [condition], "not"))


def _is_zero(value: Term) -> bool:
    return value.plain.kind == "literal" and value.plain.detail == 0
