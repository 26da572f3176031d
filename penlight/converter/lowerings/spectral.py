"""Fourier transforms, and the short-time transform and its inverse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.complex_values import Complex
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.lowerings.convolution import conv
from penlight.converter.lowerings.strided import unfold
from penlight.converter.ops import Operand, fourier
from penlight.converter.registry import lowers, lowers_complex

aten = torch.ops.aten
prims = torch.ops.prims


_SHIFTED_SUMS = 16
"""Frames that overlap at most this often are added as shifted copies. Others need a scatter."""
_CONVOLVED_LENGTH = 1024
"""A short-time transform up to this length is one convolution."""


def _scale(normalization: int, lengths: Sequence[Dim]) -> Operand:
    """ATen's codes: none, by the root of the length, or by the length."""
    return ops.as_value(dims.product(lengths), F32) ** (-normalization / 2) if normalization else 1.0


def _along(transform: Callable[[Complex], Complex], z: Complex, axes: Sequence[int]) -> Complex:
    for axis in axes:
        z = transform(z.map(ops.moveaxis, axis, -1)).map(ops.moveaxis, -1, axis)
    return z


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(z: Complex, axes: list[int], normalization: int, forward: bool) -> Complex:
    transformed = _along(fourier.forward if forward else fourier.backward, z, axes)
    return transformed * _scale(normalization, [z.shape[axis] for axis in axes])


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(x: Value, axes: list[int], normalization: int, onesided: bool) -> Complex:
    *others, last = axes
    bins = fourier.half_length(x.shape[last]) if onesided else x.shape[last]
    spectrum = fourier.forward_real(ops.moveaxis(x, last, -1), bins).map(ops.moveaxis, -1, last)
    return _along(fourier.forward, spectrum, others) * _scale(normalization, [x.shape[axis] for axis in axes])


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(z: Complex, axes: list[int], normalization: int, length: Dim) -> Value:
    *others, last = axes
    signal = fourier.backward_real(_along(fourier.backward, z, others).map(ops.moveaxis, last, -1), length)
    return ops.moveaxis(signal, -1, last) * _scale(normalization, [length, *(z.shape[axis] for axis in others)])


lowers_complex(prims.fft_c2c.default)(lambda z, *, dim, forward: complex_to_complex(z, dim, 0, forward))
lowers_complex(prims.fft_r2c.default)(lambda x, *, dim, onesided: real_to_complex(x, dim, 0, onesided))
lowers_complex(prims.fft_c2r.default)(lambda z, *, dim, last_dim_size: complex_to_real(z, dim, 0, last_dim_size))


def _full_window(window: Any, width: Dim | None, length: Dim) -> Any:
    width = length if width is None else width
    window = ops.full([width], 1.0) if window is None else window
    before = dims.floor_div(length - width, 2)
    return _each_part(window, ops.pad_axis, 0, before, length - width - before)


def _each_part(x: Any, function: Callable[..., Value], *arguments: Any) -> Any:
    return x.map(function, *arguments) if isinstance(x, Complex) else function(x, *arguments)


@lowers(aten.stft.default)
@lowers_complex(aten.stft.default)
def stft(
    x: Any,
    length: Dim,
    hop: Dim | None,
    width: Dim | None,
    window: Any,
    normalized: bool,
    onesided: bool | None,
    _as_complex: bool | None,
    align_to_window: bool | None,
    *,
    call: Call,
) -> Complex | Value:
    hop = dims.floor_div(length, 4) if hop is None else hop
    if align_to_window and width is not None:
        x = _each_part(x, ops.pad_axis, -1, *[dims.floor_div(length - width, 2)] * 2)
    window = _full_window(window, width, length) * _scale(normalized, [length])
    is_real = not isinstance(x, Complex) and not isinstance(window, Complex)
    bins = fourier.half_length(length) if (is_real if onesided is None else onesided) else length
    if is_real and dims.is_static((length, hop)) and length <= _CONVOLVED_LENGTH:
        filters = (fourier.roots(bins, length, length) * window).map(ops.unsqueeze, 1)
        spectrum = filters.map(lambda weight: conv(ops.unsqueeze(x, -2), weight, None, [hop], [0], [1], 1))
    else:
        frames = _each_part(x, unfold, -1, length, hop)
        spectrum = (
            fourier.forward_real(frames * window, bins) if is_real else fourier.forward(Complex.of(frames) * window)
        )
        spectrum = spectrum.map(ops.swapaxes, -1, -2)
    return spectrum if call.result.is_complex() else ops.stack([spectrum.real, spectrum.imag], -1)


def _overlap_add(frames: Value, hop: int) -> Value:
    *batch, count, length = frames.shape
    total, overlaps = (count - 1) * hop + length, dims.ceil_div(length, hop)
    if overlaps > _SHIFTED_SUMS:
        places = ops.flatten(ops.unsqueeze(ops.arange(count) * hop, 1) + ops.arange(length))
        rows = ops.moveaxis(ops.flatten(frames, -2, -1), -1, 0)
        return ops.moveaxis(ops.put_rows(ops.full((total, *batch), 0.0), places, rows, accumulate=True), 0, -1)
    pieces = ops.chunk(ops.pad_axis(frames, -1, 0, overlaps * hop - length), -1, overlaps)
    shifted = (ops.pad_axis(piece, -2, shift, overlaps - 1 - shift) for shift, piece in enumerate(pieces))
    return ops.narrow(ops.flatten(functools.reduce(ops.add, shifted), -2, -1), -1, 0, total)


@lowers_complex(aten.istft.default)
def istft(
    z: Complex,
    length: int,
    hop: int | None,
    width: int | None,
    window: Any,
    center: bool,
    normalized: bool,
    _onesided: bool | None,
    _samples: Dim | None,
    as_complex: bool,
    *,
    out: TensorType,
) -> Complex | Value:
    hop, window = hop or length // 4, _full_window(window, width, length)
    spectra = z.map(ops.swapaxes, -1, -2)
    frames: Any = fourier.backward(spectra) if as_complex else fourier.backward_real(spectra, length)
    signal = _each_part(frames * (window * _scale(2 - normalized, [length])), _overlap_add, hop)
    envelope = _each_part(
        window * window, lambda w: _overlap_add(ops.broadcast_to(w, spectra.shape[-2:-1] + w.shape), hop)
    )
    start = length // 2 * int(center)
    return _each_part(signal / envelope, ops.pad_axis, -1, -start, out.shape[-1] + start - signal.shape[-1])
