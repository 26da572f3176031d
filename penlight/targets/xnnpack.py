"""Asks the installed interpreter which ops XNNPACK leaves to the slower built-in kernels."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ExecutionError
from penlight.support.isolation import call_isolated

Partition = tuple[list[int], list[int]]
"""The tensors that one delegated part of a graph takes and gives."""

_TIMEOUT = 120


def _with_first(content: bytes, index: int) -> bytes:
    """The file with one subgraph moved to the front, the only place where the interpreter shows its plan."""
    table = schema.Model.GetRootAs(content, 0)._tab  # the generated code's private view of the root table
    vector, moved = table.Vector(table.Offset(8)), bytearray(content)
    first, other = (struct.unpack_from("<I", content, vector + 4 * place)[0] for place in (0, index))
    struct.pack_into("<I", moved, vector, other + 4 * index)
    struct.pack_into("<I", moved, vector + 4 * index, first - 4 * index)
    return bytes(moved)


def _partitions(path: str, subgraphs: Sequence[int]) -> list[list[Partition]]:
    from ai_edge_litert.interpreter import Interpreter

    found = []
    for index in subgraphs:
        source: Any = {"model_content": _with_first(Path(path).read_bytes(), index)} if index else {"model_path": path}
        try:
            interpreter = Interpreter(**source)
            interpreter.allocate_tensors()
            nodes = interpreter._get_ops_details()  # private, and the only view of the execution plan
        except (ValueError, RuntimeError) as error:
            raise ExecutionError(str(error).strip().partition("\n")[0][:300]) from None
        found.append([(n["inputs"].tolist(), n["outputs"].tolist()) for n in nodes if n["op_name"] == "DELEGATE"])
    return found


def _left_out(graph: schema.SubGraphT, partitions: Sequence[Partition]) -> list[schema.OperatorT]:
    producers = {tensor: operator for operator in graph.operators for tensor in operator.outputs}
    taken = set()
    for inputs, outputs in partitions:
        pending, boundary = list(outputs), set(inputs)
        while pending:
            if (operator := producers.get(pending.pop())) is not None and operator not in taken:
                taken.add(operator)
                pending += (tensor for tensor in operator.inputs if tensor not in boundary)
    return [operator for operator in graph.operators if operator not in taken]


def left_to_builtins(path: str, model: schema.ModelT, subgraphs: Sequence[int]) -> list[list[schema.OperatorT]]:
    """For each of the subgraphs. Raises ExecutionError if the interpreter cannot load the file."""
    plans = call_isolated(_partitions, path, subgraphs, timeout=_TIMEOUT)
    return [_left_out(model.subgraphs[index], plan) for index, plan in zip(subgraphs, plans, strict=True)]
