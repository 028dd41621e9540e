"""Building, before any call, the variants that the calls within given ranges of shapes need.

It keeps points, combinations of sizes, that no variant is known to serve. It builds the variant of one point,
drops all those for which its guards hold, and goes on until none is left. A trace that fails has guards too,
and rules out its points in the same way. The result, a cover, is kept: its calls lead to the same variants
again, and to no trace that fails.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inloco._artifact.encoding import stored
from inloco._base.capacity import MemoryShortage, require
from inloco._base.dtypes import Array, integer_range, is_integer
from inloco._base.errors import ArgumentError, BoundsError, ModelError, ShapeError, UnsupportedError
from inloco._base.guards import Guards
from inloco._base.symbolic import Symbol
from inloco._base.target import GPU_TARGET, Target, current_target
from inloco._dispatch.calls import Call
from inloco._dispatch.descriptions import TensorDesc
from inloco._dispatch.dispatcher import Dispatcher
from inloco._dispatch.interface import Interface, device_of, plan_ahead
from inloco._dispatch.plans import Compiled
from inloco._dispatch.points import Dimension, Points, Region
from inloco._dispatch.variants import VARIANT_LIMIT
from inloco._tracing.input_symbols import InputSymbol
from inloco._tracing.trace import NeedsInputs
from inloco._tracing.traced import ArrayType, Traced, argument_symbol
from inloco._tracing.variable import Captures

Shapes = Mapping[str, Sequence[int | range]]
# Stand for any size, and for any value of an input that steers the program.
OPEN_SIZES, _ANY_VALUE = range(1, 4097), range(-(1 << 20), 1 << 20)
SIZE_LIMIT = 1 << 40
# Variants and refusals together.
_REGION_LIMIT = 4 * VARIANT_LIMIT
# After so many variants that each serve one size of an axis, the other sizes are taken to need their own too.
_FEW_SINGLES = 4
_TRIED_POINTS = 256


@stored
class _Cover(NamedTuple):
    # The positions of the inputs whose values are dimensions.
    steering: list[int]
    # For each variant, the point of its smallest call, and `Variant.largest`.
    calls: list[tuple[list[int], dict[Symbol, int] | None]]


class Variant(NamedTuple):
    traced: Traced
    compiled: Compiled
    # Stand-ins for the arrays of the smallest call that it is to serve.
    smallest: list[Array]
    # The sizes of the largest; None if there is no such call.
    largest: dict[Symbol, int] | None


def start_up(dispatcher: Dispatcher, interface: Interface, variants: Sequence[Variant]) -> None:
    """Does what the first calls of these variants would do before they run."""
    most = 0
    for _, _, smallest, largest in variants:
        arguments = interface.arguments([each.copy() for each in smallest])
        call: Call = dispatcher.adapt(arguments, None, dispatcher.prepare)
        if call.device is None and largest and (twin := call.resized(largest)):
            most = max(most, twin.scratch_bytes)
    require(most, "the intermediate values of its largest call")
    dispatcher.reserve(most)


class Preparation:
    """`target` is None for the one on which the program runs."""

    def __init__(
        self, dispatcher: Dispatcher, interface: Interface, shapes: Shapes, target: Target | None
    ) -> None:
        self._dispatcher, self._interface, self._target = dispatcher, interface, target
        self._dimensions: list[Dimension] = []
        # For each array, the dimension of each axis; and the dimension of its value, if that steers.
        self._axes = self._axes_for(shapes)
        self._values: dict[int, int] = {}
        self._constants = {
            argument_symbol(number): value
            for number, name in enumerate(interface.inputs)
            if type(value := interface.numbers.get(name)) is int
        }
        for end in (0, -1):
            dispatcher.describe(self._arrays([each.values[end] for each in self._dimensions]))

    def _axes_for(self, shapes: Shapes) -> list[list[int]]:
        interface, axes = self._interface, {}
        named: dict[str, list[int]] = defaultdict(list)
        for name, description in sorted(interface.arrays.items(), key=lambda each: each[0] not in shapes):
            ranges = _ranges(name, shapes[name]) if name in shapes else None
            declared = description.shape
            if ranges is None and interface.is_unranked(description):
                raise ArgumentError(f"input {name!r} has no declared rank, so its shape must be given")
            if ranges is not None and len(ranges) != len(declared):
                declared = (0,) * len(ranges)
            numbers = axes[name] = list[int]()
            for axis, size in enumerate(declared):
                values = ranges[axis] if ranges else range(size, size + 1) if isinstance(size, int) else None
                # Sizes of one name are equal, unless a model shows that it does not mean so.
                alike = (
                    each
                    for each in named.get(str(size), ())
                    if (interface.names_bind or each not in numbers)
                    and values in (None, self._dimensions[each].values)
                )
                numbers.append(next(alike, len(self._dimensions)))
                if numbers[-1] == len(self._dimensions):
                    label = f"{name}.shape[{axis}]"
                    is_open = values is None
                    self._dimensions.append(Dimension(label, values or OPEN_SIZES, is_open, is_open))
                    if isinstance(size, str):
                        named[size].append(numbers[-1])
        return [axes[name] for name in interface.arrays]

    def _arrays(self, point: Sequence[int]) -> list[Array]:
        """Stand-ins that take no memory."""
        arrays = []
        for position, (description, axes) in enumerate(self._described()):
            value = point[self._values[position]] if position in self._values else 0
            try:
                arrays.append(np.broadcast_to(np.array(value, description.dtype), [point[at] for at in axes]))
            except ValueError:
                raise ShapeError(f"no array can have shape {tuple(point[at] for at in axes)}") from None
        return arrays

    def _described(self) -> list[tuple[TensorDesc, list[int]]]:
        return list(zip(self._interface.arrays.values(), self._axes, strict=True))

    def ranges(self) -> list[list[range | None]]:
        """The sizes of each array's axes; None where they were left open."""
        found = [[self._dimensions[each] for each in axes] for axes in self._axes]
        return [[None if each.is_open else each.values for each in axes] for axes in found]

    def run(self) -> list[Variant]:
        variants = self._dispatcher.variants
        target = self._target or (current_target() if device_of(self._dispatcher) is None else GPU_TARGET)
        ranges = tuple((each.values, each.is_open) for each in self._dimensions)
        key = ranges, tuple(map(tuple, self._axes)), target.name
        if (cover := variants.covers.get(key)) is None:
            variants.note_cover(key, cover := self._found_cover())
        else:
            for position in cover.steering:
                self._explore(position)
        return [
            Variant(*self._build(*self._call_at(point)), self._arrays(point), largest)
            for point, largest in cover.calls
        ]

    def _found_cover(self) -> _Cover:
        while True:
            try:
                return self._cover()
            except Captures as found:
                self._dispatcher.capture(found)
            except NeedsInputs as need:
                self._explore(*need.args)

    def _explore(self, position: int) -> None:
        """Makes a dimension of the value of an input."""
        if position >= len(self._axes):
            raise UnsupportedError("it cannot cover a variable whose values decide a size or a branch")
        name, (description, axes) = list(self._interface.arrays)[position], self._described()[position]
        dtype = description.dtype
        if any(self._dimensions[each].values != range(1, 2) for each in axes) or dtype.kind not in "biu":
            raise UnsupportedError(f"it cannot cover input {name!r}, whose values decide a size or a branch")
        least, most = integer_range(dtype) if is_integer(dtype) else (0, 1)
        values = range(max(least, _ANY_VALUE.start), min(most + 1, _ANY_VALUE.stop))
        self._values[position] = len(self._dimensions)
        self._dimensions.append(Dimension(f"the value of input {name!r}", values, is_open=True))

    def _cover(self) -> _Cover:
        points, cover, built = Points(self._dimensions), _Cover(list(self._values), []), list[Compiled]()
        errors: list[Exception] = []
        gaps: list[str] = []
        singles: dict[int, set[int]] = defaultdict(set)
        for _ in range(_REGION_LIMIT):
            if (point := points.typical()) is None:
                break
            arrays, types, guards = self._call_at(point)
            region = self._region(point, arrays, types)
            guards.following = frozenset(
                symbol for symbol, (at, _) in region.symbols.items() if self._dimensions[at].is_unbounded
            )
            try:
                traced, compiled = self._build(arrays, types, guards)
            except MemoryShortage:
                raise
            except (ArgumentError, BoundsError, ModelError, ShapeError) as error:
                errors.append(error)
                points.remove(region := region._replace(guards=[guards]), point)
                self._refuse_singles(region, points, singles)
                continue
            built.append(compiled)
            if not self._dispatcher.variants.keeps(built):
                raise UnsupportedError(
                    f"these shapes need more variants than the {VARIANT_LIMIT} that are kept"
                )
            region = region._replace(guards=[traced.guards, compiled.guards])
            region.equal.update(
                (self._values[each], point[self._values[each]]) for each in traced.fixed_inputs
            )
            served = points.remove(region, point)
            if traced.continuation is not None:
                gaps.append(
                    f"what follows {traced.continuation.place}, where a size or a branch comes from data"
                )
            if traced.steps and not self._has_same_numbers(traced, region, served):
                gaps.append("a number that the function computes from sizes, and whose value it then needs")
            volumes = np.log1p(abs(served)).sum(0)
            smallest, largest = (served[:, each].tolist() for each in (volumes.argmin(), volumes.argmax()))
            sizes_at_most = region.bindings(largest) if self._is_bounded(region, served, traced) else None
            cover.calls.append((smallest, sizes_at_most))
            self._refuse_singles(region, points, singles)
        else:
            raise UnsupportedError(f"these shapes fall into more than {_REGION_LIMIT} kinds; give fewer")
        if not built:
            raise errors[0]
        if gaps:
            raise UnsupportedError(f"it cannot cover {gaps[0]}")
        return cover

    def _call_at(self, point: Sequence[int]) -> tuple[list[Array], list[ArrayType], Guards]:
        types, sizes = self._dispatcher.describe(arrays := self._arrays(point))
        return arrays, types, Guards(sizes | self._constants)

    def _region(self, point: Sequence[int], arrays: Sequence[Array], types: Sequence[ArrayType]) -> Region:
        """The points whose calls have the same types, and whose values are of the same kinds."""
        interface, region = self._interface, Region({}, self._constants, {}, set(), [])
        for (description, axes), kind in zip(self._described(), types, strict=True):
            for axis, (dimension, size) in enumerate(zip(axes, kind.shape, strict=True)):
                if not isinstance(size, Symbol):
                    region.equal[dimension] = point[dimension]
                    continue
                region.symbols[size] = dimension, 1
                if interface.is_resizable and isinstance(declared := description.shape[axis], int):
                    region.unequal.add((dimension, declared))
        for position, dimension in self._values.items():
            element = InputSymbol.of(position, (0,) * arrays[position].ndim, arrays[position])
            if element.symbol is None:
                region.equal[dimension] = element.factor
            else:
                region.symbols[element.symbol] = dimension, element.factor
        return region

    def _build(self, arrays: list[Array], types: list[ArrayType], guards: Guards) -> tuple[Traced, Compiled]:
        given = [each if position in self._values else None for position, each in enumerate(arrays)]
        return plan_ahead(self._dispatcher, self._interface, given, types, guards, self._target)

    def _has_same_numbers(self, traced: Traced, region: Region, served: Array) -> bool:
        """Python's own arithmetic has no guards, so this tries some of the points."""
        arguments = self._interface.arguments([None] * len(self._axes)) + [None] * len(
            self._dispatcher.captured
        )
        some = served[:, :: served.shape[1] // _TRIED_POINTS + 1].T.tolist()
        return all(traced.scalar_arrays(arguments, region.bindings(each)) is not None for each in some)

    def _is_bounded(self, region: Region, served: Array, traced: Traced) -> bool:
        """Whether the sizes that were left open follow from those that were given."""
        return not any(
            self._dimensions[dimension].is_unbounded
            and symbol not in traced.guards.solved
            and np.ptp(served[dimension])
            for symbol, (dimension, _) in region.symbols.items()
        )

    def _refuse_singles(self, region: Region, points: Points, singles: dict[int, set[int]]) -> None:
        """Stops early where each size, or each value, turns out to need a variant of its own."""
        fixed = {
            (dimension, factor * value)
            for symbol, (dimension, factor) in region.symbols.items()
            if isinstance(value := region.guards[0].solved.get(symbol), int)
        }
        for dimension, value in (*fixed, *region.equal.items()):
            singles[dimension].add(value)
            if len(singles[dimension]) > _FEW_SINGLES and points.count_values(dimension) > VARIANT_LIMIT:
                label = self._dimensions[dimension].label
                raise UnsupportedError(f"it cannot cover {label}, as each needs a variant of its own")


def _ranges(name: str, shape: Any) -> list[range]:
    if not isinstance(shape, tuple | list):
        raise ArgumentError(f"the shape of input {name!r} must be a tuple of ints and ranges, not {shape!r}")
    ranges = []
    for size in shape:
        is_int = isinstance(size, int | np.integer) and not isinstance(size, bool)
        values = range(size, int(size) + 1) if is_int else size
        if not (
            isinstance(values, range) and values and all(0 <= values[end] < SIZE_LIMIT for end in (0, -1))
        ):
            raise ArgumentError(f"in the shape of input {name!r}, {size!r} is no size, nor a range of sizes")
        ranges.append(values if values.step > 0 else values[::-1])
    return ranges
