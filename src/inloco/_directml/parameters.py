"""Reading the fields that are not tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, FLOAT64, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._directml.table import ENUMS
from inloco._graph.elements import cast
from inloco._tracing.descriptions import TensorDesc

# These meet the tensor's elements, and so take their type.
_ELEMENT_FIELDS = ("Min", "Max", "PaddingValue")


def read_parameters(names: Sequence[str], fields: Mapping[str, Any], output: TensorDesc) -> list[Any]:
    """The values of the named fields. One that only states a type is checked, and gives none."""
    type_fields = [name for name in names if name.endswith("DataType")]
    values = []
    for name in names:
        value = fields[name]
        if name in type_fields:
            if not isinstance(value, str) or value != output.dtype.name.upper():
                raise DTypeError(
                    f"{name} must be {output.dtype.name.upper()!r}, the type of OutputTensor, not {value!r}"
                )
        elif name in ENUMS:
            values.append(_enum(name, value))
        elif name == "Axes":
            values.append(_axes(value, len(output.shape)))
        elif name in ("StartPadding", "EndPadding"):
            values.append(_amounts(name, value, len(output.shape)))
        elif name in _ELEMENT_FIELDS and type_fields:
            values.append(_scalar_union(name, value, output.dtype))
        else:
            values.append(
                _through(FLOAT32, name, value, output.dtype if name in _ELEMENT_FIELDS else FLOAT32)
            )
    return values


def read_scale_bias(value: Any) -> tuple[float, float]:
    if not _is_list(value) or len(value) != 2:
        raise ArgumentError(f"ScaleBias must be a pair (scale, bias), not {value!r}")
    scale, bias = (_through(FLOAT32, "ScaleBias", each, FLOAT32) for each in value)
    return scale, bias


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _through(stored: DType, name: str, value: Any, dtype: DType) -> Any:
    """A number that the struct holds as the float type `stored`, cast to `dtype`."""
    if not (_is_int(value) or isinstance(value, float | np.floating)):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    try:
        wide = np.array(float(value), FLOAT64)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for {stored}") from None
    with np.errstate(over="ignore", invalid="ignore"):
        return cast(cast(wide, stored), dtype).item()


def _scalar_union(name: str, value: Any, dtype: DType) -> Any:
    if dtypes.is_float(dtype):
        return _through(dtype, name, value, dtype)
    low, high = dtypes.integer_range(dtype)
    is_whole = _is_int(value) or (isinstance(value, float | np.floating) and float(value).is_integer())
    if not is_whole or not low <= int(value) <= high:
        raise ArgumentError(f"{name} must be a whole number that fits {dtype}, not {value!r}")
    return int(value)


def _enum(name: str, value: Any) -> Any:
    if not isinstance(value, str) or value not in ENUMS[name]:
        raise ArgumentError(f"{name} must be one of {', '.join(ENUMS[name])}, not {value!r}")
    return ENUMS[name][value]


def _counts(name: str, value: Any) -> list[int]:
    if not _is_list(value) or not all(_is_int(each) and each >= 0 for each in value):
        raise ArgumentError(f"{name} must be a list of whole numbers, each 0 or more, not {value!r}")
    return [int(each) for each in value]


def _axes(value: Any, rank: int) -> list[int]:
    axes = _counts("Axes", value)
    if not axes or max(axes) >= rank or len(set(axes)) < len(axes):
        raise ShapeError(f"Axes must name one or more different axes below {rank}, not {value!r}")
    return axes


def _amounts(name: str, value: Any, rank: int) -> list[int]:
    amounts = _counts(name, value)
    if len(amounts) != rank:
        raise ShapeError(f"{name} must have an amount for each of {rank} axes, not {value!r}")
    return amounts
