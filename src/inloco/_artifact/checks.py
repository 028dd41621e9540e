"""The places where a run can fail, and the status words in which kernels record that one has."""

from dataclasses import dataclass
from typing import NamedTuple

from inloco._artifact.encoding import stored
from inloco._base.dtypes import DType
from inloco._base.errors import BoundsError
from inloco._base.symbolic import Integer, Shape

# A run's status is these words: the site of the first failure (0: none), its index, the bits that all
# reports of that site have seen, a lock, and the first one's details.
REPORT_DETAILS = 5
STATUS_WORDS = 4 + REPORT_DETAILS
# What a report says that it has seen, as bits.
SAW_NAN, SAW_PLUS_INF, SAW_MINUS_INF = 1, 2, 4
# A format whose indices do not count from the end adds this to a negative one, which then is in no range.
NO_WRAP = -(1 << 61)
EMPTY_AXIS = "no index is in range for an axis of size 0"
UNKNOWN_LINE = "an unknown line"
TOO_LONG = "its result is longer than the memory laid out for it"
# The refusal of a look-up whose index is the spare room that a size from data would have needed.
NO_ROOM = (
    f"{TOO_LONG}, and the call cannot be run again with more: it writes to its arguments or to Python's "
    "state, or is bound to its buffers"
)


@stored
@dataclass(frozen=True, eq=False)
class Origin:
    """One use of an operator, at a source line ("net.py:12") or a model's node."""

    operator: str
    place: str
    # The bare name of the node, input or weight, if it has one.
    name: str | None = None
    # Our name for a foreign operator.
    alias: str | None = None
    forbidden: int = 0
    # What is wrong if one of its lookups fails, where that is no matter of an index.
    refusal: str | None = None
    # The name of the error that says so.
    refusal_kind: str = "ArgumentError"
    # Whether a NaN or Inf that is written out inside the operator is its own, and counts only in its result.
    owns_constants: bool = False
    # For an input: whether others answer for its holding nothing forbidden, so that it needs no test.
    is_tested: bool = False

    def __str__(self) -> str:
        return f"{self.operator} at {self.place}"


@stored
class Iteration(NamedTuple):
    """A step of a loop, as its author knows it."""

    place: str
    value: Integer


@dataclass(frozen=True, eq=False)
class Check:
    """A place where a run can fail. Of several failures, the lowest in `order` is reported."""

    order: int
    origin: Origin | None


@stored
@dataclass(frozen=True, eq=False)
class IndexCheck(Check):
    size: Integer


@stored
@dataclass(frozen=True, eq=False)
class NumericsCheck(Check):
    # "operator", "input", "constant", or "message" for `check_numerics` itself.
    role: str
    kinds: int
    shape: Shape
    operand_types: tuple[DType, ...]
    message: str
    is_signed: bool


def index_error(value: int, size: int) -> BoundsError:
    value = value - NO_WRAP if 2 * NO_WRAP < value < NO_WRAP else value
    return BoundsError(f"index {value} is out of range for an axis of size {size}")
