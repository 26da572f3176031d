"""How far one output is from another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from penlight.errors import UsageError
from penlight.runtime.report import Difference

_HUGE = 1e30
"""Values beyond this are masks such as finfo.min. They must not set the scale for the rest."""


@dataclass(frozen=True)
class Tolerance:
    """An output matches if no error exceeds `atol + rtol * its largest magnitude`. Integers must be equal."""

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise UsageError(f"rtol and atol must not be negative, but are {self.rtol} and {self.atol}.")


def measure(
    expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance, *, random: bool = False, **labels: str
) -> Difference:
    def result(error: float, magnitude: float, allowed: float, problem: str | None) -> Difference:
        return Difference(
            max_error=error, magnitude=magnitude, allowed=allowed, problem=problem, compared=not random, **labels
        )

    if expected.dtype != actual.dtype:
        return result(np.inf, 0, 0, f"dtype {actual.dtype}, expected {expected.dtype}")
    if expected.shape != actual.shape:
        return result(np.inf, 0, 0, f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if random:
        return result(0, 0, 0, None)
    if expected.dtype.kind != "f":
        wrong = expected != actual
        error = np.abs(expected[wrong].astype(np.float64) - actual[wrong]).max(initial=0)
        problem = f"{wrong.sum()} of {wrong.size} values differ" if wrong.any() else None
        return result(float(error), float(np.abs(expected.astype(np.float64)).max(initial=0)), 0, problem)
    ordinary = np.abs(expected) < _HUGE
    if not ordinary.all() or not np.isfinite(actual).all():
        close = np.isclose(actual, expected, rtol=tolerance.rtol, atol=0, equal_nan=True)
        if (wrong := ~(close | (ordinary & np.isfinite(actual)))).any():
            example = f"{actual[wrong][0]} for {expected[wrong][0]}"
            return result(
                np.inf, 0, 0, f"{wrong.sum()} of {wrong.size} values differ in NaN or infinity, such as {example}"
            )
        expected, actual = expected[ordinary], actual[ordinary]
    magnitude, error = float(np.abs(expected).max(initial=0)), float(np.abs(expected - actual).max(initial=0))
    allowed = tolerance.atol + tolerance.rtol * magnitude
    return result(error, magnitude, allowed, None if error <= allowed else "values differ")
