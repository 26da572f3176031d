"""Arithmetic on complex tensors, and the ops that treat their two parts alike."""

from __future__ import annotations

import functools
from typing import Any

import torch

from penlight.converter import ops
from penlight.converter.complex_values import Complex
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.lowerings import creation, shapes, statistics
from penlight.converter.ops import elementary
from penlight.converter.registry import linear, lowers, lowers_complex

aten = torch.ops.aten
prims = torch.ops.prims


linear(*creation.COPIES, *creation.CASTS, *creation.ZEROS, *creation.FILLS, *shapes.RESHAPES, *shapes.SPLITS)
linear(
    *(aten.expand, aten.expand_as, aten.expand_copy, aten.broadcast_to, prims.broadcast_in_dim, aten.repeat),
    *(aten.permute, aten.permute_copy, aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy, aten.numpy_T),
    *(aten.slice.Tensor, aten.slice_copy, aten.select.int, aten.select_copy, aten.narrow.default, aten.unbind.int),
    *(aten.cat.default, aten.stack, aten.flip, aten.roll, aten.repeat_interleave.self_int, aten.copy.default),
    *(aten.constant_pad_nd, aten.pad, aten.unfold, aten.diagonal.default, aten.diag_embed, aten.tril, aten.triu),
    *(aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.masked_select, aten.index_put),
    *(aten.slice_scatter, aten.select_scatter, aten.index_copy.default, aten.where, aten.masked_fill),
    *(aten.as_strided, aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.cumsum.default, aten.neg.default),
)

lowers(aten.conj.default, aten._conj.default, aten.conj_physical.default, aten.real.default)(lambda x: x)
lowers(aten._neg_view.default)(ops.negative)
lowers_complex(aten.real.default)(lambda z: z.real)
lowers_complex(aten.imag.default)(lambda z: z.imag)
lowers_complex(aten.view_as_real.default, aten.view_as_real_copy.default)(lambda z: ops.stack([z.real, z.imag], -1))
lowers_complex(aten.conj.default, aten._conj.default, aten.conj_physical.default, aten._conj_physical.default)(
    lambda z: z.conjugate()
)
lowers_complex(aten.angle.default)(lambda z: elementary.atan2(z.imag, z.real))
lowers_complex(aten.reciprocal.default)(lambda z: Complex.of(1) / z)
lowers_complex(aten.square.default)(lambda z: z * z)
lowers_complex(aten.isnan.default)(lambda z: ops.isnan(z.real) | ops.isnan(z.imag))
lowers_complex(aten.div.Tensor, aten.div.Scalar)(lambda a, b: Complex.of(a) / b)
lowers_complex(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha: Complex.of(a) + Complex.of(b) * alpha)
lowers_complex(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha: Complex.of(a) - Complex.of(b) * alpha)
lowers_complex(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha: Complex.of(b) - Complex.of(a) * alpha)
lowers_complex(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)(
    lambda a, b: a @ b
)
lowers_complex(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(creation.ones)
lowers_complex(aten._assert_tensor_metadata.default)(creation.assertion)
lowers_complex(aten.sym_size.int)(creation.size)


@lowers_complex(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def from_pairs(x: Value) -> Complex:
    return Complex(ops.pick(x, -1, 0), ops.pick(x, -1, 1))


@lowers_complex(aten.complex.default)
def from_parts(real: Value, imag: Value, *, out: TensorType) -> Complex:
    return Complex(real, imag).map(ops.broadcast_to, out.shape)


@lowers_complex(aten.polar.default)
def polar(size: Value, angle: Value) -> Complex:
    return Complex(ops.cos(angle), ops.sin(angle)) * size


@lowers_complex(aten.abs.default)
def magnitude(z: Complex) -> Value:
    return ops.sqrt(z.squared_magnitude())


@lowers_complex(aten.sgn.default)
def direction(z: Complex) -> Complex:
    return z / ops.where(magnitude(z) > 0, magnitude(z), 1.0)


@lowers_complex(aten.mul.Tensor, aten.mul.Scalar)
def multiply(a: Any, b: Any) -> Complex:
    return a * b if isinstance(a, Complex) else Complex.of(b) * a


@lowers_complex(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Any, b: Any) -> Value:
    a, b = Complex.of(a), Complex.of(b)
    return ops.equal(a.real, b.real) & ops.equal(a.imag, b.imag)


lowers_complex(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~equal(a, b))


@lowers_complex(aten.exp.default)
def exp(z: Complex) -> Complex:
    return polar(ops.exp(z.real), z.imag)


@lowers_complex(aten.log.default)
def log(z: Complex) -> Complex:
    return Complex(ops.log(elementary.hypot(z.real, z.imag)), elementary.atan2(z.imag, z.real))


@lowers_complex(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Complex:
    z = Complex.of(base)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        return functools.reduce(multiply, [z] * int(exponent))
    if isinstance(exponent, Complex | complex):
        return exp(log(z) * exponent)
    return polar(magnitude(z) ** exponent, elementary.atan2(z.imag, z.real) * exponent)


lowers_complex(aten.sqrt.default)(lambda z: power(z, 0.5))


@lowers_complex(aten.linalg_vector_norm.default)
def vector_norm(z: Complex, *arguments: Any) -> Value:
    return statistics.vector_norm(magnitude(z), *arguments)
