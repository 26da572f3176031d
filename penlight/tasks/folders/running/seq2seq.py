"""Runs a file with the signatures `encode` and `decode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from penlight.pretrained.folder import MODEL, read_tokenizer
from penlight.pretrained.generation import Generation
from penlight.pretrained.sampling import best_of, check_count
from penlight.pretrained.stepper import Stepper
from penlight.support.locks import Lock
from penlight.tasks.folders.running.greedy import Rules
from penlight.tasks.folders.task import Answer, Task

ENCODE = "encode"


class Seq2Seq(Task):
    def __init__(self, folder: Path, settings: Mapping[str, Any], num_threads: int) -> None:
        self._rules, self._tokenizer = Rules(**settings["rules"]), read_tokenizer(folder)
        self.stepper = Stepper(folder / MODEL, num_threads)
        """For Penlight's own use."""
        self._lock = Lock()
        """Held from an input's encoding to its last token."""

    def _encode(self, **inputs: np.ndarray) -> None:
        self.stepper.forget()
        self.stepper.model.run(ENCODE, inputs)

    def _generate(
        self,
        max_new_tokens: int | None = None,
        prompt: Sequence[int] = (),
        source: Sequence[int] = (),
        refine: Callable[[np.ndarray, Sequence[int]], np.ndarray] = lambda scores, _: scores,
    ) -> Answer:
        """`prompt` follows the start token. `refine` takes the scores and the tokens that were generated before."""
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens, 1)
        prompt = [self._rules.start, *prompt]
        limit = self._rules.max_length if max_new_tokens is None else len(prompt) + max_new_tokens

        def next_token(history: list[int]) -> int:
            scores = self._rules.apply(self.stepper.next_logits(history), history, len(prompt), limit, source)
            return best_of(refine(scores, history[len(prompt) :]))

        generation = Generation(
            next_token,
            self._tokenizer,
            prompt,
            limit=limit - len(prompt),
            room=self.stepper.cache_length - len(prompt) + 1,
            stop=(),
            stop_tokens=self._rules.ends,
        )
        text = generation.text().strip()
        was_forced = bool(self._rules.forced_last) and len(prompt) + len(generation.tokens) == limit - 1
        return Answer(text, generation.tokens, "length" if was_forced else generation.finish_reason)
