"""Running a script: host arrays in, launches, the status, and host arrays out.

An arena holds blocks of status words, then the call's host arrays, then the script's scratch memory. Its
address never changes, so launches that use none of the caller's device arrays are recorded and replayed.

The first block of status words serves all that is outside loops. The others serve one step of a loop each,
so that a later step cannot take the blame from an earlier one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from inloco._artifact.checks import STATUS_WORDS
from inloco._base.dtypes import INT64, UINT8, Array
from inloco._base.memory import reach_of
from inloco._devices import transfers
from inloco._devices.device import ALIGNMENT, AnyArray, Command, DeviceArray, Memory
from inloco._runtime.arenas import Arena, Arenas, Replay
from inloco._runtime.scripts import (
    COUNTS,
    SCRATCH,
    STATUS,
    Bases,
    DeviceExecutable,
    Piece,
    Readback,
    Script,
    unrolled,
)
from inloco._runtime.stride_classes import Shaped

_STATUS_BYTES = ALIGNMENT
# In a loop the host waits for the device after so many steps. That bounds the queue, and lets Ctrl-C through.
_BATCH_STEPS = 1024
# Loops with more launches than this are not recorded.
_MOST_RECORDED = 16384
# Host inputs up to this size travel together.
_SMALL_BYTES = 1 << 14


class DeviceRun:
    """Called as the native runner is, with a script for the table, and `Arenas` for the arena.

    `travelling` has the call's host arrays by position, of which those below `inputs` are read. `written`
    maps the position of each array that is written to that under which the plan knows its memory.
    """

    def __init__(
        self,
        executable: DeviceExecutable,
        travelling: Mapping[int, Shaped],
        inputs: int,
        written: Mapping[int, int],
    ) -> None:
        self.executable, self.device = executable, executable.device
        self._reaches = {
            each: reach_of(travelling[each]) for each in travelling if each in executable.positions
        }
        lengths = {each: high - low for each, (low, high) in self._reaches.items()}
        self._small = [each for each in lengths if each < inputs and lengths[each] <= _SMALL_BYTES]
        self._large = [each for each in lengths if each < inputs and lengths[each] > _SMALL_BYTES]
        # Where each host array lies, counted from the end of the status words.
        self._rows: dict[int, slice] = {}
        self._staged_bytes = 0
        for each in dict.fromkeys([*self._small, *lengths]):
            self._rows[each] = slice(self._staged_bytes, self._staged_bytes + lengths[each])
            self._staged_bytes += -(-lengths[each] // ALIGNMENT) * ALIGNMENT
        self._received = [
            (each, self._rows[home].start) for each, home in written.items() if home in self._rows
        ]
        self._changed = [each for each in written if each not in travelling]
        self._lying = executable.positions - travelling.keys()
        self._counts = list(executable.artifact.count_variables.values())

    def __call__(self, script: Script, arenas: Arenas, *arrays: AnyArray) -> bytes | None:
        for each in script.distances:
            if not each.holds(arrays[each.one], arrays[each.other]):
                return b""
        status = self._status_bytes(script)
        arena = arenas.take(self.device, status + self._staged_bytes + script.scratch_bytes)
        try:
            launch = partial(self._launch, script, arena, arrays)
            return self._run(arena, status, arrays, True, launch)
        finally:
            arenas.give_back(arena)

    def bound(self, script: Script, arrays: Sequence[AnyArray], fixed: Collection[int]) -> Callable[[], Any]:
        """A run with an arena of its own, and its commands made beforehand. `fixed` inputs never change."""
        status = self._status_bytes(script)
        arena = Arena(self.device, status + self._staged_bytes + script.scratch_bytes)
        sends = any(each not in fixed for each in (*self._small, *self._large))
        if not sends:
            self._send(arena.memory, status, arrays)
        replays = self._replays(script, self._bases(script, arena, arrays), frozenset(), 0)
        whole = replays[0] if len(replays) == 1 else None
        launch = whole if callable(whole) else partial(self._follow, script, arena, arrays, replays)
        return partial(self._run, arena, status, arrays, sends, launch)

    def _status_bytes(self, script: Script) -> int:
        return (1 + min(script.marks, _BATCH_STEPS)) * _STATUS_BYTES if self.executable.checks else 0

    def _run(
        self,
        arena: Arena,
        status: int,
        arrays: Sequence[Any],
        sends: bool,
        launch: Callable[[], None],
    ) -> bytes | None:
        if arena.clean < status:
            self.device.upload(arena.memory, 0, np.zeros(status, UINT8))
        arena.clean = 0
        if sends:
            self._send(arena.memory, status, arrays)
        for position in self._changed:
            arrays[position].memory.writes += 1
        if shared := [each.memory for each in arrays if type(each) is DeviceArray and each.memory.is_shared]:
            with self.device.borrowing(shared):
                launch()
        else:
            launch()
        if status and (failure := self._failure(arena, status)):
            return failure
        arena.clean = status
        for position, offset in self._received:
            transfers.receive(arena.memory, status + offset, arrays[position])
        return None

    def _failure(self, arena: Arena, status: int) -> bytes | None:
        """The earlier of what failed outside loops and what failed in the first step to fail."""
        blocks = _blocks(arena, status)
        (failed,) = blocks[:, 0].nonzero()
        if not failed.size:
            return None
        first = min(failed[: 1 if failed[0] else 2].tolist(), key=lambda block: blocks[block, 0])
        seen, lowest = arena.variables.get(first, {}), min(self._counts, default=0)
        return np.array([*blocks[first], *(seen.get(each, 0) for each in range(lowest, 0))], INT64).tobytes()

    def _send(self, memory: Memory, start: int, arrays: Sequence[Any]) -> None:
        if self._small:
            row = np.empty(self._rows[self._small[-1]].stop, UINT8)
            for position in self._small:
                row[self._rows[position]] = transfers.bytes_of(arrays[position])
            self.device.upload(memory, start, row)
        for position in self._large:
            self.device.upload(
                memory, start + self._rows[position].start, transfers.bytes_of(arrays[position])
            )

    def _bases(self, script: Script, arena: Arena, arrays: Sequence[Any]) -> Bases:
        memory, start = arena.memory, self._status_bytes(script)
        bases = {**self.executable.weights, SCRATCH: (memory, start + self._staged_bytes)}
        if self.executable.artifact.counts:
            bases[COUNTS] = arrays[-1]
        for position, row in self._rows.items():
            bases[position] = memory, start + row.start - self._reaches[position][0]
        for position in self._lying:
            bases[position] = arrays[position].memory, arrays[position].offset
        return bases

    def _launch(self, script: Script, arena: Arena, arrays: Sequence[AnyArray]) -> None:
        # Recording costs more than one run saves, and many sizes come only once.
        is_first = script not in arena.replays
        if not is_first and arena.replays[script] is None:
            arena.replays[script] = self._replays(script, self._bases(script, arena, arrays), self._lying, 2)
        self._follow(script, arena, arrays, arena.replays.setdefault(script, None) or [script.pieces])

    def _replays(self, script: Script, bases: Bases, moving: frozenset[int], least: int) -> list[Replay]:
        """It records the stretches of `least` commands or more that use none of the `moving` arrays."""

        def is_recordable(piece: Piece) -> bool:
            is_short = piece.earlier_marks + piece.marks <= _BATCH_STEPS and piece.commands <= _MOST_RECORDED
            # A replay would not note the counters that an error names.
            is_watched = piece.marks and self.executable.artifact.iterations
            return is_short and moving.isdisjoint(piece.positions) and not (piece.is_dynamic or is_watched)

        replays: list[Replay] = []
        for is_fixed, group in groupby(script.pieces, is_recordable):
            pieces = list(group)
            if is_fixed and sum(piece.commands for piece in pieces) >= least:
                (commands,) = self._batches(pieces, bases, {})
                assert isinstance(commands, list)
                replays.append(self.device.record(commands))
            else:
                replays.append(pieces)
        return replays

    def _follow(
        self, script: Script, arena: Arena, arrays: Sequence[AnyArray], replays: Sequence[Replay]
    ) -> None:
        bases = None
        for replay in replays:
            if isinstance(replay, list):
                bases = bases or self._bases(script, arena, arrays)
                self._launch_pieces(script, arena, replay, bases)
            else:
                replay()

    def _launch_pieces(self, script: Script, arena: Arena, pieces: Sequence[Piece], bases: Bases) -> bool:
        """False if it has stopped early, in a long loop that failed."""
        status = self._status_bytes(script)
        for batch in self._batches(pieces, bases, arena.variables):
            if isinstance(batch, list):
                self.device.launch(batch)
            elif batch is not None:
                word = np.empty(1, INT64)
                self.device.download(*batch.pointer, word.view(UINT8))
                batch.value = word.item()
            elif not status:
                self.device.finish()
            # What a failure before it has left might keep a while loop going for ever.
            elif _blocks(arena, status)[0 if any(each.is_dynamic for each in pieces) else 1 :, 0].any():
                return False
        return True

    def _batches(
        self, pieces: Sequence[Piece], bases: Bases, variables: dict[int, Bases]
    ) -> Iterator[list[Command] | Readback | None]:
        """After each None, the steps' blocks of status words are used again. `variables` are an arena's."""

        def note_counts(block: int) -> None:
            if self._counts:
                variables[block] = {each: bases.get(each, 0) for each in self._counts}

        memory, marks = bases[SCRATCH][0], pieces[0].earlier_marks if pieces else 0
        batch: list[Command] = []
        for piece in pieces:
            bases[STATUS] = memory, 0
            for each in unrolled(piece.steps, bases):
                if isinstance(each, Command):
                    batch.append(each)
                    continue
                if each is None:
                    note_counts(bases[STATUS][1] // _STATUS_BYTES)
                    note_counts(0)
                if each is not None or (marks and not marks % _BATCH_STEPS):
                    yield from (batch, each)
                    batch = []
                if each is None:
                    if self.executable.checks:
                        bases[STATUS] = memory, (1 + marks % _BATCH_STEPS) * _STATUS_BYTES
                    marks += 1
            note_counts(0)
        yield batch


def _blocks(arena: Arena, size: int) -> Array:
    row = np.empty(size, UINT8)
    arena.memory.device.download(arena.memory, 0, row)
    return row.view(INT64).reshape(size // _STATUS_BYTES, -1)[:, :STATUS_WORDS]
