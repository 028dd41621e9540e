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

# What a kernel should touch of a band, so that it stays in L2 with the weights, and the most that still pays.
_BAND_BYTES, _MOST_BAND_BYTES = 384 << 10, 768 << 10
# What the caches of a few cores hold anyway.
_CACHED_BYTES = 1 << 20
_LONGEST_CHAIN = 8
# Cores differ in speed, so threads need several bands each to finish together.
_BANDS_PER_THREAD, _LEAST_BANDS = 4, 6
# Estimates in nanoseconds: a multiply-add, the rest of an element's work, a byte from beyond L2, and a byte
# of weights, which are fetched ahead.
_MULTIPLY_ADD, _ELEMENT, _BYTE, _WEIGHT_BYTE = 0.012, 0.12, 0.045, 0.02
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
        fitting = ceiling_divide(grains, greatest(_BAND_BYTES // footprint, 1))
        most = greatest(grains // self._lowest(), 1)
        wanted = greatest(ceiling_divide(fitting, threads), step(threads - 2) * _BANDS_PER_THREAD)
        per_thread = least(wanted, greatest(most // threads, 1))
        bands = least(per_thread * threads, most)
        # Each is 0 or 1. Threads may idle for a fifth of the time.
        is_even = step(5 * images * bands - 4 * ceiling_divide(images * bands, threads) * threads)
        pays = least(is_even, step(_MOST_BAND_BYTES - self._lowest() * footprint))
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
        if (
            self._gain <= 0
            or grains < _LEAST_BANDS * self._lowest()
            or self._lowest() * footprint > _MOST_BAND_BYTES
        ):
            return 0
        height = min(max(_BAND_BYTES // footprint, self._lowest()), grains / _LEAST_BANDS)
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
        gain = 0.0
        for link, footprint in zip(self.links, map(typical, self._footprints), strict=True):
            # Small tensors stay in the cache anyway, and arithmetic hides part of the wait for others.
            missed = footprint * min(max(footprint * self._typical_grains / _CACHED_BYTES - 1, 0), 1)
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
    # For each number of steps: the most that they can save, and the chain with which they then end, if any.
    savings: list[float] = [0]
    endings: list[Chain | None] = [None]
    for last in range(len(stages)):
        options: list[tuple[float, Chain | None]] = [(savings[-1], None)]
        options += [(savings[each.launches.start] + each.saving(), each) for each in finder.ending_at(last)]
        saving, ending = max(options, key=lambda option: option[0])
        savings.append(saving)
        endings.append(ending)
    chains, end = [], len(stages)
    while end:
        if chain := endings[end]:
            chains.append(chain)
        end = chain.launches.start if chain else end - 1
    return chains[::-1]


class _Finder:
    """Finds the chains that are legal, whether they pay or not."""

    def __init__(self, stages: Sequence[Stage | None], uses: Sequence[Sequence[Storage]]) -> None:
        self._uses = uses
        self._cuts = [ways_to_cut(each) if each else [] for each in stages]
        # The steps from the first use of each storage to its last.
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
        return _with_writer(links, rows, rows.strides, found)

    def _reaches_of(self, reader: Rows, writer: Rows) -> list[Reach | None]:
        if (reader, writer) not in self._reaches:
            strides = writer.strides or {}
            loads = (each for each in reader.loads if each.detail in strides)
            self._reaches[reader, writer] = [reader.reach(each, strides[each.detail]) for each in loads]
        return self._reaches[reader, writer]


def _with_writer(
    links: tuple[Link, ...], rows: Rows, kept: Mapping[Storage, Strides], reads: Sequence[tuple[Link, Reach]]
) -> tuple[Link, ...] | None:
    """With a first link that gives each of the `reads` its rows. None unless all move on at one rate."""
    rate, *others = {Fraction(link.rate * reach.step, reach.period) for link, reach in reads}
    if others:
        return None
    # The grain grows until it is whole periods of each reader, and whole tiles of the writer.
    tile = rows.alignment
    shares = [rate / tile, *(Fraction(link.rate, reach.period) for link, reach in reads)]
    scale = math.lcm(*(each.denominator for each in shares))
    # The halo is what a band of no grains reads. It is never negative, so that a checked run tests all rows.
    halos = [reach.rows_read(-link.above, link.below) for link, reach in reads]
    above, below = max(0, *(-each.start for each in halos)), max(0, *(each.stop for each in halos))
    first = Link(rows, kept, int(rate * scale), above + -above % tile, below + -below % tile)
    return first, *(replace(each, rate=each.rate * scale) for each in links)


def _is_same(one: Storage, other: Storage) -> bool:
    return one is other or (one.position is not None and one.position == other.position)
