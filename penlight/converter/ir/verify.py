"""Checks that a graph is well formed, so that a faulty pass is caught where it errs."""

from __future__ import annotations

from penlight.converter.ir import dims
from penlight.converter.ir.graph import Graph, Node, TensorType, Value


def _differ(a: TensorType, b: TensorType) -> bool:
    sizes = zip(a.shape, b.shape, strict=False)
    return (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)) or any(dims.is_static(p) and p[0] != p[1] for p in sizes)


def _problem(node: Node, defined: set[Value]) -> str | None:
    if any(operand.constant is None and operand not in defined for operand in node.operands):
        return "reads a value that is not defined before it"
    if any(result.node is not node or result in defined for result in node.results):
        return "has a result that belongs to another node"
    expected = node.kernel.result_types(node.operands, node.attrs, node.regions)
    if any(_differ(kind, result.type) for kind, result in zip(expected, node.results, strict=True)):
        return f"has results of other types than {', '.join(map(str, expected))}"
    return None


def verify_graph(graph: Graph, around: frozenset[Value] = frozenset()) -> None:
    defined = {*around, *graph.inputs}
    for node in graph.nodes:
        for region in node.regions:
            verify_graph(region, frozenset(defined))
        if problem := _problem(node, defined):
            raise AssertionError(f"the graph is malformed: {node.kernel.name} {problem}\n{node.source.describe()}")
        defined.update(node.results)
    if any(value.constant is None and value not in defined for value in graph.outputs):
        raise AssertionError("the graph is malformed: it returns a value that it does not define")
