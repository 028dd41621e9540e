"""MiniLM's latency at batch 1."""

from functools import partial

import torch

import inloco as il
from benchmarks.gpu import minilm_file
from benchmarks.gpu.contest import COMPILED, EAGER, INLOCO, Contest, Entries, Form
from benchmarks.gpu.minilm_file import INPUTS, OUTPUT, WORDS
from benchmarks.gpu.minilm_torch import MiniLM
from benchmarks.published.matching import TOLERANCE
from benchmarks.tables import MISSING, figure, rating, table

LENGTHS, TARGET = (16, 128), 2


def report(contest: Contest) -> str:
    found = minilm_file.published()
    model = minilm_file.seeded() if found is None else found
    weights = minilm_file.weights_of(model)
    program = il.load(model, device=contest.device)
    peer, exact = (MiniLM(weights).to(contest.torch_device, each) for each in (torch.float32, torch.float64))
    lines = [_line(length, program, peer, exact, contest) for length in LENGTHS]
    return (
        f"{table('MiniLM, with ' + ('seeded' if found is None else 'the published') + ' weights', lines)}\n\n"
        "Each call is waited for. The ratio is to PyTorch eager. Results are judged by PyTorch's in float64."
    )


def _line(length: int, program: il.Program, peer: MiniLM, exact: MiniLM, contest: Contest) -> dict[str, str]:
    torch.compiler.reset()
    tokens = torch.randint(WORDS, (1, length), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(contest.torch_device)
    arguments = tokens, torch.ones_like(tokens), torch.zeros_like(tokens)
    expected = exact.by_operators(*arguments)
    feeds = dict(zip(INPUTS, map(contest.lend, arguments), strict=True))

    def bound() -> Form:
        out = contest.lend(torch.zeros_like(expected, dtype=torch.float32))
        dispatch = program.bind(feeds, out={OUTPUT: out}).dispatch
        return lambda: dispatch() or out

    def check(form: Form) -> None:
        tolerance = TOLERANCE * float(expected.max() - expected.min())
        torch.testing.assert_close(contest.as_tensor(form()), expected.float(), rtol=0, atol=tolerance)

    entries: Entries = {
        (INLOCO, "run"): lambda: lambda: program.run(feeds)[OUTPUT],
        (INLOCO, "bound"): bound,
        (EAGER, "by layers"): lambda: partial(peer.by_layers, *arguments),
        (EAGER, "by operators"): lambda: partial(peer.by_operators, *arguments),
        **contest.compiled("by operators", peer.by_operators, *arguments),
    }
    times = contest.time(contest.admit(f"MiniLM at 1 x {length}", entries, check), waits=True)
    cells = {
        name: figure(times[name] * 1e6, "µs") if name in times else MISSING
        for name in (INLOCO, EAGER, COMPILED)
    }
    rivals = [times[EAGER]] if {INLOCO, EAGER} <= times.keys() else []
    return {"Tokens": f"1 x {length}", **cells, **rating(times.get(INLOCO, 0), rivals, TARGET)}
