"""Runs the prefill and decode signatures over one cache that stays in place."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from penlight.errors import ModelFileError
from penlight.llm.signatures import DECODE, LOGITS, PREFILL_PREFIX, STEP_INPUTS, step_inputs
from penlight.pretrained.runner import InPlaceModel
from penlight.support.locks import Lock

_PREFILL_SPEEDUP = 16
"""About how many prefilled tokens cost as much as a decoded one. A shorter rest of a prompt is decoded."""


class Runner:
    """Remembers which tokens the cache holds, so that each call computes only the new ones. Safe for threads."""

    def __init__(self, path: Path, num_threads: int) -> None:
        self._model = InPlaceModel(path, num_threads)
        try:
            decode = self._model.interfaces[DECODE]
            shapes = {info.name: np.array(info.shape, int) for info in (*decode.inputs, *decode.outputs)}
            self.cache_length, self.vocabulary_size = int(shapes["mask"][-1]), int(shapes[LOGITS][-1])
        except KeyError as error:
            raise ModelFileError(f"{path} is no language model: it lacks {error}. Export it again.") from error
        prefills = [name for name in self._model.interfaces if name.startswith(PREFILL_PREFIX)]
        self._prefills = {int(name.removeprefix(PREFILL_PREFIX)): name for name in prefills}
        self._cached: list[int] = []
        self._lock = Lock()

    def next_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The scores of the token that follows `tokens`, of which there are 1 to `cache_length`."""
        with self._lock:
            last = len(tokens) - 1
            del self._cached[_shared_length(self._cached, tokens[:last]) :]
            while len(self._cached) < last:
                self._advance(tokens, last)
            self._run(DECODE, tokens[last:], last, 1)
            return self._model.read(DECODE, LOGITS).reshape(-1)

    def _advance(self, tokens: Sequence[int], end: int) -> None:
        start = len(self._cached)
        length = chunk_length(end - start, sorted(self._prefills))
        # A write that overran the cache would be shifted back, so the last chunk repeats some tokens instead.
        start = min(start, self.cache_length - length)
        self._run(self._prefills.get(length, DECODE), tokens[start : min(start + length, end)], start, length)

    def _run(self, signature: str, tokens: Sequence[int], start: int, length: int) -> None:
        del self._cached[start:]
        inputs = dict(zip(STEP_INPUTS, step_inputs(tokens, start, length, self.cache_length), strict=True))
        self._model.run(signature, inputs)
        self._cached += tokens


def chunk_length(remaining: int, lengths: Sequence[int]) -> int:
    """Which of the ascending prefill lengths to run next, or 1 to decode a token."""
    for length, shorter in zip(reversed(lengths), [*reversed(lengths[:-1]), None], strict=False):
        if remaining * (_PREFILL_SPEEDUP if shorter is None else 2) > length and remaining > (shorter or 1):
            return length
    return 1


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
