"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir.dtypes import BOOL, F32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import Operand, elementary, integers, ordering
from penlight.converter.registry import lowers

aten = torch.ops.aten


_UNARY: dict[Any, Callable[..., Value]] = {
    aten.abs.default: ops.absolute,
    aten.neg.default: ops.negative,
    aten.sqrt.default: ops.sqrt,
    aten.rsqrt.default: ops.rsqrt,
    aten.sin.default: ops.sin,
    aten.cos.default: ops.cos,
    aten.tanh.default: ops.tanh,
    aten.sigmoid.default: ops.sigmoid,
    aten.erf.default: ops.erf,
    aten.logical_not.default: ops.logical_not,
    aten.tan.default: elementary.tan,
    aten.exp2.default: lambda x: 2.0**x,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.square.default: lambda x: x * x,
}
for _op, _function in _UNARY.items():
    lowers(_op, promote=1)(_function)

for _op, _rounding in {
    aten.floor.default: ops.floor,
    aten.ceil.default: ops.ceil,
    aten.round.default: ops.round_even,
    aten.trunc.default: ops.trunc,
}.items():
    lowers(_op)(lambda x, rounding=_rounding: rounding(x) if x.dtype == F32 else x)

for _packet, _function in {
    aten.eq: ops.equal,
    aten.ne: ops.not_equal,
    aten.lt: ops.less,
    aten.le: ops.less_equal,
    aten.gt: ops.greater,
    aten.ge: ops.greater_equal,
}.items():
    lowers(_packet.Tensor, _packet.Scalar, promote=2, promote_to="common")(_function)

lowers(aten.mul.Tensor, aten.mul.Scalar, promote=2)(ops.multiply)
lowers(aten.div.Tensor, aten.div.Scalar, promote=2)(ops.divide)
lowers(aten.floor_divide.default, promote=2)(ops.floor_divide)
lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, promote=2)(ops.remainder)
lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, promote=2)(ops.power)
lowers(aten.logical_and.default, promote=2)(ops.logical_and)
lowers(aten.logical_or.default, promote=2)(ops.logical_or)
lowers(aten.logical_xor.default, promote=2)(ops.not_equal)
lowers(aten.fmod.Tensor, aten.fmod.Scalar, promote=2)(ops.truncated_remainder)
lowers(aten.isnan.default)(lambda x: ops.isnan(x) if x.dtype == F32 else ops.full(x.shape, False))
lowers(aten.isinf.default)(lambda x: ops.isinf(x) if x.dtype == F32 else ops.full(x.shape, False))
lowers(aten.isfinite.default)(lambda x: abs(x) < math.inf if x.dtype == F32 else ops.full(x.shape, True))


@lowers(aten.exp.default, promote=1)
def exp(x: Value, *, call: Call) -> Value:
    return elementary.exp(x) if call.keeps_nan else ops.exp(x)


def _logarithm(function: Callable[[Value], Value], odd: bool = False) -> Callable[..., Value]:
    def lowering(x: Value, *, call: Call) -> Value:
        if not call.keeps_nan:
            return function(x)
        result = elementary.unbounded(function(x), x)
        return -elementary.unbounded(-result, -x) if odd else result

    return lowering


lowers(aten.log.default, promote=1)(_logarithm(ops.log))
lowers(aten.log2.default, promote=1)(_logarithm(lambda x: ops.log(x) * (1 / math.log(2))))
lowers(aten.log10.default, promote=1)(_logarithm(lambda x: ops.log(x) * (1 / math.log(10))))
lowers(aten.log1p.default, promote=1, prefer_torch=True)(_logarithm(elementary.log1p))
lowers(aten.acosh.default, promote=1, prefer_torch=True)(_logarithm(elementary.acosh))
lowers(aten.asinh.default, promote=1, prefer_torch=True)(_logarithm(elementary.asinh, odd=True))


@lowers(aten.sign.default, aten.sgn.default)
def sign(x: Value) -> Value:
    if x.dtype == F32:  # torch gives 0 for NaN
        return ops.cast(x > 0, F32) - ops.cast(x < 0, F32)
    return x if x.dtype == BOOL else ops.sign(x)


@lowers(aten.round.decimals)
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    return ops.round_even(x / scale) * scale if decimals < 0 else ops.round_even(x * scale) / scale


def _extreme(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lowering(a: Value, b: Value, *, call: Call) -> Value:
        return ops.keep_nan(function(a, b), a, b) if call.keeps_nan else function(a, b)

    return lowering


def _extreme_of_numbers(beats: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: ops.where(beats(a, b) | ops.isnan(b), a, b)


maximum = lowers(aten.maximum.default, aten.max.other, promote=2)(_extreme(ops.maximum))
minimum = lowers(aten.minimum.default, aten.min.other, promote=2)(_extreme(ops.minimum))
lowers(aten.fmax.default, promote=2)(_extreme_of_numbers(ops.greater))
lowers(aten.fmin.default, promote=2)(_extreme_of_numbers(ops.less))


def _scaled(x: Value, alpha: Operand) -> Value:
    return x if alpha == 1 else x * ops.as_value(alpha, x.dtype)


@lowers(aten.add.Tensor, aten.add.Scalar, promote=2)
def add(a: Value, b: Value, alpha: Operand) -> Value:
    return a + _scaled(b, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar, promote=2)
def sub(a: Value, b: Value, alpha: Operand) -> Value:
    return a - _scaled(b, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, promote=2)
def rsub(a: Value, b: Value, alpha: Operand) -> Value:
    return b - _scaled(a, alpha)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, promote=2)
def divide(a: Value, b: Value, *, rounding_mode: str | None) -> Value:
    if rounding_mode == "trunc":
        return ops.truncated_divide(a, b)
    return a // b if rounding_mode == "floor" else a / b


@lowers(aten.clamp.default, aten.clip.default, aten.hardtanh.default, promote=3)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    return ops.clip(x, low, high)


@lowers(aten.clamp.Tensor, aten.clip.Tensor, promote=3)
def clamp_by_tensors(x: Value, low: Value | None, high: Value | None, *, call: Call) -> Value:
    clamped = ops.clip(x, low, high)
    return ops.keep_nan(clamped, *(v for v in (x, low, high) if v is not None)) if call.keeps_nan else clamped


lowers(aten.clamp_min.default, promote=2)(ops.maximum)
lowers(aten.clamp_max.default, promote=2)(ops.minimum)
lowers(aten.clamp_min.Tensor, promote=2)(maximum)
lowers(aten.clamp_max.Tensor, promote=2)(minimum)


@lowers(aten.addcmul.default, promote=3)
def addcmul(x: Value, a: Value, b: Value, *, value: Operand) -> Value:
    return x + _scaled(a, value) * b


@lowers(aten.addcdiv.default, promote=3)
def addcdiv(x: Value, a: Value, b: Value, *, value: Operand) -> Value:
    return x + _scaled(a, value) / b


@lowers(aten.lerp.Scalar, aten.lerp.Tensor, promote=3)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that both ends are exact."""
    return ops.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@lowers(aten.nan_to_num.default)
def nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if x.dtype != F32:
        return x
    largest = float(np.finfo(F32).max)
    finite = ops.where(x > largest, largest if high is None else high, x)
    return ops.where(ops.isnan(x), nan or 0.0, ops.where(x < -largest, -largest if low is None else low, finite))


@lowers(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(mask: Value, a: Operand, b: Operand, *, out: TensorType) -> Value:
    return ops.where(mask, *ops.promote(a, b, dtype=out.dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Value, mask: Value, fill: Operand) -> Value:
    return ops.where(mask, ops.as_value(fill, x.dtype), x)


for _packet, _function in {
    aten.bitwise_and: integers.bitwise_and,
    aten.bitwise_or: integers.bitwise_or,
    aten.bitwise_xor: integers.bitwise_xor,
    aten.bitwise_left_shift: integers.shift_left,
    aten.bitwise_right_shift: integers.shift_right,
    aten.__lshift__: integers.shift_left,
    aten.__rshift__: integers.shift_right,
}.items():
    lowers(_packet, promote=2)(_function)

lowers(aten.bitwise_not.default)(ordering.mirrored)
lowers(aten.gcd.default, promote=2, prefer_torch=True)(integers.gcd)


@lowers(aten.lcm.default, promote=2, prefer_torch=True)
def lcm(a: Value, b: Value) -> Value:
    return abs(a // ops.maximum(integers.gcd(a, b), 1) * b)
