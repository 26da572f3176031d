"""A model that takes a padded batch of texts, of any size and length."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from penlight.pretrained.prose import SENTENCES
from penlight.runtime.interface import DEFAULT_SIGNATURE
from penlight.tasks.folders.building.job import Job
from penlight.tasks.folders.running.text_encoder import padded
from penlight.tasks.folders.running.texts import Limited

_USUAL_LIMIT, _NO_LIMIT = 512, 10**6


def longest_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """In tokens. A table of positions decides, and else the tokenizer."""
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding):
            # RoBERTa's positions start after that of padding.
            return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    limits = getattr(model.config, "max_position_embeddings", None), tokenizer.model_max_length
    return int(min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=_USUAL_LIMIT))


def add_encoder(
    job: Job,
    tokenizer: PreTrainedTokenizerBase,
    encode: Callable[..., Sequence[Tensor]],
    outputs: Sequence[str],
    texts: Sequence[str] = SENTENCES,
    pairs: Sequence[str] | None = None,
    usual: int | None = None,
) -> tuple[dict[str, Any], np.ndarray]:
    """Returns the settings of a TextEncoder, and the last output of `encode` for each text alone."""
    model: Any = job.parts["model"]
    backend = job.store(tokenizer)
    longest, names = longest_text(model, tokenizer), ["input_ids", "attention_mask"]
    if "token_type_ids" in {*tokenizer.model_input_names} & {*inspect.signature(model.forward).parameters}:
        names.append("token_type_ids")
    candidates = getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0
    # A decoder finds its last token by this.
    model.config.pad_token_id = padding = next(token for token in candidates if token is not None and token >= 0)
    model.config.use_cache = False
    settings: dict[str, Any] = {
        "longest": longest,
        "usual": min(usual or longest, longest),
        "inputs": names,
        "padding": padding,
    }
    limited = Limited(backend, longest, settings["usual"])
    encodings = [limited.encode(text, pairs[i] if pairs else None, truncate=True) for i, text in enumerate(texts)]

    def batch(first: int, count: int) -> dict[str, Tensor]:
        return {k: torch.from_numpy(x) for k, x in padded(encodings[first : first + count], names, padding).items()}

    def widened(**inputs: Tensor) -> Sequence[Tensor]:
        return encode(**{name: x.long() for name, x in inputs.items()})

    with job.rehearsal():
        expected = torch.cat([widened(**batch(index, 1))[-1] for index in range(len(texts))]).numpy()
    dynamic = {0: torch.export.Dim("batch", min=1), 1: torch.export.Dim("length", min=1, max=longest)}
    job.signature(DEFAULT_SIGNATURE, widened, batch(1, 2), outputs, dynamic)
    return settings, expected
