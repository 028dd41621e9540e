"""`while_loop` and `cond`: control flow that data decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import setitem
from typing import Any, TypeVar

from inloco._base import guards
from inloco._base.dtypes import BOOL, INT64
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import product
from inloco._graph import build
from inloco._graph.origin import Origin, originating_from, stamped
from inloco._tracing.capture.kinds import is_atom
from inloco._tracing.capture.lost import UNBOUND, Lost
from inloco._tracing.capture.reachable import Place, Reachable, reachable_from
from inloco._tracing.capture.rewriting import is_watched, performer
from inloco._tracing.counts import fail_if
from inloco._tracing.loops import values
from inloco._tracing.loops.aliases import make_rivals, memory_of
from inloco._tracing.loops.carrying import Carrying, Slot, Verdict
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import call_site

_State = TypeVar("_State")
_Result = TypeVar("_Result")
_ENDLESS = 1 << 62


def while_loop(condition: Callable[[_State], Any], body: Callable[[_State], _State], state: _State) -> _State:
    """`while condition(state): state = body(state)`, compiled once under `jit`. Gives the last state."""
    if not is_watched():
        while condition(state):
            state = body(state)
        return state
    origin, call, peels = stamped(Origin("while_loop", call_site())), performer.get(), 0
    while (first := _flag(origin, call(condition, state))) is not False:
        held, flag = Slot(_box("the state", state)), Slot(_box("the condition", _word(origin, first)))
        reachable = reachable_from({"the condition": condition, "the body": body, "the state": state})
        carrying = Carrying(
            origin, [held.expect_change(), flag.expect_change()], reachable, first is True, peels
        )
        verdict = Verdict.AGAIN
        while verdict is Verdict.AGAIN:
            carrying.begin(_ENDLESS, peels)
            held.place.set(call(body, held.start))
            flag.place.set(_word(origin, _flag(origin, call(condition, held.place.get()))))
            verdict = carrying.review()
        if verdict is Verdict.DONE:
            carrying.finish(flag)
            return Lost.refused(held.place.get())  # type: ignore[no-any-return]
        state, peels = call(body, state), peels + 1
    return state


def cond(
    flag: Any, if_true: Callable[..., _Result], if_false: Callable[..., _Result], *operands: Any
) -> _Result:
    """`if_true(*operands) if flag else if_false(*operands)`. Under `jit` both are compiled, and one runs."""
    if not is_watched():
        return if_true(*operands) if flag else if_false(*operands)
    origin, call = stamped(Origin("cond", call_site())), performer.get()
    flag = _flag(origin, flag)
    if isinstance(flag, bool):
        return call(if_true if flag else if_false, *operands)  # type: ignore[no-any-return]
    reachable = reachable_from({"if_true": if_true, "if_false": if_false, "the operands": operands})
    result, sides = _box("the result", UNBOUND), []
    flags = flag, ~flag
    for branch, is_taken in zip((if_true, if_false), flags, strict=True):
        word = _word(origin, is_taken).node
        carrying = Carrying(origin, [Slot(result, False)], reachable, True, None)
        carrying.begin(1)
        result.set(call(branch, *operands))
        carrying.review()
        carrying.finish(word)
        sides.append(
            {slot.place.key: (slot.place, Lost.refused(slot.place.get())) for slot in carrying.slots}
        )
        for slot in carrying.slots:
            slot.place.set(slot.first)
    _join(origin, flags, reachable, *sides)
    return result.get()  # type: ignore[no-any-return]


def _box(label: str, value: Any) -> Place:
    held = [value]
    return Place(label, label, lambda: held[0], partial(setitem, held, 0))


def _flag(origin: Origin, value: Any) -> bool | Tensor:
    """A single bool, or Python's own if it is known."""
    if is_atom(value) or values.kind_of(value) is None:
        return bool(performer.get()(bool, value))
    operand = values.operand_of(value)
    with originating_from(origin):
        tensor = as_tensor(operand)
        if not guards.is_equal(product(tensor.sizes), 1):
            shape = guards.spell(tensor.sizes)
            raise ShapeError(f"its condition has the shape {shape}; reduce it with any() or all()")
        return Tensor(build.reshape(as_tensor(tensor, BOOL).node, ())).as_scalar()


def _word(origin: Origin, flag: bool | Tensor) -> Tensor:
    with originating_from(origin):
        return as_tensor(flag, INT64).as_scalar()


def _join(
    origin: Origin, flags: Sequence[Tensor], reachable: Reachable, *sides: dict[Any, tuple[Place, Any]]
) -> None:
    """Gives each place that a branch has changed the value from the branch that is taken."""
    arrays: list[Any] = []
    memories = []
    for key, (place, _) in (sides[0] | sides[1]).items():
        one, other = (side[key][1] if key in side else place.get() for side in sides)
        parts = {}
        for path, *pair in values.differences(one, other, lambda _: False):
            first, second = map(values.kind_of, pair)
            operands = list(map(values.operand_of, pair))
            with originating_from(origin):
                if not (kind := first and second and first.joined(second)):
                    raise ShapeError(
                        f"{place.label} is {values.described(pair[0])} after one branch, and "
                        f"{values.described(pair[1])} after the other"
                    )
                for operand, flag in zip(operands, flags, strict=True):
                    if misfit := kind.misfit(place.label, operand):
                        fail_if(flag.node, misfit, ArgumentError)
                # With the later one first, its branch can overwrite the other.
                choices = zip(flags, map(kind.node_of, operands), strict=True)
                (_, earlier), (flag, later) = sorted(choices, key=lambda each: each[1].number)
                chosen = OPERATORS["where"](flag, Tensor(later), Tensor(earlier))
                parts[path] = kind.stand_in(chosen.node)
            if kind.form == "array":
                for each in operands:
                    each.root.identify()
                arrays.append(parts[path])
                memories.append(memory_of(operands[0]) | memory_of(operands[1]))
        place.set(joined := values.replaced(one, parts))
        for path, container in values.containers(joined, parts).items():
            reachable.confuse(container, values.part_at(one, path), values.part_at(other, path))
    make_rivals(arrays, memories)
