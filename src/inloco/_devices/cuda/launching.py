"""Loaded kernels, and launching them one by one or as a graph."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from cuda.bindings import driver

from inloco._artifact.source import ENTRY, Source
from inloco._base.errors import ShapeError
from inloco._devices.cuda.context import QUEUE, Context, call, failure
from inloco._devices.device import Command

_MOST_GROUPS = 2**31 - 1


class Kernel:
    _release: tuple[Any, ...] | None = None

    def __init__(self, context: Context, source: Source, code: bytes) -> None:
        self._context = context
        self.group_size = source.group_size
        # Pointers too: this is the one 64-bit type that the bindings pack without calling Python.
        self.types = (ctypes.c_longlong,) * len(source.is_memory)
        with context:
            context.collect()
            module = call(driver.cuModuleLoadData, code)
            self._release = (len(code), driver.cuModuleUnload, module)
            self.function = call(driver.cuModuleGetFunction, module, ENTRY.encode())

    def __del__(self) -> None:
        if self._release:
            self._context.discarded_busy.append(self._release)


def _parameters(command: Command) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    kernel, groups, arguments = command
    if groups > _MOST_GROUPS:
        raise ShapeError(f"a kernel needs {groups} blocks of threads, and CUDA allows {_MOST_GROUPS}")
    values = [each[0].handle + each[1] if isinstance(each, tuple) else each for each in arguments]
    return tuple(values), kernel.types


def launch(context: Context, commands: Iterable[Command]) -> None:
    start = driver.cuLaunchKernel
    with context:
        for command in commands:
            kernel, groups, _ = command
            # The driver refuses an empty grid.
            if groups:
                (status,) = start(
                    kernel.function, groups, 1, 1, kernel.group_size, 1, 1, 0, QUEUE, _parameters(command), 0
                )
                if status:
                    raise failure(start, status)


class Graph:
    """Launches in a chain. It is built node by node, since the queue's stream cannot be captured."""

    _release: tuple[Any, ...] | None = None

    def __init__(self, context: Context, commands: Sequence[Command]) -> None:
        self._context = context
        # These keep the kernels and the memory alive.
        self._commands = [each._replace(arguments=tuple(each.arguments)) for each in commands]
        with context:
            context.collect()
            graph = call(driver.cuGraphCreate, 0)
            try:
                last: list[Any] = []
                for command in commands:
                    if command.groups:
                        last = [call(driver.cuGraphAddKernelNode, graph, last, len(last), _node(command))]
                self._executable = call(driver.cuGraphInstantiate, graph, 0)
                self._release = (driver.cuGraphExecDestroy, self._executable)
            finally:
                driver.cuGraphDestroy(graph)

    def __call__(self) -> None:
        with self._context:
            call(driver.cuGraphLaunch, self._executable, QUEUE)

    def __del__(self) -> None:
        if self._release:
            self._context.discarded.append(self._release)


def _node(command: Command) -> Any:
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.kernelParams = _parameters(command)
    node.func = command.kernel.function
    node.gridDimX, node.gridDimY, node.gridDimZ = command.groups, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = command.kernel.group_size, 1, 1
    return node
