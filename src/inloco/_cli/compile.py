"""`inloco compile`."""

import re
from collections.abc import Sequence
from pathlib import Path

from inloco._artifact import cache
from inloco._base.errors import ArgumentError, InlocoError
from inloco._base.target import current_target, portable_target
from inloco._cli.feeds import by_input, inputs_of
from inloco._cli.terminal import counted, printable, showing_progress
from inloco._load import cached_program
from inloco._tracing.options import OptionKeywords, Options

_EXAMPLE = "1:8x3x32:960x32:960"
_SIZES = r"[0-9]{1,12}(:[0-9]{1,12}(:0*[1-9][0-9]{0,11})?)?"


def compile_model(
    model: Path, signature: str | None, shapes: Sequence[str], name: str | None, options: OptionKeywords
) -> None:
    target = current_target() if name is None else portable_target(name)
    with showing_progress():
        program, entry = cached_program(model, None, signature, Options.of(options), target)
        if entry is None:
            raise ArgumentError("the cache keeps only ordinary files, and none under INLOCO_DEBUG")
        texts = by_input(shapes, inputs_of(program, model), "--shape", _EXAMPLE)
        if not program.optional_inputs.keys().isdisjoint(texts):
            raise ArgumentError("the cache keeps no program for calls that give optional inputs")
        _, variants = program._prepared({each: _ranges(each, text) for each, text in texts.items()}, target)
    if entry.fault:
        raise InlocoError(f"the cache cannot keep {model.name}: {entry.fault}")
    count = counted(len({each.compiled for each in variants}), "variant")
    place = "this processor" if name is None else f"any processor with {name}"
    print(printable(f"{cache.folder()} has {count} of {model.name} for {place}"))
    if not entry.is_public:
        print("Only this user can read them, since not everybody can read the model.")


def _ranges(name: str, text: str) -> list[range]:
    if not re.fullmatch(f"({_SIZES}([x,]{_SIZES})*)?", text):
        raise ArgumentError(f"the shape of input {name!r} must be written like {_EXAMPLE}, not {text!r}")
    sizes = ([*map(int, each.split(":"))] for each in re.findall("[0-9:]+", text))
    return [range(each[0], each[:2][-1] + 1, *each[2:]) for each in sizes]
