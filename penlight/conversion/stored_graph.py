"""A kernel graph as plain JSON values. What is stored for a constant is up to the caller."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from penlight.converter.ir import dims
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.graph import Graph, Node, TensorType, Value
from penlight.converter.kernels import KERNELS
from penlight.converter.stablehlo.tags import decode_attribute, encode_attribute
from penlight.errors import Source


def encode_graph(graph: Graph, describe: Callable[[Constant], Any]) -> dict[str, Any]:
    """Nodes refer to values and to sources by their places in two tables."""
    numbers: dict[Value, int] = {}
    sources: dict[Source, int] = {}

    def refer(values: Any) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    def encode_node(node: Node) -> dict[str, Any]:
        return {
            "kernel": node.kernel.name,
            "operands": refer(node.operands),
            "attributes": {name: encode_attribute(value) for name, value in node.attrs.items()},
            "regions": [encode_region(region) for region in node.regions],
            "results": refer(node.results),
            "source": sources.setdefault(node.source, len(sources)),
        }

    def encode_region(region: Graph) -> dict[str, Any]:
        inputs, nodes = refer(region.inputs), [encode_node(node) for node in region.nodes]
        return {"inputs": inputs, "nodes": nodes, "outputs": refer(region.outputs)}

    main = encode_region(graph)
    values = [
        {"shape": [*map(dims.to_formula, value.shape)], "dtype": value.dtype.name}
        | ({} if value.constant is None else {"constant": describe(value.constant)})
        for value in numbers
    ]
    return {**main, "values": values, "sources": [dataclasses.asdict(source) for source in sources]}


def decode_graph(data: Any, restore: Callable[[Any, TensorType], Constant]) -> Graph:
    values = []
    for entry in data["values"]:
        kind = TensorType(tuple(map(dims.from_formula, entry["shape"])), np.dtype(entry["dtype"]))
        values.append(Value(*kind, constant=restore(entry["constant"], kind) if "constant" in entry else None))
    sources = [Source(**{**entry, "modules": decode_attribute(entry["modules"])}) for entry in data["sources"]]

    def find(numbers: list[int]) -> list[Value]:
        return [values[number] for number in numbers]

    def decode_node(entry: Any) -> Node:
        node = Node(
            KERNELS[entry["kernel"]],
            tuple(find(entry["operands"])),
            {name: decode_attribute(value) for name, value in entry["attributes"].items()},
            sources[entry["source"]],
            tuple(map(decode_region, entry["regions"])),
            tuple(find(entry["results"])),
        )
        for result in node.results:
            result.node = node
        return node

    def decode_region(entry: Any) -> Graph:
        return Graph(find(entry["inputs"]), [*map(decode_node, entry["nodes"])], find(entry["outputs"]))

    return decode_region(data)
