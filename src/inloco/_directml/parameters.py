"""Reading the fields that are not tensors.

The kinds are `float`, `int`, `uint`, `count` (1 or more), `bool`, `axis`, `axes`, `size` (a pair of
width and height), `type` (the name of the output's type), `scalar` (a scalar union of that type),
`step` (one that may be negative, too), `element` (a float32, cast to that type) and,
read in `description.py`, `activation`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, FLOAT64, DType
from inloco._base.errors import ArgumentError, DTypeError, ShapeError
from inloco._directml.rows import ENUMS, Row
from inloco._dispatch.descriptions import TensorDesc
from inloco._graph.elements import cast

_INTEGER_RANGES = {"int": (-(2**31), 2**31 - 1), "uint": (0, 2**32 - 1), "count": (1, 2**32 - 1)}


def parameter_kinds(row: Row) -> dict[str, str]:
    return {
        name: kind or "float" for name, _, kind in (each.partition(":") for each in row.parameters.split())
    }


def read_parameters(
    row: Row, fields: Mapping[str, Any], output: TensorDesc, activation: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """The values of a row's parameters. One that only states a type is checked, and gives none."""
    enums = {**ENUMS, **row.enums}

    def read(name: str, kind: str, value: Any) -> Any:
        if kind.endswith("[]"):
            if not is_list(value):
                raise ArgumentError(f"{name} must be a list, not {value!r}")
            return [read(f"{name}[{number}]", kind[:-2], each) for number, each in enumerate(value)]
        if name in enums:
            return _enum(name, value, enums[name].split())
        return activation(name, value) if kind == "activation" else _read(name, kind, value, output)

    values = {name: read(name, kind, fields[name]) for name, kind in parameter_kinds(row).items()}
    return {name: value for name, value in values.items() if value is not None}


def _read(name: str, kind: str, value: Any, output: TensorDesc) -> Any:
    rank = len(output.shape)
    if kind in _INTEGER_RANGES:
        return _integer(name, value, *_INTEGER_RANGES[kind])
    if kind == "type":
        if not isinstance(value, str) or value != output.dtype.name.upper():
            raise DTypeError(
                f"{name} must be {output.dtype.name.upper()!r}, the type of the output, not {value!r}"
            )
        return None
    if kind == "bool":
        if not (isinstance(value, bool | np.bool_) or (_is_int(value) and value in (0, 1))):
            raise ArgumentError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if kind == "axis":
        if _integer(name, value, *_INTEGER_RANGES["uint"]) >= rank:
            raise ShapeError(f"{name} must be below the rank, {rank}, not {value}")
        return int(value)
    if kind == "axes":
        return _axes(name, value, rank)
    if kind == "size":
        if not is_list(value) or len(value) != 2:
            raise ArgumentError(f"{name} must be a pair (width, height), not {value!r}")
        return tuple(_integer(name, each, *_INTEGER_RANGES["count"]) for each in value)
    if kind == "step" and output.dtype.kind == "u" and _is_int(value) and value < 0:
        return _scalar_union(name, value, dtypes.as_dtype(output.dtype.name[1:]))
    if kind in ("scalar", "step"):
        return _scalar_union(name, value, output.dtype)
    return _through(FLOAT32, name, value, {"element": output.dtype, "float": FLOAT32}[kind])


def read_scale_bias(value: Any) -> tuple[float, float]:
    if not is_list(value) or len(value) != 2:
        raise ArgumentError(f"ScaleBias must be a pair (scale, bias), not {value!r}")
    scale, bias = (_through(FLOAT32, "ScaleBias", each, FLOAT32) for each in value)
    return scale, bias


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if not _is_int(value) or not low <= int(value) <= high:
        raise ArgumentError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)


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


def _enum(name: str, value: Any, allowed: list[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def _axes(name: str, value: Any, rank: int) -> list[int]:
    if not is_list(value) or not all(_is_int(each) and each >= 0 for each in value):
        raise ArgumentError(f"{name} must be a list of whole numbers, each 0 or more, not {value!r}")
    axes = [int(each) for each in value]
    if not axes or max(axes) >= rank or len(set(axes)) < len(axes):
        raise ShapeError(f"{name} must name one or more different axes below {rank}, not {value!r}")
    return axes


def snapshot(value: Any) -> Any:
    """Fields that have been read without fault, safe from the caller's later changes."""
    if isinstance(value, Mapping):
        return {name: snapshot(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(snapshot, value))
    return value.copy() if isinstance(value, np.ndarray) else value
