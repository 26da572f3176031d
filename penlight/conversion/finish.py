"""The last steps of a conversion for TFLite Micro, which come after any quantization."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ParityError, Problem, Source, UnsupportedOpsError, UsageError
from penlight.flatbuffer.soundness import read_sound_model
from penlight.flatbuffer.writer import INLINE_LIMIT
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance, measure
from penlight.runtime.report import Parity
from penlight.runtime.storage import Storage
from penlight.targets.micro import interpreter
from penlight.targets.micro.arena import estimate_arena
from penlight.targets.micro.limits import micro_obstacles

if TYPE_CHECKING:
    from penlight.converter.ir.graph import Graph

_ADVICE = 'Use quantize="int8", or keep this layer in float with a Recipe.'


def _source_of(graph: Graph, op: str, result: str) -> Source:
    """A tensor is named after its module, unless it is an output or a weight."""
    nodes = [node for node in graph.walk() if not node.regions]
    alike = [node for node in nodes if node.kernel.name.upper() == op]
    inside = [node for node in (*alike, *nodes) if node.source.module and result.startswith(node.source.module)]
    inside.sort(key=lambda node: -len(node.source.module))
    return next((node.source for node in (*inside, *alike[::-1])), Source(op))


def _shorten_names(model: schema.ModelT) -> None:
    """Names take flash, and nothing on the device reads them. Inputs and outputs keep theirs."""
    main = model.subgraphs[0]
    ends = [main.tensors[index] for index in (*main.inputs, *main.outputs)]
    others = [tensor for graph in model.subgraphs for tensor in graph.tensors if tensor not in ends]
    for number, tensor in enumerate(others):
        tensor.name = np.base_repr(number, 36).encode()


def for_micro(edge: EdgeModel, graph: Graph) -> EdgeModel:
    if len(edge.executable.storage.content) > INLINE_LIMIT:
        raise UsageError("TFLite Micro reads files of up to 2 GB, and this one is larger. Choose another target.")
    model = read_sound_model(edge.executable.storage.content)
    if obstacles := list(micro_obstacles(model)):
        problems = [Problem(_source_of(graph, op, result), f"{op}: {why}. {_ADVICE}") for op, result, why in obstacles]
        raise UnsupportedOpsError(problems, edge.signatures[0])
    _shorten_names(model)
    small = EdgeModel(Storage.of_model(model), edge.executable.interfaces)
    small.report = dataclasses.replace(edge.report, size_bytes=len(small.executable.storage.content))
    return small


def check_on_micro(edge: EdgeModel, samples: Sequence[Any], tolerance: Tolerance) -> None:
    """Runs the samples on Micro's own kernels. They round integers otherwise than LiteRT's, so only a float file's
    values are compared."""
    if not interpreter.is_installed():
        edge.report.notes.append("The file was not run on TFLite Micro. Install penlight[micro] to have that checked.")
        return
    interface = edge.executable.interface(None)
    inputs = calls.check_inputs(interface, dict(zip((info.name for info in interface.inputs), samples, strict=False)))
    inputs |= {info.name: edge.executable.explicit_state(info) for info in interface.inputs if info.name not in inputs}
    content = edge.model_content()
    estimate = estimate_arena(read_sound_model(content))
    trial = interpreter.try_on_micro(content, estimate, list(inputs.values()), len(interface.outputs))
    expected = edge.executable.run(interface, inputs)
    edge.reset_state()
    if edge.report.quantization is None and not any(info.scale for info in interface.outputs):
        labels: dict[str, Any] = {"case": "samples", "expected_from": "LiteRT", "actual_from": "TFLite Micro"}
        pairs = zip(interface.outputs, trial.outputs, strict=False)
        found = Parity(tuple(measure(expected[o.name], x, tolerance, output=o.name, **labels) for o, x in pairs))
        if not found:
            raise ParityError(f"LiteRT gives PyTorch's answers, but TFLite Micro's kernels do not.\n\n{found}")
    edge.report.notes.append(f"The file ran on TFLite Micro, in an arena of {trial.arena_bytes} bytes.")
