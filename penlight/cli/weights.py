"""Says which weights of a checkpoint did not find their place."""

from __future__ import annotations

from collections.abc import Sequence

_NAMES_SHOWN = 6


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def weight_notes(checkpoint: str, model: str, missing: Sequence[str], unused: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if missing:
        notes.append(f"{checkpoint} lacks weights that {model} needs: {_some(missing)}. They are random.")
    if unused:
        notes.append(f"{checkpoint} has weights that {model} does not use: {_some(unused)}.")
    return tuple(notes)
