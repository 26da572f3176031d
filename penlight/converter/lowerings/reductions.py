"""Reductions, and their running forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import elementary, loops
from penlight.converter.registry import lowers

aten = torch.ops.aten


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, axes: Any = None, keepdims: bool = False) -> Value:
        return reduce(x, None if axes == [] else axes, keepdims)

    return lowering


lowers(aten.sum.default, aten.sum.dim_IntList, promote=1)(_reduction(ops.reduce_sum))
lowers(aten.mean.default, aten.mean.dim, promote=1)(_reduction(ops.reduce_mean))
lowers(aten.prod.default, aten.prod.dim_int, promote=1)(_reduction(ops.reduce_prod))
lowers(aten.any.default, aten.any.dim, aten.any.dims)(ops.reduce_any)
lowers(aten.all.default, aten.all.dim, aten.all.dims)(ops.reduce_all)
lowers(aten.cumsum.default, promote=1)(ops.cumsum)


def extreme(x: Value, axes: Any, keepdims: bool, *, largest: bool, keeps_nan: bool) -> Value:
    axes = None if axes == [] else axes
    result = (ops.reduce_max if largest else ops.reduce_min)(x, axes, keepdims)
    if x.dtype != F32 or not keeps_nan:
        return result
    return result + ops.reduce_sum(k.relu6(x), axes, keepdims) * 0  # see ops.nan_or_zero


def place_of_extreme(x: Value, axis: int, *, largest: bool, keeps_nan: bool) -> Value:
    """The first such place, with the axis dropped. As in torch, NaN beats every number."""
    place = (k.arg_max if largest else k.arg_min)(x, axis=axis)
    if x.dtype != F32 or not keeps_nan:
        return place
    flags = ops.cast(ops.isnan(x), I32)
    return ops.where(ops.reduce_max(flags, axis) > 0, k.arg_max(flags, axis=axis), place)


def _register_extremes(largest: bool, of_axes: Any, of_all: Any, place_op: Any) -> None:
    @lowers(of_axes.default, of_all.default)
    def value(x: Value, axes: Any = None, keepdims: bool = False, *, call: Call) -> Value:
        return extreme(x, axes, keepdims, largest=largest, keeps_nan=call.keeps_nan)

    @lowers(place_op.default)
    def place(x: Value, axis: int | None, keepdims: bool, *, call: Call, out: TensorType) -> Value:
        x, axis = (ops.flatten(x), 0) if axis is None or x.rank == 0 else (x, axis % x.rank)
        return ops.reshape(place_of_extreme(x, axis, largest=largest, keeps_nan=call.keeps_nan), out.shape)

    @lowers(of_all.dim)
    def both(x: Value, axis: int, keepdims: bool, *, call: Call, out: list[TensorType]) -> tuple[Value, Value]:
        return value(x, axis, keepdims, call=call), place(x, axis, keepdims, call=call, out=out[1])


_register_extremes(True, aten.amax, aten.max, aten.argmax)
_register_extremes(False, aten.amin, aten.min, aten.argmin)


@lowers(aten.logsumexp.default, promote=1)
def logsumexp(x: Value, axes: Any, keepdims: bool, *, call: Call, out: TensorType) -> Value:
    peak = extreme(x, axes, True, largest=True, keeps_nan=call.keeps_nan)
    shift = ops.where(ops.isinf(peak), 0.0, peak)
    result = ops.log(ops.reduce_sum(ops.exp(x - shift), axes or None, keepdims=True)) + shift
    return ops.reshape(elementary.unbounded(result, peak) if call.keeps_nan else result, out.shape)


@lowers(aten.cumprod.default, promote=1, prefer_torch=True)
def cumprod(x: Value, axis: int) -> Value:
    return loops.prefix_scan(lambda a, b: [a * b], [x], axis)[0]


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default, prefer_torch=True)
def logcumsumexp(x: Value, axis: int) -> Value:
    return loops.prefix_scan(lambda a, b: [elementary.log_add_exp(a, b)], [x], axis)[0]


def _running_extreme(matches: Callable[[Value, Value], Value]) -> Callable[..., list[Value]]:
    def combine(earlier: Value, earlier_place: Value, later: Value, later_place: Value) -> list[Value]:
        wins = matches(later, earlier) | ops.isnan(later)
        return [ops.where(wins, later, earlier), ops.where(wins, later_place, earlier_place)]

    def lowering(x: Value, axis: int) -> list[Value]:
        places = ops.along(ops.arange(x.shape[axis]), axis, x.rank) if x.rank else ops.constant(0, I32)
        return loops.prefix_scan(combine, [x, ops.broadcast_to(places, x.shape)], axis)

    return lowering


lowers(aten.cummax.default, prefer_torch=True)(_running_extreme(ops.greater_equal))
lowers(aten.cummin.default, prefer_torch=True)(_running_extreme(ops.less_equal))
