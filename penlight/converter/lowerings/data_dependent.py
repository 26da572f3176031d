"""Ops whose result has a size that depends on the data."""

from __future__ import annotations

import math
from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.kernels.suppression import non_max_suppression
from penlight.converter.ops import Operand
from penlight.converter.ops.ordering import sort
from penlight.converter.registry import lowers

aten = torch.ops.aten

lowers(aten.nonzero.default)(ops.nonzero)


@lowers(aten.sym_storage_offset.default)
def storage_offset(x: Value) -> int:
    """torch asks only to name the offset of a slice that depends on data. Our tensors have none."""
    return 0


def _places(mask: Value) -> Value:
    """Where a vector of flags is true."""
    return ops.squeeze(ops.cast(ops.nonzero(mask), I32), 1)


@lowers(aten.masked_select.default)
def masked_select(x: Value, mask: Value) -> Value:
    shape = dims.broadcast(x.shape, mask.shape)
    x, mask = (ops.flatten(ops.broadcast_to(v, shape)) for v in (x, mask))
    return ops.take(x, _places(mask), 0)


def _runs(rows: Value) -> tuple[Value, Value, Value]:
    """For a matrix: where each run of equal rows starts, the run that each row is in, and each run's length."""
    count = rows.shape[0]
    before = ops.take(rows, ops.maximum(ops.arange(count) - 1, 0), 0)
    opens = ops.reduce_any(ops.not_equal(rows, before), 1) | ops.equal(ops.arange(count), 0)
    starts = _places(opens)
    ends = ops.take(ops.concatenate([starts, ops.full([1], count, I32)], 0), ops.arange(starts.shape[0]) + 1, 0)
    return starts, ops.cumsum(ops.cast(opens, I32), 0) - 1, ends - starts


def _unique(x: Value, axis: int | None, ordered: bool, inverse: bool, counts: bool) -> list[Value]:
    items = ops.flatten(x) if axis is None else ops.moveaxis(x, axis, 0)
    rows = ops.reshape(items, (items.shape[0], dims.product(items.shape[1:])))
    order = ops.arange(rows.shape[0])
    for column in reversed(range(dims.require_static(rows.shape[1], "row length"))) if ordered else ():
        order = ops.take(order, sort(ops.take(ops.pick(rows, 1, column), order, 0))[1], 0)
    starts, run_of, lengths = _runs(ops.take(rows, order, 0))
    values = ops.take(items, ops.take(order, starts, 0), 0)
    run_of = ops.put_rows(ops.full_like(run_of, 0), order, run_of, accumulate=True) if ordered else run_of
    if axis is not None:  # torch computes all three along a dim, whatever was asked for
        return [ops.moveaxis(values, 0, axis), run_of, lengths]
    nothing = ops.full([0], 0, I32)
    return [values, ops.reshape(run_of, x.shape) if inverse else nothing, lengths if counts else nothing]


def _as_traced(results: list[Value], out: list[TensorType]) -> list[Any]:
    """torch's shapes for results that were not asked for differ between its kernels and its tracer."""
    pairs = zip(results, out, strict=False)
    return [ops.full(t.shape, 0, t.dtype) if 0 in t.shape else None if v.shape == (0,) else v for v, t in pairs]


@lowers(aten._unique2.default, aten._unique.default)
def unique(x: Value, _sorted: bool, inverse: bool, counts: bool = False, *, out: list[TensorType]) -> list[Any]:
    return _as_traced(_unique(x, None, True, inverse, counts), out)


@lowers(aten.unique_dim.default)
def unique_along(
    x: Value, axis: int, _sorted: bool, inverse: bool, counts: bool, *, out: list[TensorType]
) -> list[Any]:
    return _as_traced(_unique(x, axis, True, inverse, counts), out)


@lowers(aten.unique_consecutive.default)
def unique_consecutive(x: Value, inverse: bool, counts: bool, axis: int | None, *, out: list[TensorType]) -> list[Any]:
    return _as_traced(_unique(x, axis, False, inverse, counts), out)


@lowers(aten.repeat_interleave.Tensor)
def repeated_indices(counts: Value, *, output_size: Dim | None) -> Value:
    """Each index i, `counts[i]` times: mark where each one's run ends, and count the marks so far."""
    counts = ops.cast(ops.flatten(counts), I32)
    total = ops.bind_size(ops.reduce_sum(counts)) if output_size is None else output_size
    marks = k.scatter_nd(ops.unsqueeze(ops.cumsum(counts, 0), 1), ops.full_like(counts, 1), shape=(total + 1,))
    return ops.narrow(ops.cumsum(marks, 0), 0, 0, total)


@lowers(aten.repeat_interleave.self_Tensor)
def repeat_by_tensor(x: Value, counts: Value, axis: int | None, *, output_size: Dim | None) -> Value:
    x, axis = (ops.flatten(x), 0) if axis is None else (x, axis)
    each = ops.broadcast_to(ops.flatten(counts), [x.shape[axis]])
    return ops.take(x, repeated_indices(each, output_size=output_size), axis)


def _with_area(boxes: Value) -> Value:
    """TFLite keeps a box without area again and again. Such a box overlaps nothing, so one set apart replaces it."""
    left, top, right, bottom = (ops.narrow(boxes, 1, column, 1) for column in range(4))
    has_area = (right > left) & ((right - left) * (bottom - top) > 0)
    below = ops.reduce_max(ops.pad(ops.flatten(abs(bottom)), [(0, 1)])) + 1
    place = ops.unsqueeze(ops.arange(boxes.shape[0], F32), 1)
    apart = place * ops.constant([1.0, 0, 1, 0]) + (ops.constant([0.0, 0, 1, 0]) + below * ops.constant([0.0, 1, 0, 2]))
    return ops.where(has_area, boxes, apart)


@lowers("torchvision::nms")
def nms(boxes: Value, scores: Value, threshold: Operand) -> Value:
    if boxes.shape[0] == 0:
        return ops.full([0], 0, I32)
    # TFLite breaks ties in no fixed order, so it gets the boxes sorted, with distinct scores.
    order = sort(-scores)[1]
    if not isinstance(threshold, Value) and threshold >= 1:
        return order
    # torchvision keeps a box whose overlap equals the threshold, and TFLite drops it.
    overlap = ops.clip(ops.as_value(threshold, F32) * (1 + 2**-23) + 1e-30, 0.0, 1.0)
    ranks = -ops.arange(order.shape[0], F32)
    kept, count = non_max_suppression(_with_area(ops.take(boxes, order, 0)), ranks, overlap, ops.constant(-math.inf))
    return ops.take(order, ops.narrow(kept, 0, 0, ops.bind_size(count)), 0)
