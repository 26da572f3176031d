"""Finds activations that a model spells out by hand, such as GPT-2's GELU, and uses the builtin.

There are too many spellings to list. So a chain of elementwise ops on one tensor is recognised by its values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Shape
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Node, Value
from penlight.converter.passes.rewrite import Rules

RULES = rule = Rules()

_ARITHMETIC = (k.add, k.sub, k.mul, k.div, k.neg, k.absolute, k.square, k.exp, k.tanh, k.logistic, k.power)
_PIECEWISE = (k.relu, k.relu6, k.maximum, k.minimum, k.less, k.greater, k.select, k.sign)
_LONGEST_CHAIN = 48

_STEPS = np.concatenate([np.linspace(1e-3, 12, 400), np.geomspace(12, 1e9, 60)])
_erfc = np.vectorize(math.erfc)
_CANDIDATES: list[tuple[Callable[[Value], Value], Callable[[np.ndarray], np.ndarray]]] = [
    (lambda x: k.gelu(x, approximate=True), lambda x: k.gelu.reference(np, x, approximate=True)),
    (lambda x: k.gelu(x, approximate=False), lambda x: 0.5 * x * _erfc(x * -math.sqrt(0.5))),
    (k.hard_swish, lambda x: k.hard_swish.reference(np, x)),
]


def _chain(operands: Sequence[Value], shape: Shape) -> Iterator[tuple[Value, list[Node]]]:
    """Each tensor of which the operands are a function, nearest first, with the nodes in between."""
    frontier = {x for x in operands if x.scalar() is None}
    nodes: list[Node] = []
    while frontier and len(nodes) < _LONGEST_CHAIN and all(x.shape == shape for x in frontier):
        if len(frontier) == 1 and nodes:
            yield next(iter(frontier)), nodes[::-1]
        latest = max(frontier, key=lambda x: -1 if x.node is None else x.node.serial)
        if (node := latest.made_by(*_ARITHMETIC, *_PIECEWISE)) is None:
            return
        nodes.append(node)
        frontier = (frontier - {latest}) | {x for x in node.operands if x.scalar() is None}


@rule(k.mul, k.div)
def recognise_activation(kernel: k.Kernel, a: Value, b: Value, *, activation: str) -> Value | None:
    """0.5 * x * (1 + tanh(...)) -> gelu(x), and x * relu6(x + 3) / 6 -> hard_swish(x)."""
    if a.dtype != F32 or activation != "NONE":
        return None
    for source, nodes in _chain((a, b), dims.broadcast(a.shape, b.shape)):
        if source.dtype != F32 or len(nodes) < 3:
            continue
        # Around every constant too, since that is where a piecewise function can bend.
        numbers = [abs(n) for node in nodes for x in node.operands if (n := x.scalar()) and abs(n) < 1e30]
        steps = np.concatenate([_STEPS, np.outer(numbers, (0.999, 1, 1.001, 2)).ravel()])
        probes = np.concatenate([-steps, [0], steps])
        known = {source: probes}

        def values(operands: Sequence[Value], known: dict[Value, np.ndarray] = known) -> list[np.ndarray]:
            return [known[x] if x in known else np.asarray(x.scalar()) for x in operands]

        with np.errstate(all="ignore"):
            for node in nodes:
                known[node.result] = node.kernel.reference(np, *values(node.operands), **node.attrs)
            found = kernel.reference(np, *values((a, b)))
        for builtin, meaning in _CANDIDATES:
            if np.allclose(found[[0, -1]], meaning(probes[[0, -1]]), 2e-6, 1e-6) and np.allclose(
                found, meaning(probes), 2e-6, 1e-6
            ):
                return builtin(source)
    return None
