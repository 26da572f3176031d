"""Views, slices, joins and padding."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops.parts import read_row, read_run, write_run
from penlight.converter.registry import lowers

aten = torch.ops.aten
prims = torch.ops.prims


RESHAPES = (
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.view_copy.default),
    *(aten.view_as.default, aten.reshape_as.default, aten._reshape_alias.default, aten.ravel.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default, aten.unsqueeze_copy.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy),
    *(prims.reshape.default, prims.squeeze.default, prims.split_dim.default),
    *(prims.collapse.default, prims.collapse_view.default),
)


@lowers(*RESHAPES)
def reshape(x: Value, *_: Any, out: TensorType) -> Value:
    return ops.reshape(x, [-1 if size is None else size for size in out.shape])


@lowers(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default, aten.expand_copy.default)
def expand(x: Value, _: Any, *, out: TensorType) -> Value:
    return ops.broadcast_to(x, out.shape)


lowers(aten.permute.default, aten.permute_copy.default)(ops.transpose)
lowers(aten.transpose.int, aten.transpose_copy.int)(ops.swapaxes)
lowers(aten.flip.default)(ops.flip)


@lowers(aten.stack.default)
def stack(parts: list[Value], axis: int, *, out: TensorType) -> Value:
    return ops.stack(ops.promote(*parts, dtype=out.dtype), axis)


@lowers(aten.resize.default, aten.resize_as.default, prims.resize.default)
def resize_storage(x: Value, *_: Any, out: TensorType) -> Value:
    return ops.reshape(ops.pad(ops.flatten(x), [(0, dims.product(out.shape) - x.size)]), out.shape)


@lowers(aten.t.default, aten.t_copy.default, aten.numpy_T.default)
def reverse_axes(x: Value) -> Value:
    return ops.transpose(x, range(x.rank)[::-1])


def _position(index: Dim, size: Dim) -> Dim:
    """Counts a negative index from the end."""
    if not dims.is_symbolic(index):
        return index + size if index < 0 else index
    if index.is_nonnegative:
        return index
    return index + size if index.is_negative else index - dims.maximum(dims.minimum(index, 0), -1) * size


def slice_start(start: Dim | None, size: Dim, length: Dim | None) -> Dim:
    """Where a slice begins. If torch knows its `length`, it has also checked that the start is in range,
    unless that depends on data."""
    start = _position(0 if start is None else start, size)
    if length is not None and not dims.is_static((start, size)) and not dims.depends_on_data((start, size)):
        return start
    return dims.minimum(dims.maximum(start, 0), size)


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_axis(x: Value, axis: int, start: Dim | None, end: Dim | None, step: Dim, *, out: TensorType) -> Value:
    size, length = x.shape[axis], out.shape[axis]
    step = dims.require_static(step, "step")
    first = slice_start(start, size, length)
    if length is None:
        open_ended = end is None or (type(end) is int and end >= 2**31)
        last = size if open_ended else slice_start(end, size, None)
        length = dims.ceil_div(dims.maximum(last - first, 0), step)
    return read_run(x, axis, first, length) if step == 1 else ops.narrow(x, axis, first, length, step)


@lowers(aten.narrow.default, aten.narrow_copy.default)
def narrow(x: Value, axis: int, start: Dim, length: Dim) -> Value:
    return read_run(x, axis, _position(start, x.shape[axis]), length)


@lowers(aten.select.int, aten.select_copy.int)
def select(x: Value, axis: int, index: Dim) -> Value:
    return read_row(x, axis, _position(index, x.shape[axis]))


SPLITS = (
    *(aten.split.Tensor, aten.split.sizes, aten.split_copy.Tensor, aten.unsafe_split.Tensor, aten.chunk.default),
    *(aten.split_with_sizes.default, aten.split_with_sizes_copy.default, aten.unsafe_split_with_sizes.default),
)


@lowers(*SPLITS)
def split(x: Value, _: Any, axis: int, *, out: list[TensorType]) -> list[Value]:
    return ops.split(x, axis, [part.shape[axis] for part in out])


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Value, axis: int) -> list[Value]:
    return [ops.pick(x, axis, index) for index in range(x.shape[axis])]


@lowers(aten.cat.default)
def cat(parts: list[Value], axis: int, *, out: TensorType) -> Value:
    # torch lets an empty vector stand for an empty part of any rank
    return ops.concatenate([ops.cast(part, out.dtype) for part in parts if part.rank == len(out.shape)], axis)


@lowers(aten.slice_scatter.default)
def slice_scatter(x: Value, update: Value, axis: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    size, length = x.shape[axis], update.shape[axis]
    first, update = slice_start(start, size, length), ops.cast(update, x.dtype)
    if length == 0:
        return x
    if step != 1:
        spread, written = (
            ops.dilate(v, axis, step) for v in (update, ops.along(ops.full([length], 1.0), axis, x.rank))
        )
        after = size - first - spread.shape[axis]
        return ops.where(ops.pad_axis(written, axis, first, after), ops.pad_axis(spread, axis, first, after), x)
    if not dims.is_static((first, length, size)):
        return ops.update_slice(x, update, axis, first)
    return write_run(x, axis, first, update)


@lowers(aten.select_scatter.default)
def select_scatter(x: Value, update: Value, axis: int, index: Dim) -> Value:
    node = update.made_by(k.dynamic_update_slice)
    if node and x.rank <= 5 and node.operands[0] is select(x, axis, index):  # as in cache[layer, :, position] = keys
        _, part, begin = node.operands
        starts = [ops.pick(begin, 0, other) for other in range(update.rank)]
        starts.insert(axis, ops.as_value(_position(index, x.shape[axis]), begin.dtype))
        return k.dynamic_update_slice(x, ops.unsqueeze(part, axis), ops.stack(starts, 0))
    return slice_scatter(x, ops.unsqueeze(update, axis), axis, index, None, 1)


@lowers(aten.repeat.default)
def repeat(x: Value, counts: list[Dim]) -> Value:
    x = ops.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        x = ops.repeat(x, axis, count, interleave=False)
    return x


@lowers(aten.repeat_interleave.self_int)
def repeat_interleave(x: Value, count: Dim, axis: int | None, *, output_size: Any) -> Value:
    return ops.repeat(ops.flatten(x) if axis is None else x, axis or 0, count, interleave=True)


@lowers(aten.roll.default)
def roll(x: Value, shifts: list[Dim], axes: list[int]) -> Value:
    if x.rank == 0 or 0 in x.shape:
        return x
    if not axes:
        return ops.reshape(roll(ops.flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        moved = dims.mod(shift, dims.maximum(size, 1) if dims.may_be_empty([size]) else size)
        x = ops.concatenate(ops.split(x, axis, [size - moved, moved])[::-1], axis)
    return x


@lowers(aten.pixel_shuffle.default)
def pixel_shuffle(x: Value, factor: int, *, out: TensorType) -> Value:
    channels, height, width = x.shape[-3:]
    if dims.is_symbolic(channels) or 0 in x.shape:
        return NotImplemented
    images = ops.moveaxis(ops.reshape(x, (dims.product(x.shape[:-3]), channels, height, width)), 1, -1)
    by_block = np.arange(channels, dtype=np.int32).reshape(-1, factor * factor).T.ravel()
    spread = k.depth_to_space(ops.take(images, ops.constant(by_block), 3), block_size=factor) if factor > 1 else images
    return ops.reshape(ops.moveaxis(spread, -1, 1), out.shape)
