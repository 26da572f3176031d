"""LiteRT's GPU accelerator, run by input and output names. It can abort its process."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ExecutionError
from penlight.flatbuffer import edit
from penlight.flatbuffer.writer import write_model
from penlight.runtime.calls import Arrays
from penlight.runtime.storage import Storage
from penlight.support.quiet import captured_native_stderr


class NoGpuError(ExecutionError):
    """The accelerator finds nothing to run on."""


def _compile(storage: Storage, float32: bool) -> Any:
    """None unless the accelerator takes the whole file."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.gpu_options import GpuOptions
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=float32))
    ((kind, source),) = storage.interpreter_source().items()
    try:
        model = (CompiledModel.from_file if kind == "model_path" else CompiledModel.from_buffer)(
            source, options=options
        )
    except RuntimeError:
        return None
    return model if model.is_fully_accelerated() else None


def _one_relu() -> Storage:
    model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
    graph = schema.SubGraphT(tensors=[], inputs=[0], outputs=[1])
    for name in "xy":
        edit.add_tensor(graph, name, (1, 2, 2, 4), schema.TensorType.FLOAT32, 0)
    graph.operators, model.subgraphs = [edit.new_operator(model, "RELU", [0], [1], None, 1)], [graph]
    write_model(model, content := io.BytesIO())
    return Storage(content.getvalue())


@functools.cache
def has_gpu() -> bool:
    """A missing GPU and a refused file raise the same error, so this asks with a file that any GPU takes."""
    try:
        with captured_native_stderr():
            return _compile(_one_relu(), float32=False) is not None
    except ImportError:
        return False


class GpuSession:
    def __init__(self, storage: Storage, float32: bool) -> None:
        if not has_gpu():
            raise NoGpuError("LiteRT's GPU accelerator finds no GPU here. docs/gpu.md shows how to get a software one.")
        with captured_native_stderr() as log:
            self.model = _compile(storage, float32)
        if self.model is None:
            first = next((i + 1 for i, line in enumerate(log) if "are not supported by GPU" in line), -3)
            reasons = [line for line in log[first:] if not line.startswith(("INFO", "I0"))]
            raise ExecutionError(
                "\n  ".join(["The GPU accelerator does not take the whole file. It says:", *reasons[:6]])
            )
        self._buffers: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> Arrays:
        model = self.model
        key = signature if signature in model.get_signature_list() else model.get_signature_by_index(0)["key"]
        takes, gives = model.get_input_tensor_details(key), model.get_output_tensor_details(key)
        for name, array in inputs.items():
            if list(array.shape) != list(takes[name]["shape"]) and array.size != 1:
                raise ExecutionError(f"The GPU runs {name} at its stored shape alone, {list(takes[name]['shape'])}.")
        try:
            if key not in self._buffers:
                self._buffers[key] = (
                    {name: model.create_input_buffer_by_name(key, name) for name in takes},
                    {name: model.create_output_buffer_by_name(key, name) for name in gives},
                )
            sources, results = self._buffers[key]
            for name, array in inputs.items():
                sources[name].write(np.ascontiguousarray(array))
            model.run_by_name(key, sources, results)
            return {
                name: np.reshape(results[name].read(math.prod(d["shape"]), np.dtype(d["dtype"]).type), d["shape"])
                for name, d in gives.items()
            }
        except (RuntimeError, ValueError) as error:
            raise ExecutionError(f'The GPU accelerator could not run signature "{signature}": {error}') from error
