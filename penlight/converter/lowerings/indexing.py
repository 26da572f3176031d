"""Indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir import dims, dtypes
from penlight.converter.ir.dtypes import BOOL, I32
from penlight.converter.ir.graph import Value
from penlight.converter.lowerings.statistics import vector_norm
from penlight.converter.ops import ordering
from penlight.converter.registry import lowers

aten = torch.ops.aten


@lowers(aten.embedding.default)
def embedding(table: Value, ids: Value, *_: Any) -> Value:
    return ops.take(table, ids, 0)


@lowers(aten.embedding_renorm.default)
def embedding_renorm(table: Value, ids: Value, limit: float, order: float) -> Value:
    used = ordering.count_rows(ops.wrap_index(ops.flatten(ids), table.shape[0]), table.shape[0]) > 0
    norms = vector_norm(table, order, [1], True)
    return ops.where(ops.unsqueeze(used, 1) & (norms > limit), table * (limit / (norms + 1e-7)), table)


@lowers(aten.embedding_bag, aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    has_end: bool,
    padding: int | None = None,
    *,
    call: Call,
) -> list[Value | None]:
    """The other three results serve only the backward pass."""
    count = offsets.shape[0] - int(has_end)
    rows = ops.take(table, ids, 0) if weights is None else ops.take(table, ids, 0) * ops.unsqueeze(weights, 1)
    # Bag number `count` collects what belongs to none.
    bags = ordering.search_sorted(ops.cast(offsets, I32), ops.arange(ids.shape[0]), right=True) - 1
    if padding is not None and (padding >= 0 or call.op.overloadpacket is aten.embedding_bag):
        bags = ops.where(ops.equal(ids, dims.mod(padding, table.shape[0])), count, bags)
    empty = ops.full((count + 1, table.shape[1]), 0.0)
    pooled = ordering.reduce_rows(empty, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [ops.narrow(pooled, 0, 0, count), None, None, None]


@lowers(aten.take.default)
def take(x: Value, indices: Value) -> Value:
    return ops.take(ops.flatten(x), ops.wrap_index(indices, x.size), 0)


@lowers(aten.index_select.default)
def index_select(x: Value, axis: int, indices: Value) -> Value:
    return ops.take(x, ops.flatten(indices), axis) if x.rank else x


@lowers(aten.gather.default)
def gather(x: Value, axis: int, indices: Value) -> Value:
    return ops.take_along_axis(x, indices, axis)


def _coordinates(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The index of each indexed axis, with masks turned into coordinates."""
    found: dict[int, Value] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (BOOL, dtypes.U8):
            places = ops.cast(ops.nonzero(index), I32)
            found |= {axis + column: ops.pick(places, 1, column) for column in range(index.rank)}
            axis += index.rank
            continue
        if index is not None:
            found[axis] = ops.wrap_index(index, x.shape[axis])
        axis += 1
    return found


class _Indexed:
    """`x` with its indexed axes merged into one, at the place where NumPy's rules put the result's index axes."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        coordinates = _coordinates(x, indices)
        axes = list(coordinates)
        adjacent = axes == list(range(axes[0], axes[-1] + 1))
        self.order = list(range(x.rank)) if adjacent else axes + [i for i in range(x.rank) if i not in axes]
        self.axis = axes[0] if adjacent else 0
        self.arranged = ops.transpose(x, self.order)
        self.merged = ops.flatten(self.arranged, self.axis, self.axis + len(axes) - 1)
        self.positions = ops.flat_index(list(coordinates.values()), [x.shape[axis] for axis in axes])


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: list[Value | None]) -> Value:
    indexed = _Indexed(x, indices)
    return ops.take(indexed.merged, indexed.positions, indexed.axis)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    values = ops.cast(values, x.dtype)
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == BOOL and values.size == 1:
        skipped = indices.index(given[0])
        mask = ops.reshape(given[0], given[0].shape + (1,) * (x.rank - skipped - given[0].rank))
        return ops.where(mask, x + ops.reshape(values, ()) if accumulate else ops.reshape(values, ()), x)
    indexed = _Indexed(x, indices)
    merged, axis, positions = indexed.merged, indexed.axis, indexed.positions
    shape = k.with_axis(merged.shape, axis, *positions.shape)
    values = ops.broadcast_to(ops.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    values = ops.reshape(values, k.with_axis(merged.shape, axis, positions.size))
    written = ops.put_along(merged, axis, ops.flatten(positions), values, accumulate)
    return ops.transpose(ops.reshape(written, indexed.arranged.shape), np.argsort(indexed.order).tolist())


@lowers(aten.index_copy.default)
def index_copy(x: Value, axis: int, positions: Value, values: Value) -> Value:
    if x.rank == 0:
        return ops.reshape(values, ()) if values.size == 1 else x
    return ops.copy_along(x, axis, ops.flatten(positions), ops.with_rank(values, x.rank))
