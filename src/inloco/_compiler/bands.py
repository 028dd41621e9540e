"""Fusion by tiles: a chain of kernels runs band by band, so that what they hand on stays in one core's cache.

A band is some rows of the last kernel's result, and the rows of the others that those need. Bands are
independent, so what two of them need, the halo, is computed twice. No bit depends on where they are cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from inloco._artifact.instructions import Header
from inloco._base.forks import cached_property
from inloco._base.symbolic import Integer, ceiling_divide, extent_of, product, step, total
from inloco._compiler.arena import assign_slots
from inloco._compiler.assembler import Assembler
from inloco._compiler.rows import Reach, Rows, Strides, ways_to_cut
from inloco._schedule.stage import Stage, Storage, typical

# What a kernel should touch of a band, so that it stays in L2 with the weights. Twice as much still pays.
_BAND_BYTES = 512 << 10
# A matmul reads all its weights for each band, and needs this many rows to hide that.
_MATMUL_ROWS = 96
_LONGEST_CHAIN = 8
# Estimates in nanoseconds: a multiply-add, the rest of an element's work, and a byte from beyond L2.
_MULTIPLY_ADD, _ELEMENT, _BYTE = 0.012, 0.12, 0.045
# The share of their time that kernels lose in bands: launches are short, and threads are harder to balance.
_OVERHEAD = 0.08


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


@dataclass(frozen=True)
class Chain:
    """Launches that run band by band. A band is a whole number of grains, the least that suits all rates."""

    launches: range
    links: tuple[Link, ...]

    def writers(self) -> dict[Storage, Link]:
        """For what stays within a band."""
        return {storage: link for link in self.links for storage in link.kept}

    def slots(self) -> list[list[Storage]]:
        inner = self.writers()
        uses = [[each for each in link.rows.storages if each in inner] for link in self.links]
        return assign_slots(uses, typical)

    def division(self, assembler: Assembler) -> tuple[Integer, Integer, Integer]:
        """The grains and the bands of an image, and the tasks that share all images' bands.

        Bands fit the cache and go evenly to the threads. Where the sizes do not allow that, an image is one
        band and there is one task, whose kernels use the threads themselves.
        """
        least, greatest, images = assembler.least, assembler.greatest, self.links[0].rows.images
        threads = assembler.named(Header.THREADS)
        grains = greatest(1, *(ceiling_divide(extent_of(each.rows.row), each.rate) for each in self.links))
        footprint, lowest = greatest(1, *self._footprints), greatest(*self._lowest_heights())
        wanted, most = (
            ceiling_divide(grains, greatest(_BAND_BYTES // footprint, 1)),
            greatest(grains // lowest, 1),
        )
        bands = least(least(ceiling_divide(wanted, threads), greatest(most // threads, 1)) * threads, most)
        is_even = step(5 * images * bands - 4 * ceiling_divide(images * bands, threads) * threads)
        pays = least(is_even, step(2 * _BAND_BYTES - lowest * footprint))
        return grains, least(1 + pays * (bands - 1)), least(1 + pays * (threads - 1), images * bands)

    def saving(self) -> float:
        """In nanoseconds for an image of typical size."""
        last, footprint = self.links[-1], max(map(typical, self._footprints))
        grains = typical(extent_of(last.rows.row)) / last.rate
        # Smaller tensors stay in the cache anyway.
        gain = self._gain(min(grains * footprint / _BAND_BYTES, 1))
        if gain <= 0:
            return 0
        lowest = max(map(typical, self._lowest_heights()))
        if grains < 2 * lowest or lowest * footprint > 2 * _BAND_BYTES:
            return 0
        height = min(max(_BAND_BYTES // footprint, lowest), grains / 2)
        return grains * gain - (grains / height - 1) * self._halo_time()

    @cached_property
    def _footprints(self) -> list[Integer]:
        """For each kernel, the bytes that a grain adds to what it touches within the band."""
        sizes = {storage: link.rate * link.kept[storage].row for storage, link in self.writers().items()}
        return [total(sizes.get(each, 0) for each in link.rows.storages) for link in self.links]

    def _gain(self, missed: float = 1) -> float:
        """For a grain, if that share of its bytes would miss L2. Arithmetic hides part of the wait."""
        times = (link.row_time * link.rate for link in self.links)
        waits = (typical(each) * missed * _BYTE for each in self._footprints)
        return sum(
            math.hypot(time, wait) - time * (1 + _OVERHEAD) for time, wait in zip(times, waits, strict=True)
        )

    def _halo_time(self) -> float:
        return sum(each.row_time * (each.above + each.below) for each in self.links)

    def _lowest_heights(self) -> list[Integer]:
        """Numbers of grains that a band needs, so that its halo takes at most half the gain."""
        heights: list[Integer] = [max(math.ceil(2 * self._halo_time() / self._gain()), 1)]
        for link in self.links:
            if link.rows.opaque is not None and link.rows.opaque.detail.name != "depthwise":
                pixels = link.rate * product(map(extent_of, link.rows.inner[:-1]))
                heights.append(ceiling_divide(_MATMUL_ROWS * link.rows.alignment, pixels))
        return heights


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
