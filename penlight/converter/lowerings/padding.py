"""Padding in every mode."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Value
from penlight.converter.ops import Operand
from penlight.converter.registry import lowers

aten = torch.ops.aten


_JOINED_COPIES = 4
"""Up to this many copies of an edge are concatenated, which is faster than a gather and suits every delegate."""


def padding_pairs(amounts: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """torch lists padding from the last axis backwards."""
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


@lowers(aten.constant_pad_nd.default)
def constant_pad(x: Value, amounts: list[Dim], fill: Operand) -> Value:
    return ops.pad(x, padding_pairs(amounts), fill)


@lowers(aten.pad.default)
def pad(x: Value, amounts: list[Dim], mode: str, fill: Operand) -> Value:
    if mode == "constant":
        return constant_pad(x, amounts, 0 if fill is None else fill)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](x, amounts)


@lowers(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def reflection_pad(x: Value, amounts: list[Dim]) -> Value:
    pairs = [(0, 0)] * (x.rank - len(amounts) // 2) + padding_pairs(amounts)
    low, high = ([dims.maximum(pair[side], 0) for pair in pairs] for side in (0, 1))
    return ops.pad(k.mirror_pad(x, low=low, high=high), [(dims.minimum(a, 0), dims.minimum(b, 0)) for a, b in pairs])


@lowers(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def replication_pad(x: Value, amounts: list[Dim]) -> Value:
    for axis, (before, after) in enumerate(padding_pairs(amounts), -(len(amounts) // 2)):
        size = x.shape[axis]
        if dims.is_static((before, after)) and 0 <= min(before, after) <= max(before, after) <= _JOINED_COPIES:
            x = ops.concatenate(
                [ops.narrow(x, axis, 0, 1)] * before + [x] + [ops.narrow(x, axis, size - 1, 1)] * after, axis
            )
        else:
            x = ops.take(x, ops.clip(ops.arange(before + size + after) - before, 0, size - 1), axis)
    return x


@lowers(aten._pad_circular.default)
def circular_pad(x: Value, amounts: list[Dim]) -> Value:
    pairs = padding_pairs(amounts)
    x = ops.pad(x, [(dims.minimum(before, 0), dims.minimum(after, 0)) for before, after in pairs])
    for axis, pair in enumerate(pairs, -len(pairs)):
        before, after = (dims.maximum(amount, 0) for amount in pair)
        x = ops.concatenate(
            [ops.narrow(x, axis, x.shape[axis] - before, before), x, ops.narrow(x, axis, 0, after)], axis
        )
    return x
