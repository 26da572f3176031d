"""Rewrites that merge or drop moves of data."""

from __future__ import annotations

import itertools

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Shape
from penlight.converter.ir.dtypes import I32, I64
from penlight.converter.ir.graph import Value
from penlight.converter.passes.layout import inverse, matching_groups, permute
from penlight.converter.passes.rewrite import Rules, remake, sole_producer

RULES = rule = Rules()


@rule(k.reshape)
def merge_reshapes(x: Value, *, shape: Shape) -> Value | None:
    """reshape(reshape(x)) -> reshape(x)."""
    return k.reshape(node.operands[0], shape=shape) if (node := x.made_by(k.reshape)) else None


@rule(k.reshape)
def keep_unit_axes(x: Value, *, shape: Shape) -> Value | None:
    """reshape(transpose(squeeze(x))) -> reshape(transpose(x))."""
    transpose = sole_producer(x, k.transpose)
    squeeze = transpose.operands[0].made_by(k.reshape) if transpose else None
    if not transpose or not squeeze or (source := squeeze.operands[0]).rank > 4:
        return None
    old, new = ([axis for axis, dim in enumerate(value.shape) if dim != 1] for value in (source, squeeze.result))
    if [source.shape[axis] for axis in old] != [squeeze.result.shape[axis] for axis in new]:
        return None
    moved = (old[new.index(axis)] for axis in transpose["order"] if axis in new)
    order = [next(moved) if axis in old else axis for axis in range(source.rank)]
    return k.reshape(permute(source, order), shape=shape)


@rule(k.transpose)
def merge_transposes(x: Value, *, order: tuple[int, ...]) -> Value | None:
    """transpose(transpose(x)) -> one transpose, or none if the two cancel."""
    if node := x.made_by(k.transpose):
        return k.transpose(node.operands[0], order=[node["order"][axis] for axis in order])
    return None


@rule(k.transpose)
def merge_transposes_around(x: Value, *, order: tuple[int, ...]) -> Value | None:
    """transpose(reshape(transpose(x))) -> one transpose between reshapes, with any linear layer on the way."""
    if (linear := sole_producer(x, k.fully_connected)) and order[-1] == x.rank - 1:
        moved = merge_transposes_around(linear.operands[0], order=order)
        return remake(linear, (moved, *linear.operands[1:])) if isinstance(moved, Value) else None
    reshape = sole_producer(x, k.reshape)
    inner = sole_producer(reshape.operands[0], k.transpose) if reshape else None
    groups = matching_groups(inner.result.shape, x.shape) if inner else None
    if not inner or not groups or any(len(old) > 1 < len(new) for old, new in groups):
        return None
    # Both shapes are made of the same factors, each known by its axis in either.
    sizes = {
        (a, b): inner.result.shape[a] if len(old) > 1 else x.shape[b]
        for old, new in groups
        for a, b in itertools.product(old, new)
    }
    stored = sorted(sizes, key=lambda factor: inner["order"][factor[0]])
    wanted = [stored.index(factor) for factor in sorted(sizes, key=lambda factor: inverse(order)[factor[1]])]
    if len(wanted) > 4:
        return None
    moved = permute(k.reshape(inner.operands[0], shape=[sizes[factor] for factor in stored]), wanted)
    return k.reshape(moved, shape=[x.shape[axis] for axis in order])


@rule(k.broadcast_to)
def merge_broadcasts(x: Value, *, shape: Shape) -> Value | None:
    """broadcast(broadcast(x)) -> broadcast(x)."""
    return k.broadcast_to(node.operands[0], shape=shape) if (node := x.made_by(k.broadcast_to)) else None


@rule(k.strided_slice)
def merge_slices(x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value | None:
    """slice(slice(x)) -> slice(x)."""
    if (node := x.made_by(k.strided_slice)) is None:
        return None
    return k.strided_slice(
        node.operands[0],
        begin=[first + more * gap for first, more, gap in zip(node["begin"], begin, node["step"], strict=True)],
        size=size,
        step=[1 if n == 1 else a * b for a, b, n in zip(node["step"], step, size, strict=True)],
    )


@rule(k.strided_slice)
def slice_of_broadcast(x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value | None:
    """slice(broadcast(x)) -> broadcast(slice(x))."""
    if (node := x.made_by(k.broadcast_to)) is None:
        return None
    return k.broadcast_to(slice_operand(node.operands[0], begin, size, step), shape=size)


def slice_operand(x: Value, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value:
    """The part of a broadcast operand that a slice of the result depends on."""
    axes = list(zip(begin, size, step, strict=True))[len(size) - x.rank :]
    parts = [(0, 1, 1) if dim == 1 else part for dim, part in zip(x.shape, axes, strict=True)]
    begin, size, step = (tuple(part[index] for part in parts) for index in range(3))
    return k.strided_slice(x, begin=begin, size=size, step=step)


@rule(k.strided_slice)
def slice_of_concatenation(x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value | None:
    """A slice that lies within one part of a concatenation reads that part."""
    if (node := x.made_by(k.concatenate)) is None:
        return None
    axis = node["axis"]
    first, span = begin[axis], (size[axis] - 1) * step[axis] + 1
    for part in node.operands:
        if not dims.is_static((first, span, part.shape[axis])) or first < 0:
            return None
        if first + span <= part.shape[axis]:
            return k.strided_slice(part, begin=k.with_axis(begin, axis, first), size=size, step=step)
        first -= part.shape[axis]
    return None


@rule(k.concatenate)
def merge_concatenations(*parts: Value, axis: int) -> Value | None:
    """cat(cat(a, b), c) -> cat(a, b, c)."""
    inner = [node if (node := sole_producer(part, k.concatenate)) and node["axis"] == axis else None for part in parts]
    if not any(inner):
        return None
    pieces = [node.operands if node else [part] for node, part in zip(inner, parts, strict=True)]
    return k.concatenate(*itertools.chain(*pieces), axis=axis)


def _counts_up(indices: Value) -> tuple[int, int] | None:
    """(first, step), if the indices in row-major order are evenly spaced."""
    while node := indices.made_by(k.reshape, k.cast):
        if node.operands[0].dtype not in (I32, I64):
            return None
        indices = node.operands[0]
    if indices.made_by(k.iota):
        return 0, 1
    if indices.constant is None or indices.size == 0:
        return None
    places = indices.constant.load().ravel()
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    return (int(places[0]), step) if step > 0 and (np.diff(places) == step).all() else None


@rule(k.gather)
def gather_as_slice(x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value | None:
    """x[arange(a, b)] -> x[a:b]."""
    if batch_dims or (run := _counts_up(indices)) is None:
        return None
    return ops.unflatten(ops.narrow(x, axis, run[0], indices.size, run[1]), axis, indices.shape)


@rule(k.reduce_max, k.reduce_min, k.reduce_any, k.reduce_all)
def reduce_before_broadcast(kernel: k.Kernel, x: Value, *, axes: tuple[int, ...], keep: bool) -> Value | None:
    """max(broadcast(x)) -> broadcast(max(x)): repeats do not change these reductions."""
    if (node := x.made_by(k.broadcast_to)) is None or not keep or dims.may_be_empty(x.shape):
        return None
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    return k.broadcast_to(kernel(node.operands[0], axes=axes), shape=shape)


@rule(k.reshape)
def reshape_before_broadcast(x: Value, *, shape: Shape) -> Value | None:
    """reshape(broadcast(x)) -> broadcast(reshape(x)), unless it merges a repeated axis with a real one."""
    node = x.made_by(k.broadcast_to)
    if node is None or (groups := matching_groups(x.shape, shape)) is None:
        return None
    (source,), smaller = node.operands, list(shape)
    for old, new in groups:
        repeated = {source.shape[axis] == 1 for axis in old}
        if len(repeated) > 1:
            return None
        for axis in new if True in repeated else ():
            smaller[axis] = 1
    return k.broadcast_to(k.reshape(source, shape=smaller), shape=shape)
