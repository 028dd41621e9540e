"""Non-maximum suppression, with results of a fixed length."""

from __future__ import annotations

from inloco._base.errors import UnsupportedError
from inloco._models import selecting
from inloco._models.arguments import Converter, scalar_value, size_numbers
from inloco._operators.formulas import formula
from inloco._operators.indexing import take
from inloco._operators.padding import pad
from inloco._tflite.converters.layers import check_rank, check_real
from inloco._tflite.converters.settings import one_size
from inloco._tflite.converters.ssd import post_process
from inloco._tracing.operands import as_sizes
from inloco._tracing.tensor import Tensor


def _suppress(boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor) -> list[Tensor]:
    """The places and scores of the boxes that stay, followed by zeros, and how many they are."""
    check_rank(1, scores=scores)
    check_real(boxes, scores, overlap, least)
    (length,) = as_sizes(size_numbers([one_size(most)]))
    places = selecting.suppress(
        boxes[None], scores[None, None], most, overlap, least, center_point_box=0, is_inclusive=True
    )[:, 2]
    widths = {0: size_numbers([0, length - places.sizes[0]])}
    return [pad(places, widths), pad(take(scores, places), widths), formula(places.sizes[0])]


def _suppress_softly(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor, sigma: Tensor
) -> list[Tensor]:
    if scalar_value(sigma, "soft_nms_sigma"):
        raise UnsupportedError("soft suppression is not supported: soft_nms_sigma must be 0")
    return _suppress(boxes, scores, most, overlap, least)


CUSTOM: dict[str, Converter] = {"TFLite_Detection_PostProcess": post_process}
CONVERTERS: dict[str, Converter] = {
    **CUSTOM,
    "NON_MAX_SUPPRESSION_V4": lambda boxes, scores, most, overlap, least: _suppress(
        boxes, scores, most, overlap, least
    )[::2],
    "NON_MAX_SUPPRESSION_V5": _suppress_softly,
}
