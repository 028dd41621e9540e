"""DLPack, with bfloat16. NumPy has no such type, so its bits cross as uint16 under a changed type code."""

from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import UINT16, Array
from inloco._devices import capsules


def export(array: Array, **options: Any) -> Any:
    if not dtypes.is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(UINT16).__dlpack__(**options)
    capsules.contents(capsule).tensor.type_code = capsules.BFLOAT
    return capsule


class _Source:
    def __init__(self, producer: Any) -> None:
        self._producer, self.is_bfloat16 = producer, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        self.is_bfloat16 = capsules.contents(capsule).tensor.type_code == capsules.BFLOAT
        if self.is_bfloat16:
            capsules.contents(capsule).tensor.type_code = capsules.UNSIGNED
        return capsule


def view(producer: Any) -> Array:
    source = _Source(producer)
    array = np.from_dlpack(source)
    return array.view(dtypes.bfloat16()) if source.is_bfloat16 else array
