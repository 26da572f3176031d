"""JAX primitives that slide a window: convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.bridge import movement
from penlight.converter.bridge.tracing import PRIMITIVES, primitive
from penlight.converter.ir import dims, dtypes
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Value
from penlight.converter.lowerings.convolution import convolution
from penlight.errors import Unsupported


@primitive("conv_general_dilated")
def conv_general_dilated(
    x: Value,
    weight: Value,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Dim, Dim]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Value:
    if batch_group_count != 1 or not 3 <= x.rank <= 5:
        raise Unsupported("It convolves batch groups, or more than three axes. Split the convolution.")
    x, weight = ops.transpose(x, dimension_numbers.lhs_spec), ops.transpose(weight, dimension_numbers.rhs_spec)
    for axis, step in enumerate(lhs_dilation, 2):
        x = ops.dilate(x, axis, step)
    x = ops.pad(x, padding)
    y = convolution(x, weight, None, window_strides, [0], rhs_dilation, False, [0], feature_group_count)
    return ops.transpose(y, np.argsort(dimension_numbers.out_spec).tolist())


COMBINERS = {"sum": ops.add, "prod": ops.multiply, "max": ops.maximum, "min": ops.minimum}


class Window(NamedTuple):
    """With an entry for each axis."""

    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[Sequence[Dim]]
    base_dilation: Sequence[int]
    dilation: Sequence[int]

    def padded(self, x: Value, fill: Value) -> Value:
        config = [(low, high, gap - 1) for (low, high), gap in zip(self.padding, self.base_dilation, strict=True)]
        return movement.pad(x, fill, padding_config=config)

    def along(self, x: Value, axis: int) -> list[Value]:
        """For each place in the window along one axis of the padded `x`, the elements that fall on it."""
        gap, step = self.dilation[axis], self.strides[axis]
        count = dims.maximum(dims.floor_div(x.shape[axis] - (self.sizes[axis] - 1) * gap - 1, step) + 1, 0)
        return [ops.narrow(x, axis, place * gap, count, step) for place in range(self.sizes[axis])]

    def taps(self, x: Value, fill: Value) -> list[Value]:
        found = [self.padded(x, fill)]
        for axis in range(x.rank):
            found = [tap for part in found for tap in self.along(part, axis)]
        return found

    def running(self, x: Value) -> tuple[int, bool] | None:
        """If each window is a prefix of one axis, or a suffix: that axis, and whether it is the latter."""
        axes = [axis for axis, size in enumerate(self.sizes) if size > 1 or any(self.padding[axis])]
        if len(axes) != 1 or {*self.strides, *self.base_dilation, *self.dilation} != {1}:
            return None
        length, edges = x.shape[axes[0]], tuple(self.padding[axes[0]])
        is_running = self.sizes[axes[0]] == length and edges in ((length - 1, 0), (0, length - 1))
        return (axes[0], edges[0] == 0) if is_running else None


def reduce_window(x: Value, kind: str, window: Window) -> Value:
    if running := window.running(x):
        result: Value = PRIMITIVES[f"cum{kind}"](x, axis=running[0], reverse=running[1])
        return result
    identity = {"sum": 0, "prod": 1, "max": dtypes.lowest(x.dtype), "min": dtypes.highest(x.dtype)}[kind]
    x = window.padded(x, ops.constant(identity, x.dtype))
    still = [axis for axis in range(x.rank) if window.sizes[axis] == window.strides[axis] == 1]
    if kind in ("sum", "max") and (x.rank, x.dtype, set(window.dilation)) == (4, dtypes.F32, {1}) and len(still) >= 2:
        order = [still[0], *(axis for axis in range(4) if axis not in (still[0], still[-1])), still[-1]]
        sizes, strides = ([each[axis] for axis in order[1:3]] for each in (window.sizes, window.strides))
        pool = k.max_pool_2d if kind == "max" else k.average_pool_2d
        pooled = pool(ops.transpose(x, order), window=sizes, stride=strides, padding="VALID")
        return ops.transpose(pooled if kind == "max" else pooled * math.prod(sizes), np.argsort(order).tolist())
    for axis in range(x.rank):
        x = functools.reduce(COMBINERS[kind], window.along(x, axis))
    return x


def _windowed(kind: str, x: Value, **parameters: Any) -> Value:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return reduce_window(x, kind, Window(*(parameters[name] for name in names)))


PRIMITIVES.update({f"reduce_window_{kind}": functools.partial(_windowed, kind) for kind in ("sum", "max", "min")})
