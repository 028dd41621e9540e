"""Why a call must trace or compile, in the user's terms. Only the log asks."""

from __future__ import annotations

import reprlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base.guards import Guards
from inloco._base.symbolic import Expression, Integer, Symbol, substitute, terms_of
from inloco._base.target import GPU_TARGET
from inloco._devices.device import AnyArray
from inloco._dispatch.plans import PlanKey
from inloco._tracing.capture.reads import Check, Read, reader
from inloco._tracing.input_symbols import symbols_read
from inloco._tracing.traced import ArrayType, Static, Traced, argument_symbol

FIRST_CALL = "the first call"


def changed_read(
    checks: Mapping[Read, Check], function: Any, arguments: Sequence[Any], takes_copies: bool
) -> str:
    """The first of a scope's checks that fails."""
    entries = list(checks.items())

    def fails_by(last: int) -> bool:
        return reader(dict(entries[: last + 1]), [], takes_copies)(function, arguments) is None

    first = bisect_left(range(len(entries)), True, key=fails_by)
    if first == len(entries):
        return "something that it captures has changed"
    read, (_, old) = entries[first]
    label = read.label or "something that it captures"
    values = reader({}, [read])(function, arguments)
    if values is None:
        return f"{label} is gone"
    (new,) = values
    if read.template == "type({})":
        return f"the type of {label} is {new.__name__}, not {old.__name__}"
    if isinstance(old, np.dtype) and isinstance(new, np.dtype):
        return f"{label} has changed from {old} to {new}"
    # Other values may be secret, or run the user's code when printed.
    if {type(old), type(new)} <= {int, float} and read.label:
        label = f"len({label})" if read.template == "len({})" else label
        return f"{label} has changed from {_shown(old)} to {_shown(new)}"
    return f"{label} has changed"


def new_signature(
    signature: Any,
    earlier: Iterable[Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    sizes: Mapping[Symbol, int],
) -> str:
    """How it differs from the most similar of the `earlier` ones."""
    differences = (list(_differences(signature, each, arguments, names, sizes)) for each in earlier)
    fewest = min(differences, key=len)
    return "; ".join(fewest) or "it uses another variable"


def _differences(
    new: Any, old: Any, arguments: Sequence[Any], names: Sequence[str], sizes: Mapping[Symbol, int]
) -> Iterator[str]:
    (kinds, types, duplicates), (old_kinds, old_types, old_duplicates) = new, old
    arrays, old_arrays = (
        dict(zip((number for number, kind in enumerate(some) if kind is None), described, strict=True))
        for some, described in ((kinds, types), (old_kinds, old_types))
    )
    for number, (name, kind, old_kind) in enumerate(zip(names, kinds, old_kinds, strict=False)):
        if kind is None and old_kind is None:
            yield from _array_differences(name, arrays[number], old_arrays[number], sizes)
        elif kind != old_kind and isinstance(arguments[number], Static):
            yield f"{name} has the new static value {_shown(arguments[number].value)}"
        elif kind != old_kind:
            yield f"the type of {name} is now {kind.__name__ if kind else 'an array'}"
    if duplicates != old_duplicates:
        labels = [names[number] for number in arrays]
        pairs = " and ".join(f"{labels[one]} is {labels[other]}" for one, other in duplicates)
        yield pairs or "its arguments are now separate arrays"


def _array_differences(
    name: str, new: ArrayType, old: ArrayType, sizes: Mapping[Symbol, int]
) -> Iterator[str]:
    if new.dtype != old.dtype:
        yield f"{name} is {new.dtype}, not {old.dtype}"
    if len(new.shape) != len(old.shape):
        yield f"{name} has rank {len(new.shape)}, not {len(old.shape)}"
        return
    for axis, (size, before) in enumerate(zip(new.shape, old.shape, strict=True)):
        if size != before and (isinstance(size, int) or isinstance(before, int)):
            ending = f"not {before}" if isinstance(before, int) else "a size that is traced by itself"
            yield f"{name}.shape[{axis}] is {substitute(size, sizes)}, {ending}"


def _shown(value: Any) -> str:
    """Runs none of the user's code."""
    return reprlib.repr(value) if _is_literal(value) else f"of type {type(value).__name__}"


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    # Python refuses to print the longest integers.
    return (
        value.bit_length() < 256 if type(value) is int else value is None or type(value) in (bool, float, str)
    )


def unserved(
    traced: Traced,
    arguments: Sequence[Any],
    names: Sequence[str],
    arrays: Sequence[AnyArray],
    sizes: Mapping[Symbol, int],
) -> str:
    """Which condition of `Traced.serves` a call breaks."""
    for element in traced.input_symbols:
        if symbols_read([element], arrays) is None:
            label = traced.input_names[element.position]
            return f"{label}{list(element.index) or ''} decides a size or a branch, and has changed"
    sizes = {**sizes, **(symbols_read(traced.input_symbols, arrays) or {})}
    if cause := _failed_guard(traced.guards, sizes, traced, names):
        return cause
    for position, values in traced.fixed_inputs.items():
        if arrays[position].tobytes() != values:
            return f"the values of {traced.input_names[position]} were needed while tracing, and have changed"
    if any(layout.is_view(arrays, sizes) is not answer for layout, answer in traced.reshapes.items()):
        return "other strides change whether a reshape is a view"
    numbers = [
        name for name, each in zip(names, arguments, strict=True) if isinstance(each, int | float | complex)
    ]
    return f"the trace relied on a number from {' or '.join(numbers) or 'its sizes'}, which has changed"


def new_plan(traced: Traced, key: PlanKey, names: Sequence[str], sizes: Mapping[Symbol, int]) -> str:
    if not traced.plans:
        return "a new trace"
    for compiled in traced.plans.get(key, ()):
        if cause := _failed_guard(compiled.guards, sizes, traced, names):
            return cause
    differences = (list(_layout_differences(traced, key, each)) for each in reversed(list(traced.plans)))
    fewest = min(differences, key=len)
    return "; ".join(fewest)


def _layout_differences(traced: Traced, new: PlanKey, old: Any) -> Iterator[str]:
    if new.target != old.target:
        yield f"it now runs on {'a GPU' if new.target == GPU_TARGET.name else new.target}"
    if new.aliases != old.aliases:
        yield "its arguments overlap in another way"
    if new.destinations != old.destinations:
        yield "out= has another type, or overlaps the arguments in another way"
    for position in sorted({position for position, _ in {*new.classes} ^ {*old.classes}}):
        label = traced.input_names[position] if position < len(traced.inputs) else "out="
        yield f"{label} has strides of another kind"


def _failed_guard(
    guards: Guards, sizes: Mapping[Symbol, int], traced: Traced, names: Sequence[str]
) -> str | None:
    conditions = [
        *(
            (value, "==" if answer else "!=", Guards({}, zeros={value: answer}))
            for value, answer in list(guards.zeros.items())
        ),
        *(
            (value, ">=" if answer else "<", Guards({}, signs={value: answer}))
            for value, answer in list(guards.signs.items())
        ),
    ]
    for value, relation, alone in conditions:
        if value.symbols <= sizes.keys() and not alone.hold_for(sizes):
            labels = _labels(traced, names)
            renamed = {each: Symbol(labels.get(each, each.name), each.low) for each in value.symbols}
            left, right = _sides(substitute(value, renamed))
            if isinstance(left, int):
                left, right, relation = right, left, {">=": "<=", "<": ">"}.get(relation, relation)
            now = " and ".join(sorted(f"{new} is {sizes[old]}" for old, new in renamed.items()))
            return f"the guard {left} {relation} {right} failed, as {now}"
    return None


def _sides(value: Integer) -> tuple[Integer, Integer]:
    """Two sums of positive terms, whose difference is `value`."""
    positive = {monomial: factor for monomial, factor in terms_of(value).items() if factor > 0}
    left = Expression(positive) if any(positive) else positive.get((), 0)
    return left, left - value


def _labels(traced: Traced, names: Sequence[str]) -> dict[Symbol, str]:
    labels = {argument_symbol(number): name for number, name in enumerate(names)}
    for name, each in zip(traced.input_names, traced.inputs, strict=True):
        for axis, size in enumerate(each.shape):
            if isinstance(size, Symbol):
                labels.setdefault(size, f"{name}.shape[{axis}]")
    for element in traced.input_symbols:
        if element.symbol is not None:
            label = f"{traced.input_names[element.position]}{list(element.index) or ''}"
            labels[element.symbol] = label if element.factor > 0 else f"abs({label})"
    return labels
