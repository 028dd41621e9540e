"""Constant matrices in the panel layout of the matmul schedules, packed once for all plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from inloco._base.dtypes import FLOAT16, FLOAT32, Array, DType, bfloat16, unsigned_like
from inloco._base.symbolic import Shape, dot, packed_strides
from inloco._compiler.groups import Place
from inloco._compiler.movement import peel
from inloco._compiler.passes import constant_values
from inloco._compiler.program_order import in_place_of
from inloco._graph import nodes
from inloco._graph.nodes import Index
from inloco._graph.weight import Weight, remembered
from inloco._schedule.excess import Excess
from inloco._schedule.panels import Streams, Tile, pack, unpack
from inloco._schedule.stage import Storage
from inloco._schedule.winograd import Winograd, transformed_weights

_Fact = TypeVar("_Fact")

# Panels are filed under the identity of their source, which something else may have once that is dead.
_panels: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
_sources: weakref.WeakValueDictionary[Hashable, Array | Weight] = weakref.WeakValueDictionary()


def fact_of(matrix: nodes.Node, question: Callable[[Array], _Fact]) -> _Fact:
    """`question` of the elements of a constant, or of fixed views of one, without restoring it each time."""
    views, source = peel(matrix)
    assert isinstance(source, nodes.Constant)
    return remembered(
        source.stored, (question, spelling_of(views)), lambda: question(constant_values(matrix))
    )


def _peak(values: Array) -> float:
    values = values.astype(FLOAT32, copy=False)
    return float(np.maximum(values.max(), -values.min()))


def peak_of(matrix: nodes.Node) -> float:
    """The greatest magnitude in a constant of float32 or narrower. It is NaN if any element is."""
    return fact_of(matrix, _peak)


def spelling_of(views: Sequence[nodes.Node]) -> Hashable:
    return tuple((each.shape, each.index) for each in views if isinstance(each, nodes.View))


def _inverse(view: nodes.Node) -> Index | None:
    return view.inverse if isinstance(view, nodes.View) else None


def _once(matrix: nodes.Node, layout: Hashable, scales: Array | None, make: Callable[[], Array]) -> Array:
    views, source = peel(matrix)
    assert isinstance(source, nodes.Constant)
    key = (id(source.stored), spelling_of(views), layout, None if scales is None else scales.tobytes())
    panels = _panels.get(key)
    if panels is None or _sources.get(key) is not source.stored:
        panels = _panels[key] = make()
        _sources[key] = source.stored
    return panels


def winograd_weights(matrix: nodes.Node, way: Winograd, scales: Array | None) -> Array:
    """The constant is kept too, since these do not give it back to the bit."""
    return _once(matrix, way, scales, lambda: transformed_weights(constant_values(matrix), way, scales))


def row_major_place(matrices: nodes.Node, dtype: DType, scales: Array | None) -> Place:
    """A plain copy, for a few weights that a kernel reads one by one."""

    def copied() -> Array:
        values = np.array(constant_values(matrices), dtype, order="C")
        return values if scales is None else values * scales.reshape(len(values), 1, -1)

    values = _once(matrices, dtype, scales, copied)
    return Place.strided(Storage(constant=values), packed_strides(values.shape, dtype.itemsize))


def _ways_back(matrix: nodes.Node) -> list[tuple[Shape, Index]] | None:
    """The shapes and indices of the views that lead from a matrix to its constant, if there are such."""
    views = peel(matrix)[0]
    inverses = [(each.operands[0].shape, way) for each in views if (way := _inverse(each)) is not None]
    return inverses if len(inverses) == len(views) else None


def release_for(matrix: nodes.Node, restore: Callable[[], Array]) -> None:
    """Lets the constant beneath a matrix go, if the matrix has it all. `restore` makes the matrix again."""
    source = nodes.beneath_views(matrix)
    assert isinstance(source, nodes.Constant)
    if isinstance(source.stored, Weight) and (inverses := _ways_back(matrix)) is not None:
        source.stored.release(partial(_restored, restore, inverses))


def packed_place(
    matrix: nodes.Node, tile: Tile, scales: Array | None = None, excess: Excess | None = None
) -> Place:
    """`scales` multiply the columns, and `excess` is left out."""

    def packed() -> Array:
        values = constant_values(matrix)
        scaled = values if scales is None else values * scales
        panels = pack(scaled if excess is None else excess.added_to(scaled, -1), tile)
        unpacked = partial(_unpacked, panels, values.shape[-1], excess)
        release_for(
            matrix, unpacked if scales is None else partial(_Unscaling(values, scaled, scales), unpacked)
        )
        return panels

    panels = _once(matrix, (tile.columns, tile.steps, excess is None), scales, packed)
    index = _in_panels(len(matrix.shape), tile)
    return Place(Storage(constant=panels), dot(index, packed_strides(panels.shape, matrix.dtype.itemsize)))


def through_panels(matrix: nodes.Node, tile: Tile) -> nodes.Node | None:
    """The constant beneath a matrix as a view of the matrix's panels, if those have it all."""
    if (inverses := _ways_back(matrix)) is None:
        return None
    panels, place = packed_place(matrix, tile).storage.constant, in_place_of(nodes.beneath_views(matrix))
    assert panels is not None
    constant = nodes.Constant(matrix.dtype, panels.shape, (), panels, **place)
    index = _in_panels(2, tile)
    return _viewed(nodes.View(matrix.dtype, matrix.shape, (constant,), index, **place), inverses)


def _in_panels(rank: int, tile: Tile) -> Index:
    *batch, depth, column = nodes.axes(rank)
    return *batch, column // tile.columns, depth // tile.steps, column % tile.columns, depth % tile.steps


def _exact_type(values: Array) -> DType:
    """For float32, a 16-bit float that loses nothing, as with scales that come from 16-bit weights."""
    halves = (bfloat16(), FLOAT16) if values.dtype == FLOAT32 else ()
    with np.errstate(all="ignore"):
        return next((each for each in halves if np.array_equal(values.astype(each), values)), values.dtype)


def through_streams(matrix: nodes.Node, layout: Streams) -> tuple[nodes.Node, nodes.Node | None]:
    """The matrix as a view of its panels, and likewise the constant beneath it, if the matrix has it all.

    Reading the panels limits the speed, so they have the narrowest type that is exact.
    """

    def packed() -> Array:
        values, dtype = constant_values(matrix), matrix.dtype
        panels, columns = layout.pack(values.astype(_exact_type(values), copy=False)), values.shape[-1]
        release_for(matrix, lambda: layout.unpack(panels, columns).astype(dtype, copy=False))
        return panels

    panels, place = _once(matrix, layout, None, packed), in_place_of(nodes.beneath_views(matrix))
    constant = nodes.Constant(panels.dtype, panels.shape, (), panels, **place)
    view = nodes.View(panels.dtype, matrix.shape, (constant,), layout.index(*nodes.axes(2)), **place)
    inverses = _ways_back(matrix) if panels.dtype == matrix.dtype else None
    return view, None if inverses is None else _viewed(view, inverses)


def _viewed(node: nodes.Node, views: Sequence[tuple[Shape, Index]]) -> nodes.Node:
    for shape, index in views:
        node = nodes.View(node.dtype, shape, (node,), index, **in_place_of(node))
    return node


class _Unscaling:
    """Undoes a scaling to the bit. A division restores about nine values in ten, and the others are kept."""

    def __init__(self, values: Array, scaled: Array, scales: Array) -> None:
        bits = unsigned_like(values.dtype)
        is_lost = (scaled / scales).view(bits) != values.view(bits)
        self._scales, self._places, self._lost = scales, np.packbits(is_lost), values[is_lost]

    def __call__(self, scaled: Callable[[], Array]) -> Array:
        values: Array = scaled() / self._scales
        values[np.unpackbits(self._places, count=values.size).view(bool).reshape(values.shape)] = self._lost
        return values


def _unpacked(panels: Array, columns: int, excess: Excess | None) -> Array:
    values = unpack(panels, columns)
    return values if excess is None else excess.added_to(values)


def _restored(matrix: Callable[[], Array], inverses: Sequence[tuple[Shape, Index]]) -> Array:
    values = matrix()
    node = _viewed(nodes.Constant(values.dtype, values.shape, (), values), inverses)
    return np.array(constant_values(node), order="C")
