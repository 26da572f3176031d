"""How far a file's scores for the next token are from those of transformers. Each has a row for each place."""

from __future__ import annotations

import numpy as np

from penlight.errors import ParityError

FLOAT_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.9
"""Quantization moves every score. This catches only a file that has lost the model, which errs by 1 or more."""


def score_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """As a share of the scores' spread. A shift of all of one row's scores changes nothing, and is left out."""
    return float((actual - expected).std(axis=-1).mean() / (expected.std(axis=-1).mean() + 1e-12))


def check_error(error: float, quantize: str | None) -> None:
    tolerance = _QUANTIZED_TOLERANCE if quantize else FLOAT_TOLERANCE
    if not error <= tolerance:
        advice = "Export it in float, or with more bits." if quantize else "This is a fault in Penlight."
        raise ParityError(
            f"The exported model's scores differ from PyTorch's by {error:.2g} of their spread, where "
            f"{tolerance:g} is allowed. {advice}"
        )
