"""The ufuncs of `scipy.special` that we have. They compute in other types than NumPy's of the same names."""

from __future__ import annotations

import sys
from typing import Any

from inloco._operators.numpy_function import numpy_function
from inloco._tracing.operands import as_tensor
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor


def _register(name: str, ours: str) -> None:
    @numpy_function(f"scipy.special.{name}", order="ufunc")
    def function(x: Tensor, /, out: Any = None) -> Any:
        dtype, _ = getattr(sys.modules["scipy.special"], name).resolve_dtypes((x.dtype, None))
        return OPERATORS[ours](as_tensor(x, dtype))


for _name in ("cbrt", "erf", "erfc", "exp2", "expm1", "log1p"):
    _register(_name, _name)
_register("expit", "sigmoid")
_register("round", "rint")
