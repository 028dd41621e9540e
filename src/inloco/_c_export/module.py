"""An export's object: the runner, the C functions, the kernels and their data."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inloco._artifact.checks import NO_WRAP
from inloco._artifact.image import Image, concatenated
from inloco._base import dtypes, processor
from inloco._base.log import printable
from inloco._base.target import TARGETS, Target, needed_features
from inloco._base.threads import THREAD_LIMIT
from inloco._c_export import layout, messages
from inloco._c_export.building import Built, Declared
from inloco._c_export.layout import WORD_BYTES, Declaration, Layout
from inloco._c_export.linking import Linked, Linking, Shared
from inloco._c_export.state import State
from inloco._c_export.weights import MIXER, Weights
from inloco._compiler import runner
from inloco._llvm import codegen
from inloco._runtime.failures import SPELLINGS

_FILES = ("threads.ll", "create.ll", "query.ll", "run.ll")
_STACK_BYTES = 8 << 20
# The bit of AT_HWCAP for each feature of AArch64.
_HWCAP_BITS = {"neon": 1, "dotprod": 20}


class _Data:
    """The module's constants. A *word* is a number, or the name of a constant for its address."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[bytes, str] = {}

    def raw(self, data: bytes, name: str = "", alignment: int = WORD_BYTES) -> str:
        name = name or f"@data.{len(self.lines)}"
        self.lines.append(f"{name} = private constant {_array(data)}, align {alignment}")
        return name

    def text(self, text: str, name: str = "") -> str:
        data = text.encode() + b"\0"
        if data not in self._names:
            self._names[data] = self.raw(data, name, 1)
        return self._names[data]

    def words(self, words: Iterable[int | str], name: str = "", linkage: str = "private") -> str:
        name = name or f"@data.{len(self.lines)}"
        entries = [
            f"i64 ptrtoint (ptr {each} to i64)" if isinstance(each, str) else f"i64 {each}" for each in words
        ]
        self.lines.append(
            f"{name} = {linkage} constant [{len(entries)} x i64] [{', '.join(entries)}], align 8"
        )
        return name

    def code(self, code: bytes, name: str, alignment: int = 1) -> None:
        """As the start of a function, so that it lies among the instructions."""
        self.lines.append(
            f"define internal void {name}(ptr %0) naked nounwind noinline optnone align {alignment} "
            f"prologue {_array(code)} {{ unreachable }}"
        )


def _array(data: bytes) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'[{len(data)} x i8] c"{escaped}"'


def compiled(built: Built, name: str, target: Target) -> tuple[bytes, Weights]:
    """The object, and the weights that belong to it."""
    traces = [each.traced for each in built.variants]
    images = [it for each in built.variants for it in each.compiled.artifact.kernels if isinstance(it, Image)]
    kernels, offsets = concatenated(images)
    state, weights = State(traces, len(built.inputs), built.captured), Weights()
    tensors = [*built.inputs, *built.outputs]
    places = Layout(
        len(tensors),
        max(len(each.inputs) - len(built.inputs) for each in traces),
        max(len(each.counts) for each in traces),
        state.initial.size,
    )
    data, shared = _Data(), Shared(built, places, state, offsets, weights)
    variants = [Linking(each, shared).linked for each in built.variants]
    for key, text in messages.TEXTS.items():
        data.text(text, f"@{key}")
    data.code(kernels, "@kernels", max((each.alignment for each in images), default=1))
    data.words([word for each in variants for word in _variant(each, places, data)], "@variants")
    _add_tensors(tensors, name, data)
    _add_features(target, data)
    table_words = max(len(each.table) for each in variants) // WORD_BYTES
    first_state = weights.offset_of(state.initial)
    settings: dict[str, Any] = {
        "name": name,
        "inputs": len(built.inputs),
        "tensors": len(tensors),
        "variants": len(variants),
        **{
            each: getattr(places, each) for each in ("arrays", "state", "saved_state", "state_bytes", "table")
        },
        "model_bytes": layout.in_whole_lines(places.table + table_words) * WORD_BYTES,
        "first_state": first_state,
        "random_bytes": state.random_bytes,
        "weights_bytes": weights.size,
        "weights_words": weights.size // WORD_BYTES,
        "checksum": weights.checksum(),
        "mixer": MIXER,
        "no_wrap": NO_WRAP,
        "message_bytes": layout.MESSAGE_BYTES,
        "default_threads": built.threads or 0,
        "thread_limit": THREAD_LIMIT,
        "stack_bytes": _STACK_BYTES,
    }
    groups = layout.Status, layout.Tensor, Declaration, layout.Variant, layout.Model
    # All but the kernels must run on any processor, to say that it is the wrong one.
    plain = TARGETS["neon" if target.name == "neon" else "baseline"]
    files = [Path(__file__).with_name(each) for each in _FILES]
    text = runner.source_with(files, plain, runner.numbers_of(groups) | settings | {"system": "ccc"})
    lines = [f'source_filename = "{layout.OBJECT_MARK}"', text, *data.lines]
    return codegen.object_code("\n".join(lines), plain), weights


def _variant(linked: Linked, places: Layout, data: _Data) -> list[int | str]:
    formats = map(messages.check_format, linked.artifact.checks)
    checks = [word for status, text in formats for word in (status, data.text(text))]
    return [
        data.raw(linked.instructions),
        data.raw(linked.table),
        len(linked.table) // WORD_BYTES,
        linked.model_word,
        linked.hidden,
        places.array_count(linked.hidden),
        data.words(checks) if checks else 0,
    ]


def _add_tensors(tensors: Sequence[Declared], name: str, data: _Data) -> None:
    declarations: list[int | str] = []
    for each in tensors:
        words: list[int | str] = [data.text(printable(each.name)), data.text(each.dtype.name)]
        words += each.dtype.itemsize, each.strided_bytes, int(each.is_written), int(each.is_steering)
        words += len(each.ranges), *(word for it in each.ranges for word in (it[0], it[-1], it.step))
        declarations += words + [0] * (Declaration.WORDS - len(words))
    data.words(declarations, f"@{name}_tensors", linkage="")
    data.words([data.text(each.label) for each in tensors], "@labels")
    data.words([data.text(messages.range_text(each)) for each in tensors if each.role == "input"], "@ranges")
    data.raw(bytes(dtypes.part_type(each.dtype).itemsize for each in tensors), "@alignments")
    data.words([*(number for number, each in enumerate(tensors) if each.is_written), -1], "@written")
    data.words([data.text(SPELLINGS.get(bits, "")) for bits in range(8)], "@kinds")


def _add_features(target: Target, data: _Data) -> None:
    """Each is a name, a function that fills four registers, their values before, and a register's bits."""
    if target.name == "neon":
        tests = [(each, "hwcap", 0, 0, 0, 1 << _HWCAP_BITS[each]) for each in needed_features(target)]
    else:
        tests = processor.tests(needed_features(target))
        for probe, code in processor.probes("linux").items():
            data.code(code, f"@{probe}")
    rows: list[int | str] = []
    for feature, probe, leaf, subleaf, register, mask in tests:
        halves = np.array([leaf, 0, subleaf, 0, register, mask], np.uint32)
        rows += data.text(feature), f"@{probe}", *halves.view(np.int64).tolist()
    data.words([*rows, 0], "@features")
