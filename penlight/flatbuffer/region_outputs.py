"""Gives each result of a branch or a loop's body a tensor of its own.

The runtime points such a result at the memory of the IF's or WHILE's output. A tensor that is returned twice fills
only one of the two.
"""

from __future__ import annotations

import copy

from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer import edit


def _copy_of(model: schema.ModelT, graph: schema.SubGraphT, index: int) -> int:
    tensor = copy.copy(graph.tensors[index])
    tensor.name = b"copy_%d" % len(graph.tensors)
    graph.tensors.append(tensor)
    if model.buffers[tensor.buffer].data is not None:  # an op on a constant is folded, into memory that cannot move
        return len(graph.tensors) - 1
    if tensor.shape is None or len(tensor.shape) == 0:
        name, options = "RESHAPE", schema.ReshapeOptionsT(newShape=[])
    else:  # it needs no shape, which may be dynamic
        name, options = "CONCATENATION", schema.ConcatenationOptionsT(axis=0)
    operator = edit.new_operator(model, name, [index], [len(graph.tensors) - 1], options)
    graph.operators = [*(graph.operators or ()), operator]
    return operator.outputs[0]


def separate_region_outputs(model: schema.ModelT) -> None:
    options = (operator.builtinOptions for graph in model.subgraphs for operator in graph.operators or ())
    fields = ("thenSubgraphIndex", "elseSubgraphIndex", "bodySubgraphIndex")
    regions = {getattr(option, field) for option in options for field in fields if hasattr(option, field)}
    for graph in (model.subgraphs[index] for index in sorted(regions)):
        outputs: list[int] = []
        for index in () if graph.outputs is None else graph.outputs:
            outputs.append(_copy_of(model, graph, index) if index in outputs else index)
        graph.outputs = outputs
