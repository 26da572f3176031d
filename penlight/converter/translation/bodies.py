"""The body of a captured model is a graph module, or anything else that has a `graph` and its attributes."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx


def attributes(body: Any, graph: fx.Graph) -> dict[str, Any]:
    return {str(node.target): operator.attrgetter(str(node.target))(body) for node in graph.find_nodes(op="get_attr")}


def with_graph(body: Any, graph: fx.Graph) -> fx.GraphModule:
    return fx.GraphModule(attributes(body, graph), graph)


def graphs_in(body: Any, name: str = "main") -> Iterator[tuple[str, fx.Graph]]:
    """Its own graph, and those of its branches, loops and composites."""
    yield name, body.graph
    for inner_name, inner in attributes(body, body.graph).items():
        if isinstance(inner, fx.GraphModule):
            yield from graphs_in(inner, inner_name)
