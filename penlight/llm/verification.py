"""A short text that the model scores in three ways: as it came, behind our signatures, and from the file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from penlight.errors import ParityError
from penlight.llm import architecture
from penlight.llm.decoder import Decoder, step_tensors
from penlight.llm.runner import Runner

TEXT = "The lighthouse stood on a rock, two miles from the shore, and every evening its keeper climbed the stairs."

_DECODED = 4
_FLOAT_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.9
"""Quantization moves every score. This catches only a file that has lost the model, which errs by 1 or more."""


class Verifier:
    """Prefills most of the tokens and decodes the rest, so that each signature reads what the other wrote."""

    def __init__(self, model: PreTrainedModel, tokens: Sequence[int], cache_length: int) -> None:
        self._config, self._cache_length = model.config, cache_length
        self._tokens = list(tokens)
        self._prefilled = max(len(self._tokens) - _DECODED, 1)
        model.set_attn_implementation("eager")  # the other kinds may leave out soft-capping
        logits = model(input_ids=torch.tensor([self._tokens]), use_cache=False, return_dict=True).logits
        self._expected = logits[0, self._prefilled :].numpy()

    def check_decoder(self, decoder: Decoder) -> list[torch.Tensor]:
        """Refuses a model that does not work behind the signatures. Returns a cache, as a sample."""
        tokens, scores = self._tokens, []
        try:
            cached = decoder.prefill(*step_tensors(tokens[: self._prefilled], 0, len(tokens), self._cache_length))
            for at in range(self._prefilled, len(tokens)):
                logits, *cached = decoder(*step_tensors(tokens[at : at + 1], at, 1, self._cache_length), *cached)
                scores.append(logits[0, 0].numpy())
        except NotImplementedError as error:
            raise architecture.refusal(self._config, str(error)) from error
        except Exception as error:
            reason = f"it fails with a cache of fixed length ({type(error).__name__}: {error})"
            raise architecture.refusal(self._config, reason) from error
        if not self._error(scores) <= _FLOAT_TOLERANCE:
            raise architecture.refusal(self._config, "it gives other scores with a cache of fixed length")
        return list(cached)

    def check_file(self, runner: Runner, quantize: str | None) -> None:
        ends = range(self._prefilled + 1, len(self._tokens) + 1)
        error = self._error([runner.next_logits(self._tokens[:end]) for end in ends])
        tolerance = _QUANTIZED_TOLERANCE if quantize else _FLOAT_TOLERANCE
        if not error <= tolerance:
            advice = "Export it in float, or with more bits." if quantize else "This is a fault in Penlight."
            raise ParityError(
                f"The exported model's scores differ from PyTorch's by {error:.2g} of their spread, where "
                f"{tolerance:g} is allowed. {advice}"
            )

    def _error(self, scores: Sequence[np.ndarray]) -> float:
        """As a share of the scores' spread. A shift of all of one token's scores changes nothing, and is left out."""
        spread = self._expected.std(axis=-1).mean()
        return float((np.stack(scores) - self._expected).std(axis=-1).mean() / (spread + 1e-12))
