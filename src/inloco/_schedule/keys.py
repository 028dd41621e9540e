"""The integers by which elements are sorted."""

import math
from dataclasses import dataclass

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import INT32, INT64, DType
from inloco._kernel import conversion
from inloco._kernel.ir import Value


@dataclass(frozen=True)
class Order:
    """Gives each element of `dtype` a *code*, which keeps all its bits, and a *key*, which is compared.

    They differ only for -0 and NaN: all zeros have one key, and so have all NaNs.
    """

    dtype: DType
    descending: bool

    @property
    def key_type(self) -> DType:
        return INT64 if self.dtype.itemsize == 8 else INT32

    @property
    def shared_keys(self) -> list[int]:
        """Those that several codes have."""
        keys = [0, self._bits(math.nan)] if dtypes.is_float(self.dtype) else []
        return [~key if self.descending else key for key in keys]

    def code(self, element: Value) -> Value:
        bits = conversion.to_memory(element).bitcast(dtypes.signed_like(self.dtype))
        return self._directed(self._rising(bits.convert(self.key_type)))

    def element(self, code: Value) -> Value:
        bits = self._rising(self._directed(code)).convert(dtypes.signed_like(self.dtype))
        return conversion.from_memory(bits.bitcast(conversion.memory_type(self.dtype)), self.dtype)

    def key(self, element: Value) -> Value:
        if not dtypes.is_float(self.dtype):
            return self.code(element)
        select, bits = element.builder.select, element.bitcast(dtypes.signed_like(self.dtype))
        bits = bits.convert(self.key_type)
        magnitude = bits & self._greatest
        number = select(magnitude.differs(0), self._rising(bits), 0)
        is_nan = magnitude > self._bits(math.inf)
        return self._directed(select(is_nan, self._bits(math.nan), number))

    @property
    def _greatest(self) -> int:
        return dtypes.integer_range(dtypes.signed_like(self.dtype))[1]

    def _bits(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(dtypes.signed_like(self.dtype)))

    def _rising(self, bits: Value) -> Value:
        """Signed integers in the order of the elements. It is its own inverse."""
        if dtypes.is_float(self.dtype):
            return bits.builder.select(bits < 0, bits ^ self._greatest, bits)
        return bits if self.dtype.kind == "i" else bits ^ ~self._greatest

    def _directed(self, code: Value) -> Value:
        return ~code if self.descending else code
