"""Discrete Fourier transforms of any length along the last axis, as matrix products. None is normalized."""

from __future__ import annotations

import math

import numpy as np

from penlight.converter import ops
from penlight.converter.complex_values import Complex
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value

DENSE_LENGTH = 512
"""Up to here a transform is one product with a stored matrix. Longer ones are split, to keep the file small."""


def _phasors(turns: np.ndarray, period: int) -> np.ndarray:
    """exp(-2 pi i turns / period), with exact zeros: the sign of a rounding error would decide a phase."""
    return np.exp(-2j * np.pi * (turns % period) / period).round(14) + 0.0


def roots(rows: Dim, columns: Dim, period: Dim) -> Complex:
    """The matrix of exp(-2 pi i row column / period)."""
    if dims.is_static((rows, columns, period)):
        return Complex.of(_phasors(np.outer(np.arange(rows), np.arange(columns)), period))
    turns = ops.unsqueeze(ops.arange(rows), 1) * ops.arange(columns) % period
    angles = turns * (-2 * math.pi / ops.as_value(period, F32))
    return Complex(ops.cos(angles), ops.where(ops.equal(turns * 2, period), 0.0, ops.sin(angles)))


def _is_dense(length: Dim) -> bool:
    return dims.is_symbolic(length) or length <= DENSE_LENGTH


def forward(z: Complex) -> Complex:
    length = z.shape[-1]
    if _is_dense(length):
        return z @ roots(length, length, length)
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows == 1:
        return _by_convolution(z)
    columns = length // rows  # Cooley and Tukey
    inner = forward(z.map(ops.unflatten, -1, (rows, columns)).map(ops.swapaxes, -1, -2)) * roots(columns, rows, length)
    return forward(inner.map(ops.swapaxes, -1, -2)).map(ops.swapaxes, -1, -2).map(ops.flatten, -2, -1)


def backward(z: Complex) -> Complex:
    swapped = forward(Complex(z.imag, z.real))
    return Complex(swapped.imag, swapped.real)


def _by_convolution(z: Complex) -> Complex:
    """Bluestein's method, for a prime length."""
    length = z.shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _phasors(np.arange(length) ** 2, 2 * length)
    response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = forward((z * Complex.of(chirp)).map(ops.pad_axis, -1, 0, padded - length))
    convolved = backward(spectrum * Complex.of(np.fft.fft(response) / padded))
    return convolved.map(ops.narrow, -1, 0, length) * Complex.of(chirp)


def half_length(length: Dim) -> Dim:
    return dims.floor_div(length, 2) + 1


def forward_real(x: Value, bins: Dim) -> Complex:
    """The first `bins` frequencies of a real signal."""
    length = x.shape[-1]
    if _is_dense(length):
        return roots(length, bins, length).map(lambda matrix: x @ matrix)
    return forward(Complex.of(x)).map(ops.narrow, -1, 0, bins)


def backward_real(z: Complex, length: Dim) -> Value:
    """The real signal whose spectrum starts with `z`."""
    bins = half_length(length)
    z = z.map(ops.pad_axis, -1, 0, bins - z.shape[-1])
    frequencies = ops.arange(bins)
    copies = ops.where((frequencies > 0) & (frequencies * 2 < length), 2.0, 1.0)  # the mirrored half counts too
    if _is_dense(length):
        matrix = roots(bins, length, length) * ops.unsqueeze(copies, 1)
        return z.real @ matrix.real + z.imag @ matrix.imag
    return backward((z * copies).map(ops.pad_axis, -1, 0, length - bins)).real
