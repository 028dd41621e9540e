"""What a function hands back: its result, and the traced values that it stores in objects from outside.

A graph gives only arrays. Anything else is put together from them after each run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from inloco._base.errors import AliasingError, DTypeError, UnsupportedError
from inloco._tracing import trees
from inloco._tracing.capture import kinds
from inloco._tracing.capture.exposure import Exposure
from inloco._tracing.capture.lost import Lost
from inloco._tracing.capture.outside import Outside
from inloco._tracing.capture.promoted import owner_of
from inloco._tracing.capture.reads import Read
from inloco._tracing.capture.records import Recording, examples_of
from inloco._tracing.capture.writes import ABSENT
from inloco._tracing.composites import Composite
from inloco._tracing.number import Number, refuse_placeholder, varies
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating
from inloco._tracing.variable import Variable

# Gives a value from a call's arguments and numbers, and a list of its arrays, which ends in its containers.
Getter = Callable[[Sequence[Any], Sequence[Any]], Any]


def finish(
    result: Any, outside: Outside, exposure: Exposure, arguments: Mapping[int, tuple[Any, Read]]
) -> Any:
    """Ends a trace, and gives what its graph is to compute. `arguments` are by their stand-ins' identity."""
    is_flat = result is None or all(map(_is_operand, result if type(result) is tuple else [result]))
    outputs = exposure.exposed(result, True) if is_flat else None
    outside.hide_numbers()
    if isinstance(outside.record, Recording):
        delivery = _Delivery(outside, outside.record, arguments)
        outputs = delivery.arranged(outputs if is_flat else result, is_flat)
    elif not is_flat:
        outputs = _for_program(exposure.exposed(result, True))
    outside.finish()
    return outputs


def _is_operand(value: Any) -> bool:
    kind = Tensor | Number | Variable | Composite | int | float | complex | np.ndarray | np.number | np.bool_
    return isinstance(value, kind) or kinds.is_array(value)


def _for_program(result: Any) -> Any:
    """It names each of its outputs, and has no place for anything else."""
    if isinstance(result, tuple | list) and all(
        _is_operand(each) or (isinstance(each, tuple | list) and not kinds.run_time_values_in(each))
        for each in result
    ):
        return result
    with operating("return"):
        raise UnsupportedError(
            "for compile() and for Dask arrays, a function must return an array, a tuple of arrays or None"
        )


class _Delivery:
    def __init__(
        self, outside: Outside, record: Recording, arguments: Mapping[int, tuple[Any, Read]]
    ) -> None:
        self._outside, self._record, self._arguments = outside, record, arguments
        self._outputs: list[Any] = []
        # By identity, so that one array stays one wherever it appears.
        self._places: dict[int, int] = {}
        # Likewise the containers that the function has made, each with its getter; and what builds them.
        self._containers: dict[int, tuple[Any, Getter]] = {}
        self._builders: list[Getter] = []
        # The arrays that are stored outside.
        self._kept: list[Any] = []

    def arranged(self, result: Any, is_flat: bool) -> Any:
        if not is_flat:
            get = self._tree(result)
        elif type(result) is tuple:
            get = partial(_tuple_of, list(map(self._output, result)))
        else:
            get = self._leaf(None) if result is None else self._output(result)
        count = len(self._outputs)
        stores = self._stores()
        self._refuse_kept_views()
        if is_flat and not stores:
            return result

        builders = self._builders

        def deliver(values: Sequence[Any], arrays: Sequence[Any]) -> Any:
            made: list[Any] = [*arrays, *[None] * len(builders)]
            for place, build in enumerate(builders):
                made[~place] = build(values, made)
            for store in stores:
                store(values, made)
            return get(values, made)

        is_sequence = isinstance(result, tuple | list) and len(result) == count
        has_only_arrays = is_flat or (is_sequence and all(id(each) in self._places for each in result))
        self._record.deliver(deliver, takes_out=has_only_arrays and len(self._outputs) == count)
        return tuple(self._outputs)

    def _output(self, value: Any) -> Getter:
        place = self._places[id(value)] = len(self._outputs)
        self._outputs.append(value)
        return lambda _, arrays: arrays[place]

    def _is_leaf(self, value: Any) -> bool:
        return not trees.is_branch(value) or kinds.is_atom(value) or bool(self._outside.source(value))

    def _leaves(self, tree: Any) -> list[Any]:
        """Refuses a container that holds itself, or is too deep."""
        with operating("return"):
            return trees.flatten(tree, self._is_leaf)[0]

    def _tree(self, tree: Any) -> Getter:
        self._leaves(tree)
        with operating("return"):
            return self._getter(tree)

    def _getter(self, value: Any) -> Getter:
        if self._is_leaf(value):
            return self._leaf(value)
        if id(value) not in self._containers:
            items, structure = trees.children_of(value)
            getters, rebuild = list(map(self._getter, items)), self._settled(structure).rebuild
            place = len(self._builders)
            self._builders.append(lambda values, made: rebuild([each(values, made) for each in getters]))
            self._containers[id(value)] = value, lambda _, made: made[~place]
        return self._containers[id(value)][1]

    def _settled(self, structure: trees.Structure) -> trees.Structure:
        """With keys that hold for all the calls that the trace serves."""
        for key in (*structure.keys, structure.factory):
            self._outside.identify(key)
        keys = examples_of(structure.keys)
        refuse_placeholder(repr(tuple(filter(kinds.is_atom, keys))))
        return structure._replace(keys=keys)

    def _leaf(self, value: Any) -> Getter:
        Lost.refused(value)
        if kinds.is_atom(value):
            refuse_placeholder(repr(value))
        if id(value) in self._arguments and not isinstance(value, Number):
            given, source = self._arguments[id(value)]
            return _from_values(self._record.carried(source, given))
        if not varies(value) and (get := self._record.getter(value)) is not None:
            return _from_values(get)
        if not _is_operand(value):
            raise DTypeError(
                f"a {type(value).__name__} that the function has made cannot leave it; use a dict, list, "
                "tuple, named tuple or dataclass"
            )
        if id(value) not in self._places:
            self._output(value)
        place = self._places[id(value)]
        if varies(value):
            return lambda _, arrays: arrays[place].item()
        if isinstance(value, Tensor) and value.is_scalar:
            return lambda _, arrays: arrays[place][()]
        return lambda _, arrays: arrays[place]

    def _can_deliver(self, value: Any) -> bool:
        return all(
            kinds.is_atom(each) or kinds.is_fixed(each) or self._outside.source(each) or _is_operand(each)
            for each in self._leaves(value)
        )

    def _stores(self) -> list[Getter]:
        """Takes over the writes to those objects that are given something which only a run can make."""
        writes, stores = self._outside.writes, list[Getter]()
        owners = {id(each.owner): (each.owner, each.source) for each in writes.places.values()}
        for key, (owner, source) in (owners | writes.rearranged).items():
            own = [each for each in writes.places.values() if each.owner is owner]
            is_rearranged = key in writes.rearranged
            if is_rearranged:
                old = set(map(id, writes.before[key]))
                new = [each for each in kinds.contents(owner) if id(each) not in old]
            else:
                new = [each.new for each in own if each.new is not ABSENT]
            places = [ABSENT] if is_rearranged else [each.key for each in own]
            is_read = any(self._outside.was_read(owner, each) for each in places)
            if not self._is_deferred(owner, source, new, is_read):
                continue
            target = self._record.carried(source, owner)
            if is_rearranged:
                stores.append(partial(_store, target, *self._new_contents(owner)))
            for each in () if is_rearranged else own:
                get = _from_values(lambda _: ABSENT) if each.new is ABSENT else self._stored(each.new)
                stores.append(partial(_store, target, partial(_at, each.store, each.key), get))
            self._outside.take_back(owner)
        return stores

    def _is_deferred(self, owner: Any, source: Read, new: list[Any], is_read: bool) -> bool:
        traced = [each for each in kinds.stand_ins_in(new) if isinstance(each, Tensor) or each.varies]
        if not self._record.is_in_tree(source):
            if not (traced and is_read):
                return False
            # It may be a table that is made once, and kept.
            self._record.unfollow(traced)
            return self._can_deliver(new)
        if traced:
            return True
        # Where it is read, the function is traced in each call. Plain assignments are repeated.
        is_plain = id(owner) not in self._outside.writes.rearranged
        if is_read or (is_plain and all(map(self._record.getter, new))):
            return False
        # Only the function itself can make any other kind of object again.
        can_deliver = self._can_deliver(new)
        self._record.is_reusable &= can_deliver
        return can_deliver or bool(kinds.run_time_values_in(new))

    def _new_contents(self, container: Any) -> tuple[Callable[[Any, Any], None], Getter]:
        writes, items = self._outside.writes, list(kinds.contents(container))
        if writes.only_appends(container):
            return list.extend, self._stored(items[len(writes.before[id(container)]) :])
        # What stays in it must be what was there when tracing.
        self._outside.opened(container)
        return kinds.refill, self._stored(items)

    def _stored(self, value: Any) -> Getter:
        arrays = (each for each in self._leaves(value) if isinstance(each, Tensor | np.ndarray))
        self._kept += (
            each for each in arrays if not (id(each) in self._arguments or self._outside.source(each))
        )
        return self._tree(value)

    def _refuse_kept_views(self) -> None:
        """Later calls would miss the writes through the other array."""
        owners = [_owner(each) for each in {id(each): each for each in self._kept}.values()]
        are_outside = (
            getattr(each, "position", None) is not None or self._outside.source(each) for each in owners
        )
        if len(set(map(id, owners))) < len(owners) or any(are_outside):
            with operating("return"):
                raise AliasingError(
                    "a view of an argument or of another stored array is stored outside the function, where "
                    "it would be a copy; store its copy()"
                )


def _owner(array: Any) -> Any:
    return array.parts[0].root if isinstance(array, Tensor) else owner_of(array)


def _from_values(get: Callable[[Sequence[Any]], Any]) -> Getter:
    return lambda values, _: get(values)


def _tuple_of(getters: Sequence[Getter], values: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(each(values, arrays) for each in getters)


def _at(store: Callable[[Any, Any, Any], None], key: Any, owner: Any, value: Any) -> None:
    store(owner, key, value)


def _store(
    target: Callable[[Sequence[Any]], Any],
    put: Callable[[Any, Any], None],
    get: Getter,
    values: Sequence[Any],
    arrays: Sequence[Any],
) -> None:
    put(target(values), get(values, arrays))
