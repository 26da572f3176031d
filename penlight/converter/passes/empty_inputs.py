"""Decides for which of its inputs' sizes a graph also runs at 0. Its size arithmetic takes them to be at least 1."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Graph, Node
from penlight.support import formula

_ANY_AXIS = (k.reshape, k.transpose, k.strided_slice, k.concatenate, k.broadcast_to, k.iota, k.cumsum, k.reverse)
_ALL_BUT_LAST = (k.fully_connected, k.softmax, k.top_k)
_BATCH_ONLY = (
    *(k.conv_2d, k.depthwise_conv_2d, k.transpose_conv, k.max_pool_2d, k.average_pool_2d, k.prelu),
    *(k.resize_bilinear, k.resize_nearest, k.depth_to_space),
)


def _runs(node: Node, size_of: Callable[[Dim], int]) -> bool:
    shapes = [[size_of(dim) for dim in value.shape] for value in (*node.operands, *node.results)]
    kernel, first = node.kernel, shapes[0]
    if any(size < 0 for shape in shapes for size in shape):
        return False
    if kernel is k.reshape and not dims.depends_on_data(node.result.shape + node.operands[0].shape):
        return math.prod(first) == math.prod(shapes[1])
    if kernel is k.strided_slice:
        parts = zip(map(size_of, node["begin"]), shapes[1], node["step"], first, strict=True)
        return all(0 <= begin <= whole and begin + (size - 1) * step < whole for begin, size, step, whole in parts)
    if all(0 not in shape for shape in shapes):
        return True
    if kernel.layout is k.Layout.POINTWISE or kernel in _ANY_AXIS or kernel in k.REDUCTIONS or kernel is k.nonzero:
        return True
    if kernel is k.gather:
        return 0 in shapes[-1]
    if kernel in (k.arg_max, k.arg_min):
        return first[node["axis"]] > 0
    if kernel is k.batch_matmul:
        return first[-2 if node["adj_x"] else -1] > 0
    if kernel is k.pad:
        return 0 in shapes[-1]
    return (
        kernel is k.branch
        or (kernel in _ALL_BUT_LAST and first[-1] > 0)
        or (kernel in _BATCH_ONLY and 0 not in first[1:])
    )


def runs_when_empty(graph: Graph, name: str, sizes: Mapping[str, int]) -> bool:
    """Whether every op is valid with the size `name` at 0, and the others at `sizes`."""

    @functools.cache
    def size_of(dim: Dim) -> int:
        spelled = dims.to_formula(dim)
        return formula.evaluate(spelled, dict.fromkeys(formula.names(spelled), 1) | dict(sizes) | {name: 0})

    try:
        return all(_runs(node, size_of) for node in graph.walk())
    except ZeroDivisionError:
        return False
