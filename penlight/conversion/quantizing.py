"""Quantizes a fresh conversion: its ops know their modules and lines, and PyTorch is the baseline."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from penlight.conversion.parity import eager
from penlight.conversion.route import Conversion, Request
from penlight.converter import kernels as k
from penlight.converter.capture import Captured
from penlight.converter.capture.locations import users_path
from penlight.converter.ir.graph import Graph, Node
from penlight.converter.options import Options
from penlight.errors import UsageError
from penlight.flatbuffer import edit
from penlight.quantize import pipeline
from penlight.quantize.network import Network, Step, Subgraph
from penlight.quantize.samples import Call
from penlight.recipe import Recipe
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.tf_integration import client


def _builtin_name(node: Node) -> str:
    if node.regions or node.kernel in (k.sizes, k.bind_size):
        return node.kernel.name.upper()
    return node.kernel.builtin(node.operands, node.attrs).name.upper()


def _reachable(network: Network, graph: Subgraph) -> list[tuple[Subgraph, Step]]:
    """The steps of a signature, each after those of its bodies, as in `Graph.walk`."""
    found = []
    for step in graph.steps:
        for options, field in edit.called_subgraphs(step.operator) if step.name != "CALL_ONCE" else ():
            found += _reachable(network, network.graphs[getattr(options, field)])
        found.append((graph, step))
    return found


def _is_named_after(tensor_name: str, node: Node) -> bool:
    label = node.source.module or node.kernel.name
    return tensor_name.startswith(label) and (tensor_name == label or tensor_name[len(label) :].isdigit())


def _pair(steps: list[tuple[Subgraph, Step]], kernels: Graph) -> dict[Step, Node]:
    """The converter keeps the order of ops and names them after their modules, but renames the outputs."""
    waiting: dict[str, list[Node]] = defaultdict(list)
    for node in kernels.walk():
        if any(value.dtype.kind == "f" for value in (*node.operands, *node.results)):
            waiting[_builtin_name(node)].append(node)
    steps = [(graph, step) for graph, step in steps if step.outputs and graph.floats(step.inputs + step.outputs)]
    paired = {}
    for graph, step in steps:
        name, nodes = graph.name(step.outputs[0]), waiting[step.name]
        if (place := next((i for i, node in enumerate(nodes) if _is_named_after(name, node)), None)) is not None:
            paired[step] = nodes.pop(place)
    for _, step in steps:
        if step not in paired and waiting[step.name]:
            paired[step] = waiting[step.name].pop(0)
    return paired


def _attach_sources(network: Network, conversion: Conversion) -> None:
    for model, lowered, program in zip(conversion.models, conversion.lowered, conversion.programs, strict=True):
        bases = {
            users_path(path): [kind.__name__ for kind in type(module).__mro__[:-2]]
            for path, module in model.owner().named_modules(remove_duplicate=False)
        }
        steps = _reachable(network, network.entries[program.interface.name])
        paired = _pair(steps, lowered._graph)
        for graph, step in steps:
            if step in paired:
                step.source = paired[step].source
                weight = graph.weight(step)
                own = graph.name(weight) if weight is not None else ""
                # A weight may be used outside its module, as MultiheadAttention uses that of out_proj.
                inner = own.removesuffix(".weight") if own.startswith(step.source.module) else ""
                step.layer = inner if inner in bases else ""
                step.layer = step.layer or step.source.module or own or step.name.lower()
                around = [*step.source.modules, (step.layer, ""), ("", "")]
                step.classes = frozenset(name for path, kind in around for name in (kind, *bases.get(path, ())) if name)


def _run_pytorch(conversion: Conversion, samples: Sequence[Call]) -> list[list[np.ndarray]]:
    homes = {p.interface.name: (m, p.interface) for m, p in zip(conversion.models, conversion.programs, strict=True)}
    results = []
    with eager.borrowed(conversion.models):
        for call in samples:
            model, interface = homes[call.signature]
            inputs = [
                torch.from_numpy(call.inputs[info.name]).to(sample.device, sample.dtype)
                for info, sample in zip(interface.inputs, model.samples.tensors, strict=True)
            ]
            results.append(eager.run_eager(model, inputs))
    return results


def _own_samples(conversion: Conversion) -> tuple[list[Call], str]:
    def call(model: Captured, interface: Any) -> Call:
        if not model.has_values:
            raise UsageError("The ExportedProgram holds no example inputs. Pass calibration=, or verify=False.")
        named = {info.name: x for info, x in zip(interface.inputs, model.samples.tensors, strict=True)}
        return Call(interface.name, calls.check_inputs(interface, named))

    found = [call(m, program.interface) for m, program in zip(conversion.models, conversion.programs, strict=True)]
    return found, "the sample arguments"


def convert_quantized(
    requests: Sequence[Request],
    options: Options,
    recipe: Recipe,
    calibration: Any,
    verify: bool,
    rtol: float | None,
    atol: float | None,
) -> EdgeModel:
    """The float file is verified first, so that what is lost afterwards is lost to quantization alone."""
    client.start()
    conversion = Conversion(requests, dataclasses.replace(options, quantizing=True))
    edge = conversion.build()
    edge = conversion.verified(edge, rtol, atol) if verify else edge
    network = pipeline.open_network(edge)
    _attach_sources(network, conversion)
    baseline = pipeline.Baseline(
        "PyTorch", functools.partial(_run_pytorch, conversion), functools.partial(_own_samples, conversion)
    )
    with torch.random.fork_rng(devices=[]):  # iterating over a DataLoader draws a seed
        edge = pipeline.quantize(edge, network, recipe, calibration, baseline, verify, options.target == "micro")
    return conversion.finished(edge, verify, rtol, atol)
