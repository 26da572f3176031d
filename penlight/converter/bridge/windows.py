"""JAX primitives that slide a window: convolution and pooling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from penlight.converter import ops
from penlight.converter.bridge.tracing import PRIMITIVES, primitive
from penlight.converter.ir import dtypes
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import TensorType, Value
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
        raise Unsupported("Its JAX lowering convolves batch groups, or more than three axes. Split the convolution.")
    x, weight = ops.transpose(x, dimension_numbers.lhs_spec), ops.transpose(weight, dimension_numbers.rhs_spec)
    for axis, step in enumerate(lhs_dilation, 2):
        x = ops.dilate(x, axis, step)
    x = ops.pad(x, padding)
    y = convolution(x, weight, None, window_strides, [0], rhs_dilation, False, [0], feature_group_count)
    return ops.transpose(y, np.argsort(dimension_numbers.out_spec).tolist())


def _reduce_window(combine: Callable[[Value, Value], Value], fill: Callable[[Any], Any]) -> Callable[..., Value]:
    def lowering(
        x: Value,
        *,
        window_dimensions: Sequence[int],
        window_strides: Sequence[int],
        padding: Sequence[tuple[Dim, Dim]],
        base_dilation: Sequence[int],
        window_dilation: Sequence[int],
        out: TensorType,
        **_: Any,
    ) -> Value:
        config = [(*edges, gap - 1) for edges, gap in zip(padding, base_dilation, strict=True)]
        x = PRIMITIVES["pad"](x, ops.constant(fill(x.dtype), x.dtype), padding_config=config)
        for axis, (width, step, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
            x = functools.reduce(combine, [ops.narrow(x, axis, i * gap, out.shape[axis], step) for i in range(width)])
        return x

    return lowering


PRIMITIVES.update(
    reduce_window_sum=_reduce_window(ops.add, lambda _: 0),
    reduce_window_max=_reduce_window(ops.maximum, dtypes.lowest),
    reduce_window_min=_reduce_window(ops.minimum, dtypes.highest),
)
