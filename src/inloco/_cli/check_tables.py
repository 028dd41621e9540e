"""What `inloco check` prints: the causes, the outputs and the next step, or on request every tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest, nsmallest
from itertools import groupby

from inloco._check.report import wording
from inloco._check.results import (
    CheckResult,
    ClampedConstant,
    Finding,
    Fix,
    KeptNode,
    Statistics,
    TensorRecord,
)
from inloco._cli.terminal import print_table, printable

# How many rows of one kind are listed without --all.
_MOST_FAULTS = 6
_MOST_OTHERS = 3


def print_result(result: CheckResult, is_full: bool, is_fixable: bool) -> None:
    faults, others = (None, None) if is_full else (_MOST_FAULTS, _MOST_OTHERS)
    if is_full:
        # It is long, so it comes first, and leaves the summary on the screen.
        _print_records(result)
        print()
    print(printable(f"{result.model}: {wording.headline(result)}"))
    _print_rows(["fault", "what happens"], _findings(result.faults), faults)
    for sentence in wording.others(result):
        print(sentence)
    _print_outputs(result)
    if result.fix is not None:
        _print_rows(["fix", "name", "reason"], _changes(result.fix), faults)
    _print_rows(["remark", "harmless on these inputs"], _findings(result.remarks), others)
    _print_rankings(result.nodes)
    print()
    for sentence in filter(None, [*wording.fixing(result), wording.advice(result, is_fixable)]):
        print(printable(sentence))


def _print_rows(headings: list[str], rows: Sequence[list[str]], limit: int | None = None) -> None:
    """`limit` is for each run of rows that start alike."""
    shown: list[list[str]] = []
    for _, group in groupby(rows, lambda row: row[0]):
        alike = list(group)
        if limit is not None and len(alike) > limit:
            alike[limit - 1 :] = [["", f"... and {len(alike) - limit + 1:,} more, which --all lists"]]
        shown += alike
    if shown:
        print()
        print_table(headings, shown)


def _findings(findings: Sequence[Finding]) -> list[list[str]]:
    return [[each.trouble, each.message] for each in wording.gravest_first(findings)]


def _changes(fix: Fix) -> list[list[str]]:
    """A reason that few nodes share tells the most, so it comes first."""
    counts = Counter(each.reason for each in fix.kept)
    rows = [["clamped", _title(each), f"{each.before:.3g} became {each.after:.5g}"] for each in fix.clamped]
    for each in sorted(fix.kept, key=lambda each: counts[each.reason]):
        rows.append(["float32", f"{_title(each)} ({each.operator})", each.reason])
    return rows


def _print_outputs(result: CheckResult) -> None:
    headings = ["output", "as it is"]
    rows = [[each.name, _range(each.statistics)] for each in result.outputs]
    if result.dtype is not None:
        headings += [f"in {result.dtype}", "largest difference", "error"]
        for row, each in zip(rows, result.outputs, strict=True):
            verdict = "over" if (each.error or 0) > result.tolerance else "within"
            row += [
                _range(each.converted),
                "-" if each.error == math.inf else _figure(each.largest_difference),
            ]
            row.append(f"{_figure(each.error)}, {verdict} {result.tolerance:g}")
    _print_rows(headings, rows)


def _print_rankings(nodes: Sequence[TensorRecord]) -> None:
    tightest = nsmallest(_MOST_OTHERS, nodes, key=lambda each: each.headroom or math.inf)
    lossiest = nlargest(_MOST_OTHERS, nodes, key=lambda each: each.own_error or 0)
    ranked = [("least headroom", each.headroom, each) for each in tightest]
    ranked += [("most own error", each.own_error, each) for each in lossiest]
    rows = [
        [label, _figure(value), f"{_title(each)} ({each.operator})", _range(each.statistics)]
        for label, value, each in ranked
        if value
    ]
    _print_rows(["ranking", "figure", "node", "as it is"], rows)


def _print_records(result: CheckResult) -> None:
    records, dtype = (*result.inputs, *result.constants, *result.nodes), result.dtype
    converted = (
        [f"{dtype} NaN", f"{dtype} Inf", "too large", "to zero", "error", "own error"] if dtype else []
    )
    headings = [
        "tensor",
        "operator",
        "verdict",
        "type",
        "min",
        "max",
        "least",
        "zeros",
        "NaN",
        "Inf",
        "headroom",
    ]
    rows = []
    for each, verdict in zip(records, wording.verdicts(result), strict=True):
        row = [_title(each), each.operator, verdict, each.dtype or ""]
        if (given := each.statistics) is not None:
            row += map(_figure, (given.minimum, given.maximum, given.smallest))
            row += [*map(str, (given.zeros, given.nan, given.inf)), _figure(each.headroom)]
            if each.converted is not None:
                row += map(str, (each.converted.nan, each.converted.inf, each.overflows, each.underflows))
                row += map(_figure, (each.error, each.own_error))
        rows.append(row)
    print_table(headings + converted, rows, range(4, len(headings + converted)), is_wrapped=False)


def _title(subject: TensorRecord | KeptNode | ClampedConstant) -> str:
    return f"{subject.scope}: {subject.name}" if subject.scope else subject.name


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"


def _range(statistics: Statistics | None) -> str:
    if statistics is None:
        return "not reached"
    ends = dict.fromkeys(
        _figure(each) for each in (statistics.minimum, statistics.maximum) if each is not None
    )
    others = (
        f"{count:,} {kind}" for count, kind in ((statistics.nan, "NaN"), (statistics.inf, "Inf")) if count
    )
    return ", ".join(filter(None, (" to ".join(ends), *others))) or "empty"
