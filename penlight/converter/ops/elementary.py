"""Elementary functions that TFLite lacks, accurate near zero too, and functions of a float's bits."""

from __future__ import annotations

import math

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import Value
from penlight.converter.ops.integers import bitcast

_MANTISSA_BITS = 23
_LARGEST = 3.4028234663852886e38
_HALF_PI = (3217 / 2**11, -1196 / 2**28, math.pi / 2 - 3217 / 2**11 + 1196 / 2**28)
"""In parts, the first two so short that their products with a whole number below 4096 are exact."""


def exp(x: Value) -> Value:
    """XNNPACK's EXP turns NaN into 0."""
    return ops.keep_nan(ops.exp(x), x)


def unbounded(result: Value, x: Value) -> Value:
    """The result, but NaN or +inf wherever x is. XNNPACK's LOG turns both into about 88."""
    return result + k.relu(x - _LARGEST)


def log1p_of_fraction(x: Value) -> Value:
    """For x from -0.5 to 1, a fit to 2 atanh(x / (x + 2)). LOG's error near 1 would swamp a small x."""
    ratio = x / (x + 2)
    return ratio * ops.polynomial(ratio * ratio, (0.2815778, 0.2796516, 0.400246, 0.6666632, 2.0))


def log1p(x: Value) -> Value:
    return ops.where(abs(x) < 0.5, log1p_of_fraction(x), ops.log(x + 1))


def expm1(x: Value) -> Value:
    series = x * ops.polynomial(x, [1 / math.factorial(n) for n in range(7, 0, -1)])
    return ops.where(abs(x) >= 0.35, ops.exp(x) - 1, series)


def log_add_exp(a: Value, b: Value) -> Value:
    gap = ops.where(ops.equal(a, b), 0.0, -abs(a - b))  # equal infinities have no difference
    return ops.keep_nan(ops.maximum(a, b) + log1p_of_fraction(ops.exp(gap)), gap)


def with_sign_of(x: Value, size: Value) -> Value:
    return ops.where(x < 0, -size, size)


def _half_exponentials(x: Value) -> tuple[Value, Value]:
    """exp(|x|) / 2 and exp(-|x|) / 2, without overflowing early."""
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root, 0.5 / root / root


def sinh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    series = x * ops.polynomial(x * x, [1 / math.factorial(n) for n in (9, 7, 5, 3, 1)])
    return ops.where(abs(x) < 1, series, with_sign_of(x, large - small))


def cosh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return large + small


def tan(x: Value) -> Value:
    """Near a pole COS has too few digits, so a series in the distance to the pole takes over."""
    quarters = 2 * ops.floor(x * (1 / math.pi)) + 1
    gap = x
    for part in _HALF_PI:
        gap = gap - quarters * part
    near_pole = (abs(gap) < 0.1) & (abs(x) < 6000)
    return ops.where(near_pole, gap * (1 / 3 + gap * gap * (1 / 45)) - 1 / gap, ops.sin(x) / ops.cos(x))


def atan2(y: Value, x: Value) -> Value:
    shape = dims.broadcast(y.shape, x.shape)
    return k.atan2(ops.broadcast_to(y, shape), ops.broadcast_to(x, shape))


def atan(x: Value) -> Value:
    return atan2(x, ops.constant(1.0))


def asin(x: Value) -> Value:
    return atan2(x, ops.sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(ops.sqrt((1 - x) * (1 + x)), x)


def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + ops.sqrt(1 + size * size)))
    return with_sign_of(x, ops.where(size > 1e9, ops.log(size) + math.log(2), moderate))


def acosh(x: Value) -> Value:
    excess = x - 1
    return ops.where(x > 1e9, ops.log(x) + math.log(2), log1p(excess + ops.sqrt(excess) * ops.sqrt(x + 1)))


def atanh(x: Value) -> Value:
    return ops.keep_nan((log1p(x) - log1p(-x)) * 0.5, x)


def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    large, small = ops.where(a > b, a, b), ops.where(a > b, b, a)
    ratio = ops.where(ops.equal(a, b), 1.0, small / large)
    return ops.where(ops.isinf(a) | ops.isinf(b), math.inf, large * ops.sqrt(1 + ratio * ratio))


def signbit(x: Value) -> Value:
    return (bitcast(x, I32) if x.dtype == F32 else x) < 0


def copysign(x: Value, sign: Value) -> Value:
    return ops.where(signbit(sign), -abs(x), abs(x))


def frexp(x: Value) -> tuple[Value, Value]:
    ordinary = (abs(x) > 0) & (abs(x) < math.inf)
    tiny = abs(x) < 2.0**-100  # subnormal numbers have no exponent to read
    scaled = ops.where(tiny, x * 2.0**32, x)
    exponent = bitcast(abs(scaled), I32) // (1 << _MANTISSA_BITS) - 126
    mantissa = bitcast(bitcast(scaled, I32) - exponent * (1 << _MANTISSA_BITS), F32)
    return ops.where(ordinary, mantissa, x), ops.where(ordinary, exponent - ops.cast(tiny, I32) * 32, 0)


def nextafter(x: Value, target: Value) -> Value:
    outwards = ops.cast(ops.equal(target > x, x > 0), I32)
    from_zero = ops.cast(target < 0, I32) * -(2**31) + 1
    moved = bitcast(ops.where(ops.equal(x, 0), from_zero, bitcast(x, I32) + (outwards * 2 - 1)), F32)
    return ops.where(ops.isnan(x), x, ops.where((x < target) | (x > target), moved, target))


def round_to_precision(x: Value, mantissa_bits: int, smallest_normal: float, largest: float) -> Value:
    """The nearest number of a narrower float type, ties to even."""
    unit = 1 << (_MANTISSA_BITS - mantissa_bits)
    bits = bitcast(abs(x), I32)
    rounded = bitcast((bits + (unit // 2 - 1) + bits // unit % 2) // unit * unit, F32)
    if (spacing := smallest_normal / 2**mantissa_bits) > 2.0**-126:
        rounded = ops.where(abs(x) < smallest_normal, ops.round_even(abs(x) / spacing) * spacing, rounded)
    return ops.where(abs(x) > 0, with_sign_of(x, ops.where(rounded > largest, math.inf, rounded)), x)
