"""A module for each contestant, imported in that contestant's process.

Each has `forms(task)`, which gives every promising way for the library to do the task, ready to call.
Kernel libraries keep their ways of writing each work in `SPELLINGS`, and skip a work that is not there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from mmap import PAGESIZE
from typing import Any

# A bare `import numpy` would share its name with this package's module.
from numpy import asarray, empty, ndarray, testing, zeros_like

Forms = dict[str, Callable[[], Any]]
Spellings = dict[str, list[Callable[..., Any]]]
Feeds = dict[str, ndarray]


@dataclass(frozen=True)
class Task:
    work: str
    arguments: tuple[Any, ...]
    expected: ndarray
    absolute_tolerance: float = 0
    relative_tolerance: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    # Whether inloco is also timed allocating its result.
    also_allocating: bool = False

    def check(self, result: Any) -> None:
        testing.assert_allclose(
            asarray(result), self.expected, self.relative_tolerance, self.absolute_tolerance, strict=True
        )


@dataclass(frozen=True)
class ModelTask:
    work: str
    path: str
    feeds: Feeds
    expected: Feeds
    check: Callable[[Feeds], None]
    options: Mapping[str, Any] = field(default_factory=dict)

    def buffers(self) -> Feeds:
        return {name: placed(zeros_like(array)) for name, array in self.expected.items()}


def placed(values: ndarray) -> ndarray:
    """A copy that starts a page.

    A loop slows by a third if its output lies just ahead of its input within their pages, and where
    NumPy puts an array depends on all that the process has allocated before.
    """
    block = empty(values.nbytes + PAGESIZE, "uint8")
    copy = ndarray(values.shape, values.dtype, block, -block.ctypes.data % PAGESIZE)
    copy[...] = values
    return copy
