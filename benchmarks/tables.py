"""Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

MISSING = "-"


def table(title: str, rows: Sequence[Mapping[str, str]]) -> str:
    """The rows all have the same keys, which head the columns."""
    if not rows:
        return f"## {title}\n\nNo row was measured."
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figure(value: float | None, unit: str) -> str:
    if value is None:
        return MISSING
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:#.3g} {unit}"


def rating(own: float, peers: Iterable[float], target: float | None) -> dict[str, str]:
    """The columns that compare inloco's time with the fastest peer's."""
    fastest = min(peers, default=None)
    return {
        "Ratio": MISSING if fastest is None else f"{fastest / own:.2f}",
        "Target": MISSING if target is None else f"{target:g}",
        "Met": MISSING if fastest is None or target is None else verdict(fastest / own >= target),
    }


def verdict(is_met: bool) -> str:
    return "yes" if is_met else "no"


def cost(seconds: float, baseline: float) -> str:
    return f"{seconds / baseline - 1:+.1%}"
