"""Sorting and searching along the last axis, and reductions over groups of elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, F32, I32
from penlight.converter.ir.graph import Value
from penlight.converter.ops.loops import for_each_doubling, prefix_scan


def mirrored(x: Value) -> Value:
    """Reverses the order of values, without overflow."""
    return -x if x.dtype == F32 else ~x if x.dtype == BOOL else ops.as_value(-1, x.dtype) - x


def top_k(x: Value, count: Dim, *, largest: bool, nan_is_largest: bool = True) -> tuple[Value, Value]:
    """The values and their places. Equal values keep their order."""
    if x.dtype == F32 and nan_is_largest:
        key = ops.where(ops.isnan(x), math.inf, ops.minimum(x, float(np.finfo(F32).max)))
        _, places = top_k(key, count, largest=largest, nan_is_largest=False)
        return ops.take_along_axis(x, places, -1), places
    values, places = k.top_k(x if largest else mirrored(x), count=count)
    return values if largest else mirrored(values), places


def sort(x: Value) -> tuple[Value, Value]:
    return top_k(x, x.shape[-1], largest=False)


def search_sorted(boundaries: Value, values: Value, *, right: bool) -> Value:
    """By bisection. `boundaries` is a vector, or has the leading axes of `values`."""
    size = boundaries.shape[-1]

    def step(_: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) // 2
        probe = k.gather(boundaries, ops.minimum(middle, size - 1), axis=axis, batch_dims=axis)
        before = (probe > values if right else probe >= values) | (low >= high)
        return [ops.where(before, low, middle + 1), ops.where(before, middle, high)]

    axis = boundaries.rank - 1
    bounds = [ops.full(values.shape, end, I32) for end in (0, size)]
    return for_each_doubling(dims.tidy(size + 1), step, bounds)[0]


def reduce_segments(combine: Callable[[Value, Value], Value], x: Value, ids: Value, start: Value) -> Value:
    """For any type and any associative function: sorts by id, and scans each run. An unused id keeps `start`."""
    ids, order = sort(ids)

    def join(earlier_id: Value, earlier: Value, later_id: Value, later: Value) -> list[Value]:
        return [later_id, ops.where(ops.equal(earlier_id, later_id), combine(earlier, later), later)]

    _, totals = prefix_scan(join, [ids, ops.take(x, order, 0)], 0)
    return ops.put_rows(start, ids, totals)


def count_rows(rows: Value, count: Dim) -> Value:
    """How often each number below `count` occurs in a vector, as int32."""
    return ops.put_rows(ops.full([count], 0, I32), rows, ops.full(rows.shape, 1, I32), accumulate=True)


def _segment_max(x: Value, ids: Value, count: Dim) -> Value:
    largest = k.segment_max(x, ids, count=count)
    if x.dtype != F32:
        return largest
    largest = ops.where(largest > float(k.lowest_finite(F32)), largest, -math.inf)
    return ops.put_rows(largest, ids, ops.nan_or_zero(x), accumulate=True)


def reduce_rows(x: Value, rows: Value, updates: Value, reduction: str, *, include_self: bool = True) -> Value:
    """Combines each `updates[i]` with `x[rows[i]]`, by sum, mean, prod, amax or amin."""
    if 0 in updates.shape:
        return x
    rows, size = ops.cast(rows, I32), x.shape[0]
    counts = ops.along(count_rows(rows, size), 0, x.rank)
    if reduction in ("sum", "mean"):
        base = x if include_self else ops.where(counts > 0, ops.as_value(0, x.dtype), x)
        total = ops.put_rows(base, rows, updates, accumulate=True)
        if reduction == "sum":
            return total
        divisor = ops.cast(ops.maximum(counts + int(include_self), 1), x.dtype)
        return total / divisor if x.dtype == F32 else total // divisor
    width = dims.product(x.shape[1:])
    ids, flat = ops.flatten(ops.unsqueeze(rows, 1) * width + ops.arange(width)), ops.flatten(updates)
    if reduction == "prod":
        found = ops.reshape(k.segment_prod(flat, ids, count=x.size), x.shape)
        joined = x * found
    else:
        flip, pick = (mirrored, ops.minimum) if reduction == "amin" else (lambda v: v, ops.maximum)
        found = ops.reshape(flip(_segment_max(flip(flat), ids, x.size)), x.shape)
        joined = ops.keep_nan(pick(x, found), x, found)
    return ops.where(counts > 0, joined if include_self else found, x)
