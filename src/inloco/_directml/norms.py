"""DirectML's normalisations."""

from inloco._base.errors import ArgumentError, ShapeError
from inloco._directml.rows import Fields, Row
from inloco._operators import arithmetic, channel_norms, logic, normalisations, pooling, reductions
from inloco._operators.validation import as_count
from inloco._tracing.tensor import Tensor


def _scaled(fields: Fields, x: Tensor) -> Tensor:
    x = x if fields.ScaleTensor is None else x * fields.ScaleTensor
    return x if fields.BiasTensor is None else x + fields.BiasTensor


def _check_broadcasts(fields: Fields) -> None:
    sizes = fields.sizes("InputTensor")
    for name in fields.declared:
        if any(size not in (1, full) for size, full in zip(fields.sizes(name), sizes, strict=True)):
            raise ShapeError(
                f"each size of {name} must be 1 or that of InputTensor, {sizes}, not {fields.sizes(name)}"
            )


def _batch_norm(fields: Fields) -> Tensor:
    _check_broadcasts(fields)
    mean, variance, scale, bias = (
        fields.distinct(f"{name}Tensor") for name in ("Mean", "Variance", "Scale", "Bias")
    )
    # Sums and a product with constants fold into a convolution before them.
    factor = scale / arithmetic.sqrt(variance + fields.Epsilon)
    result: Tensor = (fields.InputTensor + -mean) * factor + bias
    return result


def _mean_variance_norm(fields: Fields) -> Tensor:
    _check_broadcasts(fields)
    x, given = fields.InputTensor, fields.values
    axes = given.get("Axes") or list(range(1 if fields.CrossChannel else 2, x.ndim))
    if given.get("UseMean", True):
        x = normalisations.centred(x, axes)
    if given.get("UseVariance", given.get("NormalizeVariance")):
        x = x * normalisations.inverse_root_mean_square(x, axes, fields.Epsilon)
    return _scaled(fields, x)


def _local_response_norm(fields: Fields) -> Tensor:
    size = as_count("LocalSize", fields.LocalSize)
    return channel_norms.local_response_norm(
        fields.InputTensor, size, fields.Alpha, fields.Beta, fields.Bias, fields.CrossChannel
    )


def _lp_norm(fields: Fields) -> Tensor:
    if fields.P > 2:
        raise ArgumentError(f"P must be 1 or 2, not {fields.P}")
    x, axes = fields.InputTensor, [fields.Axis]
    # Brought near 1 first, the powers neither overflow nor vanish.
    peak = reductions.reduce("maximum", abs(x), axes)
    unit = logic.where((peak > 0) & logic.isfinite(peak), peak, 1)
    scaled: Tensor = x / unit
    return scaled / arithmetic.maximum(pooling.p_norm(scaled, fields.P, axes), fields.Epsilon / unit)


ROWS: dict[str, Row] = {
    "BATCH_NORMALIZATION": Row(
        _batch_norm,
        "InputTensor MeanTensor VarianceTensor ScaleTensor BiasTensor",
        parameters="Spatial:bool Epsilon",
        optional=("FusedActivation",),
        operators=("batch_norm",),
    ),
    **{
        f"MEAN_VARIANCE_NORMALIZATION{suffix}": Row(
            _mean_variance_norm,
            "InputTensor ScaleTensor? BiasTensor?",
            parameters=f"{parameters} Epsilon",
            ranks=range(1, 9) if suffix else (4,),
            optional=("FusedActivation",),
            operators=operators,
        )
        for suffix, parameters, operators in (
            ("", "CrossChannel:bool NormalizeVariance:bool", ("instance_norm",)),
            ("1", "Axes:axes NormalizeVariance:bool", ("layer_norm",)),
            ("2", "Axes:axes UseMean:bool UseVariance:bool", ("layer_norm", "rms_norm")),
        )
    },
    "LOCAL_RESPONSE_NORMALIZATION": Row(
        _local_response_norm,
        parameters="CrossChannel:bool LocalSize:count Alpha Beta Bias",
        ranks=(4,),
        same_sizes=True,
    ),
    "LP_NORMALIZATION": Row(_lp_norm, parameters="Axis:axis Epsilon P:count", same_sizes=True),
}
