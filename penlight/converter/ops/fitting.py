"""Approximates a smooth function by a Chebyshev series, fitted to torch's float64 version during conversion."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from penlight.converter import ops
from penlight.converter.ir.graph import Value

_DEGREE = 40
_NEGLIGIBLE = 3e-8
"""Relative to the largest coefficient. It is about half of float32's precision."""


def fitted(function: Callable[[torch.Tensor], torch.Tensor], x: Value, low: float, high: float) -> Value:
    """`function(x)` for x from `low` to `high`. The function is never called at those two ends."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda nodes: function(torch.from_numpy(nodes)).numpy(), _DEGREE, (low, high)
    )
    first, *middle, last = series.trim(_NEGLIGIBLE * np.abs(series.coef).max()).coef.tolist()
    doubled = x * (4 / (high - low)) - 2 * (high + low) / (high - low)
    current, previous = ops.constant(last), ops.constant(0.0)
    for coefficient in reversed(middle):  # Clenshaw's recurrence
        current, previous = doubled * current + (coefficient - previous), current
    return doubled * current * 0.5 + (first - previous)
