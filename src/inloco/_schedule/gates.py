"""Sums that only some rows need. The others skip their loops."""

from inloco._schedule.stage import Term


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


def _is_zero(value: Term) -> bool:
    return value.plain.kind == "literal" and value.plain.detail == 0
