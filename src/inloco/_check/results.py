"""What a check gives back: plain, immutable records."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

Verdict: TypeAlias = Literal["clean", "cause", "carrier", "unobserved"]
Trouble: TypeAlias = Literal["nan", "inf", "overflow", "underflow", "loss", "divergence", "tolerance"]


@dataclass(frozen=True)
class Statistics:
    """Of one tensor, over all input sets and loop iterations."""

    count: int
    # Of the finite elements; None if there are none.
    minimum: float | None
    maximum: float | None
    # The least magnitude that is not zero.
    smallest: float | None
    nan: int
    inf: int
    zeros: int

    @property
    def peak(self) -> float:
        """The greatest finite magnitude."""
        return max(abs(self.minimum or 0), abs(self.maximum or 0))


@dataclass(frozen=True)
class TensorRecord:
    """One output of a node, a constant, or an input."""

    # The node's name, or its first output's if it has none; the name of an initializer or input.
    name: str
    # As in the file; "initializer" or "input" for what no node makes.
    operator: str
    tensor: str
    # The subgraph that it is in, such as "loop/body"; empty in the main graph.
    scope: str
    # A cause goes wrong on sound operands, and a carrier only because its operands have.
    verdict: Verdict
    trouble: Trouble | None = None
    # In the model as it is. These two are None if it is unobserved.
    dtype: str | None = None
    statistics: Statistics | None = None
    # The type's largest number over the peak, so under 1 overflows. None for integers, and for a peak of 0.
    headroom: float | None = None
    # The rest is for a check with a dtype. In the converted model:
    converted: Statistics | None = None
    # How many of the finite values are too large for the type, and how many round to zero in it.
    overflows: int = 0
    underflows: int = 0
    # The error in the converted model, and that which the node makes by itself on sound operands.
    error: float | None = None
    own_error: float | None = None


@dataclass(frozen=True)
class OutputRecord:
    name: str
    dtype: str
    statistics: Statistics
    # The rest is for a check with a dtype.
    converted: Statistics | None = None
    # On the worst input set. Infinite where a NaN, an Inf or the shape differs.
    error: float | None = None
    # Among elements that are finite in both runs.
    largest_difference: float | None = None


@dataclass(frozen=True)
class Finding:
    trouble: Trouble
    subject: Literal["input", "constant", "node", "output"]
    # As in the subject's record.
    name: str
    operator: str
    tensor: str
    scope: str
    # A whole sentence that names the subject, in plain text.
    message: str
    # From 0: the first input set that shows it, or for an output the worst. None for a constant.
    input_set: int | None = None


@dataclass(frozen=True)
class KeptNode:
    """A node that stays in float32."""

    name: str
    operator: str
    scope: str
    reason: str


@dataclass(frozen=True)
class ClampedConstant:
    """A mask whose magnitude `before` does not fit the type, and has become `after`."""

    name: str
    scope: str
    before: float
    after: float


@dataclass(frozen=True)
class Fix:
    # None if nothing was written; `failure` then says why, in a sentence.
    path: str | None
    failure: str | None
    kept: tuple[KeptNode, ...] = ()
    clamped: tuple[ClampedConstant, ...] = ()
    # How many nodes compute in the narrow type, and how many casts were added.
    converted_nodes: int = 0
    casts: int = 0
    # Of the multiply-adds in float products and convolutions, from 0 to 1. None if the model has none.
    narrow_share: float | None = None
    # Of the worst output, from running the written model on every input set.
    error: float | None = None


@dataclass(frozen=True)
class CheckResult:
    """What `check` found. The records are in the file's order, and so are the findings."""

    model: str
    dtype: str | None
    tolerance: float
    input_sets: int
    inputs: tuple[TensorRecord, ...]
    # Initializers and Constant nodes.
    constants: tuple[TensorRecord, ...]
    # One for each output of every other node.
    nodes: tuple[TensorRecord, ...]
    outputs: tuple[OutputRecord, ...]
    faults: tuple[Finding, ...]
    # What is worth knowing, and did no harm on these inputs.
    remarks: tuple[Finding, ...]
    fix: Fix | None = None

    def to_dict(self) -> dict[str, Any]:
        """The same fields for `json.dumps`. JSON has no infinity, so an infinite number is the text "inf"."""
        plain: dict[str, Any] = _plain(asdict(self))
        return plain

    def to_html(self) -> str:
        """One self-contained page, in ASCII, with a plot and a table of the records."""
        from inloco._check.report.page import render

        return render(self)

    def __str__(self) -> str:
        kind = f" in {self.dtype}" if self.dtype else ""
        lines = [f"{self.model!r}{kind}: {len(self.faults) or 'no'} fault{'s' * (len(self.faults) != 1)}"]
        lines += [f"  {each.message}" for each in self.faults]
        if self.fix:
            lines.append(
                self.fix.failure or f"Wrote {self.fix.path!r}, with an error of {self.fix.error:.2g}."
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<CheckResult of {str(self).splitlines()[0]}>"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
