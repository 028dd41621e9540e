"""Libraries that call onnxruntime, unchanged: a whole process with it, and with inloco in its place."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chart import DROP_IN
from benchmarks.contest import Contest, alternating
from benchmarks.published import inputs
from benchmarks.published.fetching import from_hub, installed
from benchmarks.tables import figure, rating, table

# With what they need beyond the extra `benchmark`, which cannot have them: fastembed wants older tokenizers.
REQUIREMENTS = (
    *("rapidocr-onnxruntime==1.4.4", "opencv-python-headless", "pyclipper", "shapely", "six"),
    "silero-vad==6.2.3",
    *("fastembed==0.10.0", "tokenizers<1", "loguru", "mmh3", "py-rust-stemmers"),
    *("requests", "certifi", "charset-normalizer", "urllib3"),
)
RUNTIMES = {"inloco": ["-m", "inloco.onnxruntime"], "ONNX Runtime": []}
_MINILM_FILES = ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Job:
    title: str
    script: str
    # Writes an input of some size into a folder. Gives its path, and the script's last arguments.
    prepare: Callable[[Path, int], list[str]]
    size: int
    # Raises unless the first answer is the second.
    check: Callable[[Any, Any], None]


def _page(folder: Path, lines: int) -> list[str]:
    from PIL import Image

    Image.fromarray(inputs.printed_page(lines, seed=0)).save(folder / "page.png")
    return [str(folder / "page.png")]


def _sound(folder: Path, seconds: int) -> list[str]:
    phrases = [inputs.speech(2, pitch=100 + 7 * (number % 9)) for number in range(seconds // 3)]
    np.save(folder / "sound.npy", np.concatenate([np.pad(each, inputs.SPEECH_RATE // 2) for each in phrases]))
    return [str(folder / "sound.npy")]


def _text(folder: Path, count: int) -> list[str]:
    generator = np.random.default_rng(0)
    lines = [" ".join(generator.choice(inputs.SENTENCES, generator.integers(1, 6))) for _ in range(count)]
    (folder / "text.txt").write_text("\n".join(lines))
    *_, last = (from_hub("Xenova/all-MiniLM-L6-v2", name) for name in (*_MINILM_FILES, "config.json"))
    return [str(folder / "text.txt"), str(Path(last).parent)]


def _same_lines(lines: Any, expected: Any) -> None:
    assert expected and [each[:2] for each in lines] == [each[:2] for each in expected]
    np.testing.assert_allclose([each[2] for each in lines], [each[2] for each in expected], atol=1e-4)


def _same_stretches(stretches: Any, expected: Any) -> None:
    assert expected and stretches == expected


def _same_vectors(vectors: Any, expected: Any) -> None:
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4 * np.ptp(expected))


JOBS = {
    "rapidocr-line": Job("rapidocr: a note of 2 lines", "read_page", _page, 2, _same_lines),
    "rapidocr-page": Job("rapidocr: a page of 30 lines", "read_page", _page, 30, _same_lines),
    "silero-vad-phrase": Job("silero-vad: 3 seconds", "find_speech", _sound, 3, _same_stretches),
    "silero-vad-talk": Job("silero-vad: 5 minutes", "find_speech", _sound, 300, _same_stretches),
    "fastembed-query": Job("fastembed: 1 text", "embed_text", _text, 1, _same_vectors),
    "fastembed-corpus": Job("fastembed: 128 texts", "embed_text", _text, 128, _same_vectors),
}
ROWS = tuple(JOBS)


def report(rows: Sequence[str], contest: Contest) -> Iterator[str]:
    if not all(contest.has(each, "The group drop-in") for each in ("onnxruntime", "torch")):
        return
    lines, times = [], []
    for name in rows:
        with contest.attempt(name):
            empty, seconds = _time(JOBS[name], contest)
            lines.append(_line(JOBS[name], empty, *seconds.values()))
            times.append(seconds)
    contest.chart(DROP_IN, "A whole process, warm cache", *times)
    yield table("A library's whole process", lines)


def _time(job: Job, contest: Contest) -> tuple[float, dict[str, float]]:
    """inloco's seconds with an empty cache, and each runtime's later ones."""
    environment = contest.environment()
    folders = (installed(REQUIREMENTS), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with tempfile.TemporaryDirectory() as folder:
        path, *others = job.prepare(Path(folder), job.size)
        script = str(Path(__file__).with_name("scripts") / f"{job.script}.py")
        command = [script, path, str(contest.settings.threads), *others]
        _, expected = _run("ONNX Runtime", command, environment)
        empty, answer = _run("inloco", command, environment)
        job.check(answer, expected)
        samples = defaultdict(list)
        for runtime in alternating(list(RUNTIMES), contest.settings.rounds):
            seconds, answer = _run(runtime, command, environment)
            job.check(answer, expected)
            samples[runtime].append(seconds)
    return empty, {each: statistics.median(samples[each]) for each in RUNTIMES}


def _line(job: Job, empty: float, warm: float, peer: float) -> dict[str, str]:
    times = {"inloco, empty cache": empty, "inloco, warm cache": warm, "ONNX Runtime": peer}
    return (
        {"Work": job.title} | {name: figure(it, "s") for name, it in times.items()} | rating(warm, [peer], 1)
    )


def _run(runtime: str, command: Sequence[str], environment: Mapping[str, str]) -> tuple[float, Any]:
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *RUNTIMES[runtime], *command],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed with {runtime}:\n{process.stderr}")
    return seconds, json.loads(process.stdout)
