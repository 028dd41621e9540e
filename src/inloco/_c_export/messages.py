"""The formats of an exported model's messages. Each may use a text and then two numbers, in that order."""

from collections.abc import Sequence

from inloco._artifact.checks import NO_ROOM, TOO_LONG, Check, IndexCheck, NumericsCheck
from inloco._base.log import printable
from inloco._base.threads import THREAD_LIMIT
from inloco._c_export.building import ANY_SIZE, Declared
from inloco._c_export.layout import Status
from inloco._dispatch.preparing import OPEN_SIZES
from inloco._runtime.failures import UNKNOWN_ORIGIN, culprit

# By the names that the object's functions know them by.
TEXTS = {
    "bad_creation": f"it needs a place for the model, a path, and 0 to {THREAD_LIMIT} threads",
    "no_feature": "this processor lacks %s; export the model for a lower target",
    "no_weights": "cannot open the weights file %s: %m",
    "no_mapping": "cannot map the weights file %s: %m",
    "other_length": "%s is not the weights file of this export: it has %lld bytes, and that has %lld",
    "other_contents": "%s is not the weights file of this export, or is damaged",
    "no_memory": "there is not enough memory for the model",
    "null_argument": "an argument is NULL",
    "in_use": "another call is using this model; create one for each thread",
    "other_rank": "%s must have rank %lld, not %lld",
    "out_of_range": "%s, and its axis %lld has size %lld",
    "no_variant": "this export does not serve these inputs: their sizes do not fit together, the model "
    "refuses them, a steering input's value is unfit or above a million, or a size that was given no range "
    f"is above {OPEN_SIZES[-1]}",
    "small_buffer": "%s needs %llu bytes, and has %llu",
    "arena": "the scratch memory",
    "arena_and_copies": "with copies of the inputs that outputs overlap, the scratch memory",
    "misaligned": "%s must start at a multiple of %lld bytes",
    "overlap": "%s overlaps another tensor, and only an output may overlap an input that is not written",
}


def spell_ranges(ranges: Sequence[range]) -> str:
    """As `--shape` takes them, with "?" for any size."""

    def spell(values: range) -> str:
        if values is ANY_SIZE:
            return "?"
        if len(values) == 1:
            return str(values[0])
        return f"{values[0]}:{values[-1]}" + f":{values.step}" * (values.step > 1)

    return f"({', '.join(map(spell, ranges))})"


def range_text(declared: Declared) -> str:
    return f"{declared.label} was exported for the shapes {spell_ranges(declared.ranges)}"


def check_format(check: Check) -> tuple[int, str]:
    """Its status, and a format for the kind of value and the index."""
    origin = check.origin or UNKNOWN_ORIGIN
    if isinstance(check, NumericsCheck):
        is_own = check.role == "message"
        subject = f"{check.message} : {origin} found" if is_own else culprit(check, origin)
        return Status.NOT_FINITE, f"{_literal(subject)} %s at element %lld"
    assert isinstance(check, IndexCheck)
    if origin.refusal:
        refusal = TOO_LONG if origin.refusal == NO_ROOM else origin.refusal
        return Status.BAD_DATA, _literal(f"{origin}: {refusal}")
    axis = f"an axis of size {check.size}" if isinstance(check.size, int) else "its axis"
    return Status.BAD_DATA, f"{_literal(str(origin))}: %.0sindex %lld is out of range for {axis}"


def _literal(text: str) -> str:
    return printable(text).replace("%", "%%")
