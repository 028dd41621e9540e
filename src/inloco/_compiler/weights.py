"""Constant matrices in the panel layout of the matmul schedule, packed once for all plans."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from inloco._base.dtypes import Array
from inloco._base.symbolic import dot, packed_strides
from inloco._compiler.groups import Place
from inloco._compiler.passes import constant_values
from inloco._graph import nodes
from inloco._schedule.panels import Tile, pack
from inloco._schedule.stage import Storage


@dataclass(eq=False)
class _Packed(Storage):
    # Held so that no other array can take the identity under which this is filed.
    source: Array | None = None


_packed: weakref.WeakValueDictionary[Hashable, _Packed] = weakref.WeakValueDictionary()


def packed_place(matrix: nodes.Node, tile: Tile) -> Place:
    views, source = [], matrix
    while isinstance(source, nodes.View):
        views.append((source.shape, source.index))
        source = source.operands[0]
    assert isinstance(source, nodes.Constant)
    key = (id(source.values), tuple(views), tile.columns, tile.steps)
    storage = _packed.get(key)
    if storage is None:
        storage = _packed[key] = _Packed(constant=pack(constant_values(matrix), tile), source=source.values)
    assert storage.constant is not None
    *batch, depth, column = nodes.axes(len(matrix.shape))
    strides = packed_strides(storage.constant.shape, matrix.dtype.itemsize)
    index = (*batch, column // tile.columns, depth // tile.steps, column % tile.columns, depth % tile.steps)
    return Place(storage, dot(index, strides))
