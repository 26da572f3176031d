"""Winograd's convolution in stock builtins: fewer products, by more weights.

Along one axis, a tile of m results needs m + 2 products in place of 3m. The input is combined in m + 2 ways, each is
convolved along the other axis with a combination of the weights, and the results are combined again. Doing that along
both axes leaves 1x1 convolutions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.graph import Value
from penlight.converter.passes.rewrite import Rules
from penlight.converter.passes.volumes import MOST_JOINED

RULES = rule = Rules()

_PAIRS = {2: (1,), 4: (1, 2)}
"""By the size of a tile. Its points are these, their negatives, zero and infinity."""
_NARROWEST, _NARROW, _FEWEST_PLACES, _FEW_PLACES = 56, 80, 100, 600
"""Combining costs as the sum of the channels, and saves as their product. Few places do not repay more weights."""
_LARGE_BYTES, _BAND_BYTES, _MOST_BANDS = 4 << 20, 1 << 20, 8


class Tiling(NamedTuple):
    tiles: Mapping[int, int]
    """By axis, the outer one first."""
    band: int = 0
    """How many rows are computed at a time, so that they stay in the cache. 0 is all."""


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray]:
    """For the input and for the weights, by Toom-Cook interpolation."""
    points = [*(sign * point for point in _PAIRS[tile] for sign in (1, -1)), 0]

    def powers(count: int) -> sympy.Matrix:
        return sympy.Matrix([*([sympy.S(x) ** n for n in range(count)] for x in points), [0] * (count - 1) + [1]])

    return np.array(powers(tile + 2).inv().T, float), np.array(powers(3), float)


def _combined(x: Value, taps: np.ndarray, axis: int, step: int, padding: str) -> Value:
    """The same taps on every channel."""
    shape = k.with_axis((1, 1, 1, x.shape[3]), axis, len(taps))
    weight = ops.constant(np.broadcast_to(taps.reshape(*shape[:3], 1), shape), x.dtype)
    attrs = {"stride": k.with_axis((1, 1), axis - 1, step), "dilation": (1, 1), "padding": padding}
    return k.depthwise_conv_2d(x, weight, ops.zero_bias(x.shape[3]), **attrs)


def _results(parts: Sequence[Value], tile: int, activation: str) -> list[Value]:
    """Result n is the sum of each part times its point to the power of n. A point and its negative share their work."""
    pairs, rows = list(zip(parts[:-2:2], parts[1:-2:2], _PAIRS[tile], strict=True)), []
    for n in range(tile):
        terms = [(a - b if n % 2 else a + b, float(point**n)) for a, b, point in pairs]
        *first, last = [x if scale == 1 else x * scale for x, scale in terms] + [parts[-2]] * (n == 0)
        first, last = ([*first, last], parts[-1]) if n == tile - 1 else (first, last)
        rows.append(k.add(functools.reduce(k.add, first), last, activation=activation))
    return rows


def _convolve(x: Value, weight: Value, bias: Value, tiles: Mapping[int, int], activation: str, padding: str) -> Value:
    """`padding` is that of the first axis in `tiles`. Any other has SAME."""
    if not tiles:
        return k.conv_2d(x, weight, bias, stride=(1, 1), dilation=(1, 1), padding="SAME")
    (axis, tile), *rest = tiles.items()
    taps, parts = ops.chunk(weight, axis, 3), list[Value]()
    for row, shares in zip(*_transforms(tile), strict=True):
        mixed = functools.reduce(ops.add, (tap * float(n) for tap, n in zip(taps, shares, strict=True) if n))
        own = ops.zero_bias(bias.shape[0]) if parts else bias  # every result takes the first part once
        parts.append(_convolve(_combined(x, row, axis, tile, padding), mixed, own, dict(rest), "NONE", "SAME"))
    shape = k.with_axis(parts[0].shape, axis, parts[0].shape[axis] * tile)
    whole = ops.reshape(ops.concatenate(_results(parts, tile, activation), axis + 1), shape)
    # SAME spreads the excess of whole tiles over both ends.
    return whole if padding == "VALID" else ops.narrow(whole, axis, -x.shape[axis] % tile // 2, x.shape[axis])


def tiled(x: Value, weight: Value, bias: Value, activation: str, tiling: Tiling) -> Value:
    """A 3x3 convolution with a stride of 1 and SAME padding."""
    if not tiling.band:
        return _convolve(x, weight, bias, tiling.tiles, activation, "SAME")
    height, bands = x.shape[1], []
    for first in range(0, height, tiling.band):
        count = min(tiling.band, height - first)
        low, high = first - 1, first + count + -count % tiling.tiles[1] + 1
        rows = ops.narrow(x, 1, max(low, 0), min(high, height) - max(low, 0))
        rows = ops.pad_axis(rows, 1, max(-low, 0), max(high - height, 0))
        bands.append(ops.narrow(_convolve(rows, weight, bias, tiling.tiles, activation, "VALID"), 1, 0, count))
    groups = range(0, len(bands), MOST_JOINED)
    return ops.concatenate([ops.concatenate(bands[n : n + MOST_JOINED], 1) for n in groups], 1)


def tiling_for(shape: Sequence[int], outputs: int) -> Tiling | None:
    """By timings of single layers on x86-64 with AVX-512. None if the plain convolution is about as fast."""
    batch, height, width, inputs = shape
    breadth, places = 2 * inputs * outputs / (inputs + outputs), batch * height * width
    if breadth < _NARROWEST or places < _FEWEST_PLACES or min(height, width) < 4:
        return None
    rows, columns = (4 if places >= _FEW_PLACES and 8 * (-size % 4) <= size else 2 for size in (height, width))
    size = 4 * places * max(inputs, outputs)
    if size < _LARGE_BYTES:
        return Tiling({1: rows} if breadth < _NARROW and rows == 4 else {1: rows, 2: columns})
    band = rows * math.ceil(height / min(size // _BAND_BYTES, _MOST_BANDS) / rows)
    return Tiling({1: rows, 2: 2 if breadth < _NARROW else columns}, band)


@rule(k.conv_2d)
def convolve_by_tiles(x: Value, weight: Value, bias: Value, *, activation: str, **attrs: Any) -> Value | None:
    is_plain = weight.shape[1:] == (3, 3, x.shape[3]) and {*attrs["stride"], *attrs["dilation"]} == {1}
    if not is_plain or weight.constant is None or not dims.is_static(x.shape[1:]) or x.made_by(k.fake_quant):
        return None
    batch = x.shape[0] if type(x.shape[0]) is int else 1
    if (tiling := tiling_for((batch, *x.shape[1:]), weight.shape[0])) is None:
        return None
    y = tiled(x, weight, bias, activation, tiling)
    return y if attrs["padding"] == "SAME" else ops.pad(y, [(-1, -1), (-1, -1), (0, 0)])
