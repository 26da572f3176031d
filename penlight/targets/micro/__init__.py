"""TFLite Micro: what it can run, files that fit it, and those files as C."""

from __future__ import annotations

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ParityError, UsageError
from penlight.flatbuffer.soundness import read_sound_model
from penlight.flatbuffer.writer import INLINE_LIMIT, buffer_size
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance, measure
from penlight.runtime.report import Parity
from penlight.targets.micro import interpreter
from penlight.targets.micro.arena import estimate_arena
from penlight.targets.micro.limits import micro_obstacles, takes_integers
from penlight.targets.target import Target


def shorten_names(model: schema.ModelT) -> None:
    """Names take flash, and nothing on the device reads them. Inputs and outputs keep theirs."""
    if sum(map(buffer_size, model.buffers)) > INLINE_LIMIT:
        raise UsageError("TFLite Micro reads files of up to 2 GB, and this one is larger. Choose another target.")
    main = model.subgraphs[0]
    ends = [main.tensors[index] for index in (*main.inputs, *main.outputs)]
    others = [tensor for graph in model.subgraphs for tensor in graph.tensors if tensor not in ends]
    for number, tensor in enumerate(others):
        tensor.name = np.base_repr(number, 36).encode()


def _check(edge: EdgeModel, inputs: Arrays, tolerance: Tolerance) -> None:
    """Micro's kernels round integers otherwise than LiteRT's, so only a float file's values are compared."""
    if not interpreter.is_installed():
        edge.report.notes.append("The file was not run on TFLite Micro. Install penlight[micro] to have that checked.")
        return
    interface = edge.executable.interface(None)
    inputs = inputs | {i.name: edge.executable.explicit_state(i) for i in interface.inputs if i.name not in inputs}
    content = edge.model_content()
    estimate = estimate_arena(read_sound_model(content))
    run = interpreter.try_on_micro(content, estimate, list(inputs.values()), len(interface.outputs))
    expected = edge.executable.run(interface, inputs)
    edge.reset_state()
    if edge.report.quantization is None and not any(info.scale for info in interface.outputs):
        labels = {"case": "samples", "expected_from": "LiteRT", "actual_from": "TFLite Micro"}
        pairs = zip(interface.outputs, run.outputs, strict=False)
        found = Parity(
            tuple(measure(expected[o.name], x, tolerance, random=False, output=o.name, **labels) for o, x in pairs)
        )
        if not found:
            raise ParityError(f"LiteRT gives PyTorch's answers, but TFLite Micro's kernels do not.\n\n{found}")
    edge.report.notes.append(f"The file ran on TFLite Micro, in an arena of {run.arena_bytes} bytes.")


TARGET = Target(
    "micro",
    "TFLite Micro",
    several_signatures=False,
    hybrid=False,
    takes_integers=takes_integers,
    obstacles=micro_obstacles,
    advice='Use quantize="int8", or keep this layer in float with a Recipe.',
    adapt=shorten_names,
    check=_check,
)
