"""Alias analysis: which stores would destroy something that is still to be read."""

import math
from collections.abc import Iterator, Sequence

from inloco._base import guards
from inloco._base.symbolic import (
    Integer,
    extent_of,
    is_nonnegative,
    loop_variable,
    slope,
    substitute,
    terms_of,
    variables_of,
)
from inloco._compiler.fusion import Fusion
from inloco._compiler.groups import Access, Group
from inloco._graph import nodes
from inloco._graph.nodes import Index, Node
from inloco._schedule.cost import SWEEPS
from inloco._schedule.stage import Stage, Storage, Term, plain, walk


def hazards(stages: Sequence[Stage], fusion: Fusion, is_body: bool) -> tuple[set[Node], set[Storage]]:
    """The nodes that must be set aside in temporaries, and the outputs that must be written last.

    Two storages with one position are the same array of the caller's, before and after. Whether they are
    depends on `out=`, which must not change how anything is fused; in the body of a loop it does not.
    """
    aside: set[Node] = set()
    avoided: set[Storage] = set()
    last_use = {
        storage: number
        for number, stage in enumerate(stages)
        for storage in stage.storages("load") + stage.storages("store")
    }
    inputs = [storage for storage in last_use if storage.is_input]
    for number, (stage, group) in enumerate(zip(stages, fusion.groups, strict=True)):
        for store, node in zip(stage.stores, group.stored, strict=True):
            if store.kind != "store":
                continue
            written = store.detail
            if not _reads_before_writing(stage, store, written):
                parts = _ruined_parts(fusion, group, node, written)
                aside.update(node.operands[1:] if parts is None else parts)
            for old in (each for each in inputs if each.position == written.position and each is not written):
                if last_use[old] > number:
                    avoided.add(written)
                elif not _reads_before_writing(stage, store, old):
                    parts = _ruined_parts(fusion, group, node, old) if is_body else None
                    aside.update(parts or ())
                    avoided.update([written] if parts is None else ())
    return aside, avoided


def copies_onto_itself(stage: Stage, is_cache: bool) -> bool:
    """As the copy of an input does before an update, if the caller gives that array for the result."""
    match stage.stores:
        case (Term(kind="store", operands=(value,)) as store,) if type(store.detail) is Storage:
            if is_cache and (value.kind, value.detail) == ("map", "where"):
                value = value.operands[1]
            place = store.detail.position, store.integers
            is_callers = store.detail.position is not None
            return is_callers and value.kind == "load" and (value.detail.position, value.integers) == place
    return False


def _reads_before_writing(stage: Stage, store: Term, storage: Storage) -> bool:
    """Whether each element that the stage loads from `storage` is loaded before `store` reaches it."""
    terms = walk(plain(stage.stores))
    sweeps = [each for each in terms if each.kind in SWEEPS]
    within_row = [each for each in stage.variables if not any(each in sweep.free for sweep in sweeps)]
    for load in terms:
        if load.kind != "load" or load.detail is not storage:
            continue
        offset = load.integers[0]
        swept = [each for sweep in sweeps for each in sweep.bound if each in load.free]
        # A sweep over the row that is being written ends before the row's first store.
        if swept and list(map(extent_of, swept)) == list(map(extent_of, within_row)):
            offset = substitute(offset, dict(zip(swept, within_row, strict=True)))
        # A scatter may reach one element many times, even at an offset that looks the same.
        if store.bound or offset != store.integers[0]:
            return False
    return True


def _ruined_parts(fusion: Fusion, group: Group, stored: Node, storage: Storage) -> set[Node] | None:
    """Nodes of fewer axes than the kernel, such as a row, that hold all it would overwrite too early in
    `storage`. None if there are no such."""
    place, index = fusion.places[stored], group.index
    if isinstance(stored, nodes.Update):
        places = (loop_variable(f"position {at}", limit) for at, limit in enumerate(stored.limits))
        index = nodes.at(stored.index, (*index, *places))
    parts: set[Node] = set()
    for node, access, least in _loads(fusion, group):
        if node not in fusion.places or fusion.places[node].storage is not storage:
            continue
        is_alike = fusion.places[node].offset == place.offset and node.shape == stored.shape
        if not (is_alike and _is_spared(access.index, index, group)):
            if least is None or _rank(least) >= len(group.variables):
                return None
            parts.add(least)
    return parts


def _rank(node: Node) -> int:
    return sum(size != 1 for size in node.shape)


def _loads(fusion: Fusion, group: Group) -> Iterator[tuple[Node, Access, Node | None]]:
    """What a kernel reads from memory, each with the node of fewest axes on its way to the store."""
    roots = [each.operands[1:] if isinstance(each, nodes.Update) else [each] for each in group.stored]
    pending: list[tuple[Node, Access, Node | None]] = [
        (node, group.whole(), None) for some in roots for node in some
    ]
    seen = set(pending)
    while pending:
        node, access, least = pending.pop()
        access = fusion.rows[node][0] if node in fusion.rows else access
        if (expansion := fusion.expansions.get(node, {}).get(access)) is None:
            yield node, access, least
            continue
        least = node if least is None or _rank(node) < _rank(least) else least
        reads = {(*each, least) for each in zip(node.operands, expansion.operands, strict=True)} - seen
        pending += reads
        seen |= reads


def _is_spared(read: Index, written: Index, group: Group) -> bool:
    """Whether no other setting of the kernel's variables writes an element that one reads."""
    pinned = {
        variable
        for one, other in zip(read, written, strict=True)
        for variable in variables_of([one])
        if one == other and variables_of([one]) == {variable} and slope(one, variable) in (1, -1)
    }
    # An index that lacks a variable names one element for all its values.
    is_own = read == written and variables_of(written) >= set(group.variables)
    if is_own or (pinned.issuperset(group.variables) and not group.has_opaque):
        return True
    others = {each: loop_variable(f"other {each.name}", extent_of(each)) for each in variables_of(written)}
    return any(
        _is_never_zero(one - substitute(other, others)) for one, other in zip(read, written, strict=True)
    )


def _is_never_zero(distance: Integer) -> bool:
    terms = terms_of(distance)
    factor = math.gcd(*(coefficient for monomial, coefficient in terms.items() if monomial))
    if factor and terms.get((), 0) % factor:
        return True
    forms = (distance, guards.with_bounded_counts(distance))
    return any(is_nonnegative(each - 1) or is_nonnegative(-1 - each) for each in forms)
