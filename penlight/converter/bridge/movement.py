"""JAX primitives that move data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.bridge.tracing import PRIMITIVES, primitive
from penlight.converter.ir.dims import Dim, Shape
from penlight.converter.ir.dtypes import I32
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import ordering

PRIMITIVES.update(
    transpose=lambda x, *, permutation, **_: ops.transpose(x, permutation),
    rev=lambda x, *, dimensions, **_: ops.flip(x, dimensions),
    concatenate=lambda *parts, dimension, **_: ops.concatenate(parts, dimension),
    stack=lambda *parts, axis, **_: ops.stack(parts, axis),
    unstack=lambda x, *, axis, **_: [ops.pick(x, axis, index) for index in range(x.shape[axis])],
    split=lambda x, *, sizes, axis, **_: ops.split(x, axis, sizes),
    iota=lambda *, dimension, out, **_: ops.along(ops.arange(out.shape[dimension]), dimension, len(out.shape)),
    dim_as_value=lambda *, dim, **_: ops.as_value(dim),
    optimization_barrier=lambda *operands, **_: operands,
)


@primitive("reshape", "squeeze", "expand_dims")
def reshape(x: Value, *, out: TensorType, **parameters: Any) -> Value:
    order = parameters.get("dimensions") if "new_sizes" in parameters else None
    return ops.reshape(x if order is None else ops.transpose(x, order), out.shape)


@primitive("broadcast_in_dim")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Sequence[int], out: TensorType, **_: Any) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(out.shape))])  # the walker broadcasts


@primitive("tile")
def tile(x: Value, *, reps: Shape, **_: Any) -> Value:
    for axis, count in enumerate(reps):
        x = ops.repeat(x, axis, count, interleave=False)
    return x


@primitive("slice")
def static_slice(x: Value, *, start_indices: Shape, strides: Any, out: TensorType, **_: Any) -> Value:
    return k.strided_slice(x, begin=start_indices, size=out.shape, step=strides or (1,) * x.rank)


@primitive("pad")
def pad(x: Value, fill: Value, *, padding_config: Sequence[tuple[Dim, Dim, int]], **_: Any) -> Value:
    if any(gap for *_edges, gap in padding_config):
        kept = ops.full(x.shape, 1.0)
        for axis, (*_edges, gap) in enumerate(padding_config):
            x, kept = ops.dilate(x, axis, gap + 1), ops.dilate(kept, axis, gap + 1)
        x = ops.where(kept, x, fill)
    return ops.pad(x, [(before, after) for before, after, _gap in padding_config], fill)


def _clamped(start: Value, size: Dim, window: Dim) -> Value:
    return ops.clip(ops.cast(start, I32), 0, size - window)


@primitive("dynamic_slice")
def dynamic_slice(x: Value, *starts: Value, out: TensorType, **_: Any) -> Value:
    begin = [_clamped(*axis) for axis in zip(starts, x.shape, out.shape, strict=True)]
    return k.dynamic_slice(x, ops.stack(begin, 0), size=out.shape) if x.rank else x


@primitive("dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *starts: Value, **_: Any) -> Value:
    return k.dynamic_update_slice(x, update, ops.cast(ops.stack(starts, 0), I32)) if x.rank else update


def _addresses(
    x: Value,
    indices: Value,
    shape: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    started: Sequence[int],
    batches: dict[int, int],
) -> tuple[Value, Value]:
    """For each element of a gather's result or a scatter's updates: its flat place in `x`, and whether the
    window that it belongs to was in range. `batches` maps axes of `x` to axes of `indices`."""
    rank = len(shape)
    index_axes = [axis for axis in range(rank) if axis not in window_axes]
    windows = dict(zip((axis for axis in range(x.rank) if axis not in (*dropped, *batches)), window_axes, strict=True))
    inside, coordinates = ops.constant(True), []
    for axis, size in enumerate(x.shape):
        own = index_axes[batches[axis]] if axis in batches else windows.get(axis)
        coordinate = ops.constant(0, I32) if own is None else ops.along(ops.arange(shape[own]), own, rank)
        if axis in started:
            column = ops.pick(indices, -1, list(started).index(axis))
            start = ops.reshape(column, [1 if i in window_axes else dim for i, dim in enumerate(shape)])
            clamped = _clamped(start, size, 1 if own is None else shape[own])
            inside, coordinate = inside & ops.equal(clamped, start), coordinate + clamped
        coordinates.append(coordinate)
    return ops.broadcast_to(ops.flat_index(coordinates or [ops.constant(0)], x.shape or (1,)), shape), inside


@primitive("gather")
def gather(
    x: Value, indices: Value, *, dimension_numbers: Any, mode: Any, fill_value: Any, out: TensorType, **_: Any
) -> Value:
    numbers = dimension_numbers
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    if mode.name != "FILL_OR_DROP" and len(numbers.start_index_map) == 1 and not batches:
        (axis,), picked = numbers.start_index_map, indices.shape[:-1]
        around = (*range(axis), *range(axis + len(picked), len(out.shape)))
        whole_rows = out.shape == k.with_axis(x.shape, axis, *picked) and tuple(numbers.offset_dims) == around
        if whole_rows and tuple(numbers.collapsed_slice_dims) == (axis,):  # as in an embedding
            return ops.take(x, _clamped(ops.squeeze(indices, -1), x.shape[axis], 1), axis)
    places, inside = _addresses(
        x, indices, out.shape, numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map, batches
    )
    values = ops.take(ops.flatten(x), places, 0)
    return ops.where(inside, values, ops.constant(fill_value, x.dtype)) if mode.name == "FILL_OR_DROP" else values


def _scatter(combine: str) -> Callable[..., Value]:
    def lowering(x: Value, indices: Value, updates: Value, *, dimension_numbers: Any, mode: Any, **_: Any) -> Value:
        numbers = dimension_numbers
        batches = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
        places, inside = _addresses(
            x,
            indices,
            updates.shape,
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            batches,
        )
        # Updates that are out of range go to a spare element, which is cut off afterwards.
        places = ops.flatten(places if mode.name == "CLIP" else ops.where(inside, places, x.size))
        flat, updates = ops.pad_axis(ops.flatten(x), 0, 0, 1), ops.flatten(updates)
        if reduction := {"max": "amax", "min": "amin", "mul": "prod"}.get(combine):
            flat = ordering.reduce_rows(flat, places, updates, reduction)
        else:
            flat = ops.put_rows(flat, places, -updates if combine == "sub" else updates, accumulate=combine != "set")
        return ops.reshape(ops.narrow(flat, 0, 0, x.size), x.shape)

    return lowering


PRIMITIVES["scatter"] = _scatter("set")
PRIMITIVES.update(
    {f"scatter{dash}{name}": _scatter(name) for name in ("add", "sub", "mul", "max", "min") for dash in "-_"}
)
