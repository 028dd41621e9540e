"""DirectML's operators on regions, against their pseudo-code, ONNX Runtime and finite differences."""

import math

import numpy as np
import pytest

import inloco as il
from tests.helpers.directml_calls import assert_near, by_onnx_runtime, call, differences, floats, like, normal

TESTED = ["ROI_POOLING", "ROI_ALIGN", "ROI_ALIGN1", "ROI_ALIGN_GRAD"]

FIRST = {
    "ReductionFunction": "AVERAGE",
    "InterpolationMode": "LINEAR",
    "SpatialScaleX": 1,
    "SpatialScaleY": 1,
}
FIRST |= {"MinimumSamplesPerOutput": 1, "MaximumSamplesPerOutput": 2**32 - 1}
USUAL = FIRST | {"InputPixelOffset": 0.5, "OutputPixelOffset": -0.5, "AlignRegionsToCorners": False}
CORNERS = {"InputPixelOffset": 0, "OutputPixelOffset": 0, "AlignRegionsToCorners": True}
VARIANTS = [
    {},
    {"ReductionFunction": "MAX", "SpatialScaleX": 0.75, "SpatialScaleY": 1.25},
    {"InterpolationMode": "NEAREST_NEIGHBOR", "MinimumSamplesPerOutput": 2, "MaximumSamplesPerOutput": 3},
    CORNERS | {"MaximumSamplesPerOutput": 1, "SpatialScaleX": 0.75},
    CORNERS | {"MaximumSamplesPerOutput": 2, "ReductionFunction": "MAX"},
]
# Inside, mirrored, partly outside, and wholly outside.
REGIONS = np.array(
    [[0.6, 0.7, 4.3, 3.4], [4.7, 3.3, 0.9, 1.1], [-2.3, 1.2, 7.4, 6.3], [9, 9, 11, 11]], "float32"
)
IMAGES = np.array([1, 0, 1, 0], "uint32")


def samples(start, end, size, bins, fields):
    """For each bin, a row of pixel weights for each sample. Outside the image, the row is 0."""
    count = math.ceil(abs(end - start) / bins)
    count = min(max(count, fields["MinimumSamplesPerOutput"]), fields["MaximumSamplesPerOutput"])
    total, rows = bins * count, np.zeros((bins * count, size))
    for sample in range(total):
        intervals = total - fields["AlignRegionsToCorners"]
        part = (sample - fields["OutputPixelOffset"]) / intervals if intervals else 0.5
        place = start + part * (end - start) - fields["InputPixelOffset"]
        if -1 <= place <= size:
            distances = abs(np.arange(size) - min(max(place, 0), size - 1))
            nearest = np.arange(size) == distances.argmin()
            rows[sample] = (
                np.maximum(1 - distances, 0) if fields["InterpolationMode"] == "LINEAR" else nearest
            )
    return rows.reshape(bins, count, size)


def aligned(x, regions, images, bins, fields, outside=0):
    results = []
    for region, image in zip(regions.astype("float64"), images, strict=True):
        rows = samples(*region[1::2] * fields["SpatialScaleY"], x.shape[2], bins[0], fields)
        columns = samples(*region[::2] * fields["SpatialScaleX"], x.shape[3], bins[1], fields)
        values = np.einsum("chw,ish,jtw->cijst", x[image], rows, columns)
        values = np.where(np.einsum("ish,jtw->ijst", rows, columns) > 0, values, outside)
        results.append((np.max if fields["ReductionFunction"] == "MAX" else np.mean)(values, (3, 4)))
    return np.array(results)


def align(name, x, regions, images, bins, fields, outside=0):
    output = floats(images.size, x.shape[1], *bins)
    tensors = {"InputTensor": x, "ROITensor": regions, "BatchIndicesTensor": images, "OutputTensor": output}
    return call(name, OutOfBoundsInputValue=outside, **tensors, **fields)


def test_pooling():
    x, regions = (
        normal(0)(2, 3, 8, 9),
        np.array([[1, 0, 2, 13, 11], [0, 4, 4, 4, 4], [0, 9, 3, 30, 9]], "float32"),
    )
    (expected,) = by_onnx_runtime("MaxRoiPool", [x, regions], pooled_shape=[2, 3], spatial_scale=0.5)
    tensors = {"InputTensor": x, "ROITensor": regions[None, None], "OutputTensor": like(expected)}
    assert_near(call("ROI_POOLING", SpatialScale=0.5, PooledSize=(3, 2), **tensors), expected, 0)


def test_first_version_is_onnx_with_half_pixels():
    x, regions, images = normal(1)(2, 3, 4, 5), REGIONS[[0, 2, 3]], IMAGES[:3]
    (expected,) = by_onnx_runtime(
        "RoiAlign", [x, regions, images.astype("int64")], output_height=2, output_width=3
    )
    assert_near(align("ROI_ALIGN", x, regions[None, None], images[None], (2, 3), FIRST), expected)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sweep
def test_align(variant):
    # An empty region, and two that are far larger than the image.
    others = np.array([[2.2, 1.3, 2.2, 1.3], [-120.2, 0.2, 70.5, 3], [2, 99.1, 3.3, -60.2]], "float32")
    x, regions, images = normal(2)(2, 3, 4, 5), np.vstack([REGIONS, others]), np.resize(IMAGES, 7)
    arguments = (x, regions, images, (1, 3), USUAL | variant, -0.25)
    assert_near(align("ROI_ALIGN1", *arguments), aligned(*arguments), 2e-5)


def test_wild_regions_end_and_wild_images_are_refused():
    x, regions = (
        np.ones((1, 1, 4, 4), "float32"),
        np.array([[0, 0, 1e30, 1e9], [0, np.nan, np.inf, 1]], "float32"),
    )
    assert_near(
        align("ROI_ALIGN", x, regions, np.zeros(2, "uint32"), (1, 1), FIRST, 1), x[0, 0, :2, :1, None, None]
    )
    with pytest.raises(il.BoundsError):
        align("ROI_ALIGN", x, REGIONS, IMAGES, (1, 1), FIRST)


def test_documented_example():
    x = np.arange(1, 17, dtype="float32").reshape(1, 1, 4, 4)
    regions = np.array([[0, 0, 2, 2], [2, 0, 4, 2], [0, 2, 2, 4], [2, 2, 4, 4]], "float32")
    fields, images = (
        USUAL | {"InterpolationMode": "NEAREST_NEIGHBOR", "MaximumSamplesPerOutput": 1},
        IMAGES * 0,
    )
    forward = align("ROI_ALIGN1", x, regions, images, (1, 3), fields)
    assert forward.ravel().tolist() == [1, 1, 2, 3, 3, 4, 9, 9, 10, 11, 11, 12]
    tensors = {"InputGradientTensor": x.ravel()[:12].reshape(4, 1, 1, 3), "OutputGradientTensor": like(x)}
    result = call("ROI_ALIGN_GRAD", ROITensor=regions, BatchIndicesTensor=images, **tensors, **fields)
    assert result[0, 0].tolist() == [[3, 3, 9, 6], [0] * 4, [15, 9, 21, 12], [0] * 4]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sweep
def test_gradients(variant):
    random, fields = normal(3), USUAL | variant
    x, incoming, regions = random(2, 2, 4, 5), random(4, 2, 2, 3), REGIONS + random(4, 4) / 16
    of_image, of_regions = call(
        "ROI_ALIGN_GRAD",
        InputTensor=x,
        InputGradientTensor=incoming,
        ROITensor=regions[None],
        BatchIndicesTensor=IMAGES,
        OutputGradientTensor=like(x),
        OutputROIGradientTensor=floats(1, 4, 4),
        **fields,
    )
    assert_near(of_image, differences(lambda x: aligned(x, regions, IMAGES, (2, 3), fields), x, incoming))
    expected = differences(lambda regions: aligned(x, regions, IMAGES, (2, 3), fields), regions, incoming)
    assert_near(of_regions[0], expected)


def test_a_sample_that_loses_the_maximum_adds_nothing_to_the_gradient():
    x = np.arange(36, dtype="float32").reshape(1, 1, 6, 6)
    fields = USUAL | {"ReductionFunction": "MAX", "MaximumSamplesPerOutput": 2}
    fields |= {"ROITensor": np.float32([[0.3, 0.3, 5.5, 5.5]]), "BatchIndicesTensor": IMAGES[1:2]}
    fields |= {
        "InputGradientTensor": np.ones((1, 1, 1, 1), "float32"),
        "OutputROIGradientTensor": floats(1, 4),
    }
    x[0, 0, 1, 1] = -np.inf
    # The last sample wins. It lies 3/4 of the way across the region, where the slopes are 1 and 6.
    assert_near(call("ROI_ALIGN_GRAD", InputTensor=x, **fields), np.float32([[0.25, 1.5, 0.75, 4.5]]))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("ROITensor", floats(4, 5)),
        ("ROITensor", floats(2, 2, 4)),
        ("BatchIndicesTensor", IMAGES[:3]),
        ("InputGradientTensor", floats(4, 3, 2, 2)),
        ("OutputGradientTensor", None),
        ("OutputROIGradientTensor", floats(4, 4)),
        ("ReductionFunction", "MAX"),
        ("ReductionFunction", "SUM"),
        ("MinimumSamplesPerOutput", 2**20),
        ("MaximumSamplesPerOutput", 1),
    ],
)
def test_errors_name_the_field(field, value):
    fields = {"InputGradientTensor": floats(4, 2, 2, 2), "OutputGradientTensor": floats(2, 2, 4, 4)}
    fields |= {"ROITensor": REGIONS, "BatchIndicesTensor": IMAGES, "MinimumSamplesPerOutput": 2}
    with pytest.raises(il.InlocoError, match=field):
        call("ROI_ALIGN_GRAD", **USUAL | fields | {field: value})
