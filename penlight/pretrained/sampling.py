"""Choosing the next token from its scores."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from penlight.errors import ExecutionError, UsageError


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def penalized(logits: np.ndarray, history: Sequence[int], penalty: float) -> np.ndarray:
    if penalty != 1:
        logits, seen = logits.copy(), np.unique(history)
        logits[seen] = logits[seen] * np.where(logits[seen] < 0, penalty, 1 / penalty)
    return logits


def best_of(logits: np.ndarray) -> int:
    if not np.isfinite(logits[best := int(logits.argmax())]):
        raise ExecutionError("The model's scores are not finite. Check its weights, and export it again.")
    return best


class Sampler:
    """Applies the repetition penalty, temperature, top-k and top-p in transformers' order."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, repetition_penalty: float, seed: int | None
    ) -> None:
        if not (_is_finite(temperature) and temperature >= 0):
            raise UsageError(f"temperature must be 0 for greedy decoding, or above it, but is {temperature!r}.")
        if not (_is_finite(top_p) and 0 < top_p <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
        if not (_is_finite(repetition_penalty) and repetition_penalty > 0):
            raise UsageError(f"repetition_penalty must be above 0 (1 is none), but is {repetition_penalty!r}.")
        if top_k is not None:
            check_count("top_k", top_k, 1)
        if seed is not None:
            check_count("seed", seed, 0)
        self._temperature, self._top_k, self._top_p, self._penalty = temperature, top_k, top_p, repetition_penalty
        self._random = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray, history: Sequence[int]) -> int:
        best = best_of(logits := penalized(logits, history, self._penalty))
        if self._temperature == 0:
            return best
        tokens, probabilities = self.distribution(logits)
        return int(self._random.choice(tokens, p=probabilities))

    def distribution(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.argpartition(logits, -self._top_k)[-self._top_k :]
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p < 1:
            order = np.argsort(-weights)
            totals = np.cumsum(weights[order])
            kept = order[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()
