"""Runs a file that takes a padded batch of texts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding

from penlight.pretrained.folder import MODEL, read_tokenizer
from penlight.runtime.edge_model import load
from penlight.tasks.folders.running.texts import Limited
from penlight.tasks.folders.task import Task

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_BATCH_TOKENS = 512


def padded(encodings: Sequence[Encoding], names: Sequence[str], padding: int) -> dict[str, np.ndarray]:
    shape = len(encodings), max(map(len, encodings))
    batch = {name: np.full(shape, padding if name == "input_ids" else 0, np.int32) for name in names}
    for name, array in batch.items():
        for row, encoding in zip(array, encodings, strict=True):
            row[: len(encoding)] = getattr(encoding, _FIELDS[name])
    return batch


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Texts of like length go together, so that little is padded."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch and (
            lengths[batch[0]] * (len(batch) + 1) > _BATCH_TOKENS or 4 * lengths[index] < 3 * lengths[batch[0]]
        ):
            yield batch
            batch = []
        batch.append(index)
    yield batch


class TextEncoder(Task):
    def __init__(self, folder: Path, settings: Mapping[str, Any], num_threads: int) -> None:
        self._tokenizer = Limited(read_tokenizer(folder), settings["longest"], settings.get("usual"))
        self._names, self._padding = list(settings["inputs"]), int(settings["padding"])
        self._edge = load(folder / MODEL, num_threads=num_threads)

    def _run(self, texts: Sequence[str], pairs: Sequence[str] | None, truncate: bool) -> list[np.ndarray]:
        """Each output, with a row for each text."""
        encodings = [
            self._tokenizer.encode(text, pairs[i] if pairs else None, truncate) for i, text in enumerate(texts)
        ]
        batches = list(_batches([len(encoding) for encoding in encodings]))
        feeds: Iterator[Any] = (padded([encodings[i] for i in batch], self._names, self._padding) for batch in batches)
        results = [self._edge(**feed) for feed in feeds]
        order = np.argsort(np.concatenate(batches))
        return [np.concatenate(parts)[order] for parts in zip(*results, strict=True)]
