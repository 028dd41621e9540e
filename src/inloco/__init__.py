"""inloco compiles graphs of tensor operators into fused SIMD kernels, and runs them in place."""

import typing as _typing

from inloco._base.forks import imported as _imported
from inloco._base.version import __version__ as __version__
from inloco._load import load as load

if _typing.TYPE_CHECKING:
    from inloco._exports import *  # noqa: F403
    from inloco._exports import range as range

_MODULES = ("dask", "directml", "generation", "onnxruntime", "sparse")
# These bring in the compiler or a parser.
_HEAVY = {"check": "_check", "CheckResult": "_check", "export": "_c_export"}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return _imported(f"inloco.{name}")
    if name in _HEAVY:
        return getattr(_imported(f"inloco.{_HEAVY[name]}"), name)
    # A model from the cache needs neither `jit` nor the operators, so it does not wait for their import.
    if name == "__all__" or not name.startswith("_"):
        exports = vars(_imported("inloco._exports"))
        for each in exports.keys() & {"__all__", "range", *exports["__all__"]}:
            # A user's test may have patched it.
            globals().setdefault(each, exports[each])
    if name not in globals():
        raise AttributeError(f"module 'inloco' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*_imported("inloco._exports").__all__, "range", *globals()})
