"""Sorting, order statistics, searching and counting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, F32, I32, I64
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.lowerings.creation import linspace
from penlight.converter.ops import Operand, ordering
from penlight.converter.registry import lowers
from penlight.errors import Unsupported

aten = torch.ops.aten


_STABLE_LENGTH = 16
"""Up to this length, the unstable sort behind torch's `mode` keeps equal elements in order."""


def _unpredictable_ties(op: str) -> Unsupported:
    return Unsupported(
        f"Which of several equal elements torch's {op} picks is not defined, and ties are likely here. "
        "Take the indices from torch.sort(..., stable=True)."
    )


def _ranked(x: Value, count: Dim, axis: int, largest: bool, call: Call) -> list[Value]:
    if x.rank == 0:
        return [x, ops.constant(0)]
    found = ordering.top_k(ops.moveaxis(x, axis, -1), count, largest=largest, nan_is_largest=call.keeps_nan)
    return [ops.moveaxis(v, -1, axis) for v in found]


@lowers(aten.topk.default, prefer_torch=True)
def topk(x: Value, count: Dim, axis: int, largest: bool, _: bool, *, call: Call) -> list[Value | Unsupported]:
    values, places = _ranked(x, count, axis, largest, call)
    return [values, places if x.dtype == F32 or x.rank == 0 else _unpredictable_ties("topk")]


@lowers(aten.sort.default, aten.sort.stable)
def sort(x: Value, dim: int, descending: bool, *, stable: bool | None = None, call: Call) -> list[Value]:
    return _ranked(x, x.shape[dim] if x.rank else 1, dim, descending, call)


def _by_rank(x: Value, axis: int, choose: Callable[[Value], Value], out: list[TensorType]) -> list[Value]:
    """The value and the place of one element in each row. `choose` gives its rank, from the sorted rows."""
    values, places = ordering.sort(ops.moveaxis(ops.with_rank(x, max(x.rank, 1)), axis, -1))
    rank = ops.broadcast_to(choose(values), (*values.shape[:-1], 1))
    return [ops.reshape(ops.take_along_axis(v, rank, -1), out[0].shape) for v in (values, places)]


@lowers(aten.kthvalue.default)
def kthvalue(x: Value, rank: Dim, axis: int, _: bool, *, out: list[TensorType]) -> list[Value | Unsupported]:
    value, place = _by_rank(x, axis, lambda _: ops.as_value(rank - 1, I32), out)
    return [value, place if x.dtype == F32 or x.rank == 0 else _unpredictable_ties("kthvalue")]


def _register_median(packet: Any, skips_nan: bool) -> None:
    def middle(rows: Value) -> Value:
        size = rows.shape[-1]
        if rows.dtype != F32:
            return ops.as_value(dims.floor_div(size - 1, 2), I32)
        numbers = ops.reduce_sum(ops.cast(ops.equal(rows, rows), I32), -1, keepdims=True)
        lower = ops.maximum(numbers - 1, 0) // 2
        return lower if skips_nan else ops.where(numbers < size, numbers, lower)

    @lowers(packet.dim)
    def along_axis(x: Value, axis: int, _: bool, *, out: list[TensorType]) -> list[Value]:
        return _by_rank(x, axis, middle, out)

    @lowers(packet.default)
    def of_all(x: Value, *, out: TensorType) -> Value:
        return ops.constant(math.nan) if 0 in x.shape else _by_rank(ops.flatten(x), 0, middle, [out])[0]


_register_median(aten.median, skips_nan=False)
_register_median(aten.nanmedian, skips_nan=True)


@lowers(aten.mode.default)
def mode(x: Value, axis: int, _: bool, *, out: list[TensorType]) -> list[Value | Unsupported]:
    def end_of_longest_run(rows: Value) -> Value:
        lengths = ops.arange(rows.shape[-1]) - ordering.search_sorted(rows, rows, right=False)
        return ops.unsqueeze(k.arg_max(lengths, axis=rows.rank - 1), -1)

    value, place = _by_rank(x, axis, end_of_longest_run, out)
    length = x.shape[axis] if x.rank else 1
    is_stable = type(length) is int and length <= _STABLE_LENGTH
    return [value, place if x.dtype == F32 or is_stable else _unpredictable_ties("mode")]


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar, promote=2, promote_to="common")
def searchsorted(
    boundaries: Value, values: Value, *, right: bool, side: str | None, sorter: Value | None, out_int32: bool
) -> Value:
    if sorter is not None:
        boundaries = ops.take_along_axis(boundaries, sorter, -1)
    return ordering.search_sorted(boundaries, values, right=right or side == "right")


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar, promote=2, promote_to="common")
def bucketize(values: Value, boundaries: Value, *, right: bool, out_int32: bool) -> Value:
    return ordering.search_sorted(boundaries, values, right=right)


@lowers(aten.isin, promote=2, promote_to="common")
def isin(x: Value, members: Value, *, assume_unique: bool, invert: bool) -> Value:
    members = ops.flatten(members)
    if dims.is_static(members.shape) and members.size <= 64:
        found = ops.reduce_any(ops.equal(ops.unsqueeze(x, -1), members), -1)
    else:
        known, _ = ordering.sort(members)
        # NaN sorts last, but would mislead the search.
        key = ops.where(ops.isnan(known), math.inf, known) if known.dtype == F32 else known
        places = ops.minimum(ordering.search_sorted(key, x, right=False), members.size - 1)
        found = ops.equal(ops.take(known, places, 0), x)
    return ~found if invert else found


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Value, *, size: Dim, fill_value: int) -> Value:
    if 0 in x.shape:
        return ops.full((size, x.rank), fill_value, I64)
    seen = ops.cumsum(ops.flatten(ops.cast(ops.cast(x, BOOL), I32)), 0)
    places = ops.unsqueeze(ordering.search_sorted(seen, ops.arange(size), right=True), 1)
    columns = [places // dims.product(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape)]
    return ops.where(places < x.size, ops.cast(ops.concatenate(columns, 1), I64), fill_value)


@lowers(aten.bincount.default)
def bincount(x: Value, weights: Value | None, least: Dim) -> Value:
    count = least if 0 in x.shape else ops.bind_size(ops.maximum(ops.reduce_max(ops.cast(x, I32)) + 1, least))
    if weights is None:
        return ordering.count_rows(x, count)
    return ops.put_rows(ops.full([count], 0.0), x, ops.cast(weights, F32), accumulate=True)


def _data_range(x: Value, margin: float) -> tuple[Value, Value]:
    low, high = (ops.constant(0.0), ops.constant(1.0)) if 0 in x.shape else (ops.reduce_min(x), ops.reduce_max(x))
    widening = ops.where(ops.equal(low, high), margin, 0.0)
    return low - widening, high + widening


def _tally(x: Value, low: Operand, high: Operand, bins: Value, count: Dim, weights: Operand) -> Value:
    amounts = ops.where((x >= low) & (x <= high), weights, 0.0)
    return ops.put_rows(ops.full([count], 0.0), ops.clip(bins, 0, count - 1), amounts, accumulate=True)


@lowers(aten.histc.default)
def histc(x: Value, count: Dim, low: Operand, high: Operand) -> Value:
    x = ops.flatten(ops.cast(x, F32))
    if low == high:
        low, high = _data_range(x, 1.0)
    return _tally(x, low, high, ops.cast((x - low) * count / (high - low), I32), count, 1.0)


@lowers(aten.histogram.bins_tensor)
def histogram(x: Value, edges: Value, *, weight: Value | None, density: bool) -> list[Value]:
    x, count = ops.flatten(x), edges.shape[0] - 1
    low, high = ops.pick(edges, 0, 0), ops.pick(edges, 0, count)
    bins = ordering.search_sorted(edges, x, right=True) - 1
    totals = _tally(x, low, high, bins, count, 1.0 if weight is None else ops.flatten(weight))
    widths = ops.narrow(edges, 0, 1, count) - ops.narrow(edges, 0, 0, count)
    return [totals / ops.reduce_sum(totals) / widths if density else totals, edges]


@lowers(aten.histogram.bin_ct)
def even_histogram(
    x: Value, count: int, *, range: list[float] | None, weight: Value | None, density: bool
) -> list[Value]:
    low, high = _data_range(x if range is None else ops.constant(range, F32), 0.5)
    edges = linspace(low, high, count + 1, out=TensorType((count + 1,), F32))
    return histogram(x, edges, weight=weight, density=density)
