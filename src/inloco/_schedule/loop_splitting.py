"""Cutting a loop at the edges of pads and concatenations, so that each piece is free of tests."""

from collections.abc import Sequence
from dataclasses import dataclass

from inloco._base.symbolic import Integer, Step, Symbol, atoms, extent_of, is_nonnegative, slope, variables_of
from inloco._schedule.stage import Term, integers_in, substituted

# Each segment is one more copy of the loop's body to compile.
_SEGMENT_LIMIT = 6
_THIN = 3


@dataclass(frozen=True)
class Segment:
    """`roots` hold from the greatest of `starts` up to the least of `stops`."""

    starts: tuple[Integer, ...]
    stops: tuple[Integer, ...]
    roots: Sequence[Term]

    def is_empty(self) -> bool:
        return any(is_nonnegative(start - stop) for start in self.starts for stop in self.stops)

    def is_thin(self, limit: int = _THIN) -> bool:
        """Whether it is a border, which single steps cover in less code than vectors, and as quickly."""
        return any(is_nonnegative(limit - stop + start) for start in self.starts for stop in self.stops)

    def fixed_length(self) -> int | None:
        length = self.stops[0] - self.starts[0]
        return length if len(self.starts) == len(self.stops) == 1 and isinstance(length, int) else None


def segments(roots: Sequence[Term], variable: Symbol, known: frozenset[Symbol]) -> list[Segment]:
    """`known` are the variables of the enclosing loops."""
    done: list[Segment] = []
    pending = [Segment((0,), (extent_of(variable),), roots)]
    while pending:
        segment = pending.pop()
        parts = _cut(segment, variable, known)
        if parts is None or len(done) + len(pending) + len(parts) > _SEGMENT_LIMIT:
            done.append(segment)
        else:
            pending.extend(reversed(parts))
    return done


def _cut(segment: Segment, variable: Symbol, known: frozenset[Symbol]) -> list[Segment] | None:
    for integer in integers_in(segment.roots):
        for atom in atoms(integer, nested=True):
            if not isinstance(atom, Step) or not variables_of(atom.parts) - {variable} <= known:
                continue
            rate = slope(atom.parts[0], variable)
            if not isinstance(rate, int) or rate == 0:
                continue
            rest = atom.parts[0] - variable * rate
            edge = (rate - 1 - rest) // rate if rate > 0 else rest // -rate + 1
            sides = (
                (Segment(segment.starts, _tighten(segment.stops, edge, -1), ()), int(rate < 0)),
                (Segment(_tighten(segment.starts, edge, 1), segment.stops, ()), int(rate > 0)),
            )
            return [
                Segment(side.starts, side.stops, substituted(segment.roots, {atom: value}))
                for side, value in sides
                if not side.is_empty()
            ]
    return None


def _tighten(bounds: tuple[Integer, ...], new: Integer, sign: int) -> tuple[Integer, ...]:
    """Adds a lower (sign 1) or upper (-1) bound, and drops those that another implies."""
    if any(is_nonnegative((bound - new) * sign) for bound in bounds):
        return bounds
    return (*(bound for bound in bounds if not is_nonnegative((new - bound) * sign)), new)
