"""`MlirLowered`: a model as a StableHLO module, its weights and its signatures."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from penlight.converter.capture.samples import unique
from penlight.converter.ir import dtypes
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.graph import Graph, Value
from penlight.converter.lower import Program
from penlight.converter.options import Options
from penlight.converter.passes import legalizations
from penlight.errors import Problem, UnsupportedOpsError, UsageError
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.tf_integration.xla_module import Spec

if TYPE_CHECKING:
    from jaxlib.mlir import ir

    from penlight.conversion.bundle import Bundle
    from penlight.tf_integration.function import TensorFlowProgram

_INLINE_ELEMENTS = 16
"""A constant that is no weight of the model stays in the module if it is at most this large."""


@dataclass(frozen=True)
class InputSpec:
    kind: Literal["user_input", "parameter", "state"]
    name: str
    """The input's name in the file, or the key in `state_dict`."""

    @property
    def is_user_input(self) -> bool:
        return self.kind == "user_input"

    @property
    def is_parameter(self) -> bool:
        """Whether `state_dict` holds it. That is so for state too, with its initial value."""
        return not self.is_user_input


@dataclass(frozen=True)
class VariableSignature:
    shape: list[int | None]
    """None for a dynamic size."""
    dtype: torch.dtype
    input_spec: InputSpec | None = None


def spec_of(value: Value) -> Spec:
    return Spec([dim if type(dim) is int else None for dim in value.shape], value.dtype.name)


def _signature(value: Value, input_spec: InputSpec | None = None) -> VariableSignature:
    return VariableSignature(list(spec_of(value).shape), dtypes.to_torch(value.dtype), input_spec)


class MlirLowered:
    """The module's arguments are the entries of `state_dict` and then the user's inputs. Its results are the
    model's outputs, the inputs that it mutates and then the state that it writes."""

    def __init__(self, program: Program, options: Options, saved: Bundle | None = None) -> None:
        self._program, self._options, self._saved = program, options, saved
        try:
            self._graph: Graph = (
                saved.graph if saved else options.run_passes(program.graph, legalizations(options.target))
            )
        except UnsupportedOpsError as error:
            raise UnsupportedOpsError(error.problems, program.interface.name) from None
        self._user_inputs = self._graph.inputs[: len(program.interface.inputs)]
        weights = {
            value.constant.key: (value, value.constant)
            for value in self._graph.reads()
            if value.constant is not None and value.size and (value.constant.name or value.size > _INLINE_ELEMENTS)
        }.values()
        state = dict(
            zip(
                (s.name for s in program.state),
                zip(self._graph.inputs[len(self._user_inputs) :], (s.initial for s in program.state), strict=True),
                strict=True,
            )
        )
        names = unique((constant.name or "constant" for _, constant in weights), state)
        self._parameters: dict[str, tuple[Value, Constant]] = dict(zip(names, weights, strict=True)) | state

    @functools.cached_property
    def state_dict(self) -> dict[str, torch.Tensor]:
        """The module's parameter arguments. A folded or re-laid weight is named after its source."""
        return {
            name: torch.from_numpy(np.array(constant.load(), order="C"))
            for name, (_, constant) in self._parameters.items()
        }

    @property
    def input_signature(self) -> list[VariableSignature]:
        parameters = [
            _signature(value, InputSpec("state" if value.constant is None else "parameter", name))
            for name, (value, _) in self._parameters.items()
        ]
        inputs = zip(self._user_inputs, self._program.interface.inputs, strict=True)
        return parameters + [_signature(value, InputSpec("user_input", info.name)) for value, info in inputs]

    @property
    def output_signature(self) -> list[VariableSignature]:
        return [_signature(value) for value in self._graph.outputs]

    @functools.cached_property
    def module(self) -> ir.Module:
        from penlight.converter.stablehlo.emitter import from_vhlo
        from penlight.converter.stablehlo.portable import emit_portable

        if self._saved:
            return from_vhlo(self._saved.vhlo)
        return emit_portable(self._graph, [*(value for value, _ in self._parameters.values()), *self._user_inputs])

    def get_text(self, enable_debug_info: bool = False) -> str:
        """The module as MLIR text. With debug info, each op shows its module path and source line."""
        return str(self.module.operation.get_asm(enable_debug_info=enable_debug_info))

    def __str__(self) -> str:
        return self.get_text()

    @property
    def module_bytecode(self) -> bytes:
        from penlight.converter.stablehlo.emitter import to_bytecode

        return to_bytecode(self.module)

    @functools.cached_property
    def module_bytecode_vhlo(self) -> bytes:
        """The portable form of the module, which XlaCallModule takes."""
        from penlight.converter.stablehlo.emitter import to_vhlo

        return self._saved.vhlo if self._saved else to_vhlo(self.module)

    @property
    def tf_function(self) -> Any:
        """A tf.function from the flat inputs to the output, or to a tuple of outputs. State lasts between calls."""
        return self._tensorflow.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the module in TensorFlow. It is called like the torch model, and returns NumPy arrays."""
        return calls.call(self._program.interface, self._run, args, kwargs)

    def to_saved_model(self, directory: str | os.PathLike[str]) -> None:
        self._tensorflow.save(directory, self._program.interface.name)

    def to_flatbuffer(self) -> bytes:
        from penlight.conversion.assemble import assemble
        from penlight.conversion.finish import for_micro

        edge = EdgeModel(*assemble([self]))
        return (for_micro(edge, self._graph) if self._options.target == "micro" else edge).model_content()

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes a folder from which `MlirLowered.load` runs or converts the model without its code."""
        from penlight.conversion.bundle import save_bundle

        save_bundle(self, directory)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> MlirLowered:
        from penlight.conversion.bundle import load_bundle

        bundle = load_bundle(directory)
        return cls(bundle.program, bundle.options, bundle)

    def specialize(self, sizes: Mapping[Any, Any] | None = None, /, **named_sizes: Any) -> MlirLowered:
        """Fixes dynamic sizes without tracing again.

        Keys are the names of Dims, or the Dims themselves, each with a size; or the names of inputs, each with
        a shape or an `{axis: size}` dict. With no arguments, every size is fixed at that of the samples.
        """
        from penlight.converter.specialize import specialize

        program = specialize(self._program, {**(sizes or {}), **named_sizes}, self._options)
        return MlirLowered(program, self._options)

    def _detach(self) -> None:
        """Copies the weights, so that later changes to the model change nothing here."""
        for constant in (
            *(v.constant for graph in (self._program.graph, self._graph) for v in graph.reads()),
            *(s.initial for s in self._program.state),
        ):
            if constant is not None:
                constant.detach()

    def _constants(self) -> dict[str, Constant]:
        """What stands for each parameter's key. Once `state_dict` exists it is the truth, edits included."""
        if "state_dict" not in vars(self):
            return {}
        found = {}
        for name, (value, constant) in self._parameters.items():
            tensor = self.state_dict.get(name)
            if tensor is None or (tuple(tensor.shape), tensor.dtype) != (value.shape, dtypes.to_torch(value.dtype)):
                raise UsageError(f"state_dict[{name!r}] must stay a tensor of type {value.type}.")
            found[constant.key] = Constant.of_tensor(tensor, constant.name or "constant")
        return found

    @functools.cached_property
    def _tensorflow(self) -> TensorFlowProgram:
        from penlight.tf_integration.function import TensorFlowProgram

        interface = self._program.interface
        advice = "Its size depends on the data, which XLA cannot run. The .tflite file can: use convert()."
        if problems := [Problem(node.source, advice) for node in self._graph.walk() if node.defined_sizes]:
            raise UnsupportedOpsError(problems, interface.name)
        edited = self._constants()
        return TensorFlowProgram(
            self.module_bytecode_vhlo,
            {name: edited.get(constant.key, constant).load() for name, (_, constant) in self._parameters.items()},
            {info.name: spec_of(value) for info, value in zip(interface.inputs, self._user_inputs, strict=True)},
            {info.name: spec_of(value) for info, value in zip(interface.outputs, self._graph.outputs, strict=False)},
            [state.name for state in self._program.state if state.written],
        )

    def _run(self, inputs: calls.Arrays) -> calls.Arrays:
        interface = self._program.interface
        outputs = self._tensorflow.run([inputs[info.name] for info in interface.inputs])
        return {info.name: output for info, output in zip(interface.outputs, outputs, strict=True)}
