"""Stores that go past the caches, for maps too large to stay in them.

The choice is made as the kernel runs, so one kernel serves all sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base.dtypes import INT64
from inloco._base.symbolic import Symbol, extent_of, product, step, total
from inloco._kernel import conversion
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.access import Strip
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, is_lookup, plain, walk

# Hardware prefetchers stop at each page; this far ahead covers the wait for memory.
_PREFETCH_BYTES = 4096
# A core has only a few buffers in which to gather whole lines.
_MOST_STREAMS = 2
# That of NumPy's allocations. Whole vectors are faster, where the address allows them.
_ALIGNMENT = 16
# The ends of a row are stored the usual way, and a line that gets both kinds of store is very slow.
_LEAST_ROW_BYTES = 64 << 10


class Streaming:
    @staticmethod
    def of(emitter: Emitter, stage: Stage, vector: Symbol) -> Streaming | None:
        """None if the stage can never stream."""
        threshold = emitter.machine.streaming_bytes
        stores = [each for each in stage.stores if each.kind == "store"]
        if threshold is None or not 0 < len(stores) <= _MOST_STREAMS:
            return None
        accesses = [
            each for each in walk(plain(stores)) if each.kind in ("load", "store") and vector in each.free
        ]
        # Tiles of a transposition write a few lines here and a few there.
        if any(each.bound or cost.spacing(each, vector) != 1 for each in stores) or cost.transposes(
            stores, vector
        ):
            return None
        traffic = total(
            product(extent_of(variable) for variable in each.free if not is_lookup(variable))
            * each.dtype.itemsize
            for each in accesses
        )
        row_bytes = extent_of(vector) * min(each.dtype.itemsize for each in stores)
        is_large = step(traffic - threshold) * step(row_bytes - _LEAST_ROW_BYTES)
        return None if is_large == 0 else Streaming(emitter, stage, emitter.parameter(is_large).differs(0))

    def __init__(self, emitter: Emitter, stage: Stage, is_wanted: Value) -> None:
        self._emitter, builder = emitter, emitter.builder
        # In place, each line has just been read, and is cheapest written where it is.
        for written in map(emitter.buffer, stage.storages("store")):
            for read in map(emitter.buffer, stage.storages("load")):
                is_wanted = is_wanted & builder.address(written).differs(builder.address(read))
        self._is_wanted = is_wanted

    def store(self, scope: Scope, roots: Sequence[Term]) -> None:
        emitter, builder, lanes = self._emitter, self._emitter.builder, scope.lanes
        stores = [each for each in roots if each.kind == "store"]
        if (
            lanes is None
            or lanes.active is not None
            or any(lanes.count * each.dtype.itemsize < 2 * _ALIGNMENT for each in stores)
        ):
            emitter.store(scope, roots)
            return
        values = {each: conversion.to_memory(emitter.value(each.operands[0], scope)) for each in roots}
        strips = {
            each: emitter.strip(emitter.buffer(each.detail), each.integers[0], scope) for each in stores
        }
        misalignment = (~self._is_wanted).convert(INT64)
        for strip in strips.values():
            assert isinstance(strip, Strip)
            misalignment = misalignment | (builder.address(strip.buffer) + strip.offset)

        def stream(alignment: int) -> None:
            for each, strip in strips.items():
                assert isinstance(strip, Strip)
                value = builder.coerce(values[each], values[each].dtype, lanes.count)
                builder.stream(strip.buffer, strip.offset, value, alignment)

        with builder.when((misalignment & (_ALIGNMENT - 1)).equals(0)):
            for load in cost.varying(roots, lanes.variable):
                if load.kind == "load" and load.free <= scope.known:
                    emitter.prefetch(load, load.integers[0] + _PREFETCH_BYTES, scope.nested())
            with builder.when((misalignment & (emitter.machine.vector_bytes - 1)).equals(0)):
                stream(emitter.machine.vector_bytes)
            with builder.otherwise():
                stream(_ALIGNMENT)
        with builder.otherwise():
            emitter.store(scope.nested(), roots)

    def finish(self) -> None:
        with self._emitter.builder.when(self._is_wanted):
            self._emitter.builder.fence()
