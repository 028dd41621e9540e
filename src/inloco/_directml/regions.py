"""DirectML's operators on regions of interest."""

from collections.abc import Callable
from typing import Any

from inloco._base.dtypes import UINT32, UINT64
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._directml.roi_align import RegionGradients, Sampling, sample_regions
from inloco._directml.rows import Fields, Row
from inloco._directml.shapes import as_declared, as_shape, last_sizes
from inloco._operators.regions import max_roi_pool
from inloco._tracing.tensor import Tensor

# Every bin would take the square of this, however small the image.
_SAMPLE_LIMIT = 1024


def _pool(fields: Fields) -> Tensor:
    count, (width, height) = last_sizes(fields, "ROITensor", 2)[0], fields.PooledSize
    fields.require_sizes("OutputTensor", (count, fields.sizes("InputTensor")[1], height, width))
    rois = as_shape(fields, "ROITensor", count, 5)
    return max_roi_pool(fields.InputTensor, rois, (height, width), fields.SpatialScale)


def _sampling(fields: Fields) -> Sampling:
    fewest, most = fields.MinimumSamplesPerOutput, fields.MaximumSamplesPerOutput
    if fewest > most:
        raise ArgumentError(f"MinimumSamplesPerOutput, {fewest}, is above MaximumSamplesPerOutput, {most}")
    if fewest > _SAMPLE_LIMIT:
        raise UnsupportedError(f"MinimumSamplesPerOutput can be at most {_SAMPLE_LIMIT}, not {fewest}")
    return Sampling(
        fields.ReductionFunction == "MAX",
        fields.InterpolationMode == "LINEAR",
        (fields.SpatialScaleY, fields.SpatialScaleX),
        fields.values.get("InputPixelOffset", 0.5),
        fields.values.get("OutputPixelOffset", -0.5),
        fewest,
        most,
        fields.values.get("AlignRegionsToCorners", False),
        fields.values.get("OutOfBoundsInputValue", 0.0),
    )


def _regions(fields: Fields, image: str, bins: str) -> tuple[Tensor, Tensor]:
    """The regions and their batch indices. `image` and `bins` name the tensors on either side."""
    count = last_sizes(fields, "ROITensor", 2)[0]
    fields.require_sizes(bins, (count, fields.sizes(image)[1], *fields.sizes(bins)[2:]))
    return as_shape(fields, "ROITensor", count, 4), as_shape(fields, "BatchIndicesTensor", count)


def _align(fields: Fields) -> Tensor:
    rois, images = _regions(fields, "InputTensor", "OutputTensor")
    return sample_regions(fields.InputTensor, rois, images, fields.sizes("OutputTensor"), _sampling(fields))


def _align_gradients(fields: Fields) -> tuple[Tensor | None, Tensor | None]:
    x, sampling = fields.InputTensor, _sampling(fields)
    if x is None and (sampling.takes_maximum or fields.OutputROIGradientTensor):
        raise ArgumentError("InputTensor is needed for ReductionFunction MAX and for OutputROIGradientTensor")
    image = "OutputGradientTensor" if x is None else "InputTensor"
    rois, images = _regions(fields, image, "InputGradientTensor")
    gradients = RegionGradients(x, fields.sizes(image), fields.InputGradientTensor, rois, images, sampling)
    return (
        fields.OutputGradientTensor and gradients.of_image(),
        fields.OutputROIGradientTensor
        and as_declared(fields, "OutputROIGradientTensor", gradients.of_regions(x)),
    )


def _row(function: Callable[[Fields], Any], inputs: str, outputs: str, middle: str, last: str = "") -> Row:
    return Row(
        function,
        f"{inputs} ROITensor BatchIndicesTensor",
        outputs,
        f"ReductionFunction InterpolationMode SpatialScaleX SpatialScaleY {middle} "
        f"MinimumSamplesPerOutput:count MaximumSamplesPerOutput:count {last}",
        own_types={"BatchIndicesTensor": (UINT32, UINT64)},
        ranks=(4,),
        own_ranks=("ROITensor", "BatchIndicesTensor", "OutputROIGradientTensor"),
        enums={"ReductionFunction": "AVERAGE MAX"},
    )


_OFFSETS, _CORNERS = "InputPixelOffset OutputPixelOffset", "AlignRegionsToCorners:bool"

ROWS: dict[str, Row] = {
    "ROI_POOLING": Row(
        _pool,
        "InputTensor ROITensor",
        parameters="SpatialScale PooledSize:size",
        ranks=(4,),
        own_ranks=("ROITensor",),
    ),
    "ROI_ALIGN": _row(_align, "InputTensor", "OutputTensor", "OutOfBoundsInputValue"),
    "ROI_ALIGN1": _row(_align, "InputTensor", "OutputTensor", f"{_OFFSETS} OutOfBoundsInputValue", _CORNERS),
    "ROI_ALIGN_GRAD": _row(
        _align_gradients,
        "InputTensor? InputGradientTensor",
        "OutputGradientTensor? OutputROIGradientTensor?",
        _OFFSETS,
        _CORNERS,
    ),
}
