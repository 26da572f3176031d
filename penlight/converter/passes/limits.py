"""Fits each kernel into the dtypes and ranks that its builtin takes."""

from __future__ import annotations

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32, I32, I64, lowest
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.ops import integers, ordering
from penlight.converter.passes.ranks import lower_rank
from penlight.converter.passes.rewrite import Rebuilder, Replacement, Rules, readers, settle
from penlight.errors import Unsupported

PORTABLE_RANK = 4
"""The highest rank that GPU delegates take. Higher ones are avoided wherever merging axes is enough."""

WITHOUT_TYPE = fallback = Rules()
"""Other spellings of a kernel, for a dtype that its builtin lacks and that no wider one can stand in for."""


@fallback(k.absolute)
def _absolute(x: Value) -> Value:
    return ops.maximum(x, -x)


@fallback(k.sign)
def _sign(x: Value) -> Value:
    return ops.clip(x, -1, 1)


@fallback(k.arg_max, k.arg_min)
def _first_extreme(kernel: k.Kernel, x: Value, *, axis: int) -> Value:
    extreme = (k.reduce_max if kernel is k.arg_max else k.reduce_min)(x, axes=(axis,))
    return k.arg_max(ops.cast(ops.equal(x, extreme), I32), axis=axis)


@fallback(k.split)
def _slices(x: Value, *, axis: int, count: int) -> list[Value]:
    return ops.chunk(x, axis, count)


fallback(k.power)(integers.integer_power)
fallback(k.floor_div)(integers.long_floor_divide)


@fallback(k.bitwise_xor)
def _xor_of_words(a: Value, b: Value) -> Value:
    return integers.on_words(k.bitwise_xor, a, b)


@fallback(k.segment_max, k.segment_prod)
def _sorted_segments(kernel: k.Kernel, x: Value, ids: Value, *, count: Dim) -> Value:
    combine, start = (ops.maximum, lowest(x.dtype)) if kernel is k.segment_max else (ops.multiply, 1)
    return ordering.reduce_segments(combine, x, ids, ops.full([count], start, x.dtype))


def _fit_type(node: Node, operands: list[Value]) -> Replacement:
    kernel = node.kernel
    data = operands[kernel.data]
    if not data or data[0].dtype in kernel.dtypes or node.regions:
        return None
    dtype = data[0].dtype
    wider = next((t for t in (I32, I64, F32) if t in kernel.dtypes and np.can_cast(dtype, t, "safe")), None)
    if wider is None or kernel is k.power:
        if (other := WITHOUT_TYPE.apply(kernel, operands, node.attrs)) is not None:
            return other
        raise Unsupported(
            f"TFLite's {kernel.name.upper()} does not take {dtype}. Compute this step in int32 or float32."
        )
    operands[kernel.data] = [ops.cast(operand, wider) for operand in data]
    results = kernel.emit(operands, node.attrs)
    return [ops.cast(new, old.dtype) for new, old in zip(results, node.results, strict=True)]


def _maybe_empty_axes(x: Value) -> list[int]:
    axes = [axis for axis, size in enumerate(x.shape) if size == 0]
    return axes + [axis for axis, size in enumerate(x.shape) if dims.may_be_empty((size,))]


def _readable_when_empty(x: Value) -> Value:
    """The interpreter cannot hand out an empty tensor that its op allocated at run time, as SLICE and WHERE do.

    GATHER and the pointwise ops never do that, so one of them has to come last.
    """
    axes = _maybe_empty_axes(x)
    if not axes or x.node is None or x.node.kernel is k.gather or x.node.kernel.layout is k.Layout.POINTWISE:
        return x
    return ops.take(x, ops.arange(x.shape[axes[0]]), axes[0])


class _ReadableOutputs(Rebuilder):
    def output(self, value: Value, nested: bool) -> Value:
        return self.read(value) if nested else _readable_when_empty(self.read(value))


def fit_limits(graph: Graph, max_rank: int | None) -> Graph:
    def fit(node: Node, operands: list[Value]) -> Replacement:
        if (retyped := _fit_type(node, list(operands))) is not None:
            return retyped
        if max(v.rank for v in (*operands, *node.results)) <= min(PORTABLE_RANK, node.kernel.max_rank):
            return None
        if node.kernel is k.gather and _maybe_empty_axes(node.result) and None in readers(node.result):
            return None  # merging its axes would put a RESHAPE last again
        return lower_rank(node, operands, min(max_rank or node.kernel.max_rank, node.kernel.max_rank))

    graph = settle(graph, fit)
    return settle(_ReadableOutputs().run(graph), fit) if any(map(_maybe_empty_axes, graph.outputs)) else graph
