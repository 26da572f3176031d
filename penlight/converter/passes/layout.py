"""Chooses layouts over the whole graph, by delaying each transpose until something needs it.

Most kernels can work on a tensor whose axes are in any order. So the transpose after one convolution travels on
until it meets the transpose before the next, and the two cancel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim, Shape
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.passes.rewrite import Rebuilder, remake
from penlight.support import formula

Order = tuple[int, ...]


class Delayed(NamedTuple):
    """Stands for `transpose(stored, order)`."""

    stored: Value
    order: Order

    def stored_as(self, order: Order) -> Value:
        """The tensor that gives the same value under another delayed order."""
        return permute(self.stored, [self.order[axis] for axis in inverse(order)])


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permute(x: Value, order: Sequence[int]) -> Value:
    """A transpose, or a reshape if only axes of size 1 move."""
    moved = [axis for axis in order if x.shape[axis] != 1]
    return (
        k.reshape(x, shape=[x.shape[axis] for axis in order]) if moved == sorted(moved) else k.transpose(x, order=order)
    )


def matching_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Splits a reshape into runs of old and new axes with equal products. Axes of size 1 are in no run."""
    sides = [[axis for axis, dim in enumerate(shape) if dim != 1] for shape in (old, new)]
    groups = []
    while sides[0] and sides[1]:
        counts = sorted(itertools.product(*(range(1, len(side) + 1) for side in sides)), key=sum)
        for m, n in counts:
            if dims.equal(dims.product(old[i] for i in sides[0][:m]), dims.product(new[i] for i in sides[1][:n])):
                groups.append((sides[0][:m], sides[1][:n]))
                sides = [sides[0][m:], sides[1][n:]]
                break
        else:
            return None
    return None if sides[0] or sides[1] else groups


def typical_size(value: Value) -> int:
    """The number of elements, with a guess for each dynamic size."""
    return math.prod(dim if type(dim) is int else _guess(dim) for dim in value.shape)


@functools.lru_cache(maxsize=1024)
def _guess(dim: Dim) -> int:
    spelled = dims.to_formula(dim)
    return max(formula.evaluate(spelled, dict.fromkeys(formula.names(spelled), 256)), 2)


def _nearest_demands(graph: Graph) -> dict[Value, Order]:
    """For each value, the order in which the next layer that it feeds would like it to be stored."""
    demands: dict[Value, Order] = {}
    for node in reversed(graph.nodes):  # so that the earliest reader has the last word
        wanted = demands.get(node.results[0]) if node.results else None
        if node.kernel is k.transpose and wanted:
            demands[node.operands[0]] = tuple(wanted[axis] for axis in inverse(node["order"]))
        elif node.kernel.layout is not k.Layout.FIXED and wanted:
            demands.update({operand: wanted for operand in node.operands if operand.rank == len(wanted)})
        elif node.kernel.layout is k.Layout.FIXED and not node.kernel.moves_data:
            demands.update({operand: tuple(range(operand.rank)) for operand in node.operands})
    return demands


class _Layouts(Rebuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.demands = _nearest_demands(graph)
        self.delayed: dict[Value, Delayed] = {}

    def view(self, value: Value) -> Delayed:
        return self.delayed.get(value) or Delayed(super().read(value), tuple(range(value.rank)))

    def read(self, value: Value) -> Value:
        return permute(*self.delayed[value]) if value in self.delayed else super().read(value)

    def delay(self, node: Node, results: Value | Sequence[Value], order: Sequence[int]) -> bool:
        if list(order) == sorted(order):
            self.define(node, results)
        else:
            for old, stored in zip(node.results, [results] if isinstance(results, Value) else results, strict=True):
                self.delayed[old] = Delayed(stored, tuple(order))
        return True

    def visit(self, node: Node) -> None:
        if node.kernel is k.transpose:
            stored, order = self.view(node.operands[0])
            self.delay(node, stored, [order[axis] for axis in node["order"]])
        elif not (any(operand in self.delayed for operand in node.operands) and self._pass_through(node)):
            super().visit(node)

    def _pass_through(self, node: Node) -> bool:
        kernel = node.kernel
        if kernel.layout is not k.Layout.FIXED:
            return kernel is not k.broadcast_to and self._any_order(node)
        if kernel is k.batch_matmul:
            return self._product(node)
        if not node.operands or node.operands[0] not in self.delayed:
            return False
        stored, order = self.delayed[node.operands[0]]
        if kernel is k.reshape:
            return self._reshape(node, stored, order)
        if kernel in (k.fully_connected, k.softmax, k.gather):
            others = [self.read(operand) for operand in node.operands[1:]]
            if kernel is not k.gather and order[-1] == len(order) - 1:
                return self.delay(node, remake(node, (stored, *others)), order)
            if kernel is k.gather and others[0].rank == 1 and not node["batch_dims"]:
                return self.delay(node, remake(node, (stored, *others), axis=order[node["axis"]]), order)
        return False

    def _any_order(self, node: Node) -> bool:
        """The largest operand keeps its layout, and the others follow it."""
        rank = node.result.rank
        live = [operand for operand in node.operands if operand.constant is None]
        wanted = self.demands.get(node.result)
        leader = max(live, key=lambda x: (typical_size(x), self.view(x).order == wanted, x in self.delayed))
        grows = node.kernel.layout is k.Layout.POINTWISE and typical_size(leader) < typical_size(node.result)
        if leader not in self.delayed or leader.rank != rank or grows:
            return False
        order = self.delayed[leader].order
        operands = [
            self.read(operand)
            if operand.rank == 0
            else self.view(operand).stored_as(order)
            if operand.rank == rank
            else permute(ops.with_rank(self.read(operand), rank), inverse(order))
            for operand in node.operands
        ]
        attrs: dict[str, Any] = {name: [node[name][i] for i in inverse(order)] for name in node.kernel.per_axis}
        if "axis" in node.attrs:
            attrs["axis"] = order[node["axis"]]
        if "axes" in node.attrs:
            attrs["axes"] = sorted(order[axis] for axis in node["axes"])
        return self.delay(node, remake(node, operands, **attrs), order)

    def _reshape(self, node: Node, stored: Value, order: Order) -> bool:
        """Works if the axes that the reshape merges are stored next to each other."""
        shape = node["shape"]
        groups = matching_groups(node.operands[0].shape, shape)
        if groups is None:
            return False
        places = [axis for axis, dim in enumerate(stored.shape) if dim != 1]
        groups.sort(key=lambda group: order[group[0][0]])
        if [order[axis] for old, _ in groups for axis in old] != places:
            return False
        stored_axes = [axis for _, new in groups for axis in new]
        for axis in (axis for axis, dim in enumerate(shape) if dim == 1):
            stored_axes.insert(stored_axes.index(axis - 1) + 1 if axis else 0, axis)
        return self.delay(node, k.reshape(stored, shape=[shape[axis] for axis in stored_axes]), inverse(stored_axes))

    def _product(self, node: Node) -> bool:
        """a @ transpose(b) -> batch_matmul(a, b, adj_y), where that spares the transpose."""
        a, b = node.operands
        swapped = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
        if b not in self.delayed or self.delayed[b].stored_as(swapped).made_by(k.transpose):
            return False
        self.define(node, remake(node, (self.read(a), self.delayed[b].stored_as(swapped)), adj_y=not node["adj_y"]))
        return True


def choose_layouts(graph: Graph) -> Graph:
    return _Layouts(graph).run(graph)
