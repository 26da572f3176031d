"""Elementary and special functions that have no builtin."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import Value
from penlight.converter.ops import bessel, elementary, loops, special
from penlight.converter.registry import lowers

aten = torch.ops.aten


_partial = functools.partial

_UNARY: dict[Any, Callable[..., Value]] = {
    aten.expm1: elementary.expm1,
    aten.sinh: elementary.sinh,
    aten.cosh: elementary.cosh,
    aten.asin: elementary.asin,
    aten.acos: elementary.acos,
    aten.atan: elementary.atan,
    aten.atanh: elementary.atanh,
    aten.angle: lambda x: ops.keep_nan(ops.where(x < 0, math.pi, 0.0), x),
    aten.erfc: special.erfc,
    aten.erfinv: special.erfinv,
    aten.special_erfcx: special.erfcx,
    aten.special_ndtr: lambda x: special.erfc(x * -math.sqrt(0.5)) * 0.5,
    aten.special_ndtri: special.ndtri,
    aten.lgamma: special.lgamma,
    aten.digamma: special.digamma,
    aten.special_airy_ai: bessel.airy_ai,
    aten.special_spherical_bessel_j0: lambda x: ops.where(
        ops.equal(x, 0), 1.0, ops.where(ops.isinf(x), 0.0, ops.sin(x) / x)
    ),
    aten.i0: _partial(bessel.modified_i, 0),
    aten.special_i1: _partial(bessel.modified_i, 1),
}
for _order in (0, 1):
    _UNARY |= {
        getattr(aten, f"special_i{_order}e"): _partial(bessel.scaled_i, _order),
        getattr(aten, f"special_modified_bessel_i{_order}"): _partial(bessel.modified_i, _order),
        getattr(aten, f"special_modified_bessel_k{_order}"): _partial(bessel.modified_k, _order, scaled=False),
        getattr(aten, f"special_scaled_modified_bessel_k{_order}"): _partial(bessel.modified_k, _order, scaled=True),
        getattr(aten, f"special_bessel_j{_order}"): _partial(bessel.first_kind, _order),
        getattr(aten, f"special_bessel_y{_order}"): _partial(bessel.second_kind, _order),
    }
for _packet, _function in _UNARY.items():
    lowers(_packet.default, promote=1, prefer_torch=True)(_function)

_BINARY: dict[Any, Callable[..., Value]] = {
    aten.atan2.default: elementary.atan2,
    aten.hypot.default: elementary.hypot,
    aten.copysign.Tensor: elementary.copysign,
    aten.copysign.Scalar: elementary.copysign,
    aten.nextafter.default: elementary.nextafter,
    aten.logaddexp.default: elementary.log_add_exp,
    aten.special_zeta: special.zeta,
    aten.igamma.default: lambda a, x: special.incomplete_gammas(a, x)[0],
    aten.igammac.default: lambda a, x: special.incomplete_gammas(a, x)[1],
}
for _op, _function in _BINARY.items():
    lowers(_op, promote=2, prefer_torch=True)(_function)

lowers(aten.signbit.default)(elementary.signbit)
lowers(aten.frexp.Tensor)(elementary.frexp)


@lowers(aten.polygamma.default, prefer_torch=True)
def polygamma(order: int, x: Value) -> Value:
    return special.polygamma(order, ops.cast(x, F32))


Recurrence = Callable[[Value, Value, Value, Value], Value]
"""From x, the degree n and the polynomials of degrees n - 1 and n, to that of degree n + 1."""


def _polynomial(first: Callable[[Value], Value], recurrence: Recurrence, shifted: bool = False) -> Callable[..., Value]:
    def lowering(x: Value, degree: Value) -> Value:
        shape, degree = dims.broadcast(x.shape, degree.shape), ops.cast(degree, I32)
        x = ops.broadcast_to(x * 2 - 1 if shifted else x, shape)

        def step(n: Value, lower: Value, upper: Value) -> list[Value]:
            higher = recurrence(x, ops.cast(n + 1, F32), lower, upper)
            return [ops.where(n < degree, upper, lower), ops.where(n < degree, higher, upper)]

        result, _ = loops.for_each(ops.reduce_max(degree), step, [ops.full(shape, 1.0), first(x)])
        return ops.where(degree < 0, 0.0, result)

    return lowering


def _chebyshev(x: Value, _: Value, lower: Value, upper: Value) -> Value:
    return 2 * x * upper - lower


_POLYNOMIALS = {
    "hermite_polynomial_h": _polynomial(lambda x: 2 * x, lambda x, n, p, q: 2 * x * q - 2 * n * p),
    "hermite_polynomial_he": _polynomial(lambda x: x, lambda x, n, p, q: x * q - n * p),
    "laguerre_polynomial_l": _polynomial(lambda x: 1 - x, lambda x, n, p, q: ((2 * n + (1 - x)) * q - n * p) / (n + 1)),
    "legendre_polynomial_p": _polynomial(lambda x: x, lambda x, n, p, q: ((2 * n + 1) * x * q - n * p) / (n + 1)),
}
for _kind, (_slope, _offset) in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _first = _partial(ops.polynomial, coefficients=(_slope, _offset))
    _POLYNOMIALS[f"chebyshev_polynomial_{_kind}"] = _polynomial(_first, _chebyshev)
    _POLYNOMIALS[f"shifted_chebyshev_polynomial_{_kind}"] = _polynomial(_first, _chebyshev, shifted=True)
for _name, _function in _POLYNOMIALS.items():
    lowers(getattr(aten, f"special_{_name}"), promote=2, prefer_torch=True)(_function)
