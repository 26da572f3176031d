"""Fixes some of a program's dynamic sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.lower import Program, describe_shape
from penlight.converter.options import Options
from penlight.converter.passes import optimizations
from penlight.converter.passes.constants import seal_constants
from penlight.converter.passes.rewrite import Rebuilder
from penlight.errors import UsageError
from penlight.runtime.interface import Interface
from penlight.support import formula


class _Substitution(Rebuilder):
    def __init__(self, sizes: Mapping[Dim, int]) -> None:
        super().__init__()
        self.sizes: dict[Dim, Dim] = dict(sizes)

    def visit(self, node: Node) -> None:
        """Of a branch on a size that is fixed now, only the side that is taken is kept."""
        taken = self.read(node.operands[0]).scalar() if node.kernel is k.branch else None
        if taken is None:
            super().visit(node)
            return
        side = node.regions[0 if taken else 1]
        for inner in side.nodes:
            self.visit(inner)
        self.define(node, [self.read(value) for value in side.outputs])
        for old in node.results:
            pairs = zip(old.shape, self.mapped[old].shape, strict=True)
            self.sizes |= {name: size for name, size in pairs if name in node.defined_sizes}

    def region(self, graph: Graph, inputs: Sequence[Value] | None = None, *, nested: bool = True) -> Graph:
        fixed = [Value(dims.substitute(value.shape, self.sizes), value.dtype) for value in graph.inputs]
        return super().region(graph, fixed, nested=nested)

    def copy(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        attrs = {name: dims.substitute(value, self.sizes) for name, value in node.attrs.items()}
        return node.kernel.emit(operands, attrs, [self.region(region) for region in node.regions])


def _named_sizes(interface: Interface, given: Mapping[Any, Any]) -> dict[str, int]:
    shapes = {info.name: info.shape for info in interface.inputs}
    pairs: list[tuple[Any, Any]] = []
    for key, value in given.items():
        name = getattr(key, "__name__", key)
        if name in interface.ranges and isinstance(value, int):
            pairs.append((name, value))
        elif (
            name in shapes and isinstance(value, Mapping) and all(abs(axis + 0.5) < len(shapes[name]) for axis in value)
        ):
            pairs += [(shapes[name][axis], size) for axis, size in value.items()]
        elif name in shapes and isinstance(value, Sequence) and len(value) == len(shapes[name]):
            pairs += [pair for pair in zip(shapes[name], value, strict=True) if pair[1] not in (None, -1)]
        else:
            raise UsageError(
                f"Cannot fix {name!r} at {value!r}. Give a size for one of the dims {list(interface.ranges)}, "
                f"or a shape for one of the inputs {list(shapes)}."
            )
    sizes: dict[str, int] = {}
    for dim, size in pairs:
        if linear := formula.as_linear(dim):
            sizes.setdefault(linear[0], (size - linear[2]) // linear[1])
    for dim, size in pairs:
        if formula.substitute(dim, sizes) != size:
            raise UsageError(
                f"Cannot fix {formula.show(dim)} at {size}: it would be {formula.show(formula.substitute(dim, sizes))}."
            )
    return sizes


def specialize(program: Program, given: Mapping[Any, Any], options: Options) -> Program:
    old = program.interface
    sizes = _named_sizes(old, given) if given else dict(program.sample_sizes)
    for condition in old.conditions:  # sizes that the model forces to be equal are fixed together
        if (
            isinstance(condition, list)
            and condition[0] == "=="
            and all(isinstance(side, str) for side in condition[1:])
        ):
            known = next((sizes[side] for side in condition[1:] if side in sizes), None)
            sizes = sizes if known is None else dict.fromkeys(condition[1:], known) | sizes
    for name, size in sizes.items():
        low, high = old.ranges[name]
        if not (low or 1) <= size <= (high or size):
            raise UsageError(f"Cannot fix {name} at {size}: its range is {low or 1} to {high or 'any size'}.")
    for condition in old.conditions:
        if formula.names(condition) <= sizes.keys() and not formula.holds(condition, sizes):
            raise UsageError(f"Cannot fix {sizes}: the model was traced for {formula.show(condition)}.")
    graph = _Substitution({dims.symbol(name): size for name, size in sizes.items()}).run(seal_constants(program.graph))
    graph = options.run_passes(graph, optimizations(options.quantizing))
    interface = dataclasses.replace(
        old,
        inputs=[
            dataclasses.replace(info, shape=[formula.substitute(dim or 0, sizes) for dim in info.shape])
            for info in old.inputs
        ],
        outputs=[
            dataclasses.replace(info, shape=describe_shape(v))
            for info, v in zip(old.outputs, graph.outputs, strict=False)
        ],
        ranges={name: bounds for name, bounds in old.ranges.items() if name not in sizes},
        conditions=[formula.substitute(c, sizes) for c in old.conditions if formula.names(c) - sizes.keys()],
    )
    remaining = {name: size for name, size in program.sample_sizes.items() if name not in sizes}
    return dataclasses.replace(program, graph=graph, interface=interface, sample_sizes=remaining, assumptions=[])
