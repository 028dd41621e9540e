"""`inloco run`."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array
from inloco._base.errors import ArgumentError
from inloco._cli.arrays import check_destination, read_arrays, write_arrays
from inloco._cli.terminal import print_table, spell_shape
from inloco._load import load
from inloco._tracing.options import OptionKeywords


def run_model(model: Path, inputs: Sequence[str], output: Path | None, options: OptionKeywords) -> None:
    program = load(model, **options)
    sources = [_name_and_file(each, program.inputs) for each in inputs]
    if output is not None:
        check_destination(output, [model, *(path for _, path in sources)])
    feeds: dict[str, Array] = {}
    for wanted, path in sources:
        for name, array in _feeds(wanted, path, program.inputs).items():
            if name in feeds:
                raise ArgumentError(f"input {name!r} is given twice")
            feeds[name] = array
    results = program.run(feeds)
    if output is not None:
        write_arrays(output, results)
    print_table(
        ["output", "type", "shape", "range"],
        ([name, array.dtype, spell_shape(array.shape), _range(array)] for name, array in results.items()),
    )


def _name_and_file(argument: str, names: Collection[str]) -> tuple[str | None, Path]:
    """Both a name and a path may contain "=", so the model's own names decide."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(argument):
        raise ArgumentError(
            f"there is no input {argument.partition('=')[0]!r} (the inputs are {', '.join(map(repr, names))})"
        )
    return name, Path(argument if name is None else argument[len(name) + 1 :])


def _feeds(name: str | None, path: Path, names: Collection[str]) -> dict[str, Array]:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        if name is None and len(names) != 1:
            raise ArgumentError(f"say which input {path} is for, with --input NAME={path}")
        return {next(iter(names)) if name is None else name: arrays}
    if name is None:
        return arrays
    if name not in arrays and len(arrays) != 1:
        raise ArgumentError(f"{path} has no array {name!r} (it has {', '.join(map(repr, arrays)) or 'none'})")
    return {name: arrays[name] if name in arrays else next(iter(arrays.values()))}


def _range(array: Array) -> str:
    if not array.size:
        return "empty"
    if not dtypes.is_float(array.dtype):
        return f"{array.min()} to {array.max()}"
    values = array.astype(dtypes.widened(array.dtype), copy=False)
    count = np.count_nonzero(np.isnan(values))
    if count == values.size:
        return "all NaN"
    return f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}" + (f", and {count} NaN" if count else "")
