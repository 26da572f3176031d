"""Reductions. `axes=None` means all of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from penlight.converter import kernels as k
from penlight.converter.ir import dims, dtypes
from penlight.converter.ir.dtypes import BOOL, F32, DType
from penlight.converter.ir.graph import Value
from penlight.converter.ops.shapes import moveaxis, narrow, pad_axis, positive_axis, reshape
from penlight.converter.ops.values import cast, full

Axes: TypeAlias = int | Sequence[int] | None


def axes_of(x: Value, axes: Axes) -> tuple[int, ...]:
    if axes is None or x.rank == 0:
        return tuple(range(x.rank))
    return tuple(sorted({axis % x.rank for axis in ([axes] if isinstance(axes, int) else axes)}))


def _reducer(
    kernel: k.Kernel, of_nothing: Callable[[DType], float], dtype: DType | None = None
) -> Callable[..., Value]:
    def reduce(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
        x, axes = cast(x, dtype or x.dtype), axes_of(x, axes)
        if 0 in x.shape:
            y = full([1 if axis in axes else dim for axis, dim in enumerate(x.shape)], of_nothing(x.dtype), x.dtype)
        else:
            y = kernel(x, axes=axes)
        return y if keepdims else reshape(y, [dim for axis, dim in enumerate(y.shape) if axis not in axes])

    return reduce


reduce_sum = _reducer(k.reduce_sum, lambda _: 0)
reduce_prod = _reducer(k.reduce_prod, lambda _: 1)
reduce_mean = _reducer(k.reduce_mean, lambda _: math.nan, F32)
reduce_max = _reducer(k.reduce_max, dtypes.lowest)
reduce_min = _reducer(k.reduce_min, dtypes.highest)
reduce_any = _reducer(k.reduce_any, lambda _: False, BOOL)
reduce_all = _reducer(k.reduce_all, lambda _: True, BOOL)


def cumsum(x: Value, axis: int) -> Value:
    return k.cumsum(x, axis=axis % x.rank) if x.rank else x


def softmax(x: Value, axis: int = -1) -> Value:
    if x.rank == 0:
        return reshape(k.softmax(reshape(x, (1,))), ())
    if dims.may_be_empty([length := x.shape[axis]]):  # XNNPACK fails on an empty axis
        padded = moveaxis(pad_axis(x, axis, 0, 1, -math.inf), axis, -1)
        return narrow(moveaxis(k.softmax(padded), -1, positive_axis(axis, x.rank)), axis, 0, length)
    return moveaxis(k.softmax(moveaxis(x, axis, -1)), -1, positive_axis(axis, x.rank))
