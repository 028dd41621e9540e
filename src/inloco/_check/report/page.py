"""The report as one HTML file, which loads nothing."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from inloco._base.version import __version__
from inloco._check.report import wording

if TYPE_CHECKING:
    from inloco._check.results import CheckResult


def render(result: CheckResult) -> str:
    """The model's names enter only as JSON, which the script shows through `textContent`."""
    faults, remarks = map(wording.gravest_first, (result.faults, result.remarks))
    data = replace(result, faults=faults, remarks=remarks).to_dict() | {
        "version": __version__,
        "headline": wording.headline(result),
        "others": " ".join(wording.others(result)),
        "verdicts": wording.verdicts(result),
        "fixing": wording.fixing(result),
        "advice": wording.advice(result),
    }

    def part(name: str) -> str:
        return Path(__file__).with_name(name).read_text("ascii")

    return Template(part("page.html")).substitute(
        style=part("page.css"),
        script="\n".join(map(part, ("common.js", "plot.js", "table.js", "page.js"))),
        # A "<" could end the element, or start a comment that hides its end.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )
