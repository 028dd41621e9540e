"""The method: data already on the device, results checked first, then medians over alternating rounds.

The contestants share a process, since none has threads that spin while another runs.
"""

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import inloco as il
from benchmarks.contest import alternating
from inloco._devices.finding import device_named, list_devices

INLOCO, EAGER, COMPILED = "inloco", "PyTorch eager", "torch.compile"
TURN_SECONDS = 0.02

Form = Callable[[], Any]
# What makes each form, by its contestant and its own name. Making one may compile, and may fail.
Entries = dict[tuple[str, str], Callable[[], Form]]


class Contest:
    def __init__(self, device: str, rounds: int, quick: bool) -> None:
        self._gpu = device_named(device)
        self.device, self.is_cuda = self._gpu.name, device.startswith("cuda")
        self.torch_device = torch.device(self.device if self.is_cuda else "cpu")
        self._rounds, self._is_quick = rounds, quick
        self.notes: list[str] = []
        self.has_failed = False
        torch.set_grad_enabled(False)
        # TF32 would round the operands of products to 10 bits.
        torch.set_float32_matmul_precision("highest")
        if self.is_cuda:
            torch.cuda.set_device(self.torch_device)

    def describe(self) -> str:
        (product,) = (each.description for each in list_devices() if each.name == self.device)
        return (
            f"{product} as {self.device}; PyTorch on {self.torch_device}; rounds: {self._rounds}.\n"
            f"Python {platform.python_version()}, inloco {il.__version__}, torch {torch.__version__}.\n"
            "Figures are medians of each one's fastest form. A ratio is the peer's time over inloco's."
            + "\nThe contestants are on different devices, so the figures compare nothing."
            * (not self.is_cuda)
        )

    def lend(self, tensor: Tensor) -> Any:
        """An array on inloco's device: the tensor itself, or for OpenCL a copy."""
        if self.is_cuda:
            return tensor
        from pyopencl.array import to_device

        return to_device(self._gpu.queue, tensor.numpy())

    def as_tensor(self, result: Any) -> Tensor:
        if isinstance(result, Tensor):
            return result
        return torch.from_dlpack(result) if self.is_cuda else torch.from_numpy(result.get())

    def finish(self) -> None:
        # On CUDA the queue is PyTorch's stream too.
        self._gpu.finish()

    def replayed(self, form: Form) -> Form:
        """The form as one launch of a CUDA graph, which is how a binding of inloco's runs."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                form()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            result = form()

        # The default keeps alive whatever memory the graph uses.
        def replay(_: Form = form) -> Any:
            graph.replay()
            return result

        return replay

    def compiled(self, name: str, function: Callable[..., Any], *arguments: Any) -> Entries:
        if self._is_quick:
            return {}
        form = partial(torch.compile(function, dynamic=False, fullgraph=True), *arguments)
        entries: Entries = {(COMPILED, name): lambda: form}
        if self.is_cuda:
            entries[COMPILED, f"{name}, as a graph"] = partial(self.replayed, form)
        return entries

    def admit(self, row: str, entries: Entries, check: Callable[[Form], None]) -> dict[tuple[str, str], Form]:
        """The forms that give the right result."""
        forms = {}
        for (contestant, name), make in entries.items():
            try:
                form = make()
                # Later calls reuse buffers, and replay what the first ones recorded.
                for _ in range(3):
                    check(form)
            except Exception as error:
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
                self.notes.append(f"{contestant} ({name}) is left out of {row}. {reason}")
                self.has_failed |= contestant == INLOCO
            else:
                forms[contestant, name] = form
        return forms

    def time(self, forms: Mapping[tuple[str, str], Form], waits: bool) -> dict[str, float]:
        """Each contestant's seconds for a call. Unless it `waits` for each call, they are queued in a row."""

        def seconds(form: Form, count: int) -> float:
            self.finish()
            start = time.perf_counter()
            for _ in range(count):
                form()
                if waits:
                    self.finish()
            self.finish()
            return (time.perf_counter() - start) / count

        counts = {key: max(3, round(TURN_SECONDS / seconds(form, 3))) for key, form in forms.items()}
        samples = defaultdict(list)
        for key in alternating(list(forms), self._rounds):
            samples[key].append(seconds(forms[key], counts[key]))
        best: dict[str, float] = {}
        for (contestant, _), each in samples.items():
            best[contestant] = min(statistics.median(each), best.get(contestant, float("inf")))
        return best
