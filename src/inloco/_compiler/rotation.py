"""Letting the states of an in-place loop trade memory after each step, where they would be copied.

So `u, v = v, u` moves no element, and `u = step(u)` alternates between its own block and a spare. One copy
after the loop brings each state home, unless it is there already.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inloco._base.symbolic import Integer, Shape, extent_of, loop_variable, packed_strides, product
from inloco._compiler.faults import is_checked
from inloco._compiler.outputs import has_sums
from inloco._compiler.parts import Cursor, InPlaceBody, Part, Report
from inloco._graph import nodes
from inloco._graph.build import shape_of
from inloco._graph.nodes import Graph, Node
from inloco._schedule.stage import Stage, Storage, term

# Less is quicker to copy.
_LEAST_BYTES = 1024


@dataclass(frozen=True)
class Rotation:
    """After each step, every one of `blocks` takes over the memory of the next, and the last the first's."""

    blocks: list[Storage]
    # These stand for where the contents of each lie after the loop.
    ends: list[Storage]


def _bytes_of(node: Node) -> Integer:
    return product(shape_of(node)) * node.dtype.itemsize


def is_movable(state: Node, strides: Shape) -> bool:
    shape, size = shape_of(state), _bytes_of(state)
    packed = packed_strides(shape, state.dtype.itemsize)
    is_packed = all(length == 1 or a == b for length, a, b in zip(shape, strides, packed, strict=True))
    return is_packed and not (isinstance(size, int) and size < _LEAST_BYTES)


def new_homes(
    body: Graph, blocks: Sequence[Storage], movable: Mapping[Storage, Node]
) -> tuple[Graph, list[int]]:
    """For each state, the one in whose memory a step leaves it. The body loses the copies that this saves."""
    # A checked run tests an argument where it is read, which under another state's name it would miss. And
    # the order of a sum must not depend on checks.
    moves_arguments = not (is_checked(body) or has_sums(body))
    kinds = {
        state: (movable[block].dtype, shape_of(movable[block]))
        for state, block in enumerate(blocks)
        if block in movable and (moves_arguments or not _is_argument(block))
    }
    outputs, homes = list(body.outputs), {each: each for each in range(len(blocks)) if each not in kinds}

    def claim(state: int, home: int) -> bool:
        if state not in homes and home not in homes.values() and kinds.get(home) == kinds[state]:
            homes[state] = home
        return homes.get(state) == home

    sources = {state: nodes.beneath_copies(outputs[state]) for state in kinds}
    # A state that is handed on untouched has the first claim, since an update of it then needs a copy anyway.
    for state in sorted(kinds, key=lambda each: isinstance(sources[each], nodes.Version)):
        if isinstance(first := nodes.first_version(sources[state]), nodes.Input):
            is_same = sources[state] is first and first.position == state
            outputs[state] = (
                sources[state] if claim(state, first.position) and not is_same else outputs[state]
            )
    for state, home in (*zip(kinds, kinds, strict=True), *((a, b) for a in kinds for b in kinds)):
        claim(state, home)
    return body.giving(outputs), [homes[each] for each in range(len(blocks))]


def _is_argument(block: Storage) -> bool:
    return _is_argument(block.odd) if isinstance(block, Cursor) else block.is_input


def rotated(body: InPlaceBody, parts: Sequence[Part]) -> tuple[list[Part], list[Rotation]]:
    """A step's parts, without the last copies of temporaries to states. Those become spares."""
    parts, moves, copies = list(parts), dict(body.moves), list[Part]()
    while len(parts) > 1 and (ends := _copied(parts[-1], body)):
        (spare, block), copy = ends, parts.pop()
        if spare in moves or block not in body.movable or spare.size != _bytes_of(body.movable[block]):
            copies.insert(0, copy)
        else:
            moves[next((key for key, value in moves.items() if value is block), block)] = spare
            moves[spare] = block
    rotations = []
    while moves:
        blocks = [next(iter(moves))]
        while (following := moves.pop(blocks[-1])) is not blocks[0]:
            blocks.append(following)
        rotations.append(Rotation(blocks, [Storage() for _ in blocks]))
    return [*parts, *copies], rotations


def _copied(part: Part, body: InPlaceBody) -> tuple[Storage, Storage] | None:
    """The temporary and the state's block, if it only copies all of one to the other."""
    if not isinstance(part, Report) or len(part.stage.stores) != 1:
        return None
    (store,) = part.stage.stores
    load = store.operands[0]
    is_copy = store.kind == "store" and load.kind == "load" and load.integers == store.integers
    if not is_copy or store.bound or store.detail not in (cursor for cursor, _ in body.outputs):
        return None
    copied = product(map(extent_of, part.stage.variables)) * store.dtype.itemsize
    return (load.detail, store.detail.odd) if load.detail.size == copied else None


def copy_back(rotation: Rotation, states: Mapping[Storage, Node]) -> Report:
    """The copy after the loop. It may work in place, as it reads all blocks before it writes any."""
    state = next(states[each] for each in rotation.blocks if each in states)
    element = loop_variable("i1", product(shape_of(state)))
    offset = [element * state.dtype.itemsize]
    stores = [
        term("store", state.dtype, [term("load", state.dtype, (), end, offset)], block, offset)
        for block, end in zip(rotation.blocks, rotation.ends, strict=True)
        if block in states
    ]
    return Report(Stage((element,), tuple(stores)), ())
