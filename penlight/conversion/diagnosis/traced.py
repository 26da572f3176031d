"""Runs a traced graph in PyTorch op by op, and lowers it with any of its ops as the outputs."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from penlight.conversion.diagnosis.pieces import tuple_of
from penlight.conversion.parity.eager import as_array
from penlight.converter.capture import Captured, Weight
from penlight.converter.ir.constants import storage_key
from penlight.converter.locations import traced_source
from penlight.converter.lower import Program, lower_captured
from penlight.converter.options import Options
from penlight.converter.translation.bodies import with_graph
from penlight.errors import Source
from penlight.runtime.interface import DEFAULT_SIGNATURE

StateValues = dict[str, torch.Tensor]
"""The buffers that earlier calls have written, by their storage keys."""


def producer(node: fx.Node) -> fx.Node:
    """The op itself, for one of its several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def source(node: fx.Node) -> Source:
    return traced_source(producer(node))


def ancestors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes and all that they read, in the graph's order."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


class _Witness(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, watch: Callable[[fx.Node, Any], None]) -> None:
        super().__init__(body)
        self.watch, self.extra_traceback = watch, False

    def run_node(self, n: fx.Node) -> Any:
        # What torch assumed of the sizes need not hold in the call under study.
        is_check = str(n.target).startswith(("aten._assert", "aten.sym_constrain"))
        self.watch(n, result := None if is_check else super().run_node(n))
        return result


class WitnessedOp:
    """One call of a traced model. Its state counts as weights, with the values that it has at this call."""

    def __init__(self, model: Captured, inputs: Sequence[torch.Tensor], state: StateValues) -> None:
        self.model, self.inputs = model, inputs
        self.feeds = [
            Weight(feed.name, state.get(storage_key(feed.tensor), feed.tensor)) if isinstance(feed, Weight) else feed
            for feed in model.feeds
        ]

    def run(self, watch: Callable[[fx.Node, Any], None] = lambda *_: None) -> Sequence[Any]:
        arguments = [
            self.inputs[feed].clone() if isinstance(feed, int) else feed.tensor if isinstance(feed, Weight) else feed[0]
            for feed in self.feeds
        ]
        outputs: Sequence[Any] = _Witness(self.model.body, watch).run(*arguments, enable_io_processing=False)
        return outputs

    def next_state(self) -> StateValues:
        outputs, feeds = self.run(), self.model.feeds
        written = ((feeds[place], outputs[output]) for place, output in self.model.updates.items())
        return {storage_key(feed.tensor): value for feed, value in written if isinstance(feed, Weight)}

    def values(self, nodes: Collection[fx.Node]) -> dict[fx.Node, np.ndarray]:
        found, wanted = {}, set(nodes)

        def watch(node: fx.Node, value: Any) -> None:
            if node in wanted:
                found[node] = as_array(value)

        self.run(watch)
        return found

    def lowered_up_to(self, outputs: Sequence[fx.Node], options: Options) -> Program:
        graph, mapped, last = fx.Graph(), dict[fx.Node, fx.Node](), max(outputs)
        for node in self.model.body.graph.nodes:
            if node <= last or node.op == "placeholder":
                mapped[node] = graph.node_copy(node, mapped.__getitem__)
        graph.output([mapped[node] for node in outputs])
        part = copy.copy(self.model)
        part.body, part.feeds, part.updates = with_graph(self.model.body, graph), self.feeds, {}
        part.results, part.result = list(range(len(outputs))), tuple_of(len(outputs))
        return lower_captured(part, DEFAULT_SIGNATURE, {}, options)
