"""Constant matrices in the panel layout of the product schedules, packed once for all plans."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from inloco._base.dtypes import Array
from inloco._base.symbolic import Shape, dot, packed_strides
from inloco._compiler.groups import Place
from inloco._compiler.passes import constant_values
from inloco._graph import nodes
from inloco._graph.nodes import Index
from inloco._graph.weight import Weight
from inloco._schedule.panels import Tile, pack, unpack
from inloco._schedule.stage import Storage


@dataclass(eq=False)
class _Packed(Storage):
    # Held so that nothing else can take the identity under which this is filed.
    source: object = None


_packed: weakref.WeakValueDictionary[Hashable, _Packed] = weakref.WeakValueDictionary()


def packed_place(matrix: nodes.Node, tile: Tile, scales: Array | None = None) -> Place:
    """`scales` multiply the columns."""
    views, source = [], matrix
    while isinstance(source, nodes.View):
        views.append(source)
        source = source.operands[0]
    assert isinstance(source, nodes.Constant)
    layout = (tuple((each.shape, each.index) for each in views), tile.columns, tile.steps)
    key = (id(source.stored), layout, None if scales is None else scales.tobytes())
    storage = _packed.get(key)
    if storage is None:
        values = constant_values(matrix)
        panels = pack(values if scales is None else values * scales, tile)
        storage = _packed[key] = _Packed(constant=panels, source=source.stored)
        inverses = [(each.operands[0].shape, each.inverse) for each in views if each.inverse is not None]
        if isinstance(source.stored, Weight) and scales is None and len(inverses) == len(views):
            source.stored.release(partial(_restored, panels, values.shape[-1], inverses))
    assert storage.constant is not None
    *batch, depth, column = nodes.axes(len(matrix.shape))
    index = (*batch, column // tile.columns, depth // tile.steps, column % tile.columns, depth % tile.steps)
    return Place(storage, dot(index, packed_strides(storage.constant.shape, matrix.dtype.itemsize)))


def _restored(panels: Array, columns: int, inverses: Sequence[tuple[Shape, Index]]) -> Array:
    values = unpack(panels, columns)
    node: nodes.Node = nodes.Constant(values.dtype, values.shape, (), values)
    for shape, index in inverses:
        node = nodes.View(node.dtype, shape, (node,), index)
    return np.array(constant_values(node), order="C")
