"""For `target="ethos-u"`: spellings that Vela puts on the NPU, by its own list of constraints for the Ethos-U55."""

from __future__ import annotations

import functools
import math

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Shape
from penlight.converter.ir.graph import Node, Value
from penlight.converter.passes.rewrite import Rules
from penlight.converter.passes.targets import Fitting, delegates, micro

RULES = rule = Rules()

rule(k.div)(delegates.divide_by_product)


@rule(k.div)
def divide_by_root(x: Value, divisor: Value, *, activation: str) -> Value | None:
    """The NPU has RSQRT, but neither SQRT nor DIV."""
    root = divisor.made_by(k.sqrt)
    return k.mul(x, k.rsqrt(root.operands[0]), activation=activation) if root else None


@rule(k.reduce_mean)
def average_channels_by_product(x: Value, *, axes: tuple[int, ...], keep: bool) -> Value | None:
    """MEAN takes one image at a time, and its channels only if another axis has one entry."""
    if axes != (x.rank - 1,) or not keep or x.rank < 4 or not dims.is_static(x.shape):
        return None
    return ops.linear(x, ops.constant(np.full((1, x.shape[-1]), 1 / x.shape[-1], np.float32)), None)


@rule(k.depth_to_space)
def spread_by_transpose(x: Value, *, block_size: int) -> Value:
    batch, height, width, channels = x.shape
    rows = ops.swapaxes(ops.reshape(x, (batch * height, width, block_size, channels // block_size)), 1, 2)
    return ops.reshape(rows, (batch, height * block_size, width * block_size, channels // block_size**2))


def _interpolation(old: int, new: int, half_pixel: bool, align_corners: bool) -> Value:
    """For each new place, the shares of the old ones."""
    step = (old - 1) / (new - 1) if align_corners and new > 1 else old / new
    places = np.clip((np.arange(new) + 0.5 * half_pixel) * step - 0.5 * half_pixel, 0, old - 1)
    return ops.constant(np.maximum(0, 1 - np.abs(places[:, None] - np.arange(old))).astype(np.float32))


@rule(k.resize_bilinear)
def resize_by_products(x: Value, *, size: Shape, half_pixel: bool, align_corners: bool) -> Value | None:
    """The NPU resizes by a few powers of two. Any other resize is a matrix for each axis."""
    if not dims.is_static((*x.shape, *size)) or math.prod(x.shape[1:3]) == 1:
        return None
    for factor in (2,) if half_pixel else (2, 4, 8):
        if all(
            new - align_corners == factor * (old - align_corners) for old, new in zip(x.shape[1:3], size, strict=True)
        ):
            return None
    for axis, new in zip((1, 2), size, strict=True):
        shares = _interpolation(x.shape[axis], new, half_pixel, align_corners)
        x = ops.swapaxes(ops.linear(ops.swapaxes(x, axis, 3), shares, None), axis, 3)
    return x


def _npu_has(node: Node) -> bool:
    """What Micro lacks. Bytes are quantized numbers to the NPU, which it can move and rescale."""
    moves_bytes = node.kernel in (k.cast, k.transpose, k.strided_slice) and node.operands[0].dtype == np.uint8
    return moves_bytes or node.kernel in (k.gelu, k.relu_n1_to_1)


FITTING = Fitting(RULES, last=[("fit micro", functools.partial(micro.fit_micro, coprocessor_has=_npu_has))])
