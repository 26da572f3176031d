"""Lowers the rank at which a kernel works, by merging axes that it treats alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim, Shape
from penlight.converter.ir.graph import Node, Value
from penlight.converter.passes.rewrite import remake
from penlight.errors import Unsupported


def lower_rank(node: Node, operands: Sequence[Value], limit: int) -> list[Value] | None:
    """Merges axes where that is free. Beyond `limit` it also splits the work into steps. None if nothing changes."""
    kernel = node.kernel
    results: Any = None
    if kernel.layout is k.Layout.POINTWISE:
        results = _pointwise(node, operands, limit)
    elif kernel.layout is k.Layout.AXES:
        results = _along_axes(node, operands, limit)
    elif kernel is k.transpose:
        results = _transpose(operands[0], node["order"], limit)
    elif kernel is k.batch_matmul:
        results = _product(node, operands, limit)
    elif kernel in (k.fully_connected, k.softmax, k.top_k, k.prelu):
        x, *others = operands
        others = [ops.with_rank(ops.flatten(other), 1) for other in others] if kernel is k.prelu else others
        results = remake(node, (ops.flatten(x, 0, -2), *others))
    elif kernel in (k.arg_max, k.arg_min):
        results = kernel(_around(operands[0], node["axis"]), axis=1)
    elif kernel is k.gather and not node["batch_dims"]:
        results = k.gather(_around(operands[0], node["axis"]), ops.flatten(operands[1]), axis=1)
    if results is None:
        if max(value.rank for value in (*operands, *node.results)) > kernel.max_rank:
            raise Unsupported(f"TFLite's {kernel.name.upper()} takes at most {kernel.max_rank} axes. Merge some first.")
        return None
    results = [results] if isinstance(results, Value) else results
    return [ops.reshape(new, old.shape) for new, old in zip(results, node.results, strict=True)]


def _around(x: Value, axis: int) -> Value:
    return ops.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _runs(axes: Iterable[int], kind: Callable[[int], Any]) -> list[list[int]]:
    return [list(run) for _, run in itertools.groupby(axes, kind)]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> list[Dim]:
    return [dims.product(shape[axis] for axis in run) for run in runs]


def _broadcast_runs(shapes: Sequence[Shape]) -> list[list[int]]:
    """Runs of axes along which the same operands are broadcast."""
    axes = [axis for axis in range(len(shapes[0])) if any(shape[axis] != 1 for shape in shapes)]
    return _runs(axes, lambda axis: [shape[axis] == 1 for shape in shapes])


def _pointwise(node: Node, operands: Sequence[Value], limit: int) -> Value | None:
    shape = node.result.shape
    full = [x if x.size == 1 else ops.with_rank(x, len(shape)) for x in operands]
    runs = _broadcast_runs([x.shape for x in full if x.size != 1] or [shape])
    if len(runs) > limit:
        return remake(
            node, [ops.reshape(x, ()) if x.size == 1 else ops.flatten(ops.broadcast_to(x, shape)) for x in full]
        )
    if len(runs) == len(shape):
        return None
    return remake(node, [ops.reshape(x, () if x.size == 1 else _merged(x.shape, runs)) for x in full])


def _product(node: Node, operands: Sequence[Value], limit: int) -> Value | None:
    batch = node.result.shape[:-2]
    runs = _broadcast_runs([x.shape[:-2] for x in operands])
    if len(runs) + 2 > limit:
        return remake(node, [ops.flatten(ops.broadcast_to(x, batch + x.shape[-2:]), 0, -3) for x in operands])
    if len(runs) == len(batch):
        return None
    return remake(node, [ops.reshape(x, (*_merged(x.shape, runs), *x.shape[-2:])) for x in operands])


def _transpose(x: Value, order: Sequence[int], limit: int) -> Value | None:
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    moved = [axis for axis in order if axis in kept]
    runs = _runs(moved, lambda axis: kept.index(axis) - moved.index(axis))
    stored = sorted(runs)
    if len(runs) == x.rank <= limit:
        return None
    x, order = ops.reshape(x, _merged(x.shape, stored)), [stored.index(run) for run in runs]
    if x.rank <= limit:
        return k.transpose(x, order=order)
    current = list(range(x.rank))  # one axis at a time: each move merges to rank 4 or less
    for place, axis in enumerate(order):
        x = ops.moveaxis(x, current.index(axis), place)
        current.insert(place, current.pop(current.index(axis)))
    return x


def _along_axes(node: Node, operands: Sequence[Value], limit: int) -> Any:
    kernel, x, shape = node.kernel, operands[0], node.result.shape
    if "axes" in node.attrs and not node["keep"]:
        return None
    idle = {"begin": 0, "step": 1, "low": 0, "high": 0}
    touched = {axis for axis in range(x.rank) if x.shape[axis] != shape[axis] or axis == node.attrs.get("axis")}
    touched |= {
        axis for name in kernel.per_axis if name in idle for axis, n in enumerate(node[name]) if n != idle[name]
    }
    alike = "axes" in node.attrs or kernel is k.broadcast_to  # neighbours among the touched axes can merge too
    axes = [axis for axis in range(x.rank) if axis in touched or shape[axis] != 1]
    runs = _runs(axes, lambda axis: -1 if axis not in touched else 0 if alike else axis)

    def on(x: Value, runs: Sequence[Sequence[int]], active: set[int]) -> Any:
        """The kernel on merged axes, acting on the `active` ones alone."""
        acts = [bool(run) and run[0] in active for run in runs]
        sizes = _merged(x.shape, runs)
        attrs: dict[str, Any] = {
            name: [
                dims.product(node[name][axis] for axis in run) if act else idle.get(name, size)
                for run, act, size in zip(runs, acts, sizes, strict=True)
            ]
            for name in kernel.per_axis
        }
        places = [place for place, act in enumerate(acts) if act]
        attrs |= {name: places if name == "axes" else places[0] for name in ("axis", "axes") if name in node.attrs}
        rest = [other if other.rank == 0 else ops.reshape(other, _merged(other.shape, runs)) for other in operands[1:]]
        return remake(node, (ops.reshape(x, sizes), *rest), **attrs)

    if len(runs) <= limit:
        return on(x, runs, touched) if len(runs) < x.rank else None
    for axis in sorted(touched):
        step = on(x, [range(axis), [axis], range(axis + 1, x.rank)], {axis})
        x = ops.reshape(step, k.with_axis(x.shape, axis, shape[axis]))
    return x
