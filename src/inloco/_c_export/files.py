"""The header and the sample program, and writing an export's files without losing the user's."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from string import Template
from typing import Any

from inloco._base.destinations import check_destination, replacing
from inloco._base.errors import ArgumentError
from inloco._base.target import Target, optional_features
from inloco._c_export.building import Built, Declared
from inloco._c_export.layout import MESSAGE_BYTES, OBJECT_MARK
from inloco._c_export.messages import spell_ranges
from inloco._c_export.weights import SIGNATURE, Weights
from inloco._graph.build import RANK_LIMIT

_NAME_LIMIT = 64
# With these, a function of ours would take the place of one in the C library.
_TAKEN = re.compile(r"inloco|(pthread|posix)(_.*)?|cnd|epoll|memfd|mtx|res|sem|svc|thrd|timer|tss")
# What each of our files holds, and a user's own header or object does not.
_MARKS = {".h": b"// Written by `inloco export`", ".o": OBJECT_MARK.encode(), ".weights": SIGNATURE}


def checked_name(name: object) -> str:
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
        or len(name) > _NAME_LIMIT
    ):
        raise ArgumentError(
            f"the name must be a letter and then up to {_NAME_LIMIT - 1} letters, digits or _, not {name!r}"
        )
    if _TAKEN.fullmatch(name):
        raise ArgumentError(f"the name {name!r} would clash with functions of the C library or of inloco")
    return name


def name_from(title: str) -> str:
    stem = re.sub(r"\.(onnx|tflite)$", "", title, flags=re.IGNORECASE)
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    is_fit = name[:1].isalpha() and not _TAKEN.fullmatch(name)
    return (name if is_fit else f"model_{name}".rstrip("_"))[:_NAME_LIMIT]


def _filled(file: str, name: str, **fields: object) -> str:
    template = Template(Path(__file__).with_name(file).read_text("utf-8"))
    return template.substitute(name=name, NAME=name.upper(), **fields)


def header(built: Built, name: str, target: Target) -> str:
    is_arm = target.name == "neon"
    features = ", ".join([target.name, *optional_features(target)])
    lines = [_line(*each) for tensors in (built.inputs, built.outputs) for each in enumerate(tensors)]
    return _filled(
        "model.h",
        name,
        target=f"{'AArch64' if is_arm else 'x86-64'} Linux ({features})",
        tensors="\n".join(lines),
        inputs=len(built.inputs),
        outputs=len(built.outputs),
        most_axes=RANK_LIMIT,
        message_bytes=MESSAGE_BYTES,
        default_threads=f"{built.threads} here" if built.threads else "one for each processor",
    )


def _line(number: int, declared: Declared) -> str:
    """It never ends in the name, whose last characters could join the next line to the comment."""
    description, is_input = declared.description, declared.role == "input"
    shape = spell_ranges(declared.ranges) if is_input else f"({', '.join(map(str, description.shape))})"
    quantization = description.quantization
    remarks = {
        f"strides {description.strides}": description.strides is not None,
        "written": is_input and declared.is_written,
        "steering": declared.is_steering,
    }
    if quantization and quantization.axis is None:
        remarks[f"scale {quantization.scale}, zero point {quantization.zero_point}"] = True
    facts = [f"{declared.dtype.name} {shape}", *(each for each, holds in remarks.items() if holds)]
    return f"// {declared.label.replace(' ', f' {number} ', 1)}: {', '.join(facts)}"


def check_folder(folder: Path, name: str) -> None:
    """Refuses, before any work is done, to replace what no export has written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in _MARKS:
            check_destination(path := folder / f"{name}{suffix}", suffix, ())
            if path.exists() and path.stat().st_size and not _is_ours(path):
                raise ArgumentError(f"{path} is from no export; give another folder or name")
    except OSError as error:
        raise ArgumentError(f"cannot write to {folder}: {error.strerror}") from None


def _is_ours(path: Path) -> bool:
    mark = _MARKS[path.suffix]
    with path.open("rb") as file:
        return mark in file.read(-1 if path.suffix == ".o" else len(mark))


def write(folder: Path, name: str, text: str, code: bytes, weights: Weights) -> list[Path]:
    """A program that is running keeps the old weights, since each file is replaced and not written into."""
    contents: dict[str, Iterable[Any]] = {
        f"{name}.h": [text.encode()],
        f"{name}.o": [code],
        f"{name}.weights": weights.chunks(),
    }
    if _may_replace(folder / "main.c"):
        contents["main.c"] = [_filled("main.c", name).encode()]
    with ExitStack() as stack:
        for file_name, chunks in contents.items():
            with stack.enter_context(replacing(folder / file_name)).open("wb") as file:
                file.writelines(chunks)
    return [folder / each for each in contents]


def _may_replace(main: Path) -> bool:
    """Only one that is as an export wrote it."""
    try:
        text = main.read_text("utf-8") if main.is_file() else ""
    except (OSError, UnicodeError):
        return False
    included = re.search(r'#include "(\w+)\.h"', text)
    return text == _filled("main.c", included[1]) if included else not main.exists()
