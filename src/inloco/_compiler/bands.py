"""Fusion by tiles: a chain of kernels runs band by band, so that what they hand on stays in one core's cache.

A band is some rows of the last kernel's result, and the rows of the others that those need. Bands are
independent, so what two of them need, the halo, is computed twice. No bit depends on where they are cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from inloco._artifact.instructions import Header
from inloco._base.forks import cached_property
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Integer, ceiling_divide, extent_of, product, step, total
from inloco._compiler.arena import assign_slots, laid_out
from inloco._compiler.assembler import Assembler
from inloco._compiler.rows import Reach, Rows, Strides, ways_to_cut
from inloco._schedule.stage import Stage, Storage, typical

# What a kernel should touch of a band, so that it stays in L2 with the weights. Twice as much still pays.
_BAND_BYTES = 384 << 10
_LONGEST_CHAIN = 8
# Estimates in nanoseconds: a multiply-add, the rest of an element's work, a byte from beyond L2, a byte of
# weights, which are fetched ahead, and what threads lose by meeting after a kernel.
_MULTIPLY_ADD, _ELEMENT, _BYTE, _WEIGHT_BYTE, _BARRIER = 0.012, 0.12, 0.045, 0.02, 2000
# The share of their time that kernels lose in bands: launches are short, and threads are harder to balance.
_OVERHEAD = 0.05


@dataclass(frozen=True)
class Link:
    """A stage in a chain. Grains `a` up to `b` are its rows `a * rate - above` up to `b * rate + below`."""

    rows: Rows
    # Its results, which stay within the band. The last link has none.
    kept: Mapping[Storage, Strides]
    rate: int
    above: int = 0
    below: int = 0

    def height(self, grains: Integer) -> Integer:
        return grains * self.rate + self.above + self.below

    @property
    def row_time(self) -> float:
        opaque, elements = self.rows.opaque, typical(product(map(extent_of, self.rows.inner)))
        depth = 0 if opaque is None else typical(extent_of(opaque.bound[0])) / self.rows.alignment
        return elements * (depth * _MULTIPLY_ADD + _ELEMENT)


class Division(NamedTuple):
    """How a chain's work is cut up, at the sizes of a call and for its threads."""

    # Of one image.
    grains: Integer
    bands: Integer
    # They share the bands of all images.
    tasks: Integer
    # The memory of a task: where each value starts in it, and its length.
    starts: dict[Storage, Integer]
    bytes: Integer


@dataclass(frozen=True)
class Chain:
    """Launches that run band by band. A band is a whole number of grains, the least that suits all rates."""

    launches: range
    links: tuple[Link, ...]

    def division(self, assembler: Assembler) -> Division:
        """Bands fit the cache and go evenly to the threads. Where the sizes do not allow that, an image
        is one band and there is one task, whose kernels use the threads themselves."""
        least, greatest, images = assembler.least, assembler.greatest, self.links[0].rows.images
        threads, footprint = assembler.named(Header.THREADS), greatest(1, *self._footprints)
        grains = greatest(1, *(ceiling_divide(extent_of(each.rows.row), each.rate) for each in self.links))
        wanted = ceiling_divide(grains, greatest(_BAND_BYTES // footprint, 1))
        most = greatest(grains // self._lowest(), 1)
        bands = least(least(ceiling_divide(wanted, threads), greatest(most // threads, 1)) * threads, most)
        is_even = step(5 * images * bands - 4 * ceiling_divide(images * bands, threads) * threads)
        pays = least(is_even, step(2 * _BAND_BYTES - self._lowest() * footprint))
        bands = assembler.atom(1 + pays * (bands - 1))
        tasks, tallest = least(1 + pays * (threads - 1), images * bands), ceiling_divide(grains, bands)
        sizes = {
            storage: strides.row * least(link.height(tallest), extent_of(link.rows.row))
            for link in self.links
            for storage, strides in link.kept.items()
        }
        slots = assign_slots(
            [[each for each in link.rows.storages if each in sizes] for link in self.links], typical
        )
        return Division(grains, bands, tasks, *laid_out(slots, sizes.__getitem__, LINE_BYTES, assembler))

    def saving(self) -> float:
        """In nanoseconds for an image of typical size."""
        grains, footprint = self._typical_grains, max(map(typical, self._footprints))
        if self._gain <= 0 or grains < 2 * self._lowest() or self._lowest() * footprint > 2 * _BAND_BYTES:
            return 0
        height = min(max(_BAND_BYTES // footprint, self._lowest()), grains / 2)
        return grains * self._gain - (grains / height - 1) * self._band_time

    @property
    def _typical_grains(self) -> float:
        return typical(extent_of(self.links[-1].rows.row)) / self.links[-1].rate

    @cached_property
    def _footprints(self) -> list[Integer]:
        """For each kernel, the bytes that a grain adds to what it touches within the band."""
        sizes = {each: link.rate * strides.row for link in self.links for each, strides in link.kept.items()}
        return [total(sizes.get(each, 0) for each in link.rows.storages) for link in self.links]

    @cached_property
    def _gain(self) -> float:
        """The time saved for each grain."""
        gain = _BARRIER * (len(self.links) - 1) / self._typical_grains
        for link, footprint in zip(self.links, map(typical, self._footprints), strict=True):
            # Small tensors stay in the cache anyway, and arithmetic hides part of the wait for others.
            missed = footprint * min(footprint * self._typical_grains / _BAND_BYTES, 1)
            time = link.row_time * link.rate
            gain += math.hypot(time, missed * _BYTE) - time * (1 + _OVERHEAD)
        return gain

    @cached_property
    def _band_time(self) -> float:
        """What each further band adds. It reads all weights, and a halo costs twice its arithmetic."""
        constants = (each.constant for link in self.links for each in link.rows.storages)
        halo = sum(each.row_time * (each.above + each.below) for each in self.links)
        return 2 * halo + _WEIGHT_BYTE * sum(each.nbytes for each in constants if each is not None)

    def _lowest(self) -> int:
        """The grains that a band needs to pay for itself."""
        return max(math.ceil(self._band_time / self._gain), 1)


def chains_of(stages: Sequence[Stage | None], uses: Sequence[Sequence[Storage]]) -> list[Chain]:
    """The chains that save most together. `uses` has the memory of each step of a run, stage or not."""
    finder = _Finder(stages, uses)
    best: list[tuple[float, list[Chain]]] = [(0, [])]
    for last in range(len(stages)):
        options = [best[-1]]
        for chain in finder.ending_at(last):
            saving, chains = best[chain.launches.start]
            options.append((saving + chain.saving(), [*chains, chain]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


class _Finder:
    def __init__(self, stages: Sequence[Stage | None], uses: Sequence[Sequence[Storage]]) -> None:
        self._uses = uses
        self._cuts = [ways_to_cut(each) if each else [] for each in stages]
        self._spans: dict[Storage, range] = {}
        for number, storages in enumerate(uses):
            self._spans |= {each: range(self._spans.get(each, [number])[0], number + 1) for each in storages}
        self._reaches: dict[tuple[Rows, Rows], list[Reach | None]] = {}

    def ending_at(self, last: int) -> Iterator[Chain]:
        for rows in self._cuts[last]:
            written = rows.stage.storages("store")
            links: tuple[Link, ...] | None = (Link(rows, {}, rows.alignment),)
            for first in reversed(range(max(last + 1 - _LONGEST_CHAIN, 0), last)):
                links = links and self._extended(links, range(first, last + 1))
                # Other bands may be reading while this one writes.
                if not links or any(_is_same(one, other) for one in written for other in self._uses[first]):
                    break
                yield Chain(range(first, last + 1), links)

    def _extended(self, links: tuple[Link, ...], numbers: range) -> tuple[Link, ...] | None:
        """With the stage before them, if only they read its results."""
        like = links[0].rows
        cuts = self._cuts[numbers.start]
        rows = next((each for each in cuts if (each.image == 0) == (like.image == 0)), None)
        if rows is None or rows.images != like.images or rows.strides is None:
            return None
        if any(
            self._spans[each].start != numbers.start or self._spans[each].stop > numbers.stop
            for each in rows.strides
        ):
            return None
        reads = [(link, reach) for link in links for reach in self._reaches_of(link.rows, rows)]
        found = [(link, reach) for link, reach in reads if reach is not None]
        if not found or len(found) < len(reads):
            return None
        rate, *others = {
            Fraction(link.rate * each.step, each.period * rows.alignment) for link, each in found
        }
        if others:
            return None
        scale = math.lcm(
            rate.denominator, *(Fraction(link.rate, each.period).denominator for link, each in found)
        )
        # No row is left out, so that a checked run tests them all.
        above = max(0, *(-(-link.above // each.period * each.step + each.low) for link, each in found))
        below = max(0, *((link.below - 1) // each.period * each.step + each.high + 1 for link, each in found))
        counts = (
            math.ceil(each) * rows.alignment
            for each in (rate * scale, above / rows.alignment, below / rows.alignment)
        )
        return Link(rows, rows.strides, *counts), *(replace(each, rate=each.rate * scale) for each in links)

    def _reaches_of(self, reader: Rows, writer: Rows) -> list[Reach | None]:
        if (reader, writer) not in self._reaches:
            strides = writer.strides or {}
            loads = (each for each in reader.loads if each.detail in strides)
            self._reaches[reader, writer] = [reader.reach(each, strides[each.detail]) for each in loads]
        return self._reaches[reader, writer]


def _is_same(one: Storage, other: Storage) -> bool:
    return one is other or (one.position is not None and one.position == other.position)
