"""Activation functions."""

from __future__ import annotations

from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value
from penlight.converter.ops import elementary
from penlight.converter.registry import lowers
from penlight.errors import Unsupported

aten = torch.ops.aten


@lowers(aten.relu.default)
def relu(x: Value) -> Value:
    return k.relu(x) if x.dtype == F32 else ops.maximum(x, 0)


@lowers(aten.relu6.default)
def relu6(x: Value) -> Value:
    return ops.clip(x, 0, 6)


@lowers(aten.gelu.default)
def gelu(x: Value, *, approximate: str) -> Value:
    return k.gelu(x, approximate=approximate == "tanh")


@lowers(aten.silu.default)
def silu(x: Value) -> Value:
    return x * k.logistic(x)


@lowers(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return k.hard_swish(x)


@lowers(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    return k.relu6(x + 3) * (1 / 6)


@lowers(aten.leaky_relu.default)
def leaky_relu(x: Value, slope: float) -> Value:
    return k.leaky_relu(x, alpha=float(slope))


@lowers(aten.elu.default)
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if alpha == 1 and input_scale == 1:
        return k.elu(x) * scale
    negative = k.elu(x * input_scale) if input_scale > 0 else elementary.expm1(x * input_scale)
    return ops.where(x > 0, x * scale, negative * (alpha * scale))


@lowers(aten.celu.default)
def celu(x: Value, alpha: float) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


def _softplus(x: Value) -> Value:
    return k.relu(x) + elementary.log1p_of_fraction(ops.exp(-abs(x)))


@lowers(aten.softplus.default)
def softplus(x: Value, beta: float, threshold: float) -> Value:
    smooth = _softplus(x * beta) * (1 / beta)
    return smooth if threshold >= 17 else ops.where(x * beta > threshold, x, smooth)  # float32 cannot tell beyond


@lowers(aten.log_sigmoid.default)
def log_sigmoid(x: Value) -> Value:
    return -_softplus(-x)


@lowers(aten.mish.default)
def mish(x: Value) -> Value:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    power = ops.exp(ops.minimum(x, 20))
    top = power * (power + 2)
    return x * (top / (top + 2))


@lowers(aten.glu.default)
def glu(x: Value, axis: int) -> Value:
    values, gates = ops.chunk(x, axis, 2)
    return values * k.logistic(gates)


@lowers(aten.rrelu.default)
def rrelu(x: Value, low: float, high: float, training: bool, _: Any) -> Value:
    if training:
        raise Unsupported(TRAINING_ADVICE)
    return leaky_relu(x, (low + high) / 2)


@lowers(aten.prelu.default)
def prelu(x: Value, slope: Value) -> Value:
    if slope.scalar() is not None:
        return k.leaky_relu(x, alpha=slope.scalar())
    if x.rank < 2 or slope.constant is None or slope.size == 1:
        return ops.where(x > 0, x, x * (ops.along(slope, 1, x.rank) if x.rank > 1 else ops.reshape(slope, ())))
    return ops.moveaxis(k.prelu(ops.moveaxis(x, 1, -1), ops.with_rank(slope, x.rank - 1)), -1, 1)


@lowers(aten._prelu_kernel.default)
def broadcast_prelu(x: Value, slope: Value) -> Value:
    if x.rank > 1 and slope.rank == x.rank and slope.size == slope.shape[1]:
        return prelu(x, ops.flatten(slope))
    return ops.where(x > 0, x, x * slope)


@lowers(aten.softmax.int, aten._softmax.default, promote=1)
def softmax(x: Value, axis: int, _: Any) -> Value:
    return ops.softmax(x, axis)


@lowers(aten.log_softmax.int, aten._log_softmax.default, promote=1)
def log_softmax(x: Value, axis: int, _: Any) -> Value:
    shifted = x - ops.reduce_max(x, axis, keepdims=True)
    return shifted - ops.log(ops.reduce_sum(ops.exp(shifted), axis, keepdims=True))


TRAINING_ADVICE = "It is in training mode. Call model.eval() first, or pass training=self.training."


@lowers(
    aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default, aten.feature_alpha_dropout.default
)
def dropout(x: Value, probability: float, training: bool) -> Value:
    if training and 0 < probability < 1:
        raise Unsupported(TRAINING_ADVICE)
    return x * 0 if training and probability else x


@lowers(aten.native_dropout.default)
def native_dropout(x: Value, probability: float, training: bool | None) -> tuple[Value, Value]:
    return dropout(x, probability, training is not False), ops.full(x.shape, training is False or probability < 1)
