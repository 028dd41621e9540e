"""Resizing, and reading images at grids and regions."""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._graph import nodes
from inloco._models.arguments import Converter, chosen, integers, size_numbers
from inloco._operators import regions, resizing, sampling
from inloco._operators.validation import as_count, as_flag, per_axis
from inloco._tracing.operands import as_sizes
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace


def _given(x: Tensor | None) -> Tensor | None:
    """Before opset 13 an empty tensor stood for an input that is left out."""
    if x is not None and x.ndim != 1 and 0 not in x.sizes:
        raise ShapeError(f"roi, scales and sizes must have one axis, not shape {guards.spell(x.sizes)}")
    return None if x is None or 0 in x.sizes else x


def _scales(x: Tensor | None) -> list[float] | None:
    if (x := _given(x)) is None:
        return None
    values = x.node.values if isinstance(x.node, nodes.Constant) else current_trace().values(x.node)
    return [float(each) for each in values]


def _upsample(x: Tensor, scales: Tensor | list[float], *, mode: str) -> Tensor:
    """Also Resize of opset 10, which rounds upward along the axes that shrink."""
    factors = scales if isinstance(scales, list) else _scales(scales) or []
    if len(factors) != x.ndim:
        raise ShapeError(f"scales must have {x.ndim} entries, one for each axis, not {len(factors)}")
    if mode != "nearest":
        return resizing.resize(x, factors, mode=mode, coordinate_transformation_mode="asymmetric")
    for rounding, limit in (("ceil", min), ("floor", max)):
        part = [limit(factor, 1.0) for factor in factors]
        x = resizing.resize(x, part, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    opset: int,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if opset < 11:
        assert roi is not None
        return _upsample(x, roi, mode=mode)
    sizes = _given(sizes)
    return resizing.resize(
        x,
        _scales(scales),
        None if sizes is None else size_numbers(integers(sizes)),
        axes or None,
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        antialias,
        cubic_coeff_a,
        exclude_outside,
        keep_aspect_ratio_policy,
        roi,
        extrapolation_value,
    )


def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str, opset: int
) -> Tensor:
    prefix = "bi" if opset < 20 else ""
    modes = {"nearest": "nearest", f"{prefix}linear": "linear", f"{prefix}cubic": "cubic"}
    return sampling.grid_sample(x, grid, chosen("mode", mode, modes), padding_mode, align_corners)


def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    shape = as_sizes(size_numbers(integers(size)))
    return sampling.affine_grid(theta, shape, as_flag("align_corners", align_corners))


def _roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    return regions.roi_align(
        x,
        rois,
        batch_indices,
        (as_count("output_height", output_height), as_count("output_width", output_width)),
        as_count("sampling_ratio", sampling_ratio, 0, 256),
        spatial_scale,
        chosen("mode", mode, {"avg": False, "max": True}),
        chosen("coordinate_transformation_mode", coordinate_transformation_mode, shifts),
    )


def _max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float) -> Tensor:
    return regions.max_roi_pool(x, rois, per_axis("pooled_shape", pooled_shape, 2), spatial_scale)


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "MaxRoiPool": _max_roi_pool,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _upsample,
}
