"""Running a script: host arrays in, launches, the status, and host arrays out.

An arena holds blocks of status words, then the host arrays of the call, then the script's scratch memory.
The addresses in it never change, so whatever uses no other memory is recorded, and replayed at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from inloco._base.dtypes import INT64, UINT8, Array
from inloco._devices import transfers
from inloco._devices.device import ALIGNMENT, AnyArray, Command, Device, DeviceArray
from inloco._kernel.ir import STATUS_WORDS
from inloco._runtime.scripts import SCRATCH, Bases, DeviceExecutable, Piece, Script, unrolled
from inloco._schedule.addresses import STATUS

_STATUS_BYTES = ALIGNMENT
# A loop with more launches is not recorded, and the host waits for the device after about so many.
_BATCH_COMMANDS = 4096
# Fewer are launched as quickly one by one.
_RECORDED_COMMANDS = 2
# Host inputs up to this size travel together.
_SMALL_BYTES = 1 << 14


class Arena:
    """It serves one run at a time."""

    def __init__(self, device: Device, size: int) -> None:
        self.memory, self.size = device.allocate(size), size
        # How many bytes at its start are known to be zero.
        self.clean = 0
        # For each script that has run here twice, its recorded stretches; None after the first time.
        self.replays: weakref.WeakKeyDictionary[Script, list[Any] | None] = weakref.WeakKeyDictionary()


class Arenas:
    """The idle ones of a function."""

    def __init__(self) -> None:
        self._idle: dict[Device, list[Arena]] = {}

    def take(self, device: Device, size: int) -> Arena:
        try:
            arena = self._idle.setdefault(device, []).pop()
        except IndexError:
            return Arena(device, size)
        if arena.size >= size:
            return arena
        del arena
        return Arena(device, size)

    def give_back(self, arena: Arena) -> None:
        self._idle.setdefault(arena.memory.device, []).append(arena)

    def release(self) -> None:
        while self._idle:
            self._idle.popitem()[0].release()


class Staged(NamedTuple):
    """The room that a host array needs: its bytes, and where its first element lies among them."""

    size: int
    first: int


class DeviceRun:
    """Called as the native runner is, with a script for the table and `Arenas` for the arena.

    `staged` has the call's host arrays by position, and `written` maps those written to their homes.
    """

    def __init__(
        self,
        executable: DeviceExecutable,
        staged: Mapping[int, Staged],
        inputs: int,
        written: Mapping[int, int],
    ) -> None:
        self.executable, self.device = executable, executable.device
        self._written = written
        used = [position for position in staged if position in executable.positions]
        small = [each for each in used if each < inputs and staged[each].size <= _SMALL_BYTES]
        self._large = [each for each in used if each < inputs and staged[each].size > _SMALL_BYTES]
        self._starts: dict[int, int] = {}
        self._staged, self._staged_bytes = staged, 0
        for position in dict.fromkeys([*small, *used]):
            self._starts[position] = self._staged_bytes
            self._staged_bytes += -(-staged[position].size // ALIGNMENT) * ALIGNMENT
        self._small = small
        self._small_bytes = self._starts[small[-1]] + staged[small[-1]].size if small else 0
        self._lying = executable.positions - staged.keys()

    def __call__(self, script: Script, arenas: Arenas | None, *arrays: AnyArray) -> bytes | None:
        if not all(each.holds(arrays[each.one], arrays[each.other]) for each in script.distances):
            return b""
        arenas = arenas or Arenas()
        arena = arenas.take(self.device, self._layout(script)[1])
        try:
            return self._run(script, arena, arrays, partial(self._launch, script, arena))
        finally:
            arenas.give_back(arena)

    def bound(self, script: Script, *arrays: AnyArray) -> Callable[[], bytes | None]:
        """A run on these arrays, in an arena of its own, with all its commands made beforehand."""
        arena = Arena(self.device, self._layout(script)[1])
        stretches = self._stretches(script, self._bases(script, arena, arrays), frozenset(), 1)
        return partial(self._run, script, arena, arrays, partial(self._follow, script, arena, stretches))

    def _layout(self, script: Script) -> tuple[int, int]:
        """The bytes of the status, and of the whole arena."""
        marks = min(script.marks, _BATCH_COMMANDS) if self.executable.checks else -1
        status = (marks + 1) * _STATUS_BYTES
        return status, status + self._staged_bytes + script.scratch_bytes

    def _bases(self, script: Script, arena: Arena, arrays: Sequence[Any]) -> Bases:
        memory, start = arena.memory, self._layout(script)[0]
        bases = {
            **self.executable.weights,
            STATUS: (memory, 0),
            SCRATCH: (memory, start + self._staged_bytes),
        }
        for position, offset in self._starts.items():
            bases[position] = memory, start + offset + self._staged[position].first
        for position in self._lying:
            bases[position] = arrays[position].memory, arrays[position].offset
        return bases

    def _run(
        self, script: Script, arena: Arena, arrays: Sequence[Any], launch: Callable[[Sequence[Any]], None]
    ) -> bytes | None:
        device, memory, start = self.device, arena.memory, self._layout(script)[0]
        was_clean, arena.clean = arena.clean >= start, 0
        if not was_clean:
            device.upload(memory, 0, np.zeros(start, UINT8))
        if self._small_bytes:
            row = np.empty(self._small_bytes, UINT8)
            for position in self._small:
                offset = self._starts[position]
                row[offset : offset + self._staged[position].size] = transfers.bytes_of(arrays[position])
            device.upload(memory, start, row)
        for position in self._large:
            device.upload(memory, start + self._starts[position], transfers.bytes_of(arrays[position]))
        for position in self._written:
            if position not in self._staged:
                arrays[position].memory.writes += 1
        # An output may lie exactly on an input, and yet have a lender of its own.
        lent = [
            each.memory for each in arrays if type(each) is DeviceArray and each.memory.lender is not None
        ]
        with device.borrowing(lent) if lent else nullcontext():
            launch(arrays)
        if start and (failure := _failure(arena, start)):
            return failure
        arena.clean = start
        for position, home in self._written.items():
            if home in self._starts:
                transfers.receive(memory, start + self._starts[home], arrays[position])
        return None

    def _launch(self, script: Script, arena: Arena, arrays: Sequence[AnyArray]) -> None:
        if script not in arena.replays:
            # Recording costs more than one run saves, and many sizes come only once.
            arena.replays[script] = None
            stretches: list[Any] = [script.pieces]
        elif (found := arena.replays[script]) is None:
            bases = self._bases(script, arena, arrays)
            stretches = arena.replays[script] = self._stretches(
                script, bases, self._lying, _RECORDED_COMMANDS
            )
        else:
            stretches = found
        self._follow(script, arena, stretches, arrays)

    def _stretches(self, script: Script, bases: Bases, moving: frozenset[int], least: int) -> list[Any]:
        """Recordings, and between them the lists of pieces that use `moving` arrays."""
        if script.marks and max(script.commands, script.marks) > _BATCH_COMMANDS:
            return [script.pieces]
        stretches: list[Any] = []
        for is_fixed, group in groupby(script.pieces, lambda piece: moving.isdisjoint(piece.positions)):
            pieces = list(group)
            if is_fixed and sum(piece.commands for piece in pieces) >= least:
                stretches.append(self.device.record(next(self._batches(pieces, bases)) or []))
            else:
                stretches.append(pieces)
        return stretches

    def _follow(
        self, script: Script, arena: Arena, stretches: Sequence[Any], arrays: Sequence[AnyArray]
    ) -> None:
        bases = None
        for stretch in stretches:
            if not isinstance(stretch, list):
                stretch()
                continue
            bases = bases or self._bases(script, arena, arrays)
            self.launch_pieces(script, arena, stretch, bases)

    def launch_pieces(self, script: Script, arena: Arena, pieces: Iterable[Piece], bases: Bases) -> None:
        status = self._layout(script)[0]
        for batch in self._batches(pieces, bases):
            if batch is not None:
                self.device.launch(batch)
            elif not status:
                # Waiting now and then bounds the queue, and lets Ctrl-C through.
                self.device.finish()
            elif _has_failed_step(arena, status):
                return

    def _batches(self, pieces: Iterable[Piece], bases: Bases) -> Iterator[list[Command] | None]:
        """None comes where the blocks of status words start to be used again.

        The first block serves all that is outside loops. The others serve one step each, so that a
        later step cannot take the blame from an earlier one.
        """
        memory, batch = bases[SCRATCH][0], []
        for piece in pieces:
            marks, bases[STATUS] = piece.earlier_marks, (memory, 0)
            for command in unrolled(piece.parts, bases):
                if command is not None:
                    batch.append(command)
                    continue
                if marks and not marks % _BATCH_COMMANDS:
                    yield from (batch, None)
                    batch = []
                if self.executable.checks:
                    bases[STATUS] = memory, (1 + marks % _BATCH_COMMANDS) * _STATUS_BYTES
                marks += 1
        yield batch


def _status(arena: Arena, size: int) -> Array:
    blocks = np.empty((size // _STATUS_BYTES, _STATUS_BYTES // INT64.itemsize), INT64)
    transfers.receive(arena.memory, 0, blocks)
    return blocks[:, :STATUS_WORDS]


def _has_failed_step(arena: Arena, size: int) -> bool:
    return bool(_status(arena, size)[1:, 0].any())


def _failure(arena: Arena, size: int) -> bytes | None:
    """The earlier of what failed outside loops and in the first step that failed."""
    blocks = _status(arena, size)
    failed = blocks[:, 0].nonzero()[0]
    if not failed.size:
        return None
    first: Array = min(blocks[failed[: 1 if failed[0] else 2]], key=lambda words: words[0])
    return first.tobytes()
