"""Rewrites that move work into a layer's weights, padding or fused activation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Node, Value
from penlight.converter.passes.rewrite import Rules, may_fold_into, remake, sole_producer

RULES = rule = Rules()

OUTPUT_AXIS = {k.fully_connected: 0, k.conv_2d: 0, k.transpose_conv: 0, k.depthwise_conv_2d: 3, k.conv_3d: 4}
"""For each layer, the axis of its weight that runs over output channels."""
_LARGEST_OFFSET = 1e4


def _behind_reshapes(x: Value, *kernels: k.Kernel) -> Node | None:
    """The sole producer of `x`, if it has no activation yet."""
    if reshape := sole_producer(x, k.reshape):
        x = reshape.operands[0]
    node = sole_producer(x, *kernels)
    return node if node and node["activation"] == "NONE" else None


def per_channel(x: Value, constant: Value, channels: Dim) -> Value | None:
    """The constant as one number for each channel of `x`, if that is what it is."""
    if constant.constant is None or constant.rank > x.rank or dims.is_symbolic(channels):
        return None
    if constant.size != 1 and not (constant.size == constant.shape[-1] == x.shape[-1] == channels):
        return None
    return ops.broadcast_to(ops.flatten(constant), [channels])


def is_finite(constant: Value) -> bool:
    return constant.constant is not None and bool(np.isfinite(constant.constant.load()).all())


def is_moderate(offset: Value) -> bool:
    """Whether adding it at another step of a sum keeps that sum's precision."""
    return offset.constant is not None and bool((np.abs(offset.constant.load()) <= _LARGEST_OFFSET).all())


@rule(k.add, k.sub, k.mul, k.div)
def fold_into_layer(kernel: k.Kernel, x: Value, constant: Value, *, activation: str) -> Value | None:
    """conv(x, w, b) * s + t -> conv(x, w * s, b * s + t). This is how a batch norm disappears."""
    layer = _behind_reshapes(x, *OUTPUT_AXIS)
    if layer is None or (vector := per_channel(x, constant, layer.result.shape[-1])) is None:
        return None
    source, weight, bias = layer.operands
    if bias.constant is None or not is_finite(kernel(ops.constant(1.0), vector)):
        return None
    if kernel in (k.add, k.sub) and not (is_moderate(vector) and is_moderate(bias)):
        return None
    if kernel in (k.mul, k.div):
        if not may_fold_into(weight):
            return None
        weight = kernel(weight, ops.along(vector, OUTPUT_AXIS[layer.kernel], weight.rank))
    return ops.reshape(remake(layer, (source, weight, kernel(bias, vector)), activation=activation), x.shape)


@rule(k.gather)
def fold_channel_order(x: Value, order: Value, *, axis: int, batch_dims: int) -> Value | None:
    """conv(x, w)[..., order] -> conv(x, w[order]), as before a pixel shuffle."""
    layer = sole_producer(x, k.fully_connected, k.conv_2d, k.transpose_conv)
    if layer is None or order.constant is None or batch_dims or order.rank != 1 or axis != x.rank - 1:
        return None
    source, weight, bias = layer.operands
    if not may_fold_into(weight) or weight.shape[-1] != source.shape[-1] or order.size > weight.shape[0]:
        return None
    return remake(layer, (source, ops.take(weight, order, 0), ops.take(bias, order, 0)))


@rule(k.relu, k.relu6, k.relu_n1_to_1)
def fuse_activation(kernel: k.Kernel, x: Value) -> Value | None:
    """relu(conv(x)) -> conv(x, activation=RELU)."""
    node = _behind_reshapes(x, *OUTPUT_AXIS, k.add, k.sub, k.mul)
    return ops.reshape(remake(node, activation=kernel.name.upper()), x.shape) if node else None


@rule(k.transpose)
def pad_last(x: Value, *, order: tuple[int, ...]) -> Value | None:
    """transpose(pad(x)) -> pad(transpose(x)), which puts the padding next to the layer that can absorb it."""
    if (pad := sole_producer(x, k.pad)) is None:
        return None
    amounts = {side: [pad[side][axis] for axis in order] for side in ("low", "high")}
    return remake(pad, (k.transpose(pad.operands[0], order=order), pad.operands[1]), **amounts)


def same_padding(size: Dim, width: int, step: int) -> tuple[Dim, Dim]:
    total = width - 1 if step == 1 else dims.maximum((dims.ceil_div(size, step) - 1) * step + width - size, 0)
    return dims.floor_div(total, 2), total - dims.floor_div(total, 2)


@rule(k.conv_2d, k.depthwise_conv_2d, k.conv_3d, k.max_pool_2d)
def fuse_padding(kernel: k.Kernel, x: Value, *parameters: Value, **attrs: Any) -> Value | None:
    """conv(pad(x), VALID) -> conv(x, SAME), where the amounts are those of SAME."""
    reshape = x.made_by(k.reshape)  # a 1-D signal is padded before it becomes an image
    lifted = reshape is not None and reshape.operands[0].shape == k.with_axis(x.shape, 1) and x.shape[1] == 1
    pad = (reshape.operands[0] if reshape and lifted else x).made_by(k.pad)
    if pad is None or attrs["padding"] != "VALID" or pad.operands[1].scalar() != (0 if parameters else -math.inf):
        return None
    amounts = list(zip(pad["low"], pad["high"], strict=True))
    if lifted:
        amounts.insert(1, (0, 0))
    if amounts[0] != (0, 0) or amounts[-1] != (0, 0):
        return None
    source = ops.unsqueeze(pad.operands[0], 1) if lifted else pad.operands[0]
    window = attrs.get("window") or parameters[0].shape[slice(3) if kernel is k.conv_3d else slice(1, 3)]
    for axis, (width, step, gap) in enumerate(
        zip(window, attrs["stride"], attrs.get("dilation", (1, 1)), strict=True), 1
    ):
        size, reach = source.shape[axis], (width - 1) * gap + 1
        same_count = dims.floor_div(x.shape[axis] - reach, step) + 1 == dims.ceil_div(size, step)
        if amounts[axis][0] != same_padding(size, reach, step)[0] or not same_count:
            return None
    return kernel(source, *parameters, **{**attrs, "padding": "SAME"})
