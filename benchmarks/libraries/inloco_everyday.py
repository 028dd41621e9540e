"""The everyday functions under `jit`."""

from functools import partial

import inloco as il
from benchmarks.everyday import functions
from benchmarks.libraries import Forms, Task


def forms(task: Task) -> Forms:
    return {"jitted": partial(il.jit(getattr(functions, task.work), **task.options), *task.arguments)}
