"""The blocks of the manual: those in Python assert what the text says, and the commands must succeed."""

import os
import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from benchmarks.published import catalogue
from tests.helpers.devices import absence
from tests.helpers.exported import HAS_CC
from tests.helpers.manual_shell import ROOT, Shell

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
DOWNLOADING = ("hf_hub_download", "examples/embed_sentences.py", "examples/find_face.py", "tokens.npz")


def save_photo(name):
    from PIL import Image
    from skimage import data

    Image.fromarray(data.astronaut()).save(name)


# What the pages take the reader to have, by the name that they give it.
PUBLISHED = {
    "minilm.onnx": catalogue.MINILM,
    "face_detection_short_range.tflite": catalogue.BLAZEFACE,
}
INPUTS = {"tokens.npz": lambda name: np.savez(name, **catalogue.MINILM.feeds(3, 12)), "photo.jpg": save_photo}


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    text: str


def blocks_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = [Block(each[1], text.count("\n", 0, each.start(2)), each[2]) for each in BLOCK.finditer(text)]
    assert len(found) * 2 == len(re.findall(r"^\s*```", text, re.MULTILINE)), "a block is indented or open"
    return found


def obstacle(text):
    """Why a block cannot run here, if it cannot."""
    if any(name in text for name in (*DOWNLOADING, *PUBLISHED)) and not os.environ.get("INLOCO_TEST_MODELS"):
        return "set INLOCO_TEST_MODELS=1 for the blocks that download a model"
    for device in re.findall(r"""(?:device=["']|--device )(cuda|opencl)""", text):
        if reason := absence(device):
            return reason
    for module in re.findall(
        r"^(?:import|from) (cupy|dask|distributed|pyopencl|torch)\b", text, re.MULTILINE
    ):
        if find_spec(module) is None:
            return f"{module} is not installed"
    if re.search(r"^(\$ )?cc ", text, re.MULTILINE) and not HAS_CC:
        return "an export needs Linux and cc"
    return "LiteRT is not installed" if "litert" in text and not find_spec("ai_edge_litert") else None


def provide_files(text):
    for name in (name for name in (*PUBLISHED, *INPUTS) if name in text and not Path(name).exists()):
        shutil.copy(PUBLISHED[name].fetch(), name) if name in PUBLISHED else INPUTS[name](name)


def words(line):
    """Figures differ between machines."""
    return NUMBER.sub("0", line).split()


def run_commands(block, shell):
    """In a console block, what follows a command must be among the lines that it prints."""
    text = block.text.replace("\\\n", " ")
    entries = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if block.language == "console" else None
    for command, *shown in (each.splitlines() or [""] for each in entries or text.splitlines()):
        status, output = shell.run(command)
        assert status in ((0, 1) if command.startswith("inloco check") else (0,)), command
        if command != "inloco devices":
            printed = [words(line) for line in output.splitlines()]
            assert not [line for line in shown if line not in ("", "...") and words(line) not in printed], (
                output
            )


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, shell = {"__name__": "__main__"}, Shell()
    reasons, python_obstacle = [], None
    for block in blocks_of(page):
        assert block.language in ("python", "c", "sh", "console", "text"), (
            f"line {block.line} starts no known block"
        )
        if block.language == "c":
            # Its first line is a comment with the file's name, for the commands that follow.
            Path(block.text.split()[1]).write_text(block.text)
        if block.language in ("c", "text"):
            continue
        reason = obstacle(block.text)
        if block.language == "python":
            # A block may use the names of those before it.
            reason = python_obstacle = python_obstacle or reason
        if reason:
            reasons.append(reason)
            continue
        provide_files(block.text)
        if block.language == "python":
            # Blank lines in front make a traceback point into the page.
            exec(compile("\n" * block.line + block.text, str(ROOT / page), "exec"), namespace)
        else:
            run_commands(block, shell)
    if reasons:
        pytest.skip(f"{len(reasons)} blocks were left out: {'; '.join(dict.fromkeys(reasons))}")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "command",
    [
        "pip install '.[nothing]'",
        "pip install nothing",
        "make nothing",
        "make benchmark ARGS=--nothing",
        "make test ARGS=tests/test_nothing.py",
        "python tools/nothing.py",
        "INLOCO_NOTHING=1 make test",
        "nothing",
    ],
)
def test_a_command_that_names_nothing_real_fails(command):
    with pytest.raises(AssertionError):
        Shell().run(command)
