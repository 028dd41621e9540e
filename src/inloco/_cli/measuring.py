"""What `bench` and `profile` share."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from inloco._base.dtypes import Array
from inloco._cli.terminal import print_table, spell_shape

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 10_000


def repeats(runs: int | None) -> Iterator[int]:
    """`runs` numbers; by default, as many as the caller gets through in a short while."""
    deadline = time.monotonic() + _SECONDS
    for number in range(runs or _MOST_RUNS):
        if runs is None and number >= _FEWEST_RUNS and time.monotonic() > deadline:
            return
        yield number


def describe_inputs(feeds: Mapping[str, Array], made_up: Mapping[str, str]) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": str(array.dtype), "shape": array.shape, "made_up": made_up.get(name)}
        for name, array in feeds.items()
    ]


def print_inputs(inputs: list[dict[str, Any]]) -> None:
    if inputs:
        rows = (
            [each["name"], each["type"], spell_shape(each["shape"]), _spell_values(each["made_up"])]
            for each in inputs
        )
        print_table(["input", "type", "shape", "values"], rows)
        print()


def _spell_values(made_up: str | None) -> str:
    return "from a file" if made_up is None else f"made up: {made_up}"
