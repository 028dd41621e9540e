"""The sentences that the terminal and the page share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inloco._check.results import CheckResult, Finding

# These are the model's own, so no choice of types mends them.
_NATIVE_TROUBLES = ("nan", "inf")
_TROUBLES = (*_NATIVE_TROUBLES, "overflow", "divergence", "underflow", "loss", "tolerance")


def gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: _TROUBLES.index(each.trouble)))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _has_native_fault(result: CheckResult) -> bool:
    return any(each.trouble in _NATIVE_TROUBLES for each in result.faults)


def is_settled(result: CheckResult) -> bool:
    """Whether the user now has a sound model: the one that was given, or the one that was written."""
    if result.fix is None:
        return not result.faults
    return result.fix.path is not None and not _has_native_fault(result)


def headline(result: CheckResult) -> str:
    kind = f" in {result.dtype}" if result.dtype else ""
    faults = _counted(len(result.faults), "fault") if result.faults else "no faults"
    return f"{faults}{kind}, on {_counted(result.input_sets, 'input set')}"


def verdicts(result: CheckResult) -> list[str]:
    """Of the inputs, constants and nodes. A cause with only remarks must not pass for one with a fault."""
    harmless = {(each.scope, each.tensor) for each in result.remarks}
    harmless -= {(each.scope, each.tensor) for each in result.faults if each.subject != "output"}
    return [
        f"{'harmless' if (each.scope, each.tensor) in harmless else 'cause'}: {each.trouble}"
        if each.verdict == "cause"
        else each.verdict
        for each in (*result.inputs, *result.constants, *result.nodes)
    ]


def others(result: CheckResult) -> list[str]:
    """Of the nodes that no finding names."""
    sentences = []
    for verdict, one, many in (
        ("carrier", "later node only carries the damage", "later nodes only carry the damage"),
        ("unobserved", "node never ran on these inputs", "nodes never ran on these inputs"),
    ):
        if count := len({(each.scope, each.name) for each in result.nodes if each.verdict == verdict}):
            sentences.append(f"{count:,} {one if count == 1 else many}.")
    return sentences


def fixing(result: CheckResult) -> list[str]:
    fix = result.fix
    if fix is None:
        return []
    if fix.path is None:
        return [fix.failure or ""]
    share = ""
    if fix.narrow_share is not None:
        # Rounded down, so that 100% means all.
        share = f", with {math.floor(fix.narrow_share * 1000) / 10:g}% of the multiply-adds"
    return [
        f"Wrote {fix.path} and ran it: its error is {fix.error:.2g}, within {result.tolerance:g}.",
        f"It has {_counted(fix.converted_nodes, 'node')} in {result.dtype}{share}, "
        f"{len(fix.kept):,} kept in float32, and {_counted(fix.casts, 'new cast')}.",
    ]


def advice(result: CheckResult, is_fixable: bool = True) -> str | None:
    """What to do next."""
    if _has_native_fault(result):
        return "The model has a NaN or Inf as it is, before any conversion: mend that, or its inputs, first."
    if all(each.dtype != "float32" for each in (*result.inputs, *result.constants, *result.nodes)):
        return "The model has no float32 tensors, so --dtype changes nothing." if result.dtype else None
    if result.dtype is None:
        return "Add --dtype float16 or --dtype bfloat16 to see how the model would fare in that type."
    if result.fix is not None:
        if result.fix.converted_nodes:
            return "It is verified on these inputs only, so they should span what the model will meet."
        return "Try a larger --tolerance, or the other --dtype." if result.faults else None
    if not is_fixable:
        return "Keep the causes in float32 when you convert the model." if result.faults else None
    if result.faults:
        return "Add --fix OUT.onnx to write a model that keeps in float32 only what it must."
    return f"Add --fix OUT.onnx to write the model in {result.dtype}."
