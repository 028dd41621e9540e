"""The element-wise, pad and check kernels, as shares of a copy's bandwidth."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import inloco as il
from benchmarks.cases import CASES, LARGE, Case
from benchmarks.gpu.contest import COMPILED, EAGER, INLOCO, Contest, Entries, Form
from benchmarks.libraries.inloco import SPELLINGS
from benchmarks.tables import MISSING, figure, table, verdict

COPY, LEAST_SHARE = "copy", 0.85


def report(rows: Sequence[str], size: float, contest: Contest) -> str:
    # The spellings' constants are made as they are imported.
    with contest.torch_device:
        eager, compiled = (
            import_module(f"benchmarks.libraries.{each}") for each in ("torch", "torch_compile")
        )
    lines = [_line(case, size, contest, eager, compiled) for case in CASES if case.name in rows]
    return (
        f"{table(f'Kernels, at {size:g} times their size', lines)}\n\n"
        "Calls are queued in a row, but a check waits for its verdict.\n"
        "Share is inloco's bandwidth over that of a copy that moves as many bytes.\n"
        f"Target: a share of {LEAST_SHARE:.0%}, and a ratio of 1 to torch.compile."
    )


def _input(case: Case, size: float, device: torch.device) -> Tensor:
    options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    if case.work == "photo":
        sides = [max(16, round(side * size**0.5)) for side in (1080, 1920)]
        return torch.randint(256, (*sides, 3), dtype=torch.uint8, **options)
    low, high = (0.001, 100) if case.work == "log" else (-4, 4)
    dtype = torch.float64 if case.name.endswith("64") else torch.float32
    return torch.rand(max(1, round(LARGE * size)), dtype=dtype, **options) * (high - low) + low


def _line(
    case: Case, size: float, contest: Contest, eager: ModuleType, compiled: ModuleType
) -> dict[str, str]:
    # Otherwise a call would first test the guards of earlier rows, and soon reach the limit on recompiling.
    torch.compiler.reset()
    x = _input(case, size, contest.torch_device)
    prepare = _checking if case.work == "check" else _mapping
    entries, check, moved = prepare(case.work, x, contest, eager, compiled)
    forms = contest.admit(f"{case.name} at size {size:g}", entries, check)
    source = torch.rand(max(1, moved // 8), device=x.device)
    forms[COPY, "called"] = partial(torch.empty_like(source).copy_, source)
    if contest.is_cuda:
        forms[COPY, "as a graph"] = contest.replayed(forms[COPY, "called"])
    times = contest.time(forms, waits=False)
    own, rival = times.get(INLOCO), times.get(COMPILED)
    share, ratio = own and times[COPY] / own, own and rival and rival / own
    return {
        "Row": case.name,
        "Work": f"{case.title}; {' x '.join(f'{each:,}' for each in x.shape)}",
        **{
            name: figure(times[name] * 1e6, "µs") if name in times else MISSING
            for name in (INLOCO, EAGER, COMPILED)
        },
        "Copy": figure(moved / times[COPY] / 1e9, "GB/s"),
        "Share": f"{share:.0%}" if share else MISSING,
        "Ratio": f"{ratio:.2f}" if ratio else MISSING,
        "Met": verdict(share >= LEAST_SHARE and ratio >= 1) if ratio else MISSING,
    }


def _mapping(
    work: str, x: Tensor, contest: Contest, eager: ModuleType, compiled: ModuleType
) -> tuple[Entries, Callable[[Form], None], int]:
    """The entries, the test of a form, and the bytes that must be read and written."""
    (plain,) = compiled.SPELLINGS[work]
    expected = plain(x.double()).to(x.dtype) if x.is_floating_point() else plain(x)
    out = torch.empty_like(expected)
    lent, lent_out = contest.lend(x), contest.lend(out)
    (spelling,) = SPELLINGS[work]
    function = il.jit(spelling, device=contest.device)

    def bound() -> Form:
        dispatch = function.compile(lent).bind(lent, out=lent_out).dispatch
        return lambda: dispatch() or lent_out

    entries: Entries = {
        (INLOCO, "called"): lambda: partial(function, lent, out=lent_out),
        (INLOCO, "bound"): bound,
        **{(EAGER, each.__name__): partial(partial, each, x, out=out) for each in eager.SPELLINGS[work]},
        **contest.compiled("returning", plain, x),
        **contest.compiled("writing", compiled.writing(plain), out, x),
    }

    def check(form: Form) -> None:
        # So that no form passes on what another wrote.
        out.fill_(float("nan"))
        if lent_out is not out:
            lent_out.set(out.numpy())
        tolerance = 1e-13 if expected.dtype == torch.float64 else 1e-5
        torch.testing.assert_close(contest.as_tensor(form()), expected, rtol=tolerance, atol=tolerance)

    return entries, check, x.nbytes + out.nbytes


def _checking(
    work: str, x: Tensor, contest: Contest, eager: ModuleType, compiled: ModuleType
) -> tuple[Entries, Callable[[Form], None], int]:
    lent = contest.lend(x)

    def checked(values: Any) -> None:
        il.check_numerics(values, "x")

    def passes(form: Form) -> bool:
        try:
            form()
        except il.NumericsError:
            return False
        return True

    def on_host(make: Callable[[], Form]) -> Form:
        form = make()
        return lambda: form().item()

    peers: Entries = {(EAGER, each.__name__): partial(partial, each, x) for each in eager.SPELLINGS[work]}
    for number, each in enumerate(compiled.SPELLINGS[work]):
        peers |= contest.compiled(f"spelling {number}", each, x)
    function = il.jit(checked, device=contest.device)
    entries: Entries = {
        (INLOCO, "called"): lambda: partial(passes, partial(checked, lent)),
        (INLOCO, "bound"): lambda: partial(passes, function.compile(lent).bind(lent).dispatch),
        **{key: partial(on_host, make) for key, make in peers.items()},
    }

    def check(form: Form) -> None:
        verdicts = []
        for value in (float("nan"), float("-inf"), 1.0):
            x[-1] = value
            if lent is not x:
                lent.set(x.numpy())
            verdicts.append(form())
        assert verdicts == [False, False, True], f"on NaN, Inf and clean data it says {verdicts}"

    return entries, check, x.nbytes
