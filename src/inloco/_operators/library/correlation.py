"""The convolution and the correlation of two vectors."""

from __future__ import annotations

from inloco._base import dtypes, guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import Integer, clamp, lies_inside
from inloco._graph import build, nodes
from inloco._operators.library.stacking import with_rank
from inloco._operators.numpy_function import numpy_function
from inloco._operators.reductions import reduce
from inloco._operators.validation import check_choice, check_rank
from inloco._tracing.operands import as_tensor, type_of
from inloco._tracing.tensor import Tensor


def _sums(signal: Tensor, taps: Tensor, first: Integer, count: Integer, overhangs: bool) -> Tensor:
    """Of `count` windows from position `first` on. Taps that overhang are left out, as 0 times Inf is NaN."""
    (length,), (window, tap) = signal.sizes, nodes.axes(2)
    position, shape = first + window + tap, (count, *taps.sizes)
    terms = (
        Tensor(build.view(signal.node, shape, [clamp(position, length) if overhangs else position])) * taps
    )
    if overhangs:
        is_inside = lies_inside(position, length)
        terms = Tensor(build.choose(is_inside, terms.node, build.full(shape, 0, terms.dtype)))
    return reduce("add", terms, 1, keepdims=False)


def _correlated(signal: Tensor, taps: Tensor, mode: str) -> Tensor:
    """`taps` is no longer than `signal`."""
    dtype, (length,), (reach,) = type_of([signal, taps]), signal.sizes, taps.sizes
    overhangs = {"valid": (0, 0), "same": (reach // 2, (reach - 1) // 2), "full": (reach - 1, reach - 1)}
    check_choice("mode", mode, overhangs)
    signal, taps = (as_tensor(each, dtypes.widened(dtype)) for each in (signal, taps))
    (before, after), whole = overhangs[mode], length - reach + 1
    if mode == "valid":
        return as_tensor(_sums(signal, taps, 0, whole, overhangs=False), dtype)
    # Each part is written where it belongs, which a concatenation of so few would do by a copy.
    result: nodes.Node = nodes.Blank(dtype, (before + whole + after,), ())
    for first, count, is_edge in ((-before, before, True), (0, whole, False), (whole, after, True)):
        part = as_tensor(_sums(signal, taps, first, count, is_edge), dtype)
        result = build.update(result, part.node, [nodes.axis(0) + before + first])
    return Tensor(result)


def _is_shorter(a: Tensor, v: Tensor) -> bool:
    for name, each in (("a", a), ("v", v)):
        check_rank(name, each, 1, 1)
        if each.sizes == (0,):
            raise ShapeError(f"{name} cannot be empty")
    return guards.is_less(a.sizes[0], v.sizes[0])


@numpy_function()
def correlate(a: Tensor, v: Tensor, mode: str = "valid") -> Tensor:
    return _correlated(v, a, mode)[::-1] if _is_shorter(a, v) else _correlated(a, v, mode)


@numpy_function()
def convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    a, v = with_rank(a, 1), with_rank(v, 1)
    signal, taps = (v, a) if _is_shorter(a, v) else (a, v)
    # The taps are reversed once, and not for each window.
    backward = nodes.Arranged(taps.dtype, taps.sizes, (taps[::-1].node,), "copy", 0)
    return _correlated(signal, Tensor(backward), mode)
