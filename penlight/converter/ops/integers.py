"""Integer arithmetic that TFLite has no builtin for, or none at 64 bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import BOOL, F32, I32, I64, DType
from penlight.converter.ir.graph import Value


def bitcast(x: Value, dtype: DType) -> Value:
    return k.bitcast(x, to=dtype.name)


def on_words(function: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """Applies a bitwise function of int32 to integers of any width."""
    if a.dtype == I64:
        return bitcast(function(bitcast(a, I32), bitcast(b, I32)), I64)
    return ops.cast(function(ops.cast(a, I32), ops.cast(b, I32)), a.dtype)


def bitwise_xor(a: Value, b: Value) -> Value:
    return ops.not_equal(a, b) if a.dtype == BOOL else k.bitwise_xor(a, b)


def _and_of_words(a: Value, b: Value) -> Value:
    """a + b is (a ^ b) + 2 * (a & b). Halving first keeps the top bit."""
    half_a, half_b = (k.right_shift(x, ops.constant(1, I32)) for x in (a, b))
    return half_a + half_b - k.bitwise_xor(half_a, half_b) + (a % 2) * (b % 2)


def bitwise_and(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a & b
    mask = b.scalar()
    if mask is not None and 0 <= mask < np.iinfo(a.dtype).max and not mask & (mask + 1):
        return a % (b + 1)
    return on_words(_and_of_words, a, b)


def bitwise_or(a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else on_words(lambda x, y: k.bitwise_xor(x, y) + _and_of_words(x, y), a, b)


def _shift_amount(x: Value, amount: Value) -> Value:
    """As in torch, an amount out of range shifts every bit out."""
    bits = 8 * x.dtype.itemsize
    return ops.cast(ops.where((amount < 0) | (amount >= bits), bits, amount), I32)


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    """It wraps around, to 0 in the end."""
    table = np.array([(1 << n) % (1 << 64) for n in range(65)], np.uint64).astype(dtype)
    return ops.take(ops.constant(table), exponent, 0)


def shift_left(x: Value, amount: Value) -> Value:
    return x * _power_of_two(_shift_amount(x, amount), x.dtype)


def shift_right(x: Value, amount: Value) -> Value:
    amount = _shift_amount(x, amount)
    if x.dtype != I64:
        return ops.cast(k.right_shift(ops.cast(x, I32), ops.minimum(amount, 31)), x.dtype)
    shifted = x // _power_of_two(ops.minimum(amount, 62), I64)
    return ops.where(amount > 62, -ops.cast(x < 0, I64), shifted)


def long_floor_divide(a: Value, b: Value) -> Value:
    """Exact int64 division. Each float32 division settles 22 more bits of the quotient."""
    divisor, quotient = ops.cast(b, F32), ops.constant(0, I64)
    for _ in range(2):
        digits = ops.cast(ops.cast(a, F32) / divisor, I64)
        a, quotient = a - digits * b, quotient + digits
    return quotient + ops.cast(ops.round_even((ops.cast(a, F32) - ops.cast(a % b, F32)) / divisor), I64)


def _broadcast(a: Value, b: Value) -> list[Value]:
    return [ops.broadcast_to(x, dims.broadcast(a.shape, b.shape)) for x in (a, b)]


def integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. As in torch, a negative exponent gives 0 unless the base is 1 or -1."""
    base, exponent = _broadcast(base, exponent)

    def step(result: Value, square: Value, rest: Value) -> list[Value]:
        return [ops.where(ops.equal(rest % 2, 1), result * square, result), square * square, rest // 2]

    start = [ops.full_like(base, 1), base, abs(exponent)]
    result, _, _ = ops.while_loop(lambda _, __, rest: ops.reduce_any(rest > 0), step, start)
    return ops.where((exponent < 0) & ops.not_equal(abs(base), 1), 0, result)


def gcd(a: Value, b: Value) -> Value:
    def step(x: Value, y: Value) -> list[Value]:
        return [ops.where(y > 0, y, x), x % ops.maximum(y, 1)]

    return ops.while_loop(lambda _, y: ops.reduce_any(y > 0), step, _broadcast(abs(a), abs(b)))[0]
