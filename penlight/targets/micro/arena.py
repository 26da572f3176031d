"""Estimates the memory that TFLite Micro needs for a model, for when its interpreter is not there to ask."""

from __future__ import annotations

from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer.memory import lifetimes
from penlight.flatbuffer.names import operator_name
from penlight.flatbuffer.soundness import is_quantized, tensor_bytes

_ALIGNMENT = 16
_FIXED, _PER_TENSOR, _PER_OP, _PER_CHANNEL = 3072, 72, 256, 8
"""Bytes of bookkeeping on a 64-bit machine, rounded up. A 32-bit one needs less."""
_WITH_FILTERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _planned(model: schema.ModelT, graph: schema.SubGraphT) -> int:
    """Places the largest tensors first, each in the lowest gap that is free for its lifetime."""
    placed: list[tuple[int, int, int, int]] = []
    spans = [(_aligned(tensor_bytes(graph.tensors[index])), *span) for index, span in lifetimes(model, graph).items()]
    for size, first, last in sorted(spans, reverse=True):
        offset = 0
        for start, end, other_first, other_last in sorted(placed):
            if other_first <= last and first <= other_last and start < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
    return max((end for _, end, _, _ in placed), default=0)


def estimate_arena(model: schema.ModelT) -> int:
    total = _FIXED
    for graph in model.subgraphs:
        total += _planned(model, graph) + _PER_TENSOR * len(graph.tensors) + _PER_OP * len(graph.operators)
        for operator in graph.operators:
            name = operator_name(model.operatorCodes[operator.opcodeIndex])
            inputs = [graph.tensors[index] for index in operator.inputs if index >= 0]
            outputs = [graph.tensors[index] for index in operator.outputs]
            if name in _WITH_FILTERS and outputs and outputs[0].shape:
                total += _PER_CHANNEL * outputs[0].shape[-1]
            if name in ("ASSIGN_VARIABLE", "BATCH_MATMUL"):  # the variable itself, or transposed copies
                total += sum(_aligned(tensor_bytes(tensor)) for tensor in inputs)
            if name in ("TRANSPOSE_CONV", "MEAN", "SUM") and outputs and is_quantized(outputs[0]):  # accumulators
                total += 4 * tensor_bytes(outputs[0])
    return _aligned(total)
