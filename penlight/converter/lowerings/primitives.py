"""The primitives in which torch's reference decompositions end. Most are an ATen op under another name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from penlight.converter import ops
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import elementary
from penlight.converter.registry import decomposes, lowers

aten = torch.ops.aten
prims = torch.ops.prims


_RENAMED = {
    "bessel_i0": aten.i0,
    "bessel_i0e": aten.special_i0e,
    "bessel_i1": aten.special_i1,
    "bessel_i1e": aten.special_i1e,
    "bessel_j0": aten.special_bessel_j0,
    "bessel_j1": aten.special_bessel_j1,
    "erf_inv": aten.erfinv,
    "erfcx": aten.special_erfcx,
    "ndtri": aten.special_ndtri,
    "spherical_bessel_j0": aten.special_spherical_bessel_j0,
    "zeta": aten.special_zeta,
    "shift_left": aten.bitwise_left_shift,
    "shift_right_arithmetic": aten.bitwise_right_shift,
    "transpose": aten.permute,
    "rev": aten.flip,
    "view_of": aten.alias,
    "conj": aten.conj_physical,
}
_SAME_NAME = """
    abs acos acosh asin asinh atan atanh cos cosh bitwise_not ceil conj_physical digamma erf erfc exp expm1 exp2 fill
    floor imag isfinite lgamma log log1p log2 log10 neg real reciprocal round sign signbit sin sinh sqrt tan tanh trunc
    add atan2 bitwise_and bitwise_or bitwise_xor eq fmax fmin fmod frexp gcd ge gt hypot igamma igammac le lt maximum
    minimum mul ne nextafter pow remainder rsqrt sub as_strided as_strided_scatter cat where item
"""


def _as_aten(packet: Any) -> Callable[..., Any]:
    return lambda *args: packet(*args)


for _name, _packet in (_RENAMED | {name: getattr(aten, name) for name in _SAME_NAME.split()}).items():
    decomposes(getattr(prims, _name).default)(_as_aten(_packet))

decomposes(prims.amax.default)(lambda x, axes, **_: x.amax(axes) if axes else x)
decomposes(prims.amin.default)(lambda x, axes, **_: x.amin(axes) if axes else x)
decomposes(prims.sum.default)(lambda x, axes, **_: x.sum(axes) if axes else x)
decomposes(prims.var.default)(lambda x, axes, correction=1, **_: x.var(axes, correction=correction))


@decomposes(prims.div.default)
def divide(a: Any, b: Any) -> torch.Tensor:
    dtype = torch.result_type(a, b)
    return torch.div(a, b, rounding_mode=None if dtype.is_floating_point or dtype.is_complex else "trunc")


@lowers(prims.prod.default)
def product(x: Value, axes: list[int], **_: Any) -> Value:
    return ops.reduce_prod(x, axes)


@lowers(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Value, shape: list[Dim], axes: list[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return ops.broadcast_to(ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@lowers(prims.iota.default)
def iota(length: Dim, *, start: Dim, step: Dim, out: TensorType) -> Value:
    return ops.arange(length, out.dtype) * step + start


@lowers(prims.cbrt.default)
def cube_root(x: Value) -> Value:
    return elementary.with_sign_of(x, abs(x) ** (1 / 3))
