"""Rewrites of elementwise arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value
from penlight.converter.passes.rewrite import Rules

RULES = rule = Rules()

POINTWISE = [kernel for kernel in k.KERNELS.values() if kernel.layout is k.Layout.POINTWISE]
_INSPECTED_ELEMENTS = 1 << 20


def uniform(x: Value) -> Any:
    """The number that fills a constant, else None."""
    if x.constant is None or not 0 < x.size <= _INSPECTED_ELEMENTS:
        return None
    array = x.constant.load()
    first = array.flat[0]
    return first.item() if first == array.flat[-1] and (array == first).all() else None


def _stretched(x: Value, *others: Value) -> Value:
    return ops.broadcast_to(x, dims.broadcast(x.shape, *(other.shape for other in others)))


@rule(k.add, k.mul, k.logical_and, k.logical_or)
def constant_last(kernel: k.Kernel, a: Value, b: Value, **attrs: Any) -> Value | None:
    """2 * x -> x * 2, so that other rules look on one side only."""
    return kernel(b, a, **attrs) if a.constant is not None and b.constant is None else None


@rule(k.add, k.sub, k.mul, k.div, k.logical_and, k.logical_or)
def drop_neutral_operand(kernel: k.Kernel, x: Value, other: Value, activation: str = "NONE") -> Value | None:
    """x + 0, x * 1, x & True -> x."""
    neutral = kernel in (k.mul, k.div, k.logical_and)
    return _stretched(x, other) if activation == "NONE" and uniform(other) == neutral else None


@rule(k.select)
def select_by_known_mask(mask: Value, a: Value, b: Value) -> Value | None:
    """where(True, a, b) -> a."""
    known = uniform(mask)
    return None if known is None else _stretched(a if known else b, mask, a, b)


@rule(k.select)
def select_by_negated_mask(mask: Value, a: Value, b: Value) -> Value | None:
    """where(~m, a, b) -> where(m, b, a)."""
    return k.select(node.operands[0], b, a) if (node := mask.made_by(k.logical_not)) else None


@rule(k.div)
def divide_by_constant(x: Value, divisor: Value, *, activation: str) -> Value | None:
    """x / 4 -> x * 0.25. Other divisors stay: 49 * (1 / 49) is not 1, and a floor may follow."""
    known = divisor.scalar()
    exact = known and math.isfinite(known) and abs(math.frexp(known)[0]) == 0.5 and abs(known) > 1e-30
    return k.mul(x, 1 / divisor, activation=activation) if exact else None


@rule(k.cast)
def merge_casts(x: Value, *, to: str) -> Value | None:
    """cast(cast(x)) -> cast(x), if the first loses nothing."""
    if (node := x.made_by(k.cast)) and np.can_cast(node.operands[0].dtype, x.dtype, "safe"):
        return k.cast(node.operands[0], to=to)
    return None


@rule(*POINTWISE)
def broadcast_late(kernel: k.Kernel, *operands: Value, **attrs: Any) -> Value | None:
    """f(broadcast(x), y) -> f(x, y), which broadcasts by itself, and a broadcast after it only if still needed."""
    smaller = [node.operands[0] if (node := x.made_by(k.broadcast_to)) else _without_repeats(x) for x in operands]
    if all(a is b for a, b in zip(smaller, operands, strict=True)):
        return None
    shape, reached = (dims.broadcast(*(x.shape for x in group)) for group in (operands, smaller))
    if shape != reached and not any(x.made_by(k.broadcast_to) for x in operands):
        return None
    return ops.broadcast_to(kernel(*smaller, **attrs), shape)


def _without_repeats(x: Value) -> Value:
    """A folded constant, with size 1 on each axis along which it does not vary."""
    if (
        x.constant is None
        or not 1 < x.size <= _INSPECTED_ELEMENTS
        or (x.constant.origin == x.constant.key and x.constant.name)
    ):
        return x
    array = x.constant.load()
    for axis in range(x.rank):
        if x.shape[axis] > 1 and (array == array.take([0], axis)).all():
            x, array = ops.narrow(x, axis, 0, 1), array.take([0], axis)
    return x


@rule(k.minimum)
def clamp_as_activation(x: Value, high: Value) -> Value | None:
    """min(max(x, 0), 6) -> relu6(x), and likewise for -1 to 1."""
    node = x.made_by(k.maximum, k.relu)
    if node is None or x.dtype != F32 or high.rank > x.rank:
        return None
    low = 0 if node.kernel is k.relu else node.operands[1].scalar()
    activation = {(0, 6): k.relu6, (-1, 1): k.relu_n1_to_1}.get((low, high.scalar()))
    return ops.reshape(activation(node.operands[0]), x.shape) if activation else None


def _bounds(x: Value, depth: int = 0) -> tuple[float, float]:
    """Numbers between which all elements lie."""
    if x.constant is not None and 0 < x.size <= _INSPECTED_ELEMENTS:
        return float(x.constant.load().min()), float(x.constant.load().max())
    node = x.node
    if node is None or depth > 12 or x.dtype != F32 or not (node.kernel.moves_data or node.kernel in (k.add, k.sub)):
        return -math.inf, math.inf
    lows, highs = zip(*(_bounds(operand, depth + 1) for operand in node.operands[node.kernel.data]), strict=True)
    if node.kernel.moves_data:
        return min(lows), max(highs)
    low, high = (sum(lows), sum(highs)) if node.kernel is k.add else (lows[0] - highs[1], highs[0] - lows[1])
    return (min(low, 0), max(high, 0)) if max(-low, high) <= np.finfo(F32).max else (-math.inf, math.inf)


@rule(k.equal, k.not_equal)
def never_minus_infinity(kernel: k.Kernel, x: Value, other: Value) -> Value | None:
    """max(mask) != -inf -> True for a mask made of finite numbers, so attention needs no care for empty rows."""
    if other.scalar() == -math.inf and _bounds(x)[0] > -math.inf and not dims.depends_on_data(x.shape):
        return ops.full(dims.broadcast(x.shape, other.shape), kernel is k.not_equal)
    return None
