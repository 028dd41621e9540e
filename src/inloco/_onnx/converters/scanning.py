"""Scans and top-k."""

from inloco._base import guards
from inloco._models.arguments import Converter, checked_axis, one_integer
from inloco._operators import scans, sorting
from inloco._tracing.number import size_number
from inloco._tracing.tensor import Tensor


def _running(operation: str) -> Converter:
    def convert(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        along = checked_axis(guards.specialise(one_integer(axis, "axis")), x.ndim)
        return scans.directed_scan(operation, x, along, bool(exclusive), bool(reverse))

    return convert


def _top_k(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    count = size_number(one_integer(k, "k")) if isinstance(k, Tensor) else k
    return list(sorting.top_k(x, count, checked_axis(axis, x.ndim), bool(largest)))


CONVERTERS: dict[str, Converter] = {
    "CumProd": _running("multiply"),
    "CumSum": _running("add"),
    "LogCumSumExp": lambda x, axis: scans.scan("logaddexp", x, checked_axis(axis, x.ndim)),
    "TopK": _top_k,
}
