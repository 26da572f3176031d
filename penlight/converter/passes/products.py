"""Rewrites that use the linearity of matrix products to do less work."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import builder, dims
from penlight.converter.ir.dims import Shape
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Node, Value
from penlight.converter.passes.fusion import is_finite, is_moderate, per_channel
from penlight.converter.passes.layout import matching_groups, typical_size
from penlight.converter.passes.rewrite import Rules, may_fold_into, readers, remake, sole_producer

RULES = rule = Rules()
NORMS = norm_rule = Rules()
AFTER_FUSION = late_rule = Rules()
"""These split a layer, so its batch norm and activation must be in it by then."""
_NARROWEST_PART, _MOST_PARTS = 32, 6


def _scale_source(x: Value, factor: Value, depth: int = 0) -> Value | None:
    """`x * factor`, with the factor in the weights of the layer that `x` comes from. None if there is none."""
    node = sole_producer(x, k.fully_connected, k.reshape, k.transpose, k.batch_matmul)
    if node is None or depth > 6:
        return None
    source, *rest = node.operands
    if node.kernel is k.fully_connected:
        foldable = node["activation"] == "NONE" and may_fold_into(rest[0]) and rest[1].constant is not None
        return remake(node, (source, *(part * factor for part in rest))) if foldable else None
    scaled = _scale_source(source, factor, depth + 1)
    return None if scaled is None else remake(node, (scaled, *rest))


@rule(k.mul, k.div)
def fold_scale(kernel: k.Kernel, x: Value, number: Value, *, activation: str) -> Value | None:
    """(linear(x) @ keys) / 8 -> linear'(x) @ keys. This is how attention's scale disappears."""
    known = number.scalar()
    if activation != "NONE" or x.dtype != F32 or number.rank > x.rank or not known or not 1e-6 < abs(known) < 1e6:
        return None
    return _scale_source(x, ops.constant(float(known if kernel is k.mul else 1 / known)))


def _part_of_layer(x: Value, axis: int, first: int, count: int, node: Node | None) -> Value | None:
    """`x` from `first` on along an axis, by the rows of a linear layer that give it. `node` makes `x`."""
    if node is None:
        return None
    source, *parameters = node.operands
    if node.kernel is k.fully_connected:
        is_own = may_fold_into(parameters[0]) and parameters[1].constant is not None
        if axis != x.rank - 1 or count < _NARROWEST_PART or not is_own:
            return None
        return remake(node, (source, *(ops.narrow(rows, 0, first, count) for rows in parameters)))
    above = sole_producer(source, k.fully_connected, k.reshape, k.transpose)
    if node.kernel is k.transpose:
        part = _part_of_layer(source, node["order"][axis], first, count, above)
        return None if part is None else remake(node, [part])
    for old, new in matching_groups(source.shape, x.shape) or () if above else ():
        if len(old) == 1 and new[0] == axis and type(inner := dims.product(x.shape[i] for i in new[1:])) is int:
            part = _part_of_layer(source, old[0], first * inner, count * inner, above)
            return None if part is None else remake(node, [part], shape=k.with_axis(x.shape, axis, count))
    return None


@rule(k.strided_slice)
def split_projection(x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value | None:
    """chunk(linear(x)) -> a linear layer for each part, as for packed queries, keys and values. No part is copied."""
    node, cut = x.made_by(k.fully_connected, k.reshape, k.transpose), [i for i, n in enumerate(size) if n != x.shape[i]]
    if node is None or len(cut) != 1 or not builder.current().owns(node):
        return None
    (axis,), spans = cut, set()
    for reader in readers(x):
        if (
            reader is None
            or reader.kernel is not k.strided_slice
            or reader["size"] != size
            or set(reader["step"]) != {1}
        ):
            return None
        spans.add(reader["begin"][axis])
    if not 1 < len(spans) <= _MOST_PARTS or not dims.is_static((*spans, size[axis])):
        return None
    if any(later - earlier < size[axis] for earlier, later in itertools.pairwise(sorted(spans))):
        return None
    return _part_of_layer(x, axis, begin[axis], size[axis], node)


def _is_normalized(x: Value) -> bool:
    """Whether it was divided by a deviation, and at most scaled since. No offset can cancel much of such a value."""
    while (node := x.made_by(k.mul)) and node.operands[1].constant is not None:
        x = node.operands[0]
    if node := x.made_by(k.div):
        return node.operands[1].made_by(k.sqrt) is not None
    return (node := x.made_by(k.mul)) is not None and any(operand.made_by(k.rsqrt) for operand in node.operands)


@norm_rule(k.fully_connected)
def fold_affine_input(x: Value, weight: Value, bias: Value, *, activation: str) -> Value | None:
    """linear(x * g + b) -> linear'(x), if only such layers read it. This is how a norm's affine part disappears."""
    node = x.made_by(k.add, k.mul)
    if node is None or node["activation"] != "NONE" or not builder.current().owns(node):
        return None
    source, constant = node.operands
    vector = per_channel(source, constant, x.shape[-1])
    if vector is None or source.shape != x.shape or not is_finite(vector):
        return None
    if node.kernel is k.add and not (_is_normalized(source) and is_moderate(vector)):
        return None
    for reader in readers(x):
        if (
            reader is None
            or reader.kernel is not k.fully_connected
            or reader.operands[2].constant is None
            or not may_fold_into(reader.operands[1])
        ):
            return None
    if node.kernel is k.mul:
        return k.fully_connected(source, weight * vector, bias, activation=activation)
    return k.fully_connected(source, weight, k.fully_connected(vector, weight, bias), activation=activation)


@rule(k.reshape)
def keep_batch_axes(x: Value, *, shape: Shape) -> Value | None:
    """reshape(linear(reshape(x))) -> linear(x), for models that flatten their batch around a product."""
    linear = sole_producer(x, k.fully_connected)
    flattening = linear.operands[0].made_by(k.reshape) if linear else None
    if not linear or not flattening or x.rank != 2 or not 2 < len(shape) <= 4 or shape[-1] != x.shape[-1]:
        return None
    source, *parameters = linear.operands
    return remake(linear, (k.reshape(flattening.operands[0], shape=(*shape[:-1], source.shape[-1])), *parameters))


def _repeated_heads(x: Value) -> tuple[Value, int] | None:
    """For keys or values whose heads were each repeated: the heads before that, and how often."""
    merge = x.made_by(k.reshape)
    spread = merge.operands[0].made_by(k.broadcast_to) if merge and x.rank >= 3 else None
    if spread is None or spread.result.rank != x.rank + 1:
        return None
    *batch, heads, count, rows, columns = spread.result.shape
    if type(count) is not int or x.shape != (*batch, heads * count, rows, columns):
        return None
    (original,) = spread.operands
    return (ops.squeeze(original, -3), count) if original.shape == (*batch, heads, 1, rows, columns) else None


@rule(k.batch_matmul)
def share_heads(a: Value, b: Value, *, adj_x: bool, adj_y: bool) -> Value | None:
    """Grouped-query attention: the queries of a group become more rows, and no key or value is repeated."""
    swap = b.made_by(k.transpose)
    swapped = swap is not None and swap["order"] == (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    found = _repeated_heads(swap.operands[0] if swap and swapped else b)
    if found is None or adj_x or a.rank != b.rank or a.shape[-3] != b.shape[-3]:
        return None
    heads, count = found
    rows = ops.reshape(a, (*a.shape[:-3], heads.shape[-3], count * a.shape[-2], a.shape[-1]))
    product = k.batch_matmul(rows, ops.swapaxes(heads, -1, -2) if swapped else heads, adj_y=adj_y)
    return ops.reshape(product, (*product.shape[:-3], *a.shape[-3:-1], product.shape[-1]))


def _enlargement(x: Value) -> Node | None:
    node = sole_producer(x, k.resize_bilinear, k.resize_nearest)
    return node if node and typical_size(x) >= 2 * typical_size(node.operands[0]) else None


def _activated(x: Value, activation: str) -> Value:
    return x if activation == "NONE" else k.KERNELS[activation.lower()](x)


def _mix_channels(x: Value, weight: Value, bias: Value) -> Value:
    """A 1x1 convolution, moved ahead of an enlargement and merged with a linear layer that only widens for it."""
    if (resize := _enlargement(x)) and weight.shape[0] <= 2 * weight.shape[3]:
        return remake(resize, [_mix_channels(resize.operands[0], weight, bias)])
    reshape = sole_producer(x, k.reshape)
    linear = sole_producer(reshape.operands[0] if reshape else x, k.fully_connected)
    if linear and linear["activation"] == "NONE" and may_fold_into(linear.operands[1]):
        source, inner, inner_bias = linear.operands
        if inner.shape[1] <= inner.shape[0] == x.shape[3] and is_moderate(inner_bias):
            outer = ops.flatten(weight, 1)
            merged = k.fully_connected(source, k.batch_matmul(outer, inner), k.fully_connected(inner_bias, outer, bias))
            return ops.reshape(merged, (*x.shape[:3], weight.shape[0]))
    return k.conv_2d(x, weight, bias, stride=(1, 1), dilation=(1, 1), padding="VALID")


@late_rule(k.conv_2d)
def mix_before_enlarging(
    x: Value, weight: Value, bias: Value, *, stride: Any, activation: str, **_: Any
) -> Value | None:
    """conv1x1(cat(resize(a), b)) -> resize(conv1x1(a)) + conv1x1(b), as in the head of a segmentation model."""
    if weight.shape[1:] != (1, 1, x.shape[3]) or stride != (1, 1) or not may_fold_into(weight) or bias.constant is None:
        return None
    join = sole_producer(x, k.concatenate)
    parts = join.operands if join and join["axis"] == 3 else (x,)
    if not any(_enlargement(part) and weight.shape[0] <= 2 * part.shape[3] for part in parts):
        return None
    pieces = ops.split(weight, 3, [part.shape[3] for part in parts])
    biases = [bias, *[ops.zero_bias(weight.shape[0])] * (len(parts) - 1)]
    return _activated(functools.reduce(k.add, map(_mix_channels, parts, pieces, biases)), activation)
