"""Runs the shell commands of the manual in this process, which spares each a second of imports."""

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from string import Template
from unittest import mock

from benchmarks.published.language_models import BUILDER
from inloco._cli import main

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
MAKEFILE = (ROOT / "Makefile").read_text(encoding="utf-8")


class Shell:
    """Runs `inloco`, `cc` and programs. Of what installs, tests or benchmarks, it checks the names."""

    def __init__(self):
        self.variables = {}

    def run(self, line):
        """The exit status, and what was printed."""
        if assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", line):
            status, output = self.run(assignment[2])
            self.variables[assignment[1]] = output.strip()
            return status, ""
        words = [Template(word).safe_substitute(self.variables) for word in shlex.split(line, comments=True)]
        assert not {"|", ">", "<", "&&", ";"} & set(words), "write one command to a line"
        settings = {}
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, _, settings[name] = words.pop(0).partition("=")
            _check_variable(name)
        if not words:
            return 0, ""
        program, *arguments = words
        program = re.sub(r"^\.venv/bin/|(?<=python)3$", "", program)
        if program == "python" and arguments[0] == "-m":
            _, program, *arguments = arguments
        with mock.patch.dict(os.environ, settings):
            if program == "inloco":
                return _captured(main, ["inloco", *arguments])
            if program == "cc" or program.startswith("./"):
                ended = subprocess.run(line, shell=True, stdout=subprocess.PIPE, text=True, check=False)
                return ended.returncode, ended.stdout
            if program == "python" and arguments[0] == "-c":
                return _captured(lambda: exec(arguments[1], {}), ["-c", *arguments[2:]])
            if program == "python" and arguments[0].startswith("examples/"):
                script = str(ROOT / arguments[0])
                return _captured(
                    lambda: runpy.run_path(script, run_name="__main__"), [script, *arguments[1:]]
                )
        _check_names(program, arguments)
        return 0, ""


def _captured(function, arguments):
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            function()
        except SystemExit as ending:
            return ending.code or 0, output.getvalue()
    return 0, output.getvalue()


def _check_variable(name):
    sources = (path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    assert any(f'"{name}"' in path.read_text(encoding="utf-8") for path in sources), f"nothing reads {name}"


def _check_names(program, arguments):
    if program in _CHECKERS:
        _CHECKERS[program](arguments)
    else:
        script = arguments[0] if program == "python" else program
        assert (ROOT / script).is_file(), f"{script} is no script, nor a command that {__name__} knows"


def _check_pip(arguments):
    assert arguments[0] == "install"
    extras = PROJECT["optional-dependencies"]
    known = {re.match(r"[\w-]+", each)[0] for group in extras.values() for each in group}
    # Those that only the export of language models needs.
    known |= {re.match(r"[\w-]+", each)[0] for each in BUILDER}
    for requirement in (each for each in arguments[1:] if not each.startswith("-")):
        name, wanted = re.match(r"([\w.-]+)(?:\[(.*)\])?", requirement).groups()
        if name in (".", PROJECT["name"]):
            assert set(wanted.split(",") if wanted else []) <= set(extras)
        else:
            assert name in known, f"no extra installs {name}"


def _check_make(arguments):
    targets = [each for each in arguments if "=" not in each]
    assert set(targets) <= set(re.search(r"^\.PHONY:(.*)", MAKEFILE, re.MULTILINE)[1].split())
    for name, value in (each.split("=", 1) for each in arguments if "=" in each):
        assert f"$({name})" in MAKEFILE
        if name == "ARGS":
            (target,) = targets
            _CHECKERS[{"test": "pytest", "benchmark": "benchmarks"}[target]](shlex.split(value))


def _check_pytest(arguments):
    paths = [ROOT / each.split("::")[0] for each in arguments if each.startswith("tests")]
    assert all(path.exists() for path in paths)
    files = [path for path in paths if path.is_file()] or sorted((ROOT / "tests").rglob("*.py"))
    for option, value in zip(arguments, [*arguments[1:], ""], strict=True):
        if option == "-k":
            text = "".join(path.name + path.read_text(encoding="utf-8") for path in files)
            assert all(word in text for word in re.findall(r"\w+", value))
        elif option.startswith("--"):
            plugin = (ROOT / "tests/helpers/devices.py").read_text(encoding="utf-8")
            assert f'"{option.split("=")[0]}"' in plugin


def _check_benchmarks(arguments):
    from benchmarks.__main__ import parse_arguments

    assert _captured(parse_arguments, ["benchmarks", *arguments])[0] == 0


def _stand_in_for_builder(arguments):
    """Writes a tiny model in the place of the real one, which the benchmark builds."""
    from tests.helpers.language_models import grouped, write_folder

    write_folder(Path(arguments[arguments.index("-o") + 1]), grouped())


_CHECKERS = {
    "onnxruntime_genai.models.builder": _stand_in_for_builder,
    "pip": _check_pip,
    "make": _check_make,
    "pytest": _check_pytest,
    "benchmarks": _check_benchmarks,
}
