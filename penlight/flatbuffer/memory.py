"""How many bytes of activations are alive while each op runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ExecutionError
from penlight.flatbuffer.soundness import callees, is_constant, tensor_bytes
from penlight.support.isolation import call_isolated


def is_dynamic(graph: schema.SubGraphT) -> bool:
    return any(tensor.shapeSignature is not None and -1 in tensor.shapeSignature for tensor in graph.tensors)


def _shapes(path: str, subgraphs: Sequence[int]) -> list[dict[int, list[int]]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        interpreter = Interpreter(model_path=path, experimental_op_resolver_type=plain)
        interpreter.allocate_tensors()
        for name in interpreter.get_signature_list():
            # Private, and the only way to prepare another signature without running it.
            interpreter._interpreter.AllocateTensors(interpreter._interpreter.GetSubgraphIndexFromSignature(name))
        return [{t["index"]: t["shape"].tolist() for t in interpreter.get_tensor_details(i)} for i in subgraphs]
    except (ValueError, RuntimeError) as error:
        raise ExecutionError(str(error)) from None


def settle_sizes(path: str, model: schema.ModelT) -> None:
    """A file stores 1 for each dynamic size inside it. This puts in those that follow from its default inputs."""
    subgraphs = [index for index, graph in enumerate(model.subgraphs) if is_dynamic(graph)]
    with contextlib.suppress(ExecutionError):  # the summary tells elsewhere why the interpreter cannot load it
        found = call_isolated(_shapes, path, subgraphs, timeout=60) if subgraphs else []
        for index, shapes in zip(subgraphs, found, strict=True):
            for place, tensor in enumerate(model.subgraphs[index].tensors):
                tensor.shape = shapes.get(place, tensor.shape)


def lifetimes(model: schema.ModelT, graph: schema.SubGraphT) -> dict[int, tuple[int, int]]:
    """For each tensor that is no constant, the first and the last op during which it must be kept."""
    uses = [(0, graph.inputs), *enumerate(op.inputs + op.outputs for op in graph.operators)]
    spans: dict[int, tuple[int, int]] = {}
    for step, indices in (*uses, (max(len(graph.operators) - 1, 0), graph.outputs)):
        for index in indices:
            if index >= 0 and not is_constant(model, graph.tensors[index]):
                spans[index] = spans.get(index, (step,))[0], step
    return spans


def live_bytes(model: schema.ModelT, index: int, known: dict[int, list[int]]) -> list[int]:
    """By op of one subgraph. A loop or a branch adds the peak of its body. `known` keeps the results."""
    if index not in known:
        graph = model.subgraphs[index]
        changes = [0] * (len(graph.operators) + 2)
        for tensor, (first, last) in lifetimes(model, graph).items():
            changes[first] += tensor_bytes(graph.tensors[tensor])
            changes[last + 1] -= tensor_bytes(graph.tensors[tensor])
        known[index] = [
            own + max((size for body in callees(op) for size in live_bytes(model, body, known)), default=0)
            for own, op in zip(itertools.accumulate(changes), graph.operators, strict=False)
        ]
    return known[index]
