"""Language models and conversations with them."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, TypedDict, Unpack

import numpy as np

from inloco._base.dtypes import INT64, Array
from inloco._base.errors import ArgumentError, ModelError
from inloco._base.forks import cached_property
from inloco._generation.config import read_config
from inloco._generation.decoder import Cache, Decoder
from inloco._generation.folders import Folder, find_folder
from inloco._generation.sampling import Sampler, whole_number
from inloco._generation.text import Tokeniser
from inloco._tracing.options import OptionKeywords, Options

Ids = Iterable[int] | Array


class Choices(TypedDict, total=False):
    stop: Ids | int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None


def load(
    source: str | os.PathLike[str],
    *,
    file: str | None = None,
    context_length: int | None = None,
    **options: Unpack[OptionKeywords],
) -> LanguageModel:
    """The decoder in a file, in a folder or in a repository of the Hugging Face Hub, compiled for generation.

    `file` chooses among several ONNX files, as in "onnx/model_q4.onnx". `context_length` lowers the model's
    own. The other options are those of `inloco.load`.
    """
    settings = Options.of(options)
    length = None if context_length is None else whole_number("context_length", context_length, 1)
    config = read_config(folder := find_folder(source, file))
    if length and config.context_length and length > config.context_length:
        raise ArgumentError(f"context_length is {length}, but the model's own is {config.context_length}")
    if (length := length or config.context_length) is None:
        raise ModelError(f"{folder.root} has no config that gives the context length; pass context_length=")
    return LanguageModel(folder, Decoder(folder.model, config.wiring, length, settings), config.stop)


class LanguageModel:
    """Made by `load`. Any number of threads and generators may use one at once."""

    def __init__(self, folder: Folder, decoder: Decoder, stop: tuple[int, ...]) -> None:
        self._folder, self._decoder, self._stop = folder, decoder, stop

    def __repr__(self) -> str:
        return f"<LanguageModel {self._folder.model}>"

    @property
    def context_length(self) -> int:
        """The most tokens that it can read."""
        return self._decoder.capacity

    @cached_property
    def _tokeniser(self) -> Tokeniser:
        return Tokeniser(self._folder)

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokeniser puts around a text."""
        return self._tokeniser.encode(text)

    def decode(self, ids: Ids) -> str:
        """Without special tokens."""
        return self._tokeniser.decode(self._checked(ids, "ids").tolist())

    def generate(
        self,
        ids: Ids,
        max_new_tokens: int | None = None,
        stop: Ids | int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the ids that follow `ids`, until the context is full or one of `stop` comes.

        That one is not yielded. By default, `stop` has the model's own end of text.
        """
        return _Request(self, ids, max_new_tokens, stop, temperature, top_k, top_p, seed).alone()

    def complete(
        self, text: str, max_new_tokens: int | None = None, **choices: Unpack[Choices]
    ) -> Iterator[str]:
        """As `generate`, for a text. Each token yields a piece, which is empty within a character."""
        ids = self.encode(text)
        return self._tokeniser.pieces(self.generate(ids, max_new_tokens, **choices), ids)

    def conversation(self, system: str | None = None) -> Conversation:
        """A new one, which starts with this system message in place of the template's own."""
        return Conversation(self, system)

    def _checked(self, ids: Any, name: str) -> Array:
        is_listed = (
            isinstance(ids, Iterable) and not isinstance(ids, str | bytes) and getattr(ids, "ndim", 1) == 1
        )
        values: list[Any] = (ids.tolist() if hasattr(ids, "tolist") else list(ids)) if is_listed else [None]
        if not all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, values))):
            raise ArgumentError(f"{name} must be a flat sequence of integers; `encode` makes one from a text")
        size = self._decoder.vocabulary
        if values and not 0 <= min(values) <= max(values) < size:
            stray = next(each for each in values if not 0 <= each < size)
            raise ArgumentError(f"{name} has {stray}, but the model's ids are 0 to {size - 1}")
        return np.array(values, INT64)

    def _prompt(self, ids: Ids) -> Array:
        prompt = self._checked(ids, "the prompt")
        if not len(prompt):
            raise ArgumentError("the prompt has no tokens")
        if len(prompt) > self.context_length:
            raise ArgumentError(
                f"the prompt has {len(prompt):,} tokens, but the context length is {self.context_length:,}"
            )
        return prompt


class _Request:
    """The arguments of `generate`. They are checked at once, and not when the first token is asked for."""

    def __init__(
        self,
        model: LanguageModel,
        ids: Ids,
        max_new_tokens: int | None = None,
        stop: Ids | int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        self._decoder, self._prompt = model._decoder, model._prompt(ids)
        # The last token is not read, and so needs no room.
        self._count = model.context_length - len(self._prompt) + 1
        if max_new_tokens is not None:
            self._count = min(self._count, whole_number("max_new_tokens", max_new_tokens, 0))
        self._stop: Collection[int] = model._stop
        if stop is not None:
            self._stop = set(model._checked([stop] if isinstance(stop, Integral) else stop, "stop").tolist())
        self._sampler = Sampler(temperature, top_k, top_p, seed)

    def alone(self) -> Iterator[int]:
        cache = self._decoder.take_cache()
        try:
            yield from self.on(cache, threading.Lock())
        finally:
            self._decoder.give_back(cache)

    def on(self, cache: Cache, lock: threading.Lock) -> Iterator[int]:
        """Others may use the cache between two tokens. It is then brought back to this request's own."""
        new: list[int] = []
        state = None
        for _ in range(self._count):
            with lock:
                if cache.state is state:
                    cache.append(new[-1])
                else:
                    cache.become(np.concatenate([self._prompt, np.array(new, INT64)]))
                state = cache.state
                new.append(self._sampler.choose(cache.logits))
            if new[-1] in self._stop:
                return
            yield new[-1]


class Conversation:
    """Made by `LanguageModel.conversation`. It computes only what a prompt does not share with the last."""

    def __init__(self, model: LanguageModel, system: str | None) -> None:
        self._model, self._cache, self._lock = model, model._decoder.take_cache(), threading.Lock()
        # Dicts with a "role" and a "content". They may be changed between replies.
        self.messages: list[dict[str, str]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )

    def reply(
        self, text: str, max_new_tokens: int | None = None, **choices: Unpack[Choices]
    ) -> Iterator[str]:
        """Yields the answer to a user's message, as `complete` would.

        Both join `messages` with the first piece, so an answer that is cut short stays as far as it came.
        """
        tokeniser, question = self._model._tokeniser, {"role": "user", "content": text}
        if not all(
            isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in self.messages
        ):
            raise ArgumentError("each of the messages must be a dict with a role and a content")
        ids = tokeniser.prompt([*self.messages, question])
        if choices.get("stop") is None:
            ends, size = (*self._model._stop, tokeniser.end_of_turn), self._model._decoder.vocabulary
            choices["stop"] = [each for each in ends if each is not None and 0 <= each < size]
        return self._noted(question, tokeniser.pieces(self.generate(ids, max_new_tokens, **choices)))

    def _noted(self, question: dict[str, str], pieces: Iterator[str]) -> Iterator[str]:
        piece, answer = next(pieces, None), {"role": "assistant", "content": ""}
        self.messages += question, answer
        while piece is not None:
            answer["content"] += piece
            yield piece
            piece = next(pieces, None)

    def generate(
        self, ids: Ids, max_new_tokens: int | None = None, **choices: Unpack[Choices]
    ) -> Iterator[int]:
        """As the model's `generate`, for a whole prompt of ids. It leaves `messages` alone."""
        return _Request(self._model, ids, max_new_tokens, **choices).on(self._cache, self._lock)

    def logits(self, ids: Ids) -> Array:
        """Those of the token that follows a whole prompt, in float32."""
        prompt = self._model._prompt(ids)
        with self._lock:
            self._cache.become(prompt)
            return self._cache.logits.copy()
