"""Variances, norms and distances."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.lowerings.reductions import extreme
from penlight.converter.ops import Operand, matrices
from penlight.converter.registry import lowers

aten = torch.ops.aten


def _variance_and_mean(x: Value, axes: Any, correction: Operand, keepdims: bool) -> tuple[Value, Value]:
    axes = ops.axes_of(x, axes or None)
    count = ops.as_value(dims.product(x.shape[axis] for axis in axes), F32)
    centred = x - ops.reduce_mean(x, axes, keepdims=True)
    spread = ops.reduce_mean(centred * centred, axes, keepdims)
    if correction != 0:
        spread = spread * (count / ops.maximum(count - (1 if correction is None else correction), 0))
    return spread, ops.reduce_mean(x, axes, keepdims)


def _moments(rooted: bool, with_mean: bool) -> Callable[..., Any]:
    def lowering(x: Value, axes: Any, *, correction: Operand, keepdim: bool) -> Any:
        variance, mean = _variance_and_mean(x, axes, correction, keepdim)
        spread = ops.sqrt(variance) if rooted else variance
        return (spread, mean) if with_mean else spread

    return lowering


lowers(aten.var.correction)(_moments(rooted=False, with_mean=False))
lowers(aten.std.correction)(_moments(rooted=True, with_mean=False))
lowers(aten.var_mean.correction)(_moments(rooted=False, with_mean=True))
lowers(aten.std_mean.correction)(_moments(rooted=True, with_mean=True))


@lowers(aten.linalg_vector_norm.default, promote=1)
def vector_norm(x: Value, order: float, axes: Any, keepdims: bool) -> Value:
    axes = axes or None
    if order == 2:
        return ops.sqrt(ops.reduce_sum(x * x, axes, keepdims))
    if order == 0:
        return ops.reduce_sum(ops.cast(ops.not_equal(x, 0), F32), axes, keepdims)
    if math.isinf(order):
        return extreme(abs(x), axes, keepdims, largest=order > 0, keeps_nan=True)
    return ops.reduce_sum(abs(x) ** order, axes, keepdims) ** (1 / order)


_DIRECT_DISTANCES = 25
"""With more points than this torch uses a matrix product, which is less exact but needs far less memory."""


@lowers(aten.cdist.default, aten._cdist_forward.default)
def cdist(a: Value, b: Value, order: float, mode: int | None, *, out: TensorType) -> Value:
    if a.shape[-1] == 0:
        return ops.full(out.shape, 0.0)
    many = any(dims.is_symbolic(x.shape[-2]) or x.shape[-2] > _DIRECT_DISTANCES for x in (a, b))
    if order == 2 and (mode == 1 or (not mode and many)):
        return euclidean_distances(a, b)
    return vector_norm(ops.unsqueeze(a, -2) - ops.unsqueeze(b, -3), order, [-1], False)


@lowers(aten._euclidean_dist.default)
def euclidean_distances(a: Value, b: Value) -> Value:
    across, down = (ops.reduce_sum(x * x, -1, keepdims=True) for x in (b, a))
    return ops.sqrt(k.relu(down + matrices.transposed(across) - 2 * (a @ matrices.transposed(b))))


@lowers(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: Value, order: float, *, out: TensorType) -> Value:
    if x.shape[1] == 0:
        return ops.full(out.shape, 0.0)
    first, second = np.triu_indices(dims.require_static(x.shape[0], "number of points"), 1)
    return vector_norm(ops.take(x, ops.constant(first), 0) - ops.take(x, ops.constant(second), 0), order, [1], False)
