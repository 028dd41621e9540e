"""A program that has been unpickled, and is built when it is first used.

So a process that only passes it on, as Dask's scheduler does, loads nothing, and the objects that a function
has captured are complete before it is traced.
"""

import threading
from collections.abc import Mapping
from contextvars import Context
from typing import Any

from inloco._base.dtypes import Array
from inloco._base.recent import Recent
from inloco._dispatch.program import Program
from inloco._pickles import FORMAT, restore

_programs: Recent[Program] = Recent(4)


class Unbuilt(Program):
    def __init__(self, recipe: tuple[Any, ...], digest: str | None, state: Mapping[str, Array]) -> None:
        self._contents, self._digest, self._building = (recipe, state), digest, threading.RLock()

    def _pickled(self) -> tuple[Any, ...]:
        contents = vars(self).get("_contents")
        return Program._pickled(self) if contents is None else (contents[0], self._digest, contents[1])

    def _likeness(self) -> tuple[Any, ...]:
        recipe, digest, state = self._pickled()
        return digest or recipe, state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(f"a Program has no attribute {name!r}")
        with self._building:
            if "_contents" in vars(self):
                # Its first use may be inside a trace, which must not see its variables being made.
                Context().run(self._build)
        return object.__getattribute__(self, name)

    def _build(self) -> None:
        recipe, state = self._contents

        def make() -> Program:
            program: Program = restore(FORMAT, *recipe)
            return program

        # Copies that nothing can change are one program, which is loaded and compiled once.
        built = make() if state or self._digest is None else _programs.get(self._digest, make)
        if built.variables and not state:
            # It has state that its pickle did not record, as for seeds in the first release.
            built = make()
        for name, values in state.items():
            built.variables[name].assign(values)
        vars(self).update(vars(built), _built=built, _digest=self._digest)
        del self._contents
