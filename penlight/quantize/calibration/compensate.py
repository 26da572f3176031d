"""Rounds weights so that their errors cancel on the inputs that the layer really sees.

This is the method of GPTQ: columns are rounded in turn, and each one's error is made up for by those still to come.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.quantize.calibration.rotation import matrix, rotate

_BATCH = 512
_BLOCK = 32
_DAMPING = 0.01


class Moments:
    """Of the vectors that a weight's rows are multiplied by."""

    def __init__(self, width: int, with_products: bool) -> None:
        self.count, self.total = 0, np.zeros(width)
        self.has_products = with_products
        self._products = np.zeros((width, width) if with_products else (), np.float32)
        self._pending: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        rows = rows[np.abs(rows).max(axis=1, initial=0) < 1e12]
        self.count += len(rows)
        self.total += rows.sum(axis=0)
        self._pending += [rows] if self.has_products else []
        if sum(map(len, self._pending)) >= _BATCH:
            self.products()

    def products(self) -> np.ndarray:
        if self._pending:
            rows, self._pending = np.concatenate(self._pending), []
            self._products += rows.T @ rows
        return self._products

    def divide(self, factors: np.ndarray) -> None:
        """As if each channel had been divided so."""
        self.total /= factors
        if self.has_products:
            self.products()[:] /= np.outer(factors, factors)

    def rotated(self, size: int) -> Moments:
        """As if the vectors had been rotated."""
        found = Moments(len(self.total), with_products=False)
        found.count, found.total, found.has_products = self.count, rotate(self.total, size), True
        turned = matrix(size) @ rotate(self.products(), size).reshape(-1, size, len(self.total))
        found._products = turned.reshape(len(self.total), -1)
        return found

    @property
    def mean(self) -> np.ndarray:
        return self.total / max(self.count, 1)


def _choose(count: int, width: int, chance: np.random.Generator) -> np.ndarray:
    """Which places of one sample are looked at. Wide rows cost much more."""
    return chance.choice(count, min(count, max(min(_BATCH, 2**16 // width), 64)), replace=False)


def sample_rows(x: np.ndarray, width: int, chance: np.random.Generator) -> np.ndarray:
    rows = x.reshape(-1, width)
    return rows[_choose(len(rows), width, chance)]


def sample_patches(x: np.ndarray, window: Sequence[int], options: Any, chance: np.random.Generator) -> np.ndarray:
    """Windows of channels-last images, each as one row."""
    gaps, steps = (options.dilationHFactor, options.dilationWFactor), (options.strideH, options.strideW)
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
    if options.padding == schema.Padding.SAME:
        margins = [max(r - (n - 1) % step - 1, 0) for r, n, step in zip(reach, x.shape[1:3], steps, strict=True)]
        x = np.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in margins), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(1, 2))
    windows = np.moveaxis(windows[:, :: steps[0], :: steps[1], :, :: gaps[0], :: gaps[1]], 3, -1)
    grid = windows.shape[:3]
    places = np.unravel_index(_choose(math.prod(grid), math.prod(windows.shape[3:]), chance), grid)
    return windows[places].reshape(len(places[0]), -1)


def _spread(moments: Moments, order: np.ndarray) -> np.ndarray:
    """How much of each column's error goes to each of those before it, by Cholesky's factor of the products."""
    import scipy.linalg  # NumPy's works in float64 on two copies

    products = moments.products().take(order, 0).take(order, 1)
    products /= products.diagonal().mean() or 1
    # Correlations that few samples suggest may be chance, so those count for less.
    doubt = _DAMPING + products.diagonal() * len(order) / (4 * max(moments.count, 1))
    products[np.diag_indices(len(order))] += doubt
    upper = scipy.linalg.cholesky(products.T, lower=True, overwrite_a=True, check_finite=False).T
    return upper / upper.diagonal()[:, None]


def compensated(rows: np.ndarray, scales: np.ndarray, moments: Moments, limits: tuple[int, int]) -> np.ndarray:
    """The weight on its grid, still as floats. `scales` has the shape of `rows`, or one column."""
    # The strongest inputs go first, while there is most room to make up.
    order = np.argsort(moments.products().diagonal(), kind="stable")
    spread, columns = _spread(moments, order), np.ascontiguousarray(rows.take(order, 1).T)
    steps = np.ascontiguousarray((scales.take(order, 1) if scales.shape[1] > 1 else scales).T, np.float32)
    steps, errors, (low, high) = np.broadcast_to(steps, columns.shape), np.zeros_like(columns), limits
    for end in range(len(order), 0, -_BLOCK):
        first = max(end - _BLOCK, 0)
        wanted = columns[first:end] + spread[first:end, end:] @ errors[end:]
        for place in reversed(range(first, end)):
            ideal, step = wanted[place - first], steps[place]
            ideal += spread[place, place + 1 : end].dot(errors[place + 1 : end])
            rounded = np.minimum(np.maximum(np.rint(ideal / step), low), high) * step
            errors[place], columns[place] = columns[place] - rounded, rounded
    return np.ascontiguousarray(columns.take(np.argsort(order), 0).T)
