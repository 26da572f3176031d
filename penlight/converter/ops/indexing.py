"""Reading and writing at places given by tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from penlight.converter import kernels as k
from penlight.converter.ir import builder, dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, I32, I64
from penlight.converter.ir.graph import Value
from penlight.converter.ops.arithmetic import maximum, where
from penlight.converter.ops.shapes import (
    along,
    broadcast_to,
    flatten,
    moveaxis,
    narrow,
    pad_axis,
    reshape,
    stack,
    unsqueeze,
    with_rank,
)
from penlight.converter.ops.values import Operand, arange, as_value, cast, full

_MOST_WRITES, _LARGE = 16, 1 << 14


def _never_negative(x: Value) -> bool:
    while node := x.made_by(k.cast, k.reshape, k.transpose, k.strided_slice, k.broadcast_to):
        x = node.operands[0]
    if x.constant is not None:
        return bool((x.constant.load() >= 0).all())
    return x.made_by(k.iota, k.arg_max, k.arg_min, k.nonzero) is not None or (
        x.dtype == I32 and bool(x.made_by(k.top_k))
    )


def wrap_index(index: Value, size: Dim) -> Value:
    """An int32 index, with negative ones counted from the end."""
    narrowed = cast(index, I32)
    return narrowed if _never_negative(index) else where(narrowed < 0, narrowed + size, narrowed)


def take(x: Value, indices: Value, axis: int) -> Value:
    """Replaces an axis by the axes of `indices`, none of which is negative."""
    return k.gather(x, cast(indices, I32), axis=axis % x.rank)


def flat_index(coordinates: Sequence[Value], sizes: Sequence[Dim]) -> Value:
    """The row-major position of coordinates, which broadcast against each other."""
    position = cast(coordinates[0], I32)
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        position = position * size + cast(coordinate, I32)
    return position


def coordinates_along(indices: Value, axis: int) -> list[Value]:
    """For each element of `indices`, its own coordinates with that of `axis` replaced by its value."""
    return [indices if i == axis else along(arange(size), i, indices.rank) for i, size in enumerate(indices.shape)]


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """`torch.gather`: `indices` has the rank of `x`, and may be shorter on the other axes."""
    if x.rank == 0 or indices.rank == 0:
        return take(flatten(x), indices, 0)
    axis %= x.rank
    if node := indices.made_by(k.broadcast_to):  # whole rows, picked by an index that was expanded to fit them
        (rows,) = node.operands
        if rows.shape[: axis + 1] == indices.shape[: axis + 1] and set(rows.shape[axis + 1 :]) <= {1}:
            for other in range(x.rank):
                x = x if other == axis else narrow(x, other, 0, indices.shape[other])
            return k.gather(x, cast(reshape(rows, rows.shape[: axis + 1]), I32), axis=axis, batch_dims=axis)
    if axis == x.rank - 1 and x.shape[:-1] == indices.shape[:-1]:
        return k.gather(x, cast(indices, I32), axis=axis, batch_dims=axis)
    return take(flatten(x), flat_index(coordinates_along(indices, axis), x.shape), 0)


def put_rows(x: Value, rows: Value, updates: Value, *, accumulate: bool = False) -> Value:
    """Writes `updates[i]` to `x[rows[i]]`, or adds it. Of several writes to one row, the last wins."""
    if 0 in updates.shape:
        return x
    rows = cast(rows, I32)
    if accumulate:
        return x + k.scatter_nd(unsqueeze(rows, 1), updates, shape=x.shape)
    writer = k.segment_max(arange(rows.shape[0]), rows, count=x.shape[0])
    if dims.may_be_empty(rows.shape):  # there may be no row to read
        updates = pad_axis(updates, 0, 0, 1)
    return where(along(writer >= 0, 0, x.rank), take(updates, maximum(writer, 0), 0), x)


def update_slice(x: Value, update: Value, axis: int, begin: Operand) -> Value:
    """Overwrites a run of one axis. `begin` is a dim or a one-element tensor."""
    axis %= x.rank
    update = broadcast_to(cast(update, x.dtype), k.with_axis(x.shape, axis, with_rank(update, x.rank).shape[axis]))
    if isinstance(begin, Value):
        starts = stack(k.with_axis((as_value(0, I32),) * x.rank, axis, reshape(cast(begin, I32), ())), 0)
    else:
        starts = k.sizes(values=k.with_axis((0,) * x.rank, axis, begin), shape=(x.rank,))
    return k.dynamic_update_slice(x, update, starts)


def nonzero(x: Value) -> Value:
    """The coordinates of the true elements, as int64[count, rank]."""
    mask = cast(x, BOOL)
    if mask.constant is not None:
        return as_value(np.argwhere(mask.constant.load()))
    if mask.rank == 0:
        return full((nonzero(flatten(mask)).shape[0], 0), 0, I64)
    return k.nonzero(mask, defines=(builder.current().new_size(),))


def put_along(x: Value, axis: int, positions: Value, values: Value, accumulate: bool) -> Value:
    """A few rows of a large tensor are written one by one, which the runtime can do in place."""
    count = positions.size
    is_few = dims.is_static((count, x.size)) and 0 < count <= _MOST_WRITES and x.size >= _LARGE * count
    if accumulate or not (count == 1 or is_few):
        rows = put_rows(moveaxis(x, axis, 0), positions, moveaxis(values, axis, 0), accumulate=accumulate)
        return moveaxis(rows, 0, axis)
    for row in range(count):
        x = update_slice(x, narrow(values, axis, row, 1), axis, narrow(positions, 0, row, 1))
    return x


def copy_along(x: Value, axis: int, positions: Value, values: Value) -> Value:
    """For positions that may not be negative. Those of `start + arange(n)` are written in one piece."""
    source = positions
    while node := source.made_by(k.cast, k.reshape):
        source = node.operands[0]
    if (node := source.made_by(k.add)) and source.dtype in (I32, I64):
        for start, steps in (node.operands, node.operands[::-1]):
            if start.size == 1 and steps.constant is not None and (np.diff(steps.constant.load().ravel()) == 1).all():
                return update_slice(x, values, axis, narrow(positions, 0, 0, 1)) if steps.size else x
    return put_along(x, axis, positions, values, accumulate=False)
