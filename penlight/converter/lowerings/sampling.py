"""Reading images at fractional places: `grid_sample`, and torchvision's `roi_align`, `roi_pool` and `deform_conv2d`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.lowerings.resize import Taps, cubic_taps, linear_taps
from penlight.converter.ops import loops
from penlight.converter.registry import lowers

aten = torch.ops.aten


_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _sample(images: Value, taps: Sequence[Taps], batch: Value | None = None) -> Value:
    """The weighted sum over all combinations of each axis's taps. A tap outside the image reads zero.

    `images` is channels-last. The taps' first axis runs over the batch, unless `batch` names each one's image.
    """
    sizes = images.shape[1:-1]
    axes = [
        [
            (
                ops.clip(ops.cast(place, I32), 0, size - 1) * dims.product(sizes[axis + 1 :]),
                weight * ops.cast((place >= 0) & (place < size), F32),
            )
            for place, weight in choices
        ]
        for axis, (choices, size) in enumerate(zip(taps, sizes, strict=True))
    ]
    batch = ops.along(ops.arange(images.shape[0]), 0, taps[0][0][0].rank) if batch is None else batch
    axes[0] = [(place + batch * dims.product(sizes), weight) for place, weight in axes[0]]
    pixels, terms = ops.flatten(images, 0, -2), []
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        weight = ops.unsqueeze(functools.reduce(ops.multiply, weights), -1)
        terms.append(ops.take(pixels, functools.reduce(ops.add, places), 0) * weight)
    return functools.reduce(ops.add, terms)


def _into_image(places: Value, size: Dim, padding: int, align_corners: bool) -> Value:
    if padding == _REFLECTION:
        edge, span = (0.0, dims.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        places = (span - abs(abs(places - edge) % (2 * span) - span)) + edge
    return places if padding == _ZEROS else ops.clip(places, 0, size - 1)


@lowers(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *, out: TensorType) -> Value:
    points, taps = ops.flatten(grid, 1, -2), []
    for axis, size in enumerate(x.shape[2:]):
        unit = ops.pick(points, -1, x.rank - 3 - axis) + 1  # the grid lists x first
        places = unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5
        if mode == _CUBIC:
            taps.append(
                [(_into_image(tap, size, padding, align_corners), weight) for tap, weight in cubic_taps(places)]
            )
        else:
            places = _into_image(places, size, padding, align_corners)
            taps.append(linear_taps(places) if mode == _LINEAR else [(ops.round_even(places), ops.constant(1.0))])
    return ops.moveaxis(ops.unflatten(_sample(ops.moveaxis(x, 1, -1), taps), 1, out.shape[2:]), -1, 1)


@lowers("torchvision::roi_align")
def roi_align(x: Value, rois: Value, scale: float, height: Dim, width: Dim, ratio: int, aligned: bool) -> Value:
    """Averages a grid of samples in each cell. Without a fixed ratio, a loop runs over the largest box's grid."""
    images, batch = ops.moveaxis(x, 1, -1), ops.along(ops.cast(ops.pick(rois, 1, 0), I32), 0, 3)
    left, top, right, bottom = (ops.along(ops.pick(rois, 1, i), 0, 3) * scale - 0.5 * aligned for i in range(1, 5))
    cell_height, cell_width = (
        (extent if aligned else ops.maximum(extent, 1)) / count
        for extent, count in ((bottom - top, height), (right - left, width))
    )
    down, across = (ops.constant(ratio, F32) if ratio > 0 else ops.ceil(cell) for cell in (cell_height, cell_width))
    most_down, most_across = (
        ratio if ratio > 0 else ops.cast(ops.reduce_max(ops.pad(ops.flatten(n), [(0, 1)])), I32) for n in (down, across)
    )

    def taps(axis: int, start: Value, cell: Value, count: Dim, sample: Value, samples: Value) -> Taps:
        size = images.shape[axis]
        places = (
            start + ops.along(ops.arange(count, F32), axis, 3) * cell + (sample + 0.5) * cell / ops.maximum(samples, 1)
        )
        counts = ops.cast((places >= -1) & (places <= size) & (sample < samples), F32) / ops.maximum(samples, 1)
        return [(place, weight * counts) for place, weight in linear_taps(ops.clip(places, 0, size - 1))]

    def step(index: Value, total: Value) -> list[Value]:
        vertical = taps(1, top, cell_height, height, index // most_across, down)
        horizontal = taps(2, left, cell_width, width, index % most_across, across)
        return [total + _sample(images, [vertical, horizontal], batch)]

    nothing = ops.full((rois.shape[0], height, width, x.shape[1]), 0.0)
    return ops.moveaxis(loops.for_each(most_down * most_across, step, [nothing])[0], -1, 1)


@lowers("torchvision::roi_pool")
def roi_pool(x: Value, rois: Value, scale: float, height: Dim, width: Dim) -> list[Value | None]:
    """The maximum over each cell's pixels. A loop runs over the largest cell, and smaller ones repeat their edge."""
    pixels, batch = ops.flatten(ops.moveaxis(x, 1, -1), 0, -2), ops.along(ops.cast(ops.pick(rois, 1, 0), I32), 0, 3)
    corners = [ops.along(ops.pick(rois, 1, i), 0, 3) * scale for i in range(1, 5)]
    left, top, right, bottom = (ops.trunc(c + ops.where(c < 0, -0.5, 0.5)) for c in corners)

    def cells(axis: int, first: Value, last: Value, count: Dim) -> tuple[Value, Value, Value]:
        index, cell = (
            ops.along(ops.arange(count, F32), axis, 3),
            ops.maximum(last - first + 1, 1) / ops.full_like(first, count),
        )
        edges = (ops.floor(index * cell), ops.ceil((index + 1) * cell))
        start, stop = (ops.cast(ops.clip(edge + first, 0, x.shape[axis + 1]), I32) for edge in edges)
        return start, stop, ops.reduce_max(ops.pad(ops.flatten(stop - start), [(0, 1)]))

    (upper, lower, most_down), (near, far, most_across) = cells(1, top, bottom, height), cells(2, left, right, width)

    def step(index: Value, best: Value) -> list[Value]:
        row = ops.maximum(ops.minimum(upper + index // most_across, lower - 1), 0)
        column = ops.maximum(ops.minimum(near + index % most_across, far - 1), 0)
        return [ops.maximum(best, ops.take(pixels, (batch * x.shape[2] + row) * x.shape[3] + column, 0))]

    lowest = ops.full((rois.shape[0], height, width, x.shape[1]), np.finfo(np.float32).min)
    (best,) = loops.for_each(most_down * most_across, step, [lowest])
    return [ops.moveaxis(ops.where(ops.unsqueeze((lower > upper) & (far > near), -1), best, 0.0), -1, 1), None]


@lowers("torchvision::deform_conv2d")
def deform_conv2d(
    x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *settings: Any, out: TensorType
) -> Value:
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, use_mask = settings[6:]
    batch, channels = x.shape[:2]
    window, positions = weight.shape[2:], dims.product(out.shape[2:])
    planes, tap_count = batch * offset_groups, math.prod(window)
    offsets = ops.reshape(offsets, (planes, tap_count, 2, positions))
    taps = []
    for axis, tap in enumerate(np.indices(window).reshape(2, -1, 1)):
        starts = ops.along(ops.arange(out.shape[2 + axis]) * stride[axis] - padding[axis], axis, 2)
        regular = ops.flatten(ops.broadcast_to(starts, out.shape[2:])) + ops.constant(tap * dilation[axis], I32)
        taps.append(linear_taps(ops.pick(offsets, 2, axis) + regular))
    images = ops.moveaxis(ops.reshape(x, (planes, channels // offset_groups, *x.shape[2:])), 1, -1)
    samples = _sample(images, taps)
    if use_mask:
        samples = samples * ops.reshape(mask, (planes, tap_count, positions, 1))
    columns = ops.reshape(ops.moveaxis(samples, -1, 1), (batch, groups, weight.shape[1] * tap_count, positions))
    filters = ops.reshape(weight, (groups, weight.shape[0] // groups, -1))
    return ops.reshape(filters @ columns, out.shape) + ops.along(bias, 1, 4)
