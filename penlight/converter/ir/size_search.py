"""Looks for sizes at which a condition fails."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from penlight.support import formula
from penlight.support.formula import Formula

Ranges = Mapping[str, Sequence[int | None]]

_LARGEST = 1 << 30
_GRID_POINTS = 1 << 14
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    **formula.OPERATORS,
    **{"//": np.floor_divide, "%": np.mod, "max": np.maximum, "min": np.minimum},
    **{"and": np.logical_and, "or": np.logical_or},
}


def counterexample(
    condition: Formula, ranges: Ranges, near: Mapping[str, int], given: Sequence[Formula] = ()
) -> dict[str, int] | None:
    """The sizes closest to `near` that meet the `given` conditions and break this one. Sizes are at least 1.

    It tries every small size, those around the condition's numbers and `near`, and a spread up to each range's end.
    """
    names = sorted(formula.names(condition))
    if not names:
        return None if formula.evaluate(condition, {}) else {}
    relevant = [other for other in given if formula.names(other) <= set(names)]
    numbers = [int(number) for number in re.findall(r"\b\d{1,10}\b", str([condition, relevant]))]
    run = max(int(_GRID_POINTS ** (1 / len(names))), 2)

    def candidates(name: str) -> np.ndarray:
        low, high = ranges.get(name, (None, None))
        low, high = low or 1, high or _LARGEST
        centres = [near.get(name, low), high, *(numbers if len(names) <= 3 else ())]
        centres += [low << power for power in range(1, 31)] if len(names) <= 2 else []
        found = np.union1d(np.arange(low, low + run), np.add.outer(centres, (-1, 0, 1)))
        return found[(low <= found) & (found <= high)]

    axes = [candidates(name) for name in names]
    if len(names) <= 6:
        columns = [grid.ravel() for grid in np.meshgrid(*axes)]
    else:
        generator = np.random.default_rng(0)
        columns = [generator.choice(axis, _GRID_POINTS) for axis in axes]
    beyond_int64 = re.search(r"\d{19}", str([condition, relevant]))  # as from a slice that is open at its end
    points = {
        name: column.astype(float) if beyond_int64 else column for name, column in zip(names, columns, strict=True)
    }
    with np.errstate(all="ignore"):
        breaks = np.logical_not(formula.evaluate(condition, points, _ON_ARRAYS))
        for other in relevant:
            breaks = np.logical_and(breaks, formula.evaluate(other, points, _ON_ARRAYS))
    found = {name: column[breaks] for name, column in points.items()}
    distance = sum(np.abs(np.log(column / max(near.get(name, 1), 1))) for name, column in found.items())
    for index in np.argsort(distance, kind="stable")[:64]:
        example = {name: int(column[index]) for name, column in found.items()}
        if not formula.holds(condition, example):  # the arrays may have overflowed
            return example
    return None
