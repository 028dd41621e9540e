"""The ranges of shapes over which models are prepared, and random inputs within them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.libraries import Feeds
from benchmarks.published.decoder import Decoder

# The sizes of distilgpt2.
DECODER = Decoder(layers=6, heads=12, depth=64, vocabulary=50257, positions=1024)


@dataclass(frozen=True)
class Ranges:
    # For `prepare`.
    shapes: Mapping[str, Sequence[int | range]]
    # Takes a generator, and a size from each of the `free` ranges.
    feeds: Callable[..., Feeds]
    free: Sequence[range]


def _text(random: np.random.Generator, batch: int, length: int) -> Feeds:
    tokens = random.integers(1000, 20000, (batch, length))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": tokens * 0}


def _images(random: np.random.Generator, batch: int, height: int, width: int) -> Feeds:
    return {"x": random.random((batch, 3, height, width), np.float32)}


def _step(_: np.random.Generator, batch: int, length: int, past: int) -> Feeds:
    return DECODER.feeds(batch, length, past)


_BATCH, _TOKENS, _SIDE, _WIDTH = range(1, 3), range(1, 257), range(32, 961, 32), range(16, 1001)
_NEW, _PAST = range(1, 17), range(256)
RANGES = {
    "minilm": Ranges({"input_ids": (_BATCH, _TOKENS)}, _text, (_BATCH, _TOKENS)),
    "ocr-detector": Ranges({"x": (_BATCH, 3, _SIDE, _SIDE)}, _images, (_BATCH, _SIDE, _SIDE)),
    "ocr-recogniser": Ranges({"x": (_BATCH, 3, 48, _WIDTH)}, _images, (_BATCH, range(48, 49), _WIDTH)),
    "decoder": Ranges(
        {"input_ids": (_BATCH, _NEW), "past_key0": (_BATCH, DECODER.heads, _PAST, DECODER.depth)},
        _step,
        (_BATCH, _NEW, _PAST),
    ),
}
