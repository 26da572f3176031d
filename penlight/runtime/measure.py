"""How far one output is from another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from penlight.errors import UsageError
from penlight.runtime.report import Difference

_HUGE = 1e30
"""Values beyond this are masks such as finfo.min. They must not set the scale for the rest."""
_COLUMN_FLOOR = 0.01
"""However small a column is, it may be off by this share of what the whole output is allowed."""
_NOISE_MARGIN = 16
"""An error is noise if it is at most this many times one that is known to be."""


@dataclass(frozen=True)
class Tolerance:
    """An output matches if no error exceeds `atol + rtol * its largest magnitude`. Integers must be equal.

    A column that is much smaller than the rest, as scores are beside boxes, is also held to its own magnitude.
    """

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise UsageError(f"rtol and atol must not be negative, but are {self.rtol} and {self.atol}.")


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Element by element. NaN is 0 away from NaN, and infinitely far from any number."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.float64) - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gaps), np.inf, gaps))


def _wrong_column(sizes: np.ndarray, errors: np.ndarray, tolerance: Tolerance) -> tuple[float, float, str] | None:
    """(error, allowed, which) for a slice along any axis that is off by its own scale, and by more than the noise."""
    floor = tolerance.atol + _COLUMN_FLOOR * tolerance.rtol * float(sizes.max(initial=0))
    if sizes.ndim < 2 or errors.max(initial=0) <= floor:
        return None
    for axis in reversed(range(sizes.ndim)):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        own, worst = tolerance.atol + tolerance.rtol * sizes.max(others), errors.max(others)
        # The terms of a sum may cancel in one column, which then has the noise of those that match.
        allowed = np.maximum(own, max(floor, _NOISE_MARGIN * float(worst[worst <= own].max(initial=0))))
        if (worst > allowed).any():
            index = int((worst / allowed).argmax())
            return float(worst[index]), float(allowed[index]), f"index {index} of axis {axis}"
    return None


def measure(
    expected: np.ndarray,
    actual: np.ndarray,
    tolerance: Tolerance,
    spread: np.ndarray | None = None,
    rounding: np.ndarray | None = None,
    /,
    *,
    random: bool = False,
    **labels: str,
) -> Difference:
    """`spread` is how far each expected value is known to move by itself. A difference of that order is left out, and
    so is any in a value that moves by more than the tolerance. `rounding` excuses only differences of its order."""
    unsettled = 0

    def result(error: float, magnitude: float, allowed: float, problem: str | None) -> Difference:
        output, case, source, other = (labels[key] for key in ("output", "case", "expected_from", "actual_from"))
        return Difference(output, case, source, other, error, magnitude, allowed, problem, not random, unsettled)

    if expected.dtype != actual.dtype:
        return result(np.inf, 0, 0, f"dtype {actual.dtype}, expected {expected.dtype}")
    if expected.shape != actual.shape:
        return result(np.inf, 0, 0, f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if random:
        return result(0, 0, 0, None)
    is_unsteady = spread is not None or rounding is not None
    if is_unsteady and not (plain := measure(expected, actual, tolerance, random=False, **labels)).ok:
        gaps, moves = distances(expected, actual), np.zeros(()) if spread is None else spread
        known = moves if rounding is None else np.maximum(moves, rounding)
        explained = (known > 0) & ((gaps <= _NOISE_MARGIN * known) | (moves > max(plain.allowed, tolerance.atol)))
        unsettled, actual = int((explained & (gaps > plain.allowed)).sum()), np.where(explained, expected, actual)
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
        expected, actual = np.where(ordinary, expected, 0), np.where(ordinary, actual, 0)
    sizes, errors = np.abs(expected), np.abs(expected - actual)
    magnitude, error = float(sizes.max(initial=0)), float(errors.max(initial=0))
    allowed = tolerance.atol + tolerance.rtol * magnitude
    if error <= allowed and (column := _wrong_column(sizes, errors, tolerance)):
        return result(column[0], magnitude, column[1], f"values differ at {column[2]}, by its own scale")
    return result(error, magnitude, allowed, None if error <= allowed else "values differ")


def cosine(expected: np.ndarray, actual: np.ndarray) -> float:
    """For integers, the share of equal values."""
    if expected.dtype.kind != "f":
        return float((expected == actual).mean()) if expected.size else 1.0
    finite = np.abs(expected) < _HUGE
    a, b = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / norms) if norms else float(np.array_equal(a, b))
