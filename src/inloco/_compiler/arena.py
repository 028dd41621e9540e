"""Sharing one block of scratch memory among values that are never alive together.

Values are assigned to slots once. A call's sizes then only set how long each slot is.
"""

from collections.abc import Callable, Sequence

from inloco._base.symbolic import Integer, ceiling_divide
from inloco._compiler.assembler import Assembler
from inloco._schedule.stage import Storage


def assign_slots(
    uses: Sequence[Sequence[Storage]], estimate: Callable[[Integer], int]
) -> list[list[Storage]]:
    """`uses` has, for each step of a run in order, the memory that it reads or writes."""
    touched = [[each for each in storages if each.size != 0] for storages in uses]
    last_use = {storage: number for number, storages in enumerate(touched) for storage in storages}
    slots: list[list[Storage]] = []
    lengths: list[int] = []
    slot_of: dict[Storage, int] = {}
    free: list[int] = []
    for number, storages in enumerate(touched):
        for storage in storages:
            if storage in slot_of:
                continue
            need = estimate(storage.size)
            # The tightest slot that fits, else the one that must grow least. Of equals the last freed is
            # warmest. A much larger one is left for a larger value.
            fitting = [slot for slot in reversed(free) if lengths[slot] <= 8 * need]
            slot = min(
                fitting,
                key=lambda slot: (lengths[slot] < need, abs(lengths[slot] - need)),
                default=len(slots),
            )
            if slot == len(slots):
                slots.append([])
                lengths.append(0)
            else:
                free.remove(slot)
            slots[slot].append(storage)
            lengths[slot] = max(lengths[slot], need)
            slot_of[storage] = slot
        free += [slot_of[storage] for storage in dict.fromkeys(storages) if last_use[storage] == number]
    return slots


def laid_out(
    slots: Sequence[Sequence[Storage]],
    size: Callable[[Storage], Integer],
    alignment: int,
    assembler: Assembler,
) -> tuple[dict[Storage, Integer], Integer]:
    """Where each value starts, and where the last slot ends. A slot is as long as its longest value."""
    starts: dict[Storage, Integer] = {}
    end: Integer = 0
    for slot in slots:
        starts |= dict.fromkeys(slot, end)
        lines = ceiling_divide(assembler.greatest(*map(size, slot)), alignment)
        end = assembler.atom(end + lines * alignment)
    return starts, end
