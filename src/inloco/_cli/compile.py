"""`inloco compile` and `inloco export`, which build for ranges of shapes."""

import re
from collections.abc import Sequence
from pathlib import Path

from inloco._artifact import cache
from inloco._base.errors import ArgumentError, InlocoError
from inloco._base.target import Target, current_target, portable_target
from inloco._cli.feeds import by_input, inputs_of
from inloco._cli.terminal import counted, print_table, printable, showing_progress
from inloco._dispatch.entries import Entry, header_of
from inloco._dispatch.model_files import is_open_to_all
from inloco._dispatch.program import Program
from inloco._load import cached_program, read_model
from inloco._tracing.options import OptionKeywords, Options

_EXAMPLE = "1:8x3x32:960x32:960"
_SIZES = r"[0-9]{1,12}(:[0-9]{1,12}(:0*[1-9][0-9]{0,11})?)?"


def compile_model(
    model: Path, signature: str | None, shapes: Sequence[str], name: str | None, options: OptionKeywords
) -> None:
    host, settings = current_target(), Options.of(options)
    target = host if name is None else portable_target(name)
    with showing_progress():
        count, entry = _fill(model, signature, shapes, settings, target)
        is_public = entry.share()
        if target != host and target.name == host.name:
            # An entry of this processor's own, if there is one, would hide the other from its loads.
            _fill(model, signature, shapes, settings, host)[1].share()
    place = "this processor" if name is None else f"the target {name}"
    print(printable(f"{cache.folder()} has {counted(count, 'variant')} of {model.name} for {place}"))
    if not is_public:
        print("Only this user can read them, since not everybody can read the model.")
    elif not is_open_to_all(cache.folder()):
        print("Only this user can read them, since not everybody can enter that folder.")


def _fill(
    model: Path, signature: str | None, shapes: Sequence[str], options: Options, target: Target
) -> tuple[int, Entry]:
    """Gives the number of variants too."""
    program, entry = cached_program(model, None, signature, options, target)
    if entry is None:
        raise ArgumentError("the cache keeps only ordinary files, and none under INLOCO_DEBUG")
    ranges = _ranges_by_input(shapes, program, model)
    if not program.optional_inputs.keys().isdisjoint(ranges):
        raise ArgumentError("the cache keeps no program for calls that give optional inputs")
    _, variants = program._prepared(ranges, target)
    # `inloco.onnxruntime` needs it, and may not be allowed to add it.
    header_of(program)
    if entry.fault:
        raise InlocoError(entry.fault)
    return len({each.compiled for each in variants}), entry


def export_model(
    model: Path,
    signature: str | None,
    shapes: Sequence[str],
    folder: Path,
    target: str | None,
    name: str | None,
    options: OptionKeywords,
) -> None:
    from inloco._c_export import export

    with showing_progress():
        program = read_model(model, None, signature, Options.of(options)).program()
        paths = export(program, folder, _ranges_by_input(shapes, program, model), target=target, name=name)
    print_table(["file", "bytes"], [(each, f"{each.stat().st_size:,}") for each in paths], range(1, 2))
    if folder / "main.c" not in paths:
        print(printable(f"{folder / 'main.c'} is not as an export wrote it, and was kept."))


def _ranges_by_input(shapes: Sequence[str], program: Program, model: Path) -> dict[str, list[range]]:
    texts = by_input(shapes, inputs_of(program, model), "--shape", _EXAMPLE)
    return {name: _ranges(name, text) for name, text in texts.items()}


def _ranges(name: str, text: str) -> list[range]:
    if not re.fullmatch(f"({_SIZES}([x,]{_SIZES})*)?", text):
        raise ArgumentError(f"the shape of input {name!r} must be written like {_EXAMPLE}, not {text!r}")
    sizes = ([*map(int, each.split(":"))] for each in re.findall("[0-9:]+", text))
    return [range(each[0], each[:2][-1] + 1, *each[2:]) for each in sizes]
