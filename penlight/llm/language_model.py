"""An exported language model, run with LiteRT alone."""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from penlight.errors import InputError, UsageError
from penlight.llm import template
from penlight.llm.folder import FORMAT, Manifest
from penlight.pretrained.folder import MODEL, read_tokenizer
from penlight.pretrained.generation import Generation
from penlight.pretrained.runner import default_threads
from penlight.pretrained.sampling import Sampler, check_count
from penlight.pretrained.stepper import Stepper

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class LanguageModel:
    """Get one from `penlight.llm.load`. It keeps its cache, so a prompt that extends the last one costs little."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, stepper: Stepper) -> None:
        self._manifest, self._tokenizer, self._stepper = manifest, tokenizer, stepper

    @property
    def cache_length(self) -> int:
        """How many tokens a prompt and its reply may have together."""
        return self._stepper.cache_length

    @property
    def has_chat_template(self) -> bool:
        return self._manifest.chat_template is not None

    def encode(self, prompt: Prompt, *, chat: bool | None = None) -> list[int]:
        """The tokens that `generate` would start from."""
        if isinstance(prompt, str):
            if not (self.has_chat_template if chat is None else chat):
                return self._tokenize(prompt, add_special_tokens=True)
            prompt = [{"role": "user", "content": prompt}]
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, list | tuple):
            if all(isinstance(item, numbers.Integral) for item in items):
                return list(map(int, items))
            if all(isinstance(item, Mapping) for item in items):
                return self._tokenize(template.render(self._manifest, items), add_special_tokens=False)
        raise InputError(f"A prompt is a string, a list of messages or a flat list of token ids, not {prompt!r:.80}.")

    def generate(
        self,
        prompt: Prompt,
        *,
        chat: bool | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        stop_tokens: Collection[int] | None = None,
    ) -> Generation:
        """Streams the reply to a string, a list of messages or a list of token ids. Greedy at temperature 0.

        A string is the user's turn if the model has a chat template. With `chat=False` it is continued as it is.
        `stop` adds strings that end the text, and `stop_tokens` replaces the model's own.
        """
        sampler = Sampler(temperature, top_k, top_p, repetition_penalty, seed)
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens, 0)
        stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in stop):
            raise UsageError(f"stop takes strings that are not empty, but is {stop!r}. Token ids go in stop_tokens.")
        ids = self._manifest.stop_tokens if stop_tokens is None else stop_tokens
        if not isinstance(ids, Collection) or not all(isinstance(token, numbers.Integral) for token in ids):
            raise UsageError(f"stop_tokens takes a list of token ids, but is {stop_tokens!r}. Strings go in stop.")
        tokens = self._known(self.encode(prompt, chat=chat))
        if not tokens:
            raise InputError("The prompt is empty. Give the model at least one token to continue.")
        if len(tokens) >= self.cache_length:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, but the cache holds {self.cache_length} for the prompt and the "
                "reply together. Shorten the prompt, or export the model with a larger cache length."
            )
        return Generation(
            lambda history: sampler.choose(self._stepper.next_logits(history), history),
            self._tokenizer,
            tokens,
            limit=max_new_tokens,
            room=self.cache_length - len(tokens),
            stop=stop,
            stop_tokens=set(ids),
        )

    def perplexity(self, text: str | Sequence[int]) -> float:
        """Of plain text or token ids. More than a cache's worth is scored in windows that do not overlap."""
        tokens = self._known(self.encode(text, chat=False))
        if len(tokens) < 2:
            raise InputError(f"Perplexity needs at least 2 tokens, but the text has {len(tokens)}.")
        losses = []
        for end in range(1, len(tokens)):
            start = (end - 1) // self.cache_length * self.cache_length
            logits = self._stepper.next_logits(tokens[start:end])
            logits -= logits.max()
            losses.append(np.log(np.exp(logits).sum(dtype=np.float64)) - logits[tokens[end]])
        return float(np.exp(np.mean(losses)))

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode ({error.reason}). Check its encoding.") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _known(self, tokens: list[int]) -> list[int]:
        size = self._stepper.vocabulary_size
        if unknown := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"The model has no token {unknown[0]}. Its ids run from 0 to {size - 1}.")
        return tokens


def load(folder: str | os.PathLike[str], *, num_threads: int | None = None) -> LanguageModel:
    """Opens a folder that `penlight.llm.export` wrote."""
    if num_threads is not None:
        check_count("num_threads", num_threads, 1)
    path = Path(folder).expanduser()
    manifest, tokenizer = FORMAT.read(path, Manifest.from_json), read_tokenizer(path)
    return LanguageModel(manifest, tokenizer, Stepper(path / MODEL, num_threads or default_threads()))
