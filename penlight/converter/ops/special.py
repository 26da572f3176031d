"""The error functions and the gamma functions."""

from __future__ import annotations

import math

import torch

from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.graph import Value
from penlight.converter.ops.fitting import fitted

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
"""The numbers of even index, from 2 on."""
_EPSILON = 2.0**-24


def _erfcx_of_size(x: Value) -> Value:
    t = 2 / (2 + abs(x))
    return t * fitted(lambda t: torch.special.erfcx(2 / t - 2) / t, t, 0, 1)


def erfc(x: Value) -> Value:
    tail = _erfcx_of_size(x) * ops.exp(-(x * x))
    return ops.where(x < 0, 2 - tail, tail)


def erfcx(x: Value) -> Value:
    return ops.where(x < 0, 2 * ops.exp(x * x) - _erfcx_of_size(x), _erfcx_of_size(x))


def _inverse_erf(x: Value, complement: Value) -> Value:
    """`complement` is 1 - x * x, which the caller computes without cancellation."""

    def ratio(w: torch.Tensor) -> torch.Tensor:
        size = (-torch.expm1(-w)).sqrt()
        return -torch.special.ndtri(torch.exp(-w) / (2 + 2 * size)) / (math.sqrt(2) * size)

    w = -ops.log(complement)
    tail = ops.sqrt(w) * fitted(lambda r: ratio(r**-2) * r, 1 / ops.sqrt(w), 0.09, 5**-0.5)
    return x * ops.where(ops.equal(complement, 0), math.inf, ops.where(w < 5, fitted(ratio, w, 0, 5), tail))


def erfinv(x: Value) -> Value:
    return _inverse_erf(x, (1 - x) * (1 + x))


def ndtri(p: Value) -> Value:
    return _inverse_erf(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


def _angle(x: Value) -> Value:
    """pi * x, less a multiple of pi."""
    return (x - ops.round_even(x)) * math.pi


def lgamma(x: Value) -> Value:
    z = ops.where(x < 0.5, 1 - x, x)
    small = (z - 1) * (z - 2) * fitted(lambda z: torch.lgamma(z) / ((z - 1) * (z - 2)), z, 0.5, 4)
    terms = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI[:4], 1)]
    stirling = (z - 0.5) * (ops.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    direct = ops.where(z < 4, small, stirling + ops.polynomial(1 / (z * z), terms[::-1]) / z)
    reflected = math.log(math.pi) - ops.log(abs(ops.sin(_angle(x)))) - direct
    return ops.where(ops.isinf(x), math.inf, ops.where(x < 0.5, reflected, direct))


def digamma(x: Value) -> Value:
    z = ops.where(x < 0, 1 - x, x)
    far = z + 6
    terms = [number / (2 * n) for n, number in enumerate(_BERNOULLI[:4], 1)]
    logarithm = ops.where(far < math.inf, ops.log(far), far)
    direct = logarithm - 0.5 / far - ops.polynomial(1 / (far * far), [*terms[::-1], 0]) - 1 / z
    for step in range(1, 6):
        direct = direct - 1 / (z + step)
    reflected = direct - math.pi * ops.cos(_angle(x)) / ops.sin(_angle(x))
    return ops.where(x < 0, ops.where(ops.equal(x, ops.floor(x)), math.nan, reflected), direct)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's zeta function: terms are summed until the Euler-Maclaurin formula can give the rest."""
    shape = dims.broadcast(s.shape, q.shape)
    pole = (q <= 0) & ops.equal(q, ops.floor(q))
    undefined = (s < 1) | ((q <= 0) & ~pole & ops.not_equal(s, ops.floor(s)))
    far = ops.minimum(s, 40) + 9

    def step(total: Value, base: Value) -> list[Value]:
        return [ops.where(base < far, total + base**-s, total), ops.where(base < far, base + 1, base)]

    start = [ops.full(shape, 0.0), ops.broadcast_to(ops.where(pole, 1.0, q), shape)]
    total, base = ops.while_loop(lambda _, base: ops.reduce_any(base < far), step, start)
    power = base**-s
    total, term = total + base ** (1 - s) / (s - 1) + power * 0.5, power * s / base
    for n, number in enumerate(_BERNOULLI, 1):
        total = total + term * (number / math.factorial(2 * n))
        term = term * ((s + (2 * n - 1)) / base) * ((s + 2 * n) / base)
    return ops.where(undefined, math.nan, ops.where(pole | ops.equal(s, 1), math.inf, total))


def polygamma(order: int, x: Value) -> Value:
    if order == 0:
        return digamma(x)
    return zeta(ops.constant(order + 1.0), x) * float((-1) ** (order + 1) * math.factorial(order))


def incomplete_gammas(a: Value, x: Value) -> tuple[Value, Value]:
    """The lower and upper regularized functions: by a series below a + 1, else by a continued fraction."""
    shape = dims.broadcast(a.shape, x.shape)
    below = x < a + 1

    def step(n: Value, _: Value, term: Value, series: Value, c: Value, d: Value, fraction: Value) -> list[Value]:
        term = term * x / (a + n)
        top, bottom = n * (a - n), x + 1 - a + 2 * n
        c, d = bottom + top / c, 1 / (bottom + top * d)
        change = ops.where(below, term / series, abs(c * d - 1) * 0.25)
        return [n + 1, ops.reduce_any(change > _EPSILON) & (n < 2000), term, series + term, c, d, fraction * c * d]

    first = 1 / (x + 1 - a)
    start = [ops.broadcast_to(ops.as_value(value), shape) for value in (1.0, 1.0, 1e30, first, first)]
    *_, series, _c, _d, fraction = ops.while_loop(
        lambda _, busy, *__: busy, step, [ops.constant(1.0), ops.constant(True), *start]
    )
    factor = ops.exp(a * ops.log(x) - x - lgamma(a + 1))
    lower = ops.where(ops.equal(x, 0) | ops.isinf(a), 0.0, factor * series)
    upper = ops.where(ops.equal(a, 0) | ops.isinf(x), 0.0, factor * a * fraction)
    by_series = below & (a > 0)
    defined = (a >= 0) & (x >= 0) & (a + x > 0) & ~(ops.isinf(a) & ops.isinf(x))
    return (
        ops.where(defined, ops.where(by_series, lower, 1 - upper), math.nan),
        ops.where(defined, ops.where(by_series, 1 - lower, upper), math.nan),
    )
