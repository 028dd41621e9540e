"""`inloco run`."""

from pathlib import Path

import numpy as np

from inloco._base import dtypes
from inloco._base.destinations import check_destination
from inloco._base.dtypes import Array
from inloco._base.target import current_target
from inloco._cli.arrays import write_arrays
from inloco._cli.feeds import Wishes, inputs_of, print_images, read_feeds, refuse_missing, sources_of
from inloco._cli.terminal import print_table, showing_progress, spell_shape
from inloco._load import cached_program
from inloco._tracing.options import OptionKeywords, Options


def run_model(
    model: Path, signature: str | None, wishes: Wishes, output: Path | None, options: OptionKeywords
) -> None:
    with showing_progress():
        # `load` would compile it before a fault in the inputs is found.
        program, _ = cached_program(model, None, signature, Options.of(options), current_target())
        inputs = inputs_of(program, model)
        sources = sources_of(wishes.inputs, inputs)
        if output is not None:
            check_destination(output, ".npz", [model, *(path for _, path in sources)])
        feeds = read_feeds(wishes, inputs)
        refuse_missing(feeds, inputs)
        results = program.run(feeds.arrays)
    if output is not None:
        write_arrays(output, results)
    print_images(feeds.images)
    print_table(
        ["output", "type", "shape", "range"],
        ([name, array.dtype, spell_shape(array.shape), _range(array)] for name, array in results.items()),
    )


def _range(array: Array) -> str:
    if not array.size:
        return "empty"
    values = array.astype(dtypes.widened(array.dtype), copy=False)
    if not dtypes.is_float(array.dtype):
        return f"{values.min()} to {values.max()}"
    count = np.count_nonzero(np.isnan(values))
    if count == values.size:
        return "all NaN"
    return f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}" + (f", and {count} NaN" if count else "")
