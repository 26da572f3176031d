"""The rules of a model's generation config that bear on greedy decoding, in transformers' order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from penlight.pretrained.sampling import penalized


@dataclass(frozen=True)
class Rules:
    start: int
    ends: list[int]
    max_length: int
    min_length: int
    """Both count the prompt."""
    forced_first: int | None
    forced_last: list[int]
    suppressed: list[int]
    suppressed_first: list[int]
    banned: list[list[int]]
    no_repeat: int
    no_source_repeat: int
    """The length of the runs of tokens that may not come again, from the text so far and from the source."""
    repetition_penalty: float

    def apply(
        self, scores: np.ndarray, history: Sequence[int], prompt_length: int, limit: int, source: Sequence[int] = ()
    ) -> np.ndarray:
        """The scores of the token after `history`, of which there will be at most `limit`."""
        scores, length, history = penalized(scores, history, self.repetition_penalty).copy(), len(history), [*history]
        runs = [*_runs(history, self.no_repeat), *_runs([*source], self.no_source_repeat)]
        runs += [run for run in self.banned if len(run) > 1 or run[0] not in self.ends]
        _forbid(scores, [run[-1] for run in runs if history[length - len(run) + 1 :] == run[:-1]])
        _forbid(scores, self.ends if length < self.min_length else [])
        first = [self.forced_first] if self.forced_first is not None and length == 1 else []
        if forced := (self.forced_last if length == limit - 1 else []) or first:
            scores[:] = -np.inf
            scores[forced] = 0
        is_first = length == prompt_length + (prompt_length == 1 and self.forced_first is not None)
        _forbid(scores, self.suppressed + self.suppressed_first if is_first else self.suppressed)
        return scores


def _runs(tokens: list[int], length: int) -> list[list[int]]:
    return [tokens[first : first + length] for first in range(len(tokens) - length + 1)] if length else []


def _forbid(scores: np.ndarray, tokens: Sequence[int]) -> None:
    scores[[token for token in tokens if 0 <= token < len(scores)]] = -np.inf
