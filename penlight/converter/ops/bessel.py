"""Bessel functions of orders 0 and 1, and the Airy function. Each is fitted near zero, and in 1 / x beyond."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, special

from penlight.converter import ops
from penlight.converter.ir.graph import Value
from penlight.converter.ops.elementary import with_sign_of
from penlight.converter.ops.fitting import fitted

_FAR = 8.0
_I, _SCALED_I = (special.i0, special.i1), (special.i0e, special.i1e)
_K = (special.modified_bessel_k0, special.modified_bessel_k1)
_SCALED_K = (special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1)
_J, _Y = (special.bessel_j0, special.bessel_j1), (special.bessel_y0, special.bessel_y1)


def _near(function: Callable[[Tensor], Tensor], order: int, x: Value, end: float) -> Value:
    """For a function that starts like x ** order."""
    return x * fitted(lambda x: function(x) / x, x, 0, end) if order else fitted(function, x, 0, end)


def _beyond(function: Callable[[Tensor], Tensor], x: Value, start: float) -> Value:
    """For a function that falls like 1 / sqrt(x)."""
    return fitted(lambda r: function(1 / r) / r.sqrt(), 1 / x, 0, 1 / start) / ops.sqrt(x)


def _logarithmic(
    function: Callable[[Tensor], Tensor], partner: Callable[[Tensor], Tensor], order: int, x: Value, end: float
) -> Value:
    """For a function that is log(x) * partner(x) plus a smooth one over x ** order."""
    smooth = fitted(lambda x: (function(x) - x.log() * partner(x)) * x**order, x, 0, end)
    return ops.log(x) * _near(partner, order, x, end) + (smooth / x if order else smooth)


def scaled_i(order: int, x: Value) -> Value:
    size = abs(x)
    result = ops.where(size < _FAR, _near(_SCALED_I[order], order, size, _FAR), _beyond(_SCALED_I[order], size, _FAR))
    return with_sign_of(x, result) if order else result


def modified_i(order: int, x: Value) -> Value:
    root = ops.exp(abs(x) * 0.5)
    return scaled_i(order, x) * root * root


def modified_k(order: int, x: Value, *, scaled: bool) -> Value:
    near = _logarithmic(_K[order], lambda x: _I[order](x) * (2 * order - 1), order, x, 2)
    far = _beyond(_SCALED_K[order], x, 2)
    result = ops.where(x < 2, near * ops.exp(x), far) if scaled else ops.where(x < 2, near, far * ops.exp(-x))
    return ops.where(ops.equal(x, 0), math.inf, result)


def _waves(order: int, x: Value) -> tuple[Value, Value]:
    """J and Y for large x, as slowly varying mixtures of a sine and a cosine."""
    j, y = _J[order], _Y[order]
    even = _beyond(lambda x: j(x) * x.cos() + y(x) * x.sin(), x, _FAR)
    odd = _beyond(lambda x: y(x) * x.cos() - j(x) * x.sin(), x, _FAR)
    return even * ops.cos(x) - odd * ops.sin(x), even * ops.sin(x) + odd * ops.cos(x)


def first_kind(order: int, x: Value) -> Value:
    size = abs(x)
    result = ops.where(size < _FAR, _near(_J[order], order, size, _FAR), _waves(order, size)[0])
    return with_sign_of(x, result) if order else result


def second_kind(order: int, x: Value) -> Value:
    near = _logarithmic(_Y[order], lambda x: _J[order](x) * (2 / math.pi), order, x, _FAR)
    return ops.where(ops.equal(x, 0), -math.inf, ops.where(x < _FAR, near, _waves(order, x)[1]))


def airy_ai(x: Value) -> Value:
    root = ops.sqrt(abs(x))
    phase, envelope = abs(x) * root * (2 / 3), 1 / ops.sqrt(root * math.pi)
    terms = [math.gamma(3 * n + 0.5) / (54**n * math.factorial(n) * math.gamma(n + 0.5)) for n in range(8)]
    scaled = fitted(lambda r: special.airy_ai(r * r) * torch.exp(r**3 * (2 / 3)), root, 0, math.sqrt(6))
    decaying = ops.where(x < 6, scaled, envelope * 0.5 * ops.polynomial(-1 / phase, terms[::-1])) * ops.exp(-phase)
    even, odd = (ops.polynomial(-1 / (phase * phase), terms[start::2][::-1]) for start in (0, 1))
    waving = envelope * (ops.cos(phase - math.pi / 4) * even + ops.sin(phase - math.pi / 4) * odd / phase)
    result = ops.where(x < 0, ops.where(x < -6, waving, fitted(special.airy_ai, x, -6, 0)), decaying)
    return ops.where(ops.isinf(x), math.nan, result)
