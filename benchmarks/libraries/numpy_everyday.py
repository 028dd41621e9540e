"""The everyday functions as they stand."""

from functools import partial

from benchmarks.everyday import functions
from benchmarks.libraries import Forms, Task


def forms(task: Task) -> Forms:
    return {"plain": partial(getattr(functions, task.work), *task.arguments)}
