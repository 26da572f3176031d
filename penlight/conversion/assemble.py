"""From lowered signatures to one finished flatbuffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from penlight.conversion.lowered import MlirLowered, spec_of
from penlight.converter.capture.samples import unique
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.graph import Graph
from penlight.converter.stablehlo.carriers import emit_carriers
from penlight.flatbuffer import edit
from penlight.flatbuffer.splice import Part, Variable, splice
from penlight.quantize.fake_quant import apply_fake_quant
from penlight.runtime import interface as metadata
from penlight.runtime.interface import Interface, TensorInfo
from penlight.runtime.report import Timings
from penlight.runtime.storage import Storage
from penlight.support import formula
from penlight.tf_integration import client


def convert_graph(graph: Graph) -> tuple[bytes, list[Constant]]:
    """The converter's flatbuffer, and the constants that its placeholders stand for."""
    vhlo, constants = emit_carriers(graph)
    return client.convert(vhlo, [*map(spec_of, graph.inputs)], [*map(spec_of, graph.outputs)]), constants


def _part(lowered: MlirLowered, timings: Timings) -> tuple[Part, Interface, dict[str, Constant]]:
    """One converted signature, how it is called, and the initial values of its explicit state."""
    graph, program, edited = lowered._graph, lowered._program, lowered._constants()
    with timings.stage("convert"):
        flatbuffer, constants = convert_graph(graph)
    own = program.interface
    interface = dataclasses.replace(own, inputs=[*own.inputs], outputs=[*own.outputs], state={})
    variables, explicit = [], {}
    written = len(own.outputs)
    for index, state in enumerate(program.state, len(own.inputs)):
        initial = edited.get(state.initial.key, state.initial)
        if lowered._options.state == "variable":
            variables.append(Variable(state.name, initial, index, written if state.written else None))
        else:
            (name,) = unique([state.name.replace(".", "_")], (info.name for info in interface.inputs))
            (output,) = unique([f"{name}_out"], (info.name for info in interface.outputs))
            info = TensorInfo(name, list(initial.shape), initial.dtype.name, state.source_dtype)
            interface.inputs.append(info)
            interface.outputs += [dataclasses.replace(info, name=output)] * state.written
            interface.state[name], explicit[name] = output if state.written else None, initial
        written += state.written
    part = Part(
        interface.name,
        flatbuffer,
        [edited.get(constant.key, constant) for constant in constants],
        [info.name for info in interface.inputs],
        [info.name for info in interface.outputs],
        [[formula.evaluate(dim or 0, program.sample_sizes) for dim in info.shape] for info in interface.inputs],
        variables,
    )
    return part, interface, explicit


def assemble(signatures: Sequence[MlirLowered], timings: Timings | None = None) -> tuple[Storage, dict[str, Interface]]:
    timings = Timings() if timings is None else timings
    parts, interfaces, explicit = zip(*(_part(lowered, timings) for lowered in signatures), strict=True)
    with timings.stage("write"):
        model = apply_fake_quant(splice(parts))
        edit.set_metadata(model, metadata.METADATA_NAME, metadata.encode(interfaces))
        for name, initial in {name: initial for state in explicit for name, initial in state.items()}.items():
            if (array := initial.load()).any():
                edit.set_metadata(model, metadata.STATE_METADATA_PREFIX + name, array)
        return Storage.of_model(model), {interface.name: interface for interface in interfaces}
