"""Writing at places given by tensors, with or without a reduction."""

from __future__ import annotations

import math
from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import Operand, ordering
from penlight.converter.registry import lowers

aten = torch.ops.aten


_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def _write(x: Value, rows: Value, updates: Value, reduction: str | None, include_self: bool = True) -> Value:
    if reduction is None:
        return ops.put_rows(x, rows, updates)
    return ordering.reduce_rows(x, rows, updates, _REDUCTIONS.get(reduction, reduction), include_self=include_self)


def _whole_rows(x: Value, axis: int, indices: Value) -> Value | None:
    """The places along the axis, if they were only expanded over all the others."""
    if (node := indices.made_by(k.broadcast_to)) is None or k.with_axis(indices.shape, axis, x.shape[axis]) != x.shape:
        return None
    places = ops.with_rank(node.operands[0], x.rank)
    return ops.flatten(places) if places.shape == k.with_axis((1,) * x.rank, axis, indices.shape[axis]) else None


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    x: Value, axis: int, indices: Value, source: Operand, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    if 0 in indices.shape:
        return x
    target, indices = (ops.with_rank(v, max(x.rank, 1)) for v in (x, indices))
    axis %= target.rank
    updates = ops.as_value(source, x.dtype)
    updates = ops.broadcast_to(updates, indices.shape) if updates.rank == 0 else updates
    for other, size in enumerate(indices.shape):
        updates = ops.narrow(updates, other, 0, size)
    if reduce is None and (rows := _whole_rows(target, axis, indices)) is not None:
        return ops.reshape(ops.copy_along(target, axis, rows, updates), x.shape)
    places = ops.flat_index(ops.coordinates_along(indices, axis), target.shape)
    return ops.reshape(_write(ops.flatten(x), ops.flatten(places), ops.flatten(updates), reduce, include_self), x.shape)


@lowers(aten.scatter_add.default)
def scatter_add(x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter(x, axis, indices, source, "sum")


@lowers(aten.index_reduce.default)
def index_reduce(
    x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    target, source = (ops.moveaxis(ops.with_rank(v, max(x.rank, 1)), axis, 0) for v in (x, source))
    return ops.reshape(
        ops.moveaxis(_write(target, ops.flatten(indices), source, reduce, include_self), 0, axis), x.shape
    )


@lowers(aten.index_add.default)
def index_add(x: Value, axis: int, indices: Value, source: Value, *, alpha: Operand) -> Value:
    return index_reduce(x, axis, indices, source * ops.as_value(alpha, x.dtype), "sum")


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, axis: int, indices: Value, fill: Operand) -> Value:
    size = x.shape[axis] if x.rank else 1
    chosen = ordering.count_rows(ops.wrap_index(ops.flatten(indices), size), size) > 0
    mask = ops.along(chosen, axis, x.rank) if x.rank else ops.reshape(chosen, ())
    return ops.where(mask, ops.as_value(fill, x.dtype), x)


@lowers(aten.put.default)
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    places = ops.wrap_index(ops.flatten(indices), x.size)
    return ops.reshape(ops.put_rows(ops.flatten(x), places, ops.flatten(source), accumulate=accumulate), x.shape)


@lowers(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value, *, out: TensorType) -> Value:
    if 0 in source.shape:
        return ops.broadcast_to(x, out.shape)
    mask = ops.broadcast_to(mask, out.shape)
    places = ops.maximum(ops.cumsum(ops.flatten(ops.cast(mask, I32)), 0) - 1, 0)
    if dims.may_be_empty(source.shape):  # an element is read for each place, chosen or not
        source = ops.pad(ops.flatten(source), [(0, 1)])
    return ops.where(mask, ops.reshape(ops.take(ops.flatten(source), places, 0), out.shape), x)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Value, indices: Value, sizes: list[Dim], *_: Any, out: TensorType) -> Value:
    values, places = (ops.flatten(v, -len(sizes), -1) for v in (x, indices))
    blank = ops.full((*values.shape[:-1], dims.product(sizes)), 0, x.dtype)
    return ops.reshape(scatter(blank, -1, places, values), out.shape)


@lowers(aten.segment_reduce.default)
def segment_reduce(
    x: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value,
    axis: int,
    initial: Operand,
    out: TensorType,
    **_: Any,
) -> Value:
    axis %= x.rank
    bounds = (
        ops.cast(offsets, I32) if lengths is None else ops.pad_axis(ops.cumsum(ops.cast(lengths, I32), -1), -1, 1, 0)
    )
    count = bounds.shape[-1] - 1
    places = ops.broadcast_to(ops.arange(x.shape[axis]), x.shape[: axis + 1])
    segments = (ordering.search_sorted(bounds, places, right=True) - 1) % (count + 1)  # a spare one takes the rest
    indices = ops.broadcast_to(ops.reshape(segments, segments.shape + (1,) * (x.rank - axis - 1)), x.shape)
    neutral = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}[reduce]
    start = ops.full(k.with_axis(x.shape, axis, count + 1), neutral if initial is None else initial, x.dtype)
    reduction = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    result = ops.narrow(scatter(start, axis, indices, x, reduction), axis, 0, count)
    if reduce != "mean":
        return result
    sizes = ops.narrow(bounds, -1, 1, count) - ops.narrow(bounds, -1, 0, count)
    sizes = ops.reshape(sizes, sizes.shape + (1,) * (x.rank - axis - 1))
    return result / (sizes if initial is None else ops.maximum(sizes, 1))
