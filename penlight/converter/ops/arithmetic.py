"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from penlight.converter import kernels as k
from penlight.converter.ir.dtypes import BOOL, F32, DType
from penlight.converter.ir.graph import Value
from penlight.converter.ops.values import Operand, as_value, cast, promote


def _promoting(kernel: k.Kernel, dtype: DType | None = None) -> Callable[..., Value]:
    def function(*operands: Operand) -> Value:
        return kernel(*promote(*operands, dtype=dtype))

    return function


add, subtract, multiply = map(_promoting, (k.add, k.sub, k.mul))
maximum, minimum, remainder = map(_promoting, (k.maximum, k.minimum, k.floor_mod))
negative, absolute, sign = map(_promoting, (k.neg, k.absolute, k.sign))
equal, not_equal, less, less_equal = map(_promoting, (k.equal, k.not_equal, k.less, k.less_equal))
greater, greater_equal = map(_promoting, (k.greater, k.greater_equal))
logical_and, logical_or, logical_not = (_promoting(f, BOOL) for f in (k.logical_and, k.logical_or, k.logical_not))
divide, exp, log, sqrt = (_promoting(f, F32) for f in (k.div, k.exp, k.log, k.sqrt))
sin, cos, tanh, sigmoid = (_promoting(f, F32) for f in (k.sin, k.cos, k.tanh, k.logistic))
floor, ceil, round_even = (_promoting(f, F32) for f in (k.floor, k.ceil, k.round_even))


def rsqrt(x: Operand) -> Value:
    """XNNPACK's RSQRT gives NaN for zero, so it serves only where an epsilon keeps zero away."""
    x = as_value(x, F32)
    node = x.made_by(k.add, k.maximum)
    has_epsilon = node and any((operand.scalar() or 0) > 0 for operand in node.operands)
    return k.rsqrt(x) if has_epsilon or x.constant is not None else 1 / k.sqrt(x)


def where(mask: Operand, a: Operand, b: Operand) -> Value:
    return k.select(as_value(mask, BOOL), *promote(a, b))


def clip(x: Value, low: Operand, high: Operand) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value) -> Value:
    return equal(abs(x), math.inf)


def nan_or_zero(x: Value) -> Value:
    """NaN where `x` is NaN, else 0. Adding it restores the NaN that a builtin dropped, and quantizes harmlessly."""
    return k.relu6(x) * 0


def keep_nan(result: Value, *operands: Value) -> Value:
    """The result, but NaN wherever one of the operands is."""
    for operand in operands:
        if operand.dtype == F32 and (operand.constant is None or np.isnan(operand.constant.load()).any()):
            result = result + nan_or_zero(operand)
    return result


def truncated_remainder(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    size = abs(a) % abs(b)
    return where(a < 0, -size, size)


def truncated_divide(a: Value, b: Value) -> Value:
    return trunc(a / b) if a.dtype == F32 else (a - truncated_remainder(a, b)) // b


def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))


def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = promote(a, b)
    if a.dtype != F32:
        return k.floor_div(a, b)
    # floor(a / b) is off by one where the quotient rounds up to a whole number, as in 1 // 0.1.
    exact = round_even((a - a % b) / b)
    return where(equal(b, 0), a / b, where(isinf(a % b), -1.0, exact))


def power(x: Operand, exponent: Operand) -> Value:
    x, exponent = promote(x, exponent)
    known = exponent.scalar() if exponent.rank <= x.rank else None
    if x.dtype == F32 and known in (0.5, -0.5, -1, -2):
        return sqrt(x) if known == 0.5 else rsqrt(x) if known == -0.5 else 1 / power(x, -known)
    if known is not None and 1 <= known <= (4 if x.dtype == F32 else 64) and known == int(known):
        if known == 1:
            return x
        half = power(x, int(known) // 2)
        return half * half * x if known % 2 else half * half
    return k.power(x, exponent)


def erf(x: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26, and the Taylor series near zero, where that loses relative precision."""
    x = cast(x, F32)
    t = 1 / (1 + 0.3275911 * abs(x))
    tail = t * polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)) * exp(-(x * x))
    series = x * polynomial(x * x, (0.005223978, -0.026866171, 0.112837917, -0.376126389, 1.128379167))
    return where(abs(x) < 0.4, series, where(x < 0, tail - 1, 1 - tail))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, highest power first."""
    result = as_value(coefficients[0], F32)
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result
