"""Views that are defined by strides: windows, diagonals and `as_strided`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import matrices
from penlight.converter.registry import lowers
from penlight.errors import Unsupported

aten = torch.ops.aten


@lowers(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Value, axis: int, width: Dim, step: Dim) -> Value:
    if x.rank == 0:
        return ops.reshape(x, (1,))
    axis %= x.rank
    count = dims.floor_div(x.shape[axis] - width, step) + 1
    if width == step:
        windows = ops.unflatten(ops.narrow(x, axis, 0, count * width), axis, (count, width))
    else:
        windows = ops.take(x, ops.unsqueeze(ops.arange(count) * step, 1) + ops.arange(width), axis)
    return ops.moveaxis(windows, axis + 1, -1)


def _matrix_last(x: Value, first: int, second: int) -> list[int]:
    pair = [first % x.rank, second % x.rank]
    return [axis for axis in range(x.rank) if axis not in pair] + pair


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Value, offset: Dim, first: int, second: int) -> Value:
    return matrices.diagonal(ops.transpose(x, _matrix_last(x, first, second)), offset)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, values: Value, offset: int, first: int, second: int) -> Value:
    order = _matrix_last(x, first, second)
    arranged = ops.transpose(x, order)
    rows, columns = arranged.shape[-2:]
    down = max(-offset, 0)
    by_row = ops.unsqueeze(ops.pad_axis(ops.cast(values, x.dtype), -1, down, rows - down - values.shape[-1]), -1)
    written = ops.where(ops.equal(matrices.diagonals(rows, columns), offset), by_row, arranged)
    return ops.transpose(written, np.argsort(order).tolist())


@lowers(aten.diag_embed.default)
def diag_embed(values: Value, offset: int, first: int, second: int, *, out: TensorType) -> Value:
    return diagonal_scatter(ops.full(out.shape, 0, out.dtype), values, offset, first, second)


def _addresses(sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Value:
    addresses = ops.as_value(offset, I32)
    for size, stride in zip(sizes, strides, strict=True):
        addresses = ops.unsqueeze(addresses, -1) + ops.arange(size) * stride
    return addresses


def _located(x: Value, call: Call, sizes: list[Dim], strides: list[Dim], offset: Dim | None) -> tuple[list[int], Value]:
    """An order of the axes of `x`, and where each element of the view lies in `x` once it is flat in that order."""
    fake, dim = call.args[0], call.translator.scalars.dim
    own_strides = [dim(stride) for stride in fake.stride()]
    start = 0 if offset is None else offset - dim(fake.storage_offset())
    outside = Unsupported("It reads memory outside of the tensor that it is given. Call it on the whole tensor.")
    order: list[int] = [axis for axis in range(x.rank) if x.shape[axis] == 1]
    for _ in range(x.rank):  # from the innermost axis outwards, for as long as there are no gaps
        span = dims.product(x.shape[axis] for axis in order)
        order[:0] = [axis for axis in range(x.rank) if axis not in order and dims.equal(own_strides[axis], span)][:1]
    if len(order) == x.rank:
        last = dims.tidy(start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))
        if (type(start) is int and start < 0) or (type(excess := dims.tidy(last - x.size)) is int and excess >= 0):
            raise outside
        return order, _addresses(sizes, strides, start)

    def table(shape: Sequence[Dim], steps: Sequence[Dim]) -> np.ndarray:
        shape, steps = ([dims.require_static(n, "size") for n in numbers] for numbers in (shape, steps))
        return np.tensordot(np.array(steps, int), np.indices(shape), 1)

    held, first_places = np.unique(table(x.shape, own_strides), return_index=True)
    wanted = table(sizes, strides) + dims.require_static(start, "offset")
    if not np.isin(wanted, held).all():
        raise outside
    return list(range(x.rank)), ops.constant(first_places[np.searchsorted(held, wanted)], I32)


@lowers(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Value, sizes: list[Dim], strides: list[Dim], offset: Dim | None, *, call: Call) -> Value:
    order, places = _located(x, call, sizes, strides, offset)
    return ops.take(ops.flatten(ops.transpose(x, order)), places, 0)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Value, values: Value, sizes: list[Dim], strides: list[Dim], offset: Dim | None, *, call: Call
) -> Value:
    order, places = _located(x, call, sizes, strides, offset)
    arranged = ops.transpose(x, order)
    written = ops.put_rows(ops.flatten(arranged), ops.flatten(places), ops.flatten(ops.cast(values, x.dtype)))
    return ops.transpose(ops.reshape(written, arranged.shape), np.argsort(order).tolist())
