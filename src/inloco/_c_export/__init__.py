"""`export`: a program as an object file for C, with its header and its weights."""

import os
from pathlib import Path

from inloco._base.errors import ArgumentError
from inloco._base.forks import no_fork
from inloco._base.target import portable_host_target, portable_target
from inloco._c_export import files
from inloco._c_export.building import build
from inloco._c_export.module import compiled
from inloco._dispatch.preparing import Shapes
from inloco._dispatch.program import Program
from inloco._tracing.trace import operating


def export(
    program: Program,
    folder: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    target: str | None = None,
    name: str | None = None,
) -> list[Path]:
    """Writes NAME.h, NAME.o, NAME.weights and a sample main.c into the folder, and gives their paths.

    `shapes` are as for `Program.prepare`. `target` is "avx512", "avx2", "baseline" or "neon", and by default
    the best that this processor has. `name` starts the names of the C functions.
    """
    with operating("export"):
        if not isinstance(program, Program):
            raise ArgumentError(
                f"it takes a Program, from load() or a function's compile(), not a {type(program).__name__}"
            )
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentError(f"the folder must be a path, not a {type(folder).__name__}")
        name = files.name_from(program._interface.title) if name is None else files.checked_name(name)
        chosen = portable_host_target() if target is None else portable_target(target)
        files.check_folder(Path(folder), name)
        built = build(program, shapes, chosen)
        with no_fork:
            code, weights = compiled(built, name, chosen)
        return files.write(Path(folder), name, files.header(built, name, chosen), code, weights)
