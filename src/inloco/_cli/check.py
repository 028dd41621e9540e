"""`inloco check`."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inloco._base.destinations import check_destination, replacing
from inloco._base.errors import ArgumentError, InlocoError
from inloco._check import check
from inloco._check.report import wording
from inloco._check.results import CheckResult, Finding
from inloco._cli.check_tables import print_result
from inloco._cli.feeds import Wishes, inputs_of, print_images
from inloco._cli.input_sets import InputSet, InputSets
from inloco._cli.terminal import counted, printable, showing_progress
from inloco._load import read_model
from inloco._onnx.files import open_model
from inloco._onnx.saving import files_of
from inloco._tflite.identify import is_tflite
from inloco._tracing.options import Options


@dataclass(frozen=True)
class Request:
    model: Path
    signature: str | None
    wishes: Wishes
    dtype: str | None
    tolerance: float
    threads: int | None
    fix: Path | None
    report: Path | None


def check_model(request: Request, as_json: bool, is_full: bool) -> bool:
    """Whether the user ends up with a sound model."""
    if request.fix is not None and request.dtype is None:
        raise ArgumentError("--fix needs the type to convert to: add --dtype float16 or --dtype bfloat16")
    # `load` would compile it too.
    inputs = inputs_of(read_model(request.model, None, request.signature, Options()).program(), request.model)
    sets = InputSets(request.wishes, inputs)
    for path, suffix in ((request.fix, ".onnx"), (request.report, ".html")):
        if path is not None:
            check_destination(path, suffix, [*_files_of(request.model), *sets.files])
    if others := sets.passed_over:
        names = ", ".join(map(str, others[:3])) + ", ..." * (len(others) > 3)
        note = f"inloco: passed over {counted(len(others), 'file')}, not .npy, .npz or an image: {names}"
        print(printable(note), file=sys.stderr)
    with showing_progress() as say:
        images = _read_through(sets, say)
        result = _checked(request, sets, say)
    result = replace(result, faults=_placed(result.faults, sets), remarks=_placed(result.remarks, sets))
    # Neither a full disk nor a closed pipe may lose the other form of a long run's result.
    try:
        if request.report is not None:
            with replacing(request.report) as temporary:
                temporary.write_text(result.to_html(), "ascii")
    finally:
        if as_json:
            print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        else:
            print_images(images)
            print_result(result, is_full, is_fixable=not is_tflite(request.model))
    if request.report is not None and not as_json:
        print(printable(f"The report is in {request.report}"))
    return wording.is_settled(result)


def _files_of(model: Path) -> list[Path]:
    return [model] if is_tflite(model) else files_of(open_model(model))


def _placed(findings: Sequence[Finding], sets: InputSets) -> tuple[Finding, ...]:
    """With the names of the folder's files that show them."""
    placed = []
    for each in findings:
        if each.input_set is not None and (title := sets.sets[each.input_set].title):
            place = f"{'Worst' if each.subject == 'output' else 'First'} on {title}."
            each = replace(each, message=f"{each.message} {place}")
        placed.append(each)
    return tuple(placed)


@contextmanager
def _naming(current: Callable[[], InputSet | None]) -> Iterator[None]:
    """Says which of a folder's sets an error is about."""
    try:
        yield
    except InlocoError as error:
        input_set = current()
        if input_set is None or input_set.title is None or str(input_set.title) in str(error):
            raise
        raise ArgumentError(f"{input_set.title}: {error}") from None


def _status(stage: str, sets: InputSets, number: int) -> str:
    title = sets.sets[number].title
    return stage if title is None else f"{stage} {number + 1} of {len(sets.sets)}: {title.name}"


def _read_through(sets: InputSets, say: Callable[[str], None]) -> dict[str, list[str]]:
    """Finds a damaged file before the long run. Gives what was done to the first image of each input."""
    images: dict[str, list[str]] = {}
    with _naming(lambda: input_set):
        for number, input_set in enumerate(sets.sets):
            say(_status("reading", sets, number))
            for name, steps in sets.read(input_set).images.items():
                images.setdefault(name, steps)
    suffix = ", the first image" * (len(sets.sets) > 1)
    return {name + suffix: steps for name, steps in images.items()}


class _Arrays(Sequence[Any]):
    """Holds no arrays, so that a folder need not fit in memory."""

    def __init__(self, sets: InputSets) -> None:
        self._sets = sets

    def __len__(self) -> int:
        return len(self._sets.sets)

    def __getitem__(self, number: Any) -> Any:
        return self._sets.read(self._sets.sets[number]).arrays


def _checked(request: Request, sets: InputSets, say: Callable[[str], None]) -> CheckResult:
    current = None

    def follow(stage: str, done: int, total: int | None) -> None:
        nonlocal current
        is_on_set = stage != "searching" and done < len(sets.sets)
        current = sets.sets[done] if is_on_set else None
        say(
            _status(stage, sets, done)
            if is_on_set
            else f"searching: trial {done + 1}"
            if total is None
            else ""
        )

    with _naming(lambda: current):
        return check(
            request.model,
            _Arrays(sets),
            dtype=request.dtype,
            tolerance=request.tolerance,
            fix=request.fix,
            signature=request.signature,
            threads=request.threads,
            progress=follow,
        )
