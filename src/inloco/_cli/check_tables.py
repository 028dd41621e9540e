"""What `inloco check` prints: the causes, the outputs and the next step, or on request every tensor."""

from collections.abc import Sequence

from inloco._check.report import wording
from inloco._check.results import CheckResult, Finding, Fix, Statistics, TensorRecord
from inloco._cli.terminal import print_table, printable

_MOST_FAULTS = 10
_MOST_OTHERS = 3


def print_result(result: CheckResult, is_full: bool, is_fixable: bool) -> None:
    records = [*result.inputs, *result.constants, *result.nodes]
    if is_full:
        # It is long, so it comes first, and leaves the summary on the screen.
        _print_records("tensor", records, result.dtype)
        print()
    print(printable(f"{result.model}: {wording.headline(result)}"))
    _print_rows(["fault", "cause"], _findings(result.faults), None if is_full else _MOST_FAULTS)
    if carriers := wording.carriers(result):
        print(carriers)
    _print_outputs(result)
    limit = None if is_full else _MOST_OTHERS
    _print_rows(["remark", "harmless on these inputs"], _findings(result.remarks), limit)
    if not is_full:
        _print_rankings(result)
    if result.fix is not None:
        _print_rows(["fix", "name", "reason"], _changes(result.fix), None if is_full else _MOST_FAULTS)
    print()
    for sentence in filter(None, [*wording.fixing(result), wording.advice(result, is_fixable)]):
        print(printable(sentence))


def _print_rows(headings: list[str], rows: Sequence[Sequence[str]], limit: int | None) -> None:
    if rows:
        print()
        print_table(headings, rows[:limit])
    if limit is not None and len(rows) > limit:
        print(f"... and {len(rows) - limit:,} more, which --all lists.")


def _findings(findings: Sequence[Finding]) -> list[list[str]]:
    return [[each.trouble, each.message] for each in findings]


def _changes(fix: Fix) -> list[list[str]]:
    return [
        ["clamped", _scoped(each.scope, each.name), f"{each.before:.3g} became {each.after:.5g}"]
        for each in fix.clamped
    ] + [["float32", f"{_scoped(each.scope, each.name)} ({each.operator})", each.reason] for each in fix.kept]


def _print_outputs(result: CheckResult) -> None:
    rows = []
    for each in result.outputs:
        rows.append([each.name, _range(each.statistics)])
        if each.converted is not None:
            verdict = "over" if (each.error or 0) > result.tolerance else "within"
            rows[-1] += [_range(each.converted), f"{_figure(each.error)}, {verdict} {result.tolerance:g}"]
    _print_rows(
        ["output", "as it is", *([f"in {result.dtype}", "error"] if result.dtype else [])], rows, None
    )


def _print_rankings(result: CheckResult) -> None:
    """The nodes that are nearest to trouble. A carrier's figures are its cause's doing."""
    nodes = [each for each in result.nodes if each.verdict != "carrier"]
    tightest = sorted(
        (each.headroom, number) for number, each in enumerate(nodes) if each.headroom is not None
    )
    lossiest = sorted((-each.own_error, number) for number, each in enumerate(nodes) if each.own_error)
    rows = [
        [
            label if rank == 0 else "",
            _figure(abs(value)),
            f"{_title(nodes[number])} ({nodes[number].operator})",
            _range(nodes[number].statistics),
        ]
        for label, ranking in (("least headroom", tightest), ("most own error", lossiest))
        for rank, (value, number) in enumerate(ranking[:_MOST_OTHERS])
    ]
    _print_rows(["ranking", "", "node", "as it is"], rows, None)


def _print_records(heading: str, records: Sequence[TensorRecord], dtype: str | None) -> None:
    converted = (
        [f"{dtype} NaN", f"{dtype} Inf", "too large", "to zero", "error", "own error"] if dtype else []
    )
    headings = [
        heading,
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
    for each in records:
        verdict = f"cause: {each.trouble}" if each.verdict == "cause" else each.verdict
        row = [_title(each), each.operator, verdict, each.dtype or ""]
        if (given := each.statistics) is not None:
            row += map(_figure, (given.minimum, given.maximum, given.smallest))
            row += [*map(str, (given.zeros, given.nan, given.inf)), _figure(each.headroom)]
            if each.converted is not None:
                row += map(str, (each.converted.nan, each.converted.inf, each.overflows, each.underflows))
                row += map(_figure, (each.error, each.own_error))
        rows.append(row)
    print_table(headings + converted, rows, range(4, len(headings + converted)), is_wrapped=False)


def _scoped(scope: str, name: str) -> str:
    return f"{scope}: {name}" if scope else name


def _title(record: TensorRecord) -> str:
    return _scoped(record.scope, record.name)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"


def _range(statistics: Statistics | None) -> str:
    if statistics is None:
        return "-"
    parts = (
        []
        if statistics.minimum is None
        else [f"{_figure(statistics.minimum)} to {_figure(statistics.maximum)}"]
    )
    parts += [
        f"{count:,} {kind}" for count, kind in ((statistics.nan, "NaN"), (statistics.inf, "Inf")) if count
    ]
    return ", ".join(parts) or "empty"
